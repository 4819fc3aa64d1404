"""Where a trainer's default leaves an option nothing to do, accel says so once."""

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel

from .support import Lambda

pytestmark = pytest.mark.filterwarnings("error")


def language_model(use_head):
    return Lambda(lambda m, x: use_head(m.head, m.body(x)), body=nn.Linear(8, 8), head=nn.Linear(8, 8192))


def train(model, rows=32):
    for _ in range(3):
        model(torch.randn(rows, 8)).sum().backward()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        return torch.mm(h, weight.t(), out=h.new_empty(len(h), len(weight))).logsumexp(1)

    @staticmethod
    def backward(ctx, grad):
        return None, None


@pytest.mark.parametrize("converted", [lambda m: m, lambda m: m.forward], ids=["module", "method"])
def test_a_fused_loss_leaves_nothing_to_defer(converted):
    model = language_model(lambda head, h: Fused.apply(h, head.weight))
    with pytest.warns(UserWarning, match="defer_logits does nothing here: accel did not get to compute head") as caught:
        train(accel.convert(converted(model), defer_logits=True))
    assert len(caught) == 1


def test_a_function_is_warned_of_the_model_that_it_is_given():
    model = language_model(lambda head, h: Fused.apply(h, head.weight))
    with pytest.warns(UserWarning, match="did not get to compute head"):
        accel.convert(lambda model, x: model(x), defer_logits=True)(model, torch.randn(32, 8))


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(8), Lambda(lambda m, x: Fused.apply(x, m.fc.weight), fc=nn.Linear(8, 9))]
)
def test_a_model_without_a_head_is_not_warned_of_one(layer):
    train(accel.convert(layer, defer_logits=True))


def test_a_wide_layer_that_checkpointing_runs_again_is_not_warned_of():
    model = language_model(lambda head, h: TF.log_softmax(head(h), 1)[:, 0])
    block = nn.Sequential(nn.Linear(8, 8192), nn.Linear(8192, 8), nn.Linear(8, 8))
    model.body = Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=False, early_stop=False), block=block)
    train(accel.convert(model, defer_logits=True))


@pytest.mark.parametrize("rows", [2, 32])
def test_a_head_that_runs_is_not_warned_of(rows):
    train(accel.convert(language_model(lambda head, h: TF.log_softmax(head(h), 1)[:, 0]), defer_logits=True), rows)


def test_a_forward_that_raises_says_nothing_of_its_head():
    with pytest.raises(ZeroDivisionError):
        train(accel.convert(language_model(lambda head, h: 1 / 0), defer_logits=True))


def test_a_librarys_checkpointing_leaves_convert_nothing_to_save_there():
    def model_that_checkpoints(is_on=True):
        model = language_model(lambda head, h: head(h))
        model.body.gradient_checkpointing = is_on
        return model

    train(accel.convert(model_that_checkpoints(False)))
    train(accel.convert(model_that_checkpoints(), defer_logits=True))
    train(accel.convert(model_that_checkpoints(), budget=0))  # which goes by the calls that it cannot reach
    train(accel.convert(model_that_checkpoints()).eval())
    with pytest.warns(UserWarning, match="checkpoints its layers.*activation_checkpointing=False") as caught:
        train(accel.convert(model_that_checkpoints()))
    assert len(caught) == 1
