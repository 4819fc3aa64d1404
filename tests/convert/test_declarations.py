"""The table of ops, and what is inferred for an op that is not in it."""

import pytest
import torch
import torch.nn.functional as TF
from torch import Tensor

from accel._convert import ops
from accel._convert.ops.declaration import Declaration
from accel._convert.ops.table import DeclarationTable
from accel._core.calls import Effect

from .support import assert_follows, image_model, images


def test_every_name_resolves_and_is_declared_once():
    assert ops.TABLE.mistakes == []


def test_a_misspelt_or_repeated_name_is_found():
    table = DeclarationTable([Declaration("relu rleu Tensor.conv2d"), Declaration("F.relu")])
    assert table.mistakes == ["torch has no rleu", "torch has no Tensor.conv2d", "F.relu is declared twice"]


@pytest.mark.parametrize("func", [torch.exp, Tensor.sigmoid_, torch.special.erf, TF.softplus, TF.elu, torch.logsumexp])
def test_pure_cheap_ops_repeat_without_a_declaration(func):
    assert func not in ops.TABLE.entries and ops.declaration_of(func).repeats


@pytest.mark.parametrize(
    "func",
    [
        torch.mm, TF.linear, torch.einsum, TF.conv2d, TF.scaled_dot_product_attention, torch.linalg.inv, torch.cdist,
        torch.fft.fft, torch.lstm, torch.sort, TF.rrelu, torch.rand_like, torch.bernoulli, TF.alpha_dropout,
        TF.gumbel_softmax, torch.empty_like, TF.embedding, torch.index_add, torch.cumsum,
    ],
)  # fmt: skip
def test_heavy_random_and_impure_ops_never_repeat(func):
    assert not ops.declaration_of(func).repeats


@pytest.mark.parametrize(
    "func", [Tensor.data.__get__, Tensor.numpy, Tensor.set_, torch.unsafe_split, len, torch.nn.init.normal_]
)
def test_anything_else_may_write_unseen(func):
    assert ops.declaration_of(func).effect == Effect.UNKNOWN


@pytest.mark.parametrize(
    "form",
    [
        lambda h: torch.mul(h, x2=h),
        lambda h: torch.add(h, other=h, alpha=2),
        lambda h: torch.add(h, 0.5, h),
        lambda h: torch.div(h, 0.3, rounding_mode="floor"),
        lambda h: torch.mul(h, 2, out=None),
        lambda h: torch.pow(h, exponent=2),
        lambda h: h.add(h, alpha=torch.tensor(2.0)),
        lambda h: h * True,
    ],
)
@pytest.mark.filterwarnings("ignore:This overload")
def test_every_way_to_write_a_call_is_rebuilt(form):
    assert_follows(image_model(lambda m, x: m.last(form(m.first(x).tanh()))), images(), most=0.55)


@pytest.mark.parametrize(
    "copy", [lambda h: h.mT.contiguous(), lambda h: h.mT.reshape(h.shape), lambda h: h.to(torch.float32).to(h.dtype)]
)
def test_a_call_that_often_has_nothing_to_copy_is_rebuilt_where_it_copies(copy):
    assert_follows(image_model(lambda m, x: m.last(copy(m.first(x).tanh()))), images(), most=0.55)
