"""Python numbers as kernels take them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)}

T = TypeVar("T")


def plain(value: T) -> T:
    """A numpy number as Python's, which kernels take and whose arithmetic does not wrap. Anything else as it is."""
    found: Any = (
        int(value) if isinstance(value, np.integer) else float(value) if isinstance(value, np.floating) else value
    )
    return found


def as_floats(scalars: Sequence[Any], dtype: torch.dtype, narrow: bool = False) -> tuple[float, ...] | None:
    """The scalars as a kernel takes them, or None if one is NaN, overflows `dtype` or is no real number."""
    if not all(isinstance(scalar, (float, int, numbers.Real)) for scalar in scalars):
        return None
    floats = tuple(map(float, scalars))
    if not all(abs(number) <= _LARGEST[dtype] or math.isinf(number) for number in floats):
        return None
    return tuple(narrowed(number, dtype) for number in floats) if narrow else floats


def narrowed(number: float, dtype: torch.dtype) -> float:
    return number if dtype.itemsize > 2 else torch.tensor(number, dtype=dtype, device="cpu").item()
