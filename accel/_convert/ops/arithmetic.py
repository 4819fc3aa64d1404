"""Elementwise and local ops. One needs a declaration only to be fused, or to take inputs that are right to rounding."""

from typing import Any

from torch import Tensor

from ..._core.graph import Op
from ..._core.replay import Expression
from ..._lanes.values import Rule
from ..._rules import arithmetic, smooth
from ..._rules import masked as masked_rules
from ..._runtime import edge_cases
from ..._runtime.scalars import narrowed
from .declaration import Declaration, Term, to_float_like

_TENSORS = Expression, Tensor


def _scaled_sum(op: Op, input: Term, other: Term, alpha: Any, sign: int) -> Expression | None:
    if isinstance(alpha, _TENSORS):
        return None
    if op.result.dtype.itemsize == 2 and edge_cases.of(op.result.device).sums_round:
        other = other if isinstance(other, _TENSORS) else narrowed(float(other), op.result.dtype)  # type: ignore[arg-type]
        alpha = narrowed(float(alpha), op.result.dtype)
    return Expression(arithmetic.scaled_sum, (input, other, sign * float(alpha)), op.result)


def _sum(op: Op, input: Term, other: Term, *deprecated: Term, alpha: Term = 1) -> Expression | None:
    return None if deprecated else _scaled_sum(op, input, other, alpha, sign=1)


def _difference(op: Op, input: Term, other: Term, *deprecated: Term, alpha: Term = 1) -> Expression | None:
    return None if deprecated else _scaled_sum(op, input, other, alpha, sign=-1)


def _product(op: Op, input: Term, other: Term) -> Expression:
    return Expression(arithmetic.product, (input, other), op.result)


def _quotient(op: Op, input: Term, other: Term, *, rounding_mode: str | None = None) -> Expression | None:
    return None if rounding_mode else Expression(arithmetic.quotient, (input, other), op.result)


def _divides_by_a_number(input: object, other: object, *, rounding_mode: str | None = None) -> bool:
    """A quotient is steep in a divisor near 0, where rounding may land."""
    return rounding_mode is None and not isinstance(other, Tensor)


def _divides_by_statistics(input: object, other: object, *, rounding_mode: str | None = None) -> bool:
    """A divisor that is broadcast is a sum, a norm or a scale, and stays clear of 0."""
    are_tensors = isinstance(input, Tensor) and isinstance(other, Tensor)
    return rounding_mode is None and are_tensors and other.numel() < input.numel()  # type: ignore[attr-defined]


def _is_euclidean(input: object, p: object = 2, *_: object, ord: object = 2, **__: object) -> bool:
    """The largest norm compares each element with the result, and one below 1 has a pole."""
    return all(each is None or (isinstance(each, (int, float, str)) and each in (2, "fro")) for each in (p, ord))


def _is_whole_power(input: object, exponent: object) -> bool:
    """Any other power is steep or undefined around 0."""
    return type(exponent) in (int, float) and exponent in range(1, 100)


def _activation(name: str, rule: Rule, *, smooth: bool) -> Declaration:
    def formula(op: Op, input: Term, inplace: bool = False) -> Expression:
        return Expression(rule, (input,), op.result)

    return Declaration(name, smooth=smooth, continuous=True, saves_copy=True, repeats=True, work=1, formula=formula)


def _prelu(op: Op, input: Term, weight: Term) -> Expression | None:
    if op.autocast is not None or not isinstance(weight, Tensor):
        return None
    slopes = weight.reshape(-1, *[1] * (len(op.result.shape) - 2))
    return Expression(masked_rules.leaky_relu.forward, (input, slopes), op.result)


DECLARATIONS = [
    Declaration("add add_ __add__ __radd__ __iadd__", saves=False, smooth=True, repeats=True, formula=_sum),
    Declaration("sub sub_ subtract __sub__ __isub__", saves=False, smooth=True, repeats=True, formula=_difference),
    Declaration(
        "mul mul_ multiply __mul__ __rmul__ __imul__",
        saves_factors=True, smooth=True, saves_copy=True, repeats=True, formula=_product,
    ),
    Declaration(
        "div div_ divide true_divide __truediv__ __div__ __itruediv__ __idiv__",
        smooth=_divides_by_a_number, continuous=_divides_by_statistics, saves_copy=True, repeats=True,
        formula=_quotient,
    ),
    Declaration("pow __pow__", autocast=to_float_like(lambda x: x**2), smooth=_is_whole_power, repeats=True),
    Declaration("neg negative __neg__ __rsub__ sum mean", saves=False, smooth=True, repeats=True),
    Declaration("square", autocast=to_float_like(Tensor.square), smooth=True, repeats=True),
    Declaration("addcmul", smooth=True, repeats=True),
    Declaration("gelu mish glu tanh", smooth=True, saves_copy=True, repeats=True, work=1),
    _activation("silu", smooth.silu, smooth=True),
    _activation("hardswish", arithmetic.hardswish, smooth=False),  # its slope jumps, like those of ELU and softplus
    Declaration("prelu", continuous=True, repeats=True, formula=_prelu),
    # torch's nodes for these keep an input of which they read only the shape.
    Declaration("pad", smooth=True, reads_only_shape=True, repeats=True),
    Declaration(
        "interpolate avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
        smooth=True, reads_only_shape=True, repeats=True, work=2,
    ),
    # Aliases, operators and compositions, which torch leaves untagged.
    Declaration(
        """
        arccos arccosh arcsin arctan2 arctanh fix floor_divide gammaln psi __rtruediv__ __rpow__ __ipow__ __mod__
        __rmod__ __floordiv__ __rfloordiv__
        """,
        repeats=True, work=2,
    ),
    Declaration(
        "arcsinh arctan expit ndtr logsigmoid softsign tanhshrink softmax softmin log_softmax _safe_softmax",
        continuous=True, repeats=True, work=2,
    ),
    Declaration("normalize", continuous=_is_euclidean, from_one_run=True, repeats=True, work=2),
    Declaration("norm linalg.vector_norm", continuous=_is_euclidean, from_one_run=True, repeats=True, work=1),
    Declaration("linalg.norm", continuous=_is_euclidean, from_one_run=True, work=8),  # of a matrix it may be an SVD
]  # fmt: skip
