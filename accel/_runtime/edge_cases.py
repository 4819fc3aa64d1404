"""Edge cases that differ between releases of torch, or between its devices. They are read off it, and its rule wins."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def _slope_at_zero(function: Callable[[Tensor], Tensor]) -> float:
    """Calls the node itself: starting autograd's engine at import would stop forked children from using CUDA."""
    with torch.inference_mode(False), torch.enable_grad():
        result = function(torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True))
    slopes = result.grad_fn(torch.ones_like(result))  # type: ignore[misc, operator]
    return (slopes[0] if isinstance(slopes, tuple) else slopes).item()


# Up to torch 2.13 a clamp passes the whole gradient at a bound. In 2.14 a number passes none, and a tensor half.
CLAMP_PASSES_AT_A_NUMBER = _slope_at_zero(lambda x: x.clamp(0, 1)) == 1
CLAMP_PASSES_AT_A_TENSOR = _slope_at_zero(lambda x: x.clamp(x.detach())) == 1


class EdgeCases(NamedTuple):
    """Of one device. To round a number is to make it a half type before it meets a tensor of that type."""

    threshold_rounds: bool
    softshrink_rounds: bool  # for its value; for its gradient it always does
    sums_round: bool
    hardtanh_passes_nan: bool  # an input that is NaN gets its gradient
    shrinks_pass_nan: bool


_by_device: dict[torch.device, EdgeCases] = {}


def read(device: torch.device) -> None:
    """It waits for the device, so it is done once, before the first kernel runs there."""

    def full(number: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((256,), number, dtype=dtype, device=device)  # the CPU's scalar path has edge cases of its own

    aten, rounded_up, ones, nans = torch.ops.aten, full(0.3, torch.bfloat16), full(1), full(torch.nan)
    _by_device[ones.device] = EdgeCases(
        threshold_rounds=not aten.threshold(rounded_up, 0.3, 0)[0],
        softshrink_rounds=not aten.softshrink(rounded_up, 0.3)[0],
        sums_round=not aten.add(rounded_up, -0.3)[0],
        hardtanh_passes_nan=bool(aten.hardtanh_backward(ones, nans, -1, 1)[0]),
        shrinks_pass_nan=bool(aten.softshrink_backward(ones, nans, 0.5)[0]),
    )


def of(device: torch.device) -> EdgeCases:
    """For the device of a tensor that has passed the gate."""
    return _by_device[device]


read(torch.device("cpu"))
