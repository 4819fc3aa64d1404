"""What the rules of all optimizers share. They run on a kernel's values and on tensors alike.

An optimizer's rule is `rule(options, settings, step, param, grad, **state)`. `options` choose its formula, and each
choice is compiled; `settings` is a named tuple of the numbers in it; `step` counts from 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .._lanes.values import Number, rounded, where

# The names of a parameter's tensors in a step, besides the rule's own state.
PARAM, GRAD, MASTER, COUNTER = "param", "grad", "master_weight", "step"
# In 8 bits: what stands for the master, and what follows the name of each of the rule's tensors. A distributed
# checkpoint that cannot load on this number of ranks says only the name, so that has to give the reason.
CORRECTION, CODES, SCALES = "master_correction", "_codes", "_scales_by_rank"


class Update(NamedTuple):
    """The new parameter is `start - rate * direction`. Left in parts, a sparse direction touches only its rows."""

    start: Number
    rate: Number
    direction: Number
    state: dict[str, Number]


StepRule = Callable[..., Update]


def precise(param: Number, master: Number, dtype: torch.dtype) -> Number:
    """The master weight of a parameter that is stored in `dtype`; or the parameter, if the user has changed it."""
    return where(rounded(master, dtype) == param, master, param)


class OverflowGuard(NamedTuple):
    """How a sum of squares is kept from overflowing. One above `largest` is taken again, of values times `shrink`.

    Such sums are added up apart from the others, as in Blue 1978, "A Portable Fortran Program to Find the Euclidean
    Norm of a Vector".
    """

    largest: float
    shrink: float


OVERFLOW_GUARDS = {torch.float32: OverflowGuard(2.0**80, 2.0**-88), torch.float64: OverflowGuard(2.0**900, 2.0**-560)}
