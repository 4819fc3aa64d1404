"""What the tests of losses share."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert.logits.tensor import DeferredLogits
from accel._ops.losses import lazy, tile_sizes, tiled

from ..convert.support import Lambda

CLASSES, FEATURES, BATCH = 8200, 8, (3, 7)  # just enough for a head, and no multiple of a tile
LOGITS = torch.Size((*BATCH, CLASSES))


@contextlib.contextmanager
def materializes(times):
    """Fails unless just so many deferred tensors are materialized in the block. A few classes do not count."""
    calls, materialize = [], tiled.materialize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "materialize", lambda matrix: calls.append(matrix.width) or materialize(matrix))
        yield
    assert sum(width > 16 for width in calls) == times


@contextlib.contextmanager
def low_blocks():
    """So that the 21 rows of these tests are cut into blocks, as a real batch's are."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_ON_HOST", "_ON_GPU"):
            patch.setattr(tile_sizes, name, getattr(tile_sizes, name)._replace(lowest_block=4))
        patch.setattr(tile_sizes, "MANY_TILES", 16)  # for speed
        yield


def ramp(*shape):
    return torch.linspace(0.5, 1.5, torch.Size(shape).numel(), dtype=torch.float64).view(shape)


def index():
    return labels().clamp(min=0).unsqueeze(-1)


def language_model(after_head=lambda m, logits: logits, dtype=torch.float64, classes=CLASSES, **layers):
    def forward(m, x):
        return after_head(m, m.head(m.body(x).tanh()))

    body, head = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, classes)
    nn.init.normal_(head.weight)
    return Lambda(forward, body=body, head=head, **layers).to(dtype)


def deferring(model, **options):
    return accel.convert(copy.deepcopy(model), defer_logits=True, **options)


def hidden(dtype=torch.float64, batch=BATCH):
    return torch.randn(*batch, FEATURES, dtype=dtype)


def labels(batch=BATCH, classes=CLASSES):
    """Every fifth is ignored."""
    count = torch.Size(batch).numel()
    return torch.where(torch.arange(count) % 5 == 1, -100, torch.arange(count) * 2741 % classes).view(batch)


def flat_loss(logits, **settings):
    target = labels(logits.shape[:-1], logits.shape[-1]).flatten()
    return nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), target, **settings)


def gradients_of(model):
    return {name: param.grad for name, param in model.named_parameters()}


def both_logits(dtype=torch.float64):
    """A converted model and its deferred logits; and what torch gives."""
    model, x = language_model(dtype=dtype), hidden(dtype)
    converted = deferring(model)
    logits = converted(x)
    assert type(logits) is DeferredLogits
    return converted, logits, model(x)


def assert_use_follows(use, model=None, whole=0, dtype=torch.float64, converted=None, **tolerance):
    """`use(output, model)` gives torch's result and gradients, and materializes `whole` deferred tensors."""
    model, x = model or language_model(dtype=dtype), hidden(dtype)

    def outcome(subject):
        torch.manual_seed(1)
        subject.zero_grad()
        result = use(subject(x), subject)
        if result.requires_grad:
            result.backward(torch.rand(result.shape, dtype=result.dtype) + 0.5)
        return result, gradients_of(subject)

    with materializes(whole), pytest.MonkeyPatch.context() as patch:
        made, make = [], lazy.LazyMatrix.__init__
        patch.setattr(lazy.LazyMatrix, "__init__", lambda *args, **kwargs: made.append(None) or make(*args, **kwargs))
        found = outcome(converted or deferring(model))
    assert made, "nothing was deferred"
    assert_close(found, outcome(model), **(tolerance or {"rtol": 1e-9, "atol": 1e-11}))
