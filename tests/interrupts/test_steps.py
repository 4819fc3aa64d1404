"""Ctrl-C at each point of a step where it can arrive: it raises, and the next step is torch's."""

import collections
import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close

import accel
from accel import _torch
from accel.optim import FusedAdamW

from ..convert.support import Lambda

PACKAGE = str(Path(accel.__file__).parent)
WITH_LASTING_STATE = {"scope", "_interception", "_locks", "_state"}


class Interrupt:
    """At the `visit`th time that `place` is passed. Python looks for a signal as a function starts, and after C."""

    def __init__(self, place=None, visit=0):
        self.chosen, self.visits, self.has_fired = (place, visit), collections.Counter(), False

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            self.visits[place := (frame.f_code, frame.f_lasti)] += 1
            if (place, self.visits[place]) == self.chosen:
                self.has_fired = True
                raise KeyboardInterrupt

    def run(self, function):
        try:
            sys.setprofile(self)
            function()
        finally:
            sys.setprofile(None)


def forward(m, x):
    for layer in m.layers:
        x = TF.dropout(layer(m.norm(x)).relu(), 0.25) + x
    return TF.cross_entropy(m.head(x), torch.arange(len(x)))


def ordinary(loss, optimizer):
    loss.backward()
    optimizer.step()


def in_backward(loss, optimizer):
    with optimizer.step_in_backward():
        loss.backward()


def switches():
    replaced = [each.get() for each in (_torch.ENGINE_CALL, *_torch.CLIPPING_CALLS)]
    hooks, is_off = _torch.top_saved_hooks(False), torch._C._is_torch_function_all_disabled()
    return replaced, hooks, is_off, torch.is_grad_enabled(), _torch.function_modes()


@pytest.mark.parametrize("stride", [47, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("options", "finish"),
    [({}, ordinary), ({"budget": 0, "defer_logits": True}, in_backward)],
    ids=["convert", "all_options"],
)
def test_the_next_step_works(options, finish, stride, monkeypatch):
    dropped = []  # Python raises nothing from a finalizer
    monkeypatch.setattr(sys, "unraisablehook", lambda event: dropped.append(event.exc_type))
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
    start = Lambda(forward, layers=layers, norm=nn.LayerNorm(64), head=nn.Linear(64, 1024)).double()
    x, usual = torch.randn(128, 64, dtype=torch.float64), switches()

    def step(model, optimizer, finish=finish):
        optimizer.zero_grad()
        torch.manual_seed(0)
        finish(model(x), optimizer)

    def interrupted(interrupt):
        model = accel.convert(copy.deepcopy(start), **options)
        model(x)
        optimizer = FusedAdamW(model.parameters())
        try:
            interrupt.run(lambda: step(model, optimizer))
        except KeyboardInterrupt as error:
            return model, optimizer, error  # a notebook holds it too
        return model, optimizer, None

    for _ in range(2):  # the first compiles
        interrupted(whole := Interrupt())
    assert len(whole.visits) > 200
    points = [(place, visit) for place, count in whole.visits.items() for visit in {1, count}]
    for number, (place, visit) in enumerate(points):
        if number % stride and Path(place[0].co_filename).stem not in WITH_LASTING_STATE:
            continue
        dropped.clear()
        model, optimizer, error = interrupted(interrupt := Interrupt(place, visit))
        where = f"{place[0].co_qualname} at {place[1]}, visit {visit}: "
        assert error is not None or dropped == [KeyboardInterrupt] * interrupt.has_fired, where
        reference = accel.revert(copy.deepcopy(model))
        torchs = torch.optim.AdamW(reference.parameters())
        torchs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(model, optimizer)
        assert switches() == usual, where
        step(reference, torchs, ordinary)
        assert_close(list(model.parameters()), list(reference.parameters()), msg=where.__add__)
