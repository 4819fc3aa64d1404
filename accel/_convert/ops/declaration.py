"""All that `convert` knows of an op."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._core.calls import Effect, SignRule
from ..._core.graph import Sign
from ..._core.replay import Expression
from ..._runtime import autocast, broadcast, gate
from .settings import Settings

Term = Expression | broadcast.Input  # what a rule reads
# True, False, or a test of the call's arguments.
Trait = bool | Callable[..., bool]


@dataclasses.dataclass(frozen=True, slots=True)
class Declaration:
    """Its functions take the arguments of torch's call. They are passed over if one lacks a keyword of the call."""

    # Names, between spaces. Each stands for all that have it among `torch`, `Tensor`, `F` and `special`; one of those
    # as a prefix picks it alone.
    name: str
    effect: Effect | None = None  # by default WRITES for the name of an in-place op, and else READS
    updates_others: bool = False  # it may write to later arguments, such as running statistics, with no new version

    # What its nodes save.
    saves: bool = True  # False only spares the hooks
    saves_factors: bool = False  # each of two only if the other needs a gradient; True only spares the hooks
    saves_only_inputs: bool = False  # or views or copies of them; True only spares a `detach`
    smooth: Trait = False  # its result and its gradients move by a rounding error if what it reads or saves does
    # It is not smooth, but compares no two tensors and has no pole, so a heavy op's replay may feed it.
    continuous: Trait = False
    # Such a replay may feed it too, if its node gets all that it saved from one run. Any other gets forward's bits.
    from_one_run: bool = False
    reads_only_shape: Trait = False  # of the tensors that it saves and that need a gradient
    saves_result: bool = False  # of a masked op: torch keeps its result, not its input
    saves_copy: bool = False  # in place, torch keeps a clone of its input
    keeps_input_instead: bool = False  # its route saves that first, where torch keeps what no later write reaches
    autocast: Callable[[Tensor], torch.dtype | None] | None = None  # what autocast casts an argument to

    # Another way to make the call. Each returns None to leave it to torch.
    route: Callable[..., object] | None = None  # by one of accel's ops
    composite: Callable[..., Callable[[], object] | None] | None = None  # gives a function whose calls are recorded

    # How to get its result back.
    repeats: bool = False  # it is pure and cheap, and gives the same bits each time
    work: float = 0  # its arithmetic, counted in passes over its result
    copies: bool = False  # the result is its first argument, in another dtype or layout
    moves: bool = False  # the result has only values of its first argument, if that is a tensor, and zeros
    formula: Callable[..., Expression | None] | None = None  # takes the Op first; an input may be one too
    # For a formula that reads the statistics which torch's node saves: compares it with a first call's result.
    formula_holds: Callable[..., bool] | None = None

    # For a budget.
    pure: Trait = True  # it changes nothing but the values of its first argument, so it may run again
    products: Callable[..., float] | None = None  # for each element of its result, which is then not cheap
    varies: Trait = False  # its bits may change from one run to the next, as with atomics
    draws: Trait = False  # it may draw random numbers from torch's generators
    reads_no_values: bool = False  # of its tensors, but only their shape, dtype and device
    settings: Settings | None = None  # that pick its kernel
    workspace: float = 0  # what it takes while it runs, as a multiple of its arguments and result
    flattens_batches: bool = False  # it copies a factor whose batch dims cannot be viewed as one
    # What torch's node keeps where the route's does not: tensors, or counts of bytes. It takes the result first.
    torch_keeps: Callable[..., Iterable[object]] | None = None
    # See `footprints.py`, which sets these by name for most ops.
    temporaries: int = 0  # of its backward
    footprint: Callable[..., float] | None = None  # the bytes that it is about to allocate
    dry_run: Callable[..., float] | None = None  # the same, at more cost; it takes the function and its arguments

    # A pole needs the very bits of its operand, unless that is known to be positive. `signs.py` sets these by name.
    pole_in: int | None = None  # the position of that operand
    sign: Sign | Callable[..., Sign] | None = None  # of its result, whatever the tensors hold
    sign_rule: SignRule = SignRule.NO_RULE

    # Set by the table: the keywords that all its functions know, and the declaration for a call with any other.
    keywords: frozenset[str] | None = None
    otherwise: "Declaration | None" = None

    def but(self, name: str, **changes: Any) -> "Declaration":
        return dataclasses.replace(self, name=name, **changes)


def to_half(tensor: Tensor) -> torch.dtype | None:
    dtype = _torch.autocast_dtype(tensor.device)
    return dtype if gate.serves(tensor) and tensor.dtype not in (dtype, torch.float64) else None


def to_float_like(sample: autocast.Sample) -> Callable[[Tensor], torch.dtype | None]:
    """For an op that autocast may run in float32. `sample` calls it."""
    return lambda tensor: torch.float32 if autocast.widens(sample, tensor) else None
