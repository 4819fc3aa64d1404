"""Runs a chain of rules: as one kernel where compiling that pays, and else step by step, to the same result."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._host.places import Place
from .._lanes.values import Rule, Value, rounded
from .._runtime import broadcast
from .._runtime.bits import Bits

_MOST_FREE_CHAINS = 256
# A compilation takes about 0.25 s, in which a CPU moves this much. A launch counts as 100 kB.
_COMPILING_BYTES = 2_500_000_000
_LAUNCH_BYTES = 100_000
_MOST_COUNTED = 4096
_MOST_NUMBERS = 256  # addresses and strides in one launch, which has room for 381


class Step(NamedTuple):
    """A tensor that is yet to be computed: `rule(*terms)` for each element."""

    rule: Rule
    terms: Sequence["Term"]
    place: Place


Term = Step | Tensor | Bits | float | None


class _Chain(NamedTuple):
    """What a kernel is compiled from."""

    rule: Rule
    dtype: torch.dtype
    inputs: tuple["_Chain | int", ...]  # a number is a position among the kernel's operands


_compiled: set[_Chain] = set()
_wasted: collections.Counter[_Chain] = collections.Counter()  # the bytes that each has moved for want of a kernel


class Fuser:
    """Serves one model, and keeps compiling finite even if its paths never repeat.

    Most models repeat their first backward for ever, so its chains are compiled at once. A chain that turns up later
    is compiled when running its steps has cost as much as that would.
    """

    def __init__(self) -> None:
        self._first_backward = -1

    def run(self, step: Step) -> Tensor:
        operands: list[broadcast.Operand] = []
        chain = _chain_of(step, operands)
        fits = len(operands) * (len(step.place.shape) + 2) <= _MOST_NUMBERS
        if fits and (chain in _compiled or self._is_worth_compiling(chain, step)):
            return _launch(chain, operands, step.place.empty())
        return _step_by_step(step)

    def _is_worth_compiling(self, chain: _Chain, step: Step) -> bool:
        backward = _torch.current_backward()
        if self._first_backward < 0:
            self._first_backward = backward
        if len(_wasted) > _MOST_COUNTED:
            _wasted.clear()
        _wasted[chain] += _fused_steps(step) * (2 * step.place.nbytes + _LAUNCH_BYTES)
        is_free = 0 <= backward == self._first_backward and len(_compiled) < _MOST_FREE_CHAINS
        if is_free or not 0 < _wasted[chain] < _COMPILING_BYTES:
            _compiled.add(chain)
        return chain in _compiled


def _fused_steps(step: Step) -> int:
    return sum(1 + _fused_steps(term) for term in step.terms if type(term) is Step)


def _step_by_step(step: Step) -> Tensor:
    """Each step overwrites the one before, so that the peak stays that of the fused kernel."""
    terms, result = [], None
    for term in step.terms:
        if type(term) is Step:
            term = _step_by_step(term)
            result = term if term.dtype == step.place.dtype else result
        terms.append(term)
    operands: list[broadcast.Operand] = []
    chain = _chain_of(step._replace(terms=terms), operands)
    return _launch(chain, operands, step.place.empty() if result is None else result)


def _launch(chain: _Chain, operands: list[broadcast.Operand], result: Tensor) -> Tensor:
    broadcast.run(_as_rule(chain), [result], *operands)
    return result


def _chain_of(step: Step, operands: list[broadcast.Operand]) -> _Chain:
    """Also appends to `operands` what the kernel reads."""
    inputs: list[_Chain | int] = []
    for term in step.terms:
        if isinstance(term, Step):
            inputs.append(_chain_of(term, operands))
        else:
            inputs.append(len(operands))
            operands.append(term)
    return _Chain(step.rule, step.place.dtype, tuple(inputs))


def _evaluate(chain: _Chain, operands: tuple[Value, ...]) -> Value:
    def input_of(source: _Chain | int) -> Value:
        """A step is rounded as it was when forward stored it."""
        return operands[source] if isinstance(source, int) else rounded(_evaluate(source, operands), source.dtype)

    value = chain.rule(*map(input_of, chain.inputs))
    return value[0] if isinstance(value, tuple) else value  # a masked rule gives its bits too


@functools.cache
def _as_rule(chain: _Chain) -> Rule:
    return lambda *operands: _evaluate(chain, operands)
