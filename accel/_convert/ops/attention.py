"""Attention. With dropout the CPU has no fused kernel for it, and keeps the weights three times over.

torch composes that case in C++. Here it is composed of the same calls, where the mode can see them.

A fused call saves a log-sum-exp, may draw dropout, and may run under `sdpa_kernel` or other switches. So a budget
repeats it with gradients on, and with that call's random state and switches. That raises if what is saved has another
layout than in forward.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._core.calls import why_bypassed
from ..._runtime import devices, draws, gate
from . import footprints, settings
from .declaration import Declaration, to_half

_MULTI_HEAD = TF.multi_head_attention_forward  # torch's own, whatever takes its name later


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Callable[[], Tensor] | None:  # fmt: skip
    if not (
        type(dropout_p) is float
        and 0 < dropout_p < 1
        and not devices.behaviour_of(query.device).fuses_attention_dropout
        and (scale is None or (type(scale) is float and scale > 0))
        and not (is_causal and attn_mask is not None)
        and _are_ordinary(query, key, value, attn_mask, enable_gqa)
        and devices.is_large(query.shape[:-1].numel() * key.shape[-2], query.itemsize, query.device)
        and _torch.attends_by_plain_ops()
        and why_bypassed() is None
        and _attends_as_torch(_arriving_dtype(query))
    ):
        return None

    def attend() -> Tensor:
        cast = [each.to(_arriving_dtype(each)) for each in (query, key, value)]
        mask = attn_mask if attn_mask is None else attn_mask.to(_arriving_dtype(attn_mask))
        with _torch.outside_autocast():
            return _attend(cast[0], cast[1], cast[2], mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return attend


def _arriving_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast makes of an argument of attention."""
    is_cast = torch.is_autocast_enabled("cpu") and tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else tensor.dtype


def _are_ordinary(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    dtype = _arriving_dtype(query)
    return (
        gate.serves_all(query, key, value)
        and dtype == _arriving_dtype(key) == _arriving_dtype(value)
        and query.dim() == key.dim() == value.dim() > 2
        and key.shape[:-1] == value.shape[:-1]
        and not (grouped and query.shape[-3] % key.shape[-3])
        and (mask is None or gate.serves_mask(mask, query) or gate.serves_all(query, mask))
        and (mask is None or _arriving_dtype(mask) in (torch.bool, torch.float32, dtype))
    )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, is_causal: bool, *,
    scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    dtype = query.dtype
    if dtype.itemsize == 2:
        query, key, value = query.float(), key.float(), value.float()
    root = math.sqrt(1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    query = query * root
    if is_causal:
        mask = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool).tril()
    if enable_gqa and (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    weights = query @ (key.transpose(-2, -1) * root)
    if mask is not None:
        weights.add_(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    weights = _torch.safe_softmax(weights, -1)
    return (TF.dropout(weights, p) @ value).to(dtype)


@functools.cache
def _attends_as_torch(dtype: torch.dtype) -> bool:
    """A later torch may have a fused kernel, or draw its mask in another way."""

    def sample(attend: Callable[..., Tensor]) -> Tensor:
        inputs = torch.randn(3, 2, 2, 9, 8, dtype=dtype, device="cpu", requires_grad=True).unbind()
        return attend(*inputs, None, 0.3, True, scale=None, enable_gqa=False)

    with _torch.outside_autocast():
        return draws.agree(lambda: sample(_attend), lambda: sample(TF.scaled_dot_product_attention))


def _looked_into(*args: object, **kwargs: object) -> Callable[[], object]:
    return functools.partial(_torch.call_past_modes, _MULTI_HEAD, args, kwargs)


def _two_products(query: Tensor, key: Tensor, *_: object, **__: object) -> int:
    """With the softmax between them, they run at half the speed of a linear layer's."""
    return 4 * key.shape[-2]


def _has_dropout(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: object = None, dropout_p: float = 0.0, *_: object,
    **__: object,
) -> bool:  # fmt: skip
    return dropout_p != 0


DECLARATIONS = [
    Declaration(
        "scaled_dot_product_attention", composite=_attention, smooth=True, autocast=to_half, products=_two_products,
        draws=_has_dropout, settings=settings.OF_ATTENTION, footprint=footprints.of_attention,
    ),
    Declaration("multi_head_attention_forward", composite=_looked_into, smooth=True),
]  # fmt: skip
