"""A drop-in for `torch.nn.functional` whose ops keep less for backward. Names that are not ours are torch's.

What holds for all of accel's ops:

- An op that torch also has takes its arguments, numpy numbers too.
- Kernels serve any dense layout, and a slice may be copied first. Half types compute in float32.
- An op that saves memory runs its kernel, at any size, when an input needs a gradient.
- A mask is that of the forward pass. Outside a converted model, a later write through `.data` does not change it.
- Gradients at boundaries and at NaN are those of the installed torch on the CPU. Where torch's varies with the position
  in the tensor (NaN in `hardtanh`, `relu6` and the shrinks), it is 0.

A star import leaves out `abs`, `max` and `min`.
"""

from typing import Any as _Any

import torch.nn.functional as _torch_functional

from .._convert.replace import set_replace_torch
from .._ops.losses.cross_entropy import cross_entropy
from .._ops.losses.linear_cross_entropy import linear_cross_entropy
from .._ops.masked.activations import abs as abs
from .._ops.masked.activations import (
    abs_,
    dropout,
    hardshrink,
    hardsigmoid,
    hardtanh,
    hardtanh_,
    leaky_relu,
    leaky_relu_,
    relu,
    relu6,
    relu_,
    rrelu,
    rrelu_,
    softshrink,
    threshold,
    threshold_,
)
from .._ops.masked.bounds import (
    clamp,
    clamp_,
    clamp_max,
    clamp_max_,
    clamp_min,
    clamp_min_,
    clip,
    clip_,
    maximum,
    minimum,
)
from .._ops.masked.bounds import max as max
from .._ops.masked.bounds import min as min
from .._ops.masked.pooling import max_pool1d, max_pool2d, max_pool3d
from .._ops.masked.selection import masked_fill, masked_fill_, masked_scatter, masked_scatter_, masked_select, where
from .._ops.sequences.scans import associative_scan, scan
from .._ops.sequences.soft_sort import soft_rank, soft_sort
from .._ops.smooth.activations import linear, softplus, swiglu
from .._ops.smooth.softmax import log_softmax, softmax, softmin

# Without abs, max and min, so that a star import leaves the builtins alone.
__all__ = [
    "abs_", "associative_scan", "clamp", "clamp_", "clamp_max", "clamp_max_", "clamp_min", "clamp_min_", "clip",
    "clip_", "cross_entropy", "dropout", "hardshrink", "hardsigmoid", "hardtanh", "hardtanh_", "leaky_relu",
    "leaky_relu_", "linear", "linear_cross_entropy", "log_softmax", "masked_fill", "masked_fill_", "masked_scatter",
    "masked_scatter_", "masked_select", "max_pool1d", "max_pool2d", "max_pool3d", "maximum", "minimum", "relu", "relu6",
    "relu_", "rrelu", "rrelu_", "scan", "set_replace_torch", "soft_rank", "soft_sort", "softmax", "softmin", "softplus",
    "softshrink", "swiglu", "threshold", "threshold_", "where",
]  # fmt: skip

for _name in (*__all__, "abs", "max", "min"):
    globals()[_name].__module__ = __name__  # what pickles name

for _name, _value in vars(_torch_functional).items():
    if not _name.startswith("_") and _name not in globals() and callable(_value) and _name.islower():
        globals()[_name] = _value
        __all__.append(_name)


def __getattr__(name: str) -> _Any:
    if name.startswith("__") or not hasattr(_torch_functional, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_torch_functional, name)
