"""Which chains of rules get a kernel of their own. Any other runs rule by rule, to the same result.

`relu(bn(x) + skip)` is one kernel, which reads `x` and `skip` and writes the result; a batch, group or instance norm
enters it as a scale and a shift for each channel. A kernel rounds after each op to that op's dtype, and never joins
float64 ops with narrower ones. On a GPU it agrees with the separate rules only to rounding.

Ops that have no rule, such as GELU and padding, are torch's own calls again. Under a budget, the kernels run between
those, with the masks from forward.
"""

import collections
import functools
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._lanes.values import Number, Rule, rounded
from .._runtime import broadcast

_MOST_FREE_CHAINS = 256
# A compilation takes about 0.25 s, in which a CPU moves this much. A launch counts as 100 kB.
_COMPILING_BYTES = 2_500_000_000
_LAUNCH_BYTES = 100_000
_MOST_COUNTED = 4096


class Chain(NamedTuple):
    """What a kernel is compiled from."""

    rule: Rule
    dtype: torch.dtype
    inputs: tuple["Chain | int", ...]  # a number is a position among the kernel's operands


class Fuser:
    """Serves one model, and keeps compiling finite even if its paths never repeat.

    Most models repeat their first backward for ever, or under a budget their second, so the chains of those are
    compiled at once. A chain that turns up later is compiled once running it apart has cost as much as that would.
    """

    compiled: ClassVar[set[object]] = set()
    _wasted: ClassVar[collections.Counter[object]] = collections.Counter()  # bytes moved for want of a kernel

    def __init__(self, free_backwards: int = 1) -> None:
        self._free_backwards = free_backwards
        self._first_backwards: set[int] = set()

    def is_worth_compiling(self, chain: Chain, nbytes: int) -> bool:
        backward = _torch.current_backward()
        if backward >= 0 and len(self._first_backwards) < self._free_backwards:
            self._first_backwards.add(backward)
        if len(self._wasted) > _MOST_COUNTED:
            self._wasted.clear()
        inner_rules = _inner_rules(chain)
        self._wasted[chain] += inner_rules * (2 * nbytes + _LAUNCH_BYTES)
        is_free = backward in self._first_backwards and len(self.compiled) < _MOST_FREE_CHAINS
        if is_free or not inner_rules or self._wasted[chain] >= _COMPILING_BYTES:
            self.compiled.add(chain)
        return chain in self.compiled

    @staticmethod
    def launch_for(chain: Chain, result: Tensor, operands: list[broadcast.Input]) -> broadcast.Launch:
        return broadcast.launch_for(_as_rule(chain), [result], operands)


def _inner_rules(chain: Chain) -> int:
    return sum(1 + _inner_rules(each) for each in chain.inputs if isinstance(each, Chain))


def _evaluate(chain: Chain, operands: tuple[Number, ...]) -> Number:
    def input_of(source: Chain | int) -> Number:
        """Each result is rounded as it was when forward stored it."""
        return operands[source] if isinstance(source, int) else rounded(_evaluate(source, operands), source.dtype)

    value = chain.rule(*map(input_of, chain.inputs))
    return value[0] if isinstance(value, tuple) else value  # a masked rule gives its bits too


@functools.cache
def _as_rule(chain: Chain) -> Rule:
    return lambda *operands: _evaluate(chain, operands)
