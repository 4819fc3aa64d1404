"""How far rounding moves a step's results: plain steps in which each sum is rounded in another way."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._host.tensors import tensors_in

# In forward, only ops whose result may take any value: a probability must not pass 1, nor a maximum miss its element.
_ROUNDED = frozenset([
    "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "convolution", "native_batch_norm", "cudnn_batch_norm",
    "_native_batch_norm_legit", "_batch_norm_with_update", "native_layer_norm", "native_group_norm", "_fused_rms_norm",
    "_log_softmax", "nll_loss_forward", "nll_loss2d_forward",
])  # fmt: skip
_ROUNDED_IN_BACKWARD = (
    _ROUNDED | {f"{name}_backward" for name in _ROUNDED} | {"_log_softmax_backward_data", "mul", "sum"}
)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class OtherRounding(_torch.DispatchMode):
    """Moves each result by up to `ulps` units in its last place, or by one in a half type.

    The direction is a hash of the value. So equal values stay equal, and checkpointing recomputes what forward had.
    `sign` turns all directions round: a ReLU that is about to switch then does so in one of two steps.
    """

    supports_higher_order_operators = True

    def __init__(self, ulps: int, seed: int, sign: int) -> None:
        super().__init__()
        self._ulps, self._sign = ulps, sign
        self._factor = (2 * seed + 1) * 0x9E3779B97F4A7C15 % 2**64  # odd, from the golden ratio

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.outside_torch_function():
            result, name = func(*args, **(kwargs or {})), func.__name__.partition(".")[0]
            if _torch.current_backward() >= 0 and not torch.is_grad_enabled():
                is_rounded = name in _ROUNDED_IN_BACKWARD
            else:  # masks and positions are exact, and may have to be
                is_rounded = name in _ROUNDED and any(tensor.requires_grad for tensor in tensors_in(args))
            for tensor in tensors_in(result) if is_rounded and "out" not in (kwargs or {}) else ():
                if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
                    self._move(tensor)
        return result

    def _move(self, tensor: Tensor) -> None:
        if not (tensor.is_floating_point() and tensor.itemsize in _INTEGERS):
            return
        bits = 8 * tensor.itemsize
        directions = tensor.view(_INTEGERS[tensor.itemsize]) * (self._factor >> (65 - bits) | 1)  # it wraps round
        ulps = 1 if tensor.itemsize == 2 else self._ulps
        scale = self._sign * ulps * torch.finfo(tensor.dtype).eps / 2 ** (bits - 1)
        tensor.mul_(directions.to(torch.promote_types(tensor.dtype, torch.float32)).mul_(scale).add_(1))
