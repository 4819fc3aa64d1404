"""Which ops have a pole at 0, and which keep their results away from it."""

from typing import Any

from ..._core.calls import SignRule
from ..._core.graph import Sign


def _of_number(number: object) -> Sign:
    if not isinstance(number, (int, float)) or number < 0:
        return Sign.UNSIGNED
    return Sign.POSITIVE if number > 0 else Sign.NOT_NEGATIVE


def _of_clamp(input: object, min: object = None, max: object = None, **_: object) -> Sign:
    return _of_number(min) if max is None or _of_number(max) == Sign.POSITIVE else Sign.UNSIGNED


def _of_power(input: Any, exponent: object = None, **_: object) -> Sign:
    return Sign.NOT_NEGATIVE if type(exponent) in (int, float) and exponent in (2, 4) else Sign.UNSIGNED


_TRAITS: dict[str, dict[str, Any]] = {
    "exp exp2 sigmoid softplus softmax cosh": {"sign": Sign.POSITIVE},
    "square abs relu relu6 norm vector_norm var std zeros_like new_zeros": {"sign": Sign.NOT_NEGATIVE},
    "clamp clamp_min clip": {"sign": _of_clamp},
    "pow": {"sign": _of_power, "pole_in": 0},
    "to type_as float double half bfloat16 contiguous clone reshape flatten cat stack sum mean getitem index_select "
    "gather scatter_add index_add": {"sign_rule": SignRule.OF_OPERANDS},
    "sqrt rsqrt reciprocal": {"sign_rule": SignRule.OF_OPERANDS, "pole_in": 0},
    "log log2 log10 log1p rtruediv": {"pole_in": 0},
    "add radd iadd": {"sign_rule": SignRule.OF_SUM},
    "mul multiply rmul imul": {"sign_rule": SignRule.OF_PRODUCT},
    "div divide true_divide truediv itruediv": {"sign_rule": SignRule.OF_PRODUCT, "pole_in": 1},
}
_BY_NAME = {name: traits for names, traits in _TRAITS.items() for name in names.split()}


def traits_of(name: str) -> dict[str, Any]:
    """Fields for a Declaration. An operator and an op in place go by the plain name."""
    return _BY_NAME.get(name.strip("_"), {})
