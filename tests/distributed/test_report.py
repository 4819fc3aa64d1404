"""Looking at a model under DDP and FSDP2 does not disturb its training."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accel
from tests.report.support import mlp, rows, squares


def looks_between_steps(rank, size, wrap, every_rank):
    torch.manual_seed(0)
    plain, batches = mlp(2), [rows() for _ in range(size)]
    model = wrap(accel.convert(copy.deepcopy(plain), budget=0.3))
    for _ in range(2):
        with torch.no_grad():
            model(batches[rank])
        if every_rank or rank == 0:
            report = accel.memory_report(model, batches[rank], loss=squares)
            assert report.accel_bytes < 0.5 * report.torch_bytes and report.accel_peak < report.torch_peak
            result = accel.verify(model, batches[rank])
            assert result and "12 gradients" in str(result) and "tensors of shape" not in str(result), result
        assert all(getattr(each, "_local_tensor", each).untyped_storage().nbytes() for each in model.parameters())
        squares(model(batches[rank])).backward()
        squares(plain(torch.cat(batches))).backward()
        found = [getattr(param.grad, "full_tensor", lambda param=param: param.grad)() for param in model.parameters()]
        assert_close(found, [param.grad for param in plain.parameters()])


def under_ddp(rank, size, options):
    looks_between_steps(rank, size, lambda model: DistributedDataParallel(model, **options), every_rank=False)


def under_fsdp2(rank, size):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        fully_shard(model[0])  # the other block is the root's, which a forward without a backward leaves gathered
        return fully_shard(model)

    looks_between_steps(rank, size, shard, every_rank=True)


@pytest.mark.parametrize("options", [{"gradient_as_bucket_view": True}, {"static_graph": True}], ids=str)
def test_ddp_on_one_rank_alone(two, options):
    two.run(under_ddp, options)


def test_fsdp2(two):
    two.run(under_fsdp2)
