"""The clamp family, and elementwise maxima and minima."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._rules import masked as rules
from ..._runtime import edge_cases, gate, watch
from ..._runtime.layout import Layout, common_dtype
from ..._runtime.scalars import plain
from . import function as masked

Bound = Tensor | float | None


class _Missing(NamedTuple):
    """A bound that was not given."""

    position: int  # among the operands
    value: float


_NO_LOW, _NO_HIGH = _Missing(position=1, value=-math.inf), _Missing(position=2, value=math.inf)


def _among_tensors(
    rule: rules.Masked, operands: tuple[Tensor, ...], inplace: bool = False, missing: _Missing | None = None
) -> Tensor | None:
    """None where torch has to serve the call."""
    if not (gate.serves_all(*operands) and gate.wants_grad(*operands)):
        return None
    dtype = common_dtype(*operands)
    given = [operand.to(dtype) for operand in operands]
    layout = Layout.of_result(dtype, *given)
    if inplace and layout.shape != operands[0].shape:
        return None
    overwrites = inplace and dtype == operands[0].dtype
    layout = Layout.like(given[0]) if overwrites else layout

    def completed(given: list[Tensor]) -> tuple[Tensor, ...]:
        """A missing bound comes only now, as it must have no say in the layout."""
        if missing is not None:
            given.insert(missing.position, given[0].new_full((), missing.value))
        return tuple(given)

    def planes_of(*again: Tensor) -> masked.Planes:
        first, *others = completed([each.to(dtype) for each in again])
        return masked.masks_of(first.expand(layout.shape), rule, tuple(others), layout)

    watch.note_mask([None if inplace else operands[0], *operands[1:]], planes_of)
    result = masked.apply(rule, completed(given), (), overwrites, layout)
    return operands[0].copy_(result) if inplace and not overwrites else result


def _clamp(input: Tensor, min: Any, max: Any, inplace: bool, twin: Callable[[], Tensor]) -> Tensor:
    if (min is None and max is None) or not gate.serves(input):
        return twin()
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        if not all(bound is None or isinstance(bound, Tensor) for bound in (min, max)):
            return twin()
        if not edge_cases.CLAMP_PASSES_AT_A_TENSOR:  # one bound is then a maximum or minimum, and two need more bits
            rule, bound = (rules.minimum, max) if min is None else (rules.maximum, min)
            result = _among_tensors(rule, (input, bound), inplace) if min is None or max is None else None
        elif not gate.wants_grad(min, max):
            given = [bound for bound in (min, max) if bound is not None]
            missing = _NO_LOW if min is None else _NO_HIGH if max is None else None
            result = _among_tensors(rules.clamp_to_fixed_tensors, (input, *given), inplace, missing)
        elif min is None:
            result = _among_tensors(rules.clamp_max_to_tensor, (input, max), inplace)
        elif max is None:
            result = _among_tensors(rules.clamp_min_to_tensor, (input, min), inplace)
        else:
            result = _among_tensors(rules.clamp_to_tensors, (input, min, max), inplace)
        return twin() if result is None else result
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    rule = rules.clamp if edge_cases.CLAMP_PASSES_AT_A_NUMBER else rules.strict_clamps[min is not None, max is not None]
    return masked.unary(rule, lambda *_: twin(), input, inplace, *bounds)


def clamp(
    input: Tensor, min: Bound = None, max: Bound = None, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Limits x to [min, max]. Keeps 1 bit per element, or 2 if a bound needs a gradient.

    torch 2.14 shares the gradient at a bound that is a tensor. There, one such bound keeps 2 bits, and a call with two
    goes to torch.
    """
    if out is not None:
        if inplace:
            raise ValueError("inplace=True and out cannot be given together")
        return torch.clamp(input, min, max, out=out)  # type: ignore[arg-type]
    twin: Callable[..., Tensor] = torch.clamp_ if inplace else torch.clamp
    return _clamp(input, min, max, inplace, lambda: twin(input, min, max))


def clamp_min(input: Tensor, min: Tensor | float, inplace: bool = False) -> Tensor:
    """`clamp` from below."""
    twin: Callable[..., Tensor] = torch.clamp_min_ if inplace else torch.clamp_min
    return _clamp(input, min, None, inplace, lambda: twin(input, min))


def clamp_max(input: Tensor, max: Tensor | float, inplace: bool = False) -> Tensor:
    """`clamp` from above."""
    twin: Callable[..., Tensor] = torch.clamp_max_ if inplace else torch.clamp_max
    return _clamp(input, None, max, inplace, lambda: twin(input, max))


def clip(
    input: Tensor, min: Bound = None, max: Bound = None, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Another name for `clamp`."""
    return clamp(input, min, max, inplace, out=out)


def clamp_(input: Tensor, min: Bound = None, max: Bound = None) -> Tensor:
    """`clamp` in place."""
    return clamp(input, min, max, inplace=True)


def clamp_min_(input: Tensor, min: Tensor | float) -> Tensor:
    """`clamp_min` in place."""
    return clamp_min(input, min, inplace=True)


def clamp_max_(input: Tensor, max: Tensor | float) -> Tensor:
    """`clamp_max` in place."""
    return clamp_max(input, max, inplace=True)


def clip_(input: Tensor, min: Bound = None, max: Bound = None) -> Tensor:
    """`clip` in place."""
    return clamp(input, min, max, inplace=True)


def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The larger of two tensors; a tie shares the gradient. Keeps 2 bits per element."""
    result = _among_tensors(rules.maximum, (input, other)) if out is None else None
    return torch.maximum(input, other, out=out) if result is None else result


def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The smaller of two tensors; a tie shares the gradient. Keeps 2 bits per element."""
    result = _among_tensors(rules.minimum, (input, other)) if out is None else None
    return torch.minimum(input, other, out=out) if result is None else result


def _extreme(
    reduce: Callable[..., Any], pairwise: Callable[[Tensor, Tensor], Tensor],
    bounded: Callable[[Tensor, float], Tensor], input: Tensor, args: tuple[object, ...], kwargs: dict[str, object],
) -> Any:  # fmt: skip
    if len(args) + len(kwargs) == 1:
        other = plain(args[0] if args else kwargs.get("other"))
        if isinstance(other, float):
            return bounded(input, other)
        if isinstance(other, Tensor) and (other.is_floating_point() or other.dim()):
            return pairwise(input, other)
    return reduce(input, *args, **kwargs)


def max(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every form of `torch.max`. With a tensor it is `maximum`, and with a float `clamp_min`.

    An int is a dim, and a reduction is torch's own.
    """
    return _extreme(torch.max, maximum, clamp_min, input, args, kwargs)


def min(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every form of `torch.min`. With a tensor it is `minimum`, and with a float `clamp_max`.

    An int is a dim, and a reduction is torch's own.
    """
    return _extreme(torch.min, minimum, clamp_max, input, args, kwargs)
