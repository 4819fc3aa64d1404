"""What autocast makes of an argument. Which ops it widens depends on the device and the release, so torch is asked."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from . import gate

Sample = Callable[[Tensor], object]  # calls an op on a small tensor of five dims


def widens(sample: Sample, tensor: Tensor) -> bool:
    """Whether that op would now get this tensor as float32."""
    return gate.is_autocasting(tensor) and tensor.is_floating_point() and _widens(sample, tensor.dtype, tensor.device)


@functools.cache
def _widens(sample: Sample, dtype: torch.dtype, device: torch.device) -> bool:
    try:
        result = sample(torch.ones(2, 2, 2, 2, 2, dtype=dtype, device=device))
    except (TypeError, RuntimeError):  # it takes more arguments, or no half type
        return False
    return isinstance(result, Tensor) and result.dtype == torch.float32
