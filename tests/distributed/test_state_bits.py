"""State in 8 bits on several ranks: shards of any size, checkpoints, and replicas."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from accel.optim import FusedAdamW, FusedSGD
from tests.convert.support import Lambda
from tests.optim.support import USUAL, in_floats, params_of, stepped_early, torchs
from tests.support import ROOT, kernels_run

from .test_optimizers import whole

# On two ranks: even rows of whole blocks, uneven ones, a shard that is empty, and a small tensor.
IN_BLOCKS = [(64, 64), (67, 96), (1, 4128), (9,)]
# Shards that end inside a block.
RAGGED = [(67, 67), (4099,), (1, 4099), (6, 33, 5, 5)]


def model_of(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    weights = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)
    return Lambda(lambda m, x: sum((weight.float() * x).sin().sum() for weight in m.weights), weights=weights)


def sharded(model, mesh_shape=None, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh_shape = mesh_shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("copies", "parts")[-len(mesh_shape) :])
    return fully_shard(model, mesh=mesh, **options)


def train(model, optimizer, steps=3):
    for step in range(steps):
        model(torch.tensor(1.0 + step % 3)).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model):
    return [whole(param.detach()).float() for param in model.parameters()]


def moments_of(optimizer):
    state = in_floats(optimizer).state
    return [{key: whole(each) for key, each in sorted(state[param].items())} for param in params_of(optimizer)]


def assert_near(found, expected, start):
    for one, other, first in zip(found, expected, start, strict=True):
        assert (one - other).norm() <= 0.03 * (other - first).norm()


def follows_one_process(rank, size, kind, mesh_shape, dim):
    from torch.distributed.tensor import Shard

    shapes = [(64, 128), (64, 96), (65, 70)] if dim else IN_BLOCKS + RAGGED
    model, reference = sharded(model_of(shapes), mesh_shape, shard_placement_fn=lambda _: Shard(dim)), model_of(shapes)
    start, optimizer = copy.deepcopy(weights_of(reference)), kind(model.parameters(), state_bits=8, **USUAL[kind])
    with kernels_run():
        train(model, optimizer)
    train(reference, torchs(kind, reference.parameters()))
    assert_near(weights_of(model), weights_of(reference), start)
    for param, state in optimizer.state.items():  # the whole tensor's size decides
        assert any(key.endswith("_codes") for key in state) == (param.numel() >= 4096)


@pytest.mark.parametrize(
    ("kind", "mesh_shape", "dim"), [(FusedAdamW, (2,), 0), (FusedSGD, (1, 2), 0), (FusedAdamW, (2,), 1)]
)
def test_shards_of_any_size_follow_one_process(two, kind, mesh_shape, dim):
    two.run(follows_one_process, kind, mesh_shape, dim)


def optimizer_of(model, bits=8):
    """torch's helper loads a full state dict only into groups that have all its keys."""
    return FusedAdamW([{"params": model.parameters(), "state_bits": bits}], master_weights=True, **USUAL[FusedAdamW])


def load(model, folder, **options):
    dcp.load(
        state := get_optimizer_state_dict(model, optimizer := optimizer_of(model)), checkpoint_id=folder, **options
    )
    set_optimizer_state_dict(model, optimizer, state)
    return optimizer


def resumes(rank, size, way, folder):
    model, other = (sharded(model_of(IN_BLOCKS + RAGGED, torch.bfloat16)) for _ in range(2))
    train(model, optimizer := optimizer_of(model))
    other.load_state_dict(model.state_dict())
    if way == "files":
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
        resumed = load(other, folder)
    elif way == "state_dict":
        (resumed := optimizer_of(other)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        options = StateDictOptions(**{way: True})
        state = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))
        set_optimizer_state_dict(other, resumed := optimizer_of(other), state, options=options)
    with kernels_run():
        train(model, optimizer), train(other, resumed)
    assert_close(weights_of(other), weights_of(model), rtol=0, atol=0)
    assert_close(moments_of(resumed), moments_of(optimizer), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["files", "state_dict", "full_state_dict", "flatten_optimizer_state_dict"])
def test_a_checkpoint_of_uneven_shards_resumes_to_the_bit(two, way, tmp_path):
    two.run(resumes, way, tmp_path)


def changes_width(rank, size, bits, way):
    model = (DistributedDataParallel if "DDP" in way else sharded)(model_of(IN_BLOCKS + RAGGED, torch.bfloat16))
    train(model, optimizer := optimizer_of(model, None if bits else 8))
    options = StateDictOptions(full_state_dict=way != "shards", broadcast_from_rank0="rank 0" in way)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    state = {} if rank and options.broadcast_from_rank0 else state
    set_optimizer_state_dict(model, other := optimizer_of(model, bits), state, options=options)
    assert ("exp_avg_codes" in next(iter(other.state.values()))) == bool(bits)
    for found, expected in zip(moments_of(other), moments_of(optimizer), strict=True):
        assert all((found[key] - each).norm() <= 0.03 * each.norm() for key, each in expected.items())
    with kernels_run():
        train(model, other)


