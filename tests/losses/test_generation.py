"""With `defer_logits`, accel stays out of the small calls of generation, and still defers an evaluation."""

import pytest
import torch
from torch import nn

import accel
from accel import _torch
from accel._convert.logits.tensor import DeferredLogits

from ..convert.support import Lambda
from ..support import kernels_run
from .support import CLASSES


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, 64), nn.Linear(64, CLASSES)
        self.watched, self.hook = [], lambda: None
        self.probe = Lambda(lambda _, x: self.watched.append(bool(_torch.function_modes())) or x)

    def forward(self, tokens, mask=None, logits_to_keep=0):
        self.hook()
        return self.head(self.probe(self.embed(tokens))[:, -logits_to_keep:])


@pytest.fixture
def model():
    with torch.no_grad():
        yield accel.convert(Decoder(), defer_logits=True)


def tokens(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def test_only_the_first_step_is_watched(model):
    for length in range(5, 15):
        assert type(model(tokens(2, 1), mask=tokens(2, length))) is torch.Tensor
    assert model.watched == [True] + [False] * 9


def test_so_it_is_without_a_cache(model):
    for length in range(20, 90, 10):
        model(tokens(2, length), logits_to_keep=1)
    assert model.watched == [True] + [False] * 6


@pytest.mark.parametrize(
    "generate",
    [lambda m: m(tokens(1, 1)), lambda m: m(tokens(1, 64), logits_to_keep=1)],
    ids=["few_tokens", "last_only"],
)
def test_an_evaluation_between_them_is_deferred(model, generate):
    for _ in range(2):
        generate(model), generate(model)
        assert type(model(tokens(1, 64))) is type(model(tokens(1, 64), logits_to_keep=0)) is DeferredLogits
    assert model.watched == [True, False, True, True, False, False, True, True]


def test_so_is_a_call_that_keeps_more_positions(model):
    model(tokens(1, 100), logits_to_keep=1)
    assert type(model(tokens(1, 100), logits_to_keep=64)) is DeferredLogits


def test_a_call_whose_tensors_are_out_of_sight_is_always_watched():
    class Batch:
        tokens = tokens(1, 1)

    decoder = Decoder()
    model = accel.convert(Lambda(lambda _, batch: decoder(batch.tokens)), defer_logits=True)
    with torch.no_grad():
        model(Batch())
        Batch.tokens = tokens(1, 64)
        assert type(model(Batch())) is DeferredLogits


def test_a_call_that_gives_integers_alone_is_always_watched():
    decoder, length = Decoder(), [1]
    model = accel.convert(Lambda(lambda _, count: decoder(tokens(count, length[-1]))), defer_logits=True)
    with torch.no_grad():
        model(1), length.append(64)
        assert type(model(1)) is DeferredLogits


def test_a_part_that_runs_with_gradients_meanwhile_is_converted(model):
    model.part = accel.convert(nn.ReLU())
    model(tokens(1, 1))
    model.hook = torch.enable_grad()(lambda: model.part(torch.randn(256, 1024, requires_grad=True)))
    with kernels_run():
        model(tokens(1, 1))
    assert model.watched == [True, False]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_step_that_fails_leaves_nothing_behind(model, error):
    def fail():
        raise error

    part = accel.convert(nn.Sequential(model.head), defer_logits=True)
    model(tokens(1, 1))
    model.hook = fail
    with pytest.raises(error) as _kept:
        model(tokens(1, 1))
    assert type(part(torch.ones(64, 64))) is DeferredLogits
