"""Dropout in a converted model: torch's own mask, kept at one bit per element.

A stream of our own would be faster. But code that runs a pass twice, once where `convert` does nothing (reentrant
checkpointing, gradient caching), would then get two masks, and wrong gradients.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._ops.masked import function as masked
from ..._rules import arithmetic
from ..._rules import masked as rules
from ..._runtime import bits, broadcast, devices, draws, gate, watch
from ..._runtime.layout import Layout
from .declaration import Declaration

_trusted: set[tuple[torch.dtype, torch.device]] = set()  # where torch's noise has been seen to be 0 or the scale


class _Noise(NamedTuple):
    """The tensor that torch's dropout saves: a bool mask on CUDA, and on the CPU what it multiplies by."""

    mask: bits.Bits
    layout: Layout
    scale: float

    def unpack(self) -> Tensor:
        if self.layout.dtype == torch.bool:
            return self.mask.unpack()
        noise = self.layout.empty()
        broadcast.run(arithmetic.noise, [noise], self.mask, self.scale)
        return noise


@functools.lru_cache(maxsize=64)
def _noise_value(p: float, dtype: torch.dtype) -> float:
    return torch.ones(1, dtype=dtype, device="cpu").div_(1 - p).item()


def _by_kernel(draw: draws.Draw, input: Tensor, p: float) -> Tensor:
    """The draw and one kernel, where torch makes three passes on the CPU."""
    scale, layout = _noise_value(p, input.dtype), Layout.of_result(input.dtype, input)
    mask = bits.Bits(draw(input, 1 - p), layout.shape, layout.strides)
    result = masked.apply(rules.dropout_by_draws, (input, mask.words), (scale,), inplace=False, layout=layout)
    return watch.announce(result, watch.Formula(arithmetic.dropped, (input, mask, scale), exact=True))


def _by_torch(call: Callable[[], Tensor], input: Tensor, p: float) -> Tensor:
    found: list[_Noise] = []
    shape = input.shape  # the node holds on to `pack`, which therefore must not refer to the input

    def pack(saved: Tensor) -> _Noise | Tensor:
        if saved.shape != shape or saved.requires_grad or not views.dense(saved):
            return saved.detach()
        scale = 1 / (1 - p) if saved.dtype == torch.bool else _noise_value(p, saved.dtype)
        if saved.dtype != torch.bool and not _is_noise(saved, scale):
            return saved
        found.append(_Noise(bits.pack(saved), Layout.of(saved), scale))
        return found[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        result = call()
    if len(found) != 1 or found[0].layout.strides != result.stride():
        return result
    return watch.announce(result, watch.Formula(arithmetic.dropped, (input, found[0].mask, found[0].scale)))


def _is_noise(saved: Tensor, scale: float) -> bool:
    kind = saved.dtype, saved.device
    if kind not in _trusted and not gate.backend_of(saved).is_capturing():
        sample = saved.as_strided((min(saved.numel(), 4096),), (1,))
        if set(sample.tolist()) == {0, scale}:
            _trusted.add(kind)
    return kind in _trusted


@_torch.never_compile_alone
def _unpack(saved: _Noise | Tensor) -> Tensor:
    with _torch.outside_transforms():
        return saved if isinstance(saved, Tensor) else saved.unpack()


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if type(p) is float and p == 0:
        return input
    if not (training is True and 0 < p < 1 and gate.saves(input)):
        return None
    is_fused = devices.behaviour_of(input.device).fuses_dropout
    if not (inplace or is_fused) and views.dense(input) and (draw := draws.way_for(input)):
        return _by_kernel(draw, input, float(p))
    return _by_torch(lambda: TF.dropout(input, p, training, inplace), input, float(p))


def _drops(input: Tensor, p: float = 0.5, *_: object, training: bool = True, **__: object) -> bool:
    return bool(training and p)


def _channel_dropout(name: str) -> Declaration:
    def route(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """torch multiplies by one number for each channel of each sample, and saves those."""
        result = getattr(TF, name)(input, p, training, inplace)
        if not (training and 0 < p < 1) or type(result.grad_fn).__name__ != "MulBackward0":
            return result
        noise = _torch.saved(result.grad_fn, "other")
        return watch.announce(result, watch.Formula(arithmetic.product, (input, noise), private=True))

    return Declaration(f"F.{name}", continuous=True, route=route, draws=_drops)


def _noise_bytes(result: Tensor, input: Tensor, *_: object, **__: object) -> tuple[int]:
    is_fused = devices.behaviour_of(result.device).fuses_dropout and result is not input  # but never in place
    return (result.numel() if is_fused else result.nbytes,)


_DROPOUT = Declaration(
    "F.dropout", saves=False, continuous=True, route=_dropout, draws=_drops, torch_keeps=_noise_bytes
)

DECLARATIONS = [
    _DROPOUT,
    _DROPOUT.but("torch.dropout", route=lambda input, p, train: _dropout(input, p, train)),
    _DROPOUT.but("torch.dropout_", route=lambda input, p, train: _dropout(input, p, train, inplace=True)),
    *map(_channel_dropout, ("dropout1d", "dropout2d", "dropout3d")),
]
