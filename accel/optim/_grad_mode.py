"""Ctrl-C can arrive as `torch.no_grad()` ends, which then leaves gradients off for good."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._host import interrupts

Result = TypeVar("Result")


def with_gradients(are_on: bool, function: Callable[..., Result], *args: object) -> Result:
    def call() -> Result:
        _torch.set_grad_enabled(are_on)
        return function(*args)

    if is_dynamo_compiling():
        with torch.set_grad_enabled(are_on):
            return function(*args)
    return interrupts.call_then(functools.partial(_torch.set_grad_enabled, torch.is_grad_enabled()), call)
