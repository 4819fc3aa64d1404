"""`defer_logits` under DDP and FSDP2, against plain torch in one process."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accel
from accel._convert.logits.tensor import DeferredLogits
from accel._ops.losses import tiled
from tests.support import kernels_run

BATCH, LENGTH, WIDTH, VOCABULARY = 2, 13, 8, 8209
TO_ROUNDING = {"rtol": 1e-9, "atol": 1e-12}

either_loss = pytest.mark.parametrize("loss_inside", [True, False], ids=["loss_inside", "loss_outside"])


def next_token_loss(logits, tokens):
    return TF.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class LanguageModel(nn.Module):
    def __init__(self, loss_inside, tied=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.block = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.loss_inside = loss_inside
        if tied:
            self.head.weight = self.embedding.weight
        self.double()

    def forward(self, tokens):
        logits = self.head(self.block(self.embedding(tokens)))
        return {"logits": logits, "loss": next_token_loss(logits, tokens)} if self.loss_inside else {"logits": logits}


def backward_from(model, tokens):
    """Returns the loss and the logits."""
    output = model(tokens)
    loss = output["loss"] if "loss" in output else next_token_loss(output["logits"], tokens)
    loss.backward()
    return loss.detach(), output["logits"]


@contextlib.contextmanager
def in_pieces():
    with kernels_run(), mock.patch.object(tiled, "materialize", wraps=tiled.materialize) as materialize:
        yield
    assert not materialize.called, "the logits or their gradient were computed whole"


def gathered(tensors):
    return [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]


def follows_one_process(rank, size, model, reference):
    """The logits are not read in the first step; then after backward; and then after the optimizer's step."""
    optimizer, plain = (torch.optim.SGD(each.parameters(), lr=0.5, momentum=0.9) for each in (model, reference))
    for read_after in (None, "backward", "step"):
        tokens = torch.randint(VOCABULARY, (size, BATCH, LENGTH))
        expected = backward_from(reference, tokens.flatten(0, 1))[1].detach().chunk(size)[rank]
        with in_pieces():
            loss, logits = backward_from(model, tokens[rank])
        assert isinstance(logits, DeferredLogits)
        assert_close(loss, next_token_loss(expected, tokens[rank]), **TO_ROUNDING)
        gradients = [gathered(parameter.grad for parameter in each.parameters()) for each in (model, reference)]
        assert_close(*gradients, **TO_ROUNDING)
        if read_after == "backward":
            assert_close(logits, expected, **TO_ROUNDING)
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
        if read_after == "step":
            assert_close(logits, expected, **TO_ROUNDING)
    assert_close(gathered(model.parameters()), list(reference.parameters()), **TO_ROUNDING)


def under_ddp(rank, size, loss_inside, tied, options):
    reference = LanguageModel(loss_inside, tied)
    if options.get("find_unused_parameters"):
        reference.unused = nn.Linear(WIDTH, WIDTH).double()
    model = accel.convert(copy.deepcopy(reference), defer_logits=True)
    follows_one_process(rank, size, DistributedDataParallel(model, **options), reference)


@either_loss
@pytest.mark.parametrize(
    ("option", "tied"),
    [(None, False), ("gradient_as_bucket_view", True), ("find_unused_parameters", True), ("static_graph", False)],
)
def test_under_ddp(two, option, tied, loss_inside):
    two.run(under_ddp, loss_inside, tied, {option: True} if option else {})


UNITS = {
    "root": lambda model: [model],
    "block": lambda model: [model.block, model],
    "head": lambda model: [model.block, model.head, model],
    "embedding_and_head": lambda model: [model.block, [model.embedding, model.head], model],
}


def under_fsdp(rank, size, loss_inside, tied, units, reshard):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    reference = LanguageModel(loss_inside, tied)
    model, mesh = copy.deepcopy(reference), init_device_mesh("cpu", (size,))
    for unit in UNITS[units](model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
    follows_one_process(rank, size, accel.convert(model, defer_logits=True), reference)


@either_loss
@pytest.mark.parametrize("reshard", [pytest.param(False, marks=pytest.mark.slow), True], ids=["kept", "resharded"])
@pytest.mark.parametrize(
    ("units", "tied"), [("root", False), ("head", False), ("root", True), ("block", True), ("embedding_and_head", True)]
)
def test_under_fsdp(two, units, tied, reshard, loss_inside):
    two.run(under_fsdp, loss_inside, tied, units, reshard)
