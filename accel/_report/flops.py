"""The arithmetic of matrix products, convolutions and attention.

torch's own counter leaves out the CPU's attention, and overcounts the backward of a grouped convolution.
"""

from typing import Any

from torch import Tensor

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def _of_convolution(input: Tensor, weight: Tensor, output: Tensor, is_transposed: bool) -> int:
    return 2 * (input if is_transposed else output).numel() * weight.shape[1:].numel()


def _of_attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def flops_of(name: str, args: Any, result: Any) -> int:
    """Of a call of the ATen op with this name."""
    if (place := _FIRST_FACTOR.get(name.rstrip("_"))) is not None:
        return 2 * result.numel() * args[place].shape[-1]
    if name == "convolution":
        return _of_convolution(args[0], args[1], result, args[6])
    if name == "convolution_backward":
        return _of_convolution(args[1], args[2], args[0], args[7]) * sum(args[10][:2])
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        # Backward computes the scores again, so it has five products where forward has two.
        return _of_attention(*args[1:4]) * 5 // 2 if name.endswith("backward") else _of_attention(*args[:3])
    return 0
