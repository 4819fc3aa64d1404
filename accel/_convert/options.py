"""The options of `convert`: what users may write, and how a module or a converted function keeps them."""

import numbers
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

# Pickles hold these names, so they must never change. A module has only the options that differ from their default,
# as builtin values, and no attribute if none does.
_ATTRIBUTE = "_accel_options"
_SHARE, _SIZE, _DEFER = "budget_share", "budget_bytes", "defer_logits"
Options = dict[str, float | int]

_PREFIXES = "kmgt"
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE_TEXT = re.compile(r"(?P<number>[0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*(?P<unit>[a-zA-Z]*)")
_MOST_BYTES = 2**63 - 1


class Limit(NamedTuple):
    """A budget. Exactly one field is set."""

    share: float | None  # of the activation memory that plain torch would use
    size: int | None  # in bytes


def _refusal(budget: object, cause: str, name: str = "budget") -> str:
    share = "a number from 0 to 1, such as 0.25, or " * (name == "budget")
    return f'{name} must be {share}a size, such as "6GiB" or "500 MB", not {budget!r}: {cause}'


def bytes_in(text: str, name: str = "budget") -> int:
    """`name` is that of the argument."""

    def refusal(cause: str) -> ValueError:
        return ValueError(_refusal(text, cause, name))

    if "," in text:  # "1,500 MB" means two things, a thousand times apart
        raise refusal("a comma is ambiguous, so write a decimal point and no thousands separator")
    match = _SIZE_TEXT.fullmatch(text.strip())
    if match is None:
        raise refusal("a size is an unsigned decimal number and a unit")
    unit = match["unit"].lower()
    if not unit:
        raise refusal("a size needs a unit" + ", and a share is a number rather than a string" * (name == "budget"))
    if unit in _PREFIXES and len(unit) == 1:  # powers of 1024 to Docker and Slurm, and of 1000 to Kubernetes
        prefix = unit.upper()
        raise refusal(f"the unit is ambiguous, so write {prefix}B for powers of 1000 or {prefix}iB for powers of 1024")
    if unit not in _UNITS:
        raise refusal("the units are B, KB, MB, GB, TB, KiB, MiB, GiB and TiB")
    size = int(Fraction(match["number"]) * _UNITS[unit])  # as floats, 4.1 * 10**6 is below 4,100,000
    if size > _MOST_BYTES:
        raise refusal("that many bytes do not fit in 64 bits")
    return size


def checked(*, budget: object, defer_logits: object) -> Options:
    """The arguments of `convert`, as a module keeps them."""
    if not isinstance(defer_logits, (bool, np.bool_)):
        raise TypeError(f"defer_logits must be True or False, not {defer_logits!r}")
    return _checked_budget(budget) | ({_DEFER: True} if defer_logits else {})


def _checked_budget(budget: object) -> Options:
    if budget is None:
        return {}
    if isinstance(budget, str):
        return {_SIZE: bytes_in(budget)}
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(_refusal(budget, f"its type is {type(budget).__name__}"))
    if budget < 0 or not budget <= 1:
        raise ValueError(_refusal(budget, "a number is a share of plain torch's activation memory"))
    return {_SHARE: float(budget)}


def store(module: object, options: Options) -> None:
    """Replaces the module's options.

    Straight in its `__dict__`: a wrapper, such as that of `torch.compile`, passes attributes on to what it wraps.
    """
    if options:
        vars(module)[_ATTRIBUTE] = options
    else:
        vars(module).pop(_ATTRIBUTE, None)


def of(module: object) -> Options | None:
    """The parts of a model share one dict, in copies and pickles too."""
    return module.__dict__.get(_ATTRIBUTE)


def defers_logits(module: object) -> bool:
    return _DEFER in module.__dict__.get(_ATTRIBUTE, ())


def has_budget(module: object) -> bool:
    chosen = module.__dict__.get(_ATTRIBUTE, ())
    return _SHARE in chosen or _SIZE in chosen


def limit_of(module: object) -> Limit | None:
    """The budget that the module was converted with."""
    options = of(module) or {}
    share, size = options.get(_SHARE), options.get(_SIZE)
    return None if share is None and size is None else Limit(share, None if size is None else int(size))


def as_arguments(module: object) -> dict[str, Any]:
    """Those of `convert` that give the same options."""
    limit = limit_of(module)
    budget = None if limit is None else limit.share if limit.size is None else f"{limit.size} B"
    return {"budget": budget, "defer_logits": defers_logits(module)}