@pytest.mark.parametrize("way", ["shards", "whole", "from rank 0", "DDP, from rank 0"])
@pytest.mark.parametrize("bits", [8, None])
def test_sharded_state_loads_into_the_other_width(two, bits, way):
    two.run(changes_width, bits, way)


def saves(rank, size, shapes, folder):
    train(model := sharded(model_of(shapes)), optimizer := optimizer_of(model))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    moments = moments_of(optimizer)
    state = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    if rank == 0:
        torch.save((moments, state), folder / "whole.pt")


def loads(rank, size, shapes, folder):
    model = sharded(model_of(shapes)) if size > 1 else model_of(shapes)
    moments, state = torch.load(folder / "whole.pt")
    if shapes == IN_BLOCKS:
        assert_close(moments_of(load(model, folder)), moments, rtol=0, atol=0)
        return
    with pytest.raises(dcp.CheckpointException, match=r"(?s)Size mismatch.*scales_by_rank"):
        load(model, folder)
    with pytest.raises(ValueError, match="other ranks than it was saved on"):
        set_optimizer_state_dict(model, optimizer_of(model), state, options=StateDictOptions(full_state_dict=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("shapes", [IN_BLOCKS, RAGGED], ids=["in blocks", "ragged"])
def test_on_other_ranks_it_loads_or_says_why_not(two, three, shapes, tmp_path):
    two.run(saves, shapes, tmp_path)
    three.run(loads, shapes, tmp_path)
    loads(0, 1, shapes, tmp_path)


def refuses_other_layouts(rank, size):
    from torch.distributed.tensor import Replicate

    plain = model_of([(8, 32, 5, 5)]).to(memory_format=torch.channels_last)
    train(plain, source := optimizer_of(plain))
    train(model := sharded(model_of([(8, 32, 5, 5)])), optimizer := optimizer_of(model))
    with pytest.raises(ValueError, match="not contiguous"):
        optimizer.load_state_dict(source.state_dict())
    (state,) = optimizer.state.values()
    state["exp_avg_codes"] = state["exp_avg_codes"].redistribute(placements=[Replicate()])
    with pytest.raises(RuntimeError, match="not sharded as"):
        train(model, optimizer)


def test_blocks_that_do_not_match_the_shards_raise(two):
    two.run(refuses_other_layouts)


def under_fsdp1(rank, size):
    from torch.distributed.fsdp import FullyShardedDataParallel

    warnings.simplefilter("ignore", FutureWarning)
    model = FullyShardedDataParallel(model_of(RAGGED), device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match="FSDP1 could not save"):
        train(model, optimizer_of(model))


def test_fsdp1_is_refused_at_the_first_step_rather_than_at_a_checkpoint(two):
    two.run(under_fsdp1)


def replicas(rank, size):
    model = DistributedDataParallel(model_of(RAGGED, torch.bfloat16))
    optimizer, start = optimizer_of(model), weights_of(model)
    torch.manual_seed(rank)
    for _ in range(5):
        model(torch.rand(())).backward()
        with kernels_run():
            optimizer.step()
        optimizer.zero_grad()
    dist.all_gather_object(found := [None] * size, (weights_of(model), optimizer.state_dict()["state"]))
    assert_close(*found, rtol=0, atol=0)
    assert not torch.equal(start[0], found[0][0][0])


def test_ddps_replicas_stay_equal_to_the_bit(two):
    two.run(replicas)


def logs_the_norm(rank, size):
    warnings.filterwarnings("error", "step_in_backward")
    reference = nn.Sequential(*(nn.Linear(67, 67) for _ in range(6)))
    model, x = copy.deepcopy(reference), torch.randn(4, 67)
    for layer in model[1:]:  # the first stays whole, so that there are two kinds of sum
        sharded(layer)
    optimizer = FusedAdamW(model.parameters(), state_bits=8, max_grad_norm=torch.inf)
    reference(x).square().sum().backward()
    with stepped_early(optimizer) as stepped, optimizer.step_in_backward():
        model(x).square().sum().backward()
    assert len(stepped) >= 8
    assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(reference.parameters(), torch.inf))


def test_the_norm_is_global_while_backward_frees_the_gradients(two):
    two.run(logs_the_norm)


def opens_format_6(rank, size):
    optimizer = optimizer_of(model := sharded(model_of([(67, 64), (4099,)])))
    means = [torch.empty(param.shape) for param in model.parameters()]
    state = {"optimizer": get_optimizer_state_dict(model, optimizer), "means": means}
    dcp.load(state, checkpoint_id=ROOT / "tests/stored/distributed_6")
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    assert_close([each["exp_avg"] for each in moments_of(optimizer)], means, rtol=0, atol=0)
    assert all(each.any() for each in means)


def test_the_stored_checkpoint_of_uneven_shards_still_opens(two):
    two.run(opens_format_6)
