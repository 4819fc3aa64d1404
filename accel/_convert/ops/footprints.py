"""What ops allocate while they run.

In a step that it has not seen, a budget asks beforehand for the bytes of a call whose result may be far larger than any
tensor before it. The functions for that take the arguments of torch's call.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ... import _torch


def of_linear(input: Tensor, weight: Tensor, *_: object, **__: object) -> float:
    return input.nbytes * weight.numel() / weight.shape[-1] ** 2


def of_product(first: Tensor, second: Tensor, /, *_: object, **__: object) -> float:
    batches = math.prod(map(max, zip_longest(first.shape[-3::-1], second.shape[-3::-1], fillvalue=1)))
    return batches * first.shape[-2] * second.shape[-1] * first.itemsize


def of_added_product(input: Tensor, *factors: Tensor, **_: object) -> float:
    return of_product(*factors)


def of_convolution(
    input: Tensor, weight: Tensor, bias: object = None, stride: int | Sequence[int] = 1, *_: object, **__: object
) -> float:
    """With a reordered copy of its input and of its result; or, without oneDNN, with the input under each window."""
    per_channel = input.nbytes / input.shape[1 - weight.dim()] / _positions_in_a_step(stride, weight)
    if input.is_cpu and input.dtype is torch.float64 and weight.shape[2:].numel() > 1:
        return per_channel * (weight.shape[0] + weight.shape[1:].numel())
    return input.nbytes + 2 * per_channel * weight.shape[0]


def of_transposed_convolution(
    input: Tensor, weight: Tensor, bias: object = None, stride: int | Sequence[int] = 1, padding: object = 0,
    output_padding: object = 0, groups: int = 1, *_: object, **__: object,
) -> float:  # fmt: skip
    return input.nbytes * (1 + 3 * weight.shape[1] * groups / weight.shape[0] * _positions_in_a_step(stride, weight))


def _positions_in_a_step(stride: int | Sequence[int], weight: Tensor) -> float:
    strides = stride if isinstance(stride, Sequence) else [stride]
    return float(math.prod(strides) ** ((weight.dim() - 2) // len(strides)))


def of_attention(query: Tensor, key: Tensor, *args: object, **kwargs: object) -> float:
    """Without a fused kernel it has the scores, their softmax and a mask for that, in float32 at least."""
    if _torch.has_fused_attention(query, key, *args, **kwargs):
        return query.nbytes
    return 2 * (query.nbytes + key.nbytes) + 2.25 * query.shape[:-1].numel() * key.shape[-2] * max(4, query.itemsize)


def of_broadcast(*args: object, **_: object) -> float:
    tensors = [each for each in args if isinstance(each, Tensor)]
    sizes = zip_longest(*(each.shape[::-1] for each in tensors), fillvalue=1)
    return math.prod(map(max, sizes)) * max(each.itemsize for each in tensors)


def by_dry_run(func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """The call is made on tensors without memory, which is too slow to do each time."""
    with _torch.outside_all_modes():
        named = {name: _without_memory(each) for name, each in kwargs.items()}
        return func(*_without_memory(args), **named).nbytes


def _without_memory(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(_without_memory, argument))
    if isinstance(argument, Tensor):
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
    return argument


_EXPANDING = """
    interpolate repeat repeat_interleave tile pad unfold grid_sample einsum tensordot outer kron cdist
    index_select gather getitem
"""
# The tensors of its input's size that a backward has at once, besides the gradients, as measured for torch's formulas.
_TRAITS: dict[str, dict[str, Any]] = {
    "sqrt log1p expm1 log2 log10 exp2 sin sinh cosh abs var std norm vector_norm amax amin prod": {"temporaries": 1},
    "cross_entropy": {"temporaries": 1},
    "square rsqrt reciprocal rtruediv cos tan atan logsumexp": {"temporaries": 2},
    "normalize softsign": {"temporaries": 3},
    "erf erfc asin acos cosine_similarity": {"temporaries": 4},
    "add radd sub subtract mul rmul multiply where": {"footprint": of_broadcast},
    "addcmul maximum minimum": {"footprint": of_broadcast, "temporaries": 1},
    "pow div divide true_divide truediv": {"footprint": of_broadcast, "temporaries": 2},
    _EXPANDING: {"dry_run": by_dry_run},
}
_BY_NAME = {name: traits for names, traits in _TRAITS.items() for name in names.split()}


def traits_of(name: str) -> dict[str, Any]:
    """Fields for a Declaration. An operator and an op in place go by the plain name."""
    return _BY_NAME.get(name.strip("_"), {})
