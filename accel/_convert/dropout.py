"""Dropout in a converted model: torch's own mask, kept at one bit per element.

A stream of our own would be faster. But code that runs a pass twice, once where `convert` steps aside (reentrant
checkpointing, gradient caching), would then get two masks, and wrong gradients.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._host import views
from .._ops.masked import function as masked
from .._rules import arithmetic
from .._rules import masked as rules
from .._runtime import bits, draws
from .._runtime.layout import Layout
from .ledger import Step, confirm
from .recipes import Kept, Recipe, Saved, View


@functools.lru_cache(maxsize=64)
def _noise_value(p: float, dtype: torch.dtype) -> float:
    return torch.ones(1, dtype=dtype, device="cpu").div_(1 - p).item()


def draw_for(input: Tensor) -> draws.Draw | None:
    """What `run_fused` needs, or None if it cannot serve this input."""
    return draws.way_for(input) if input.is_cpu and views.dense(input) else None


def run_fused(draw: draws.Draw, input: Tensor, p: float) -> tuple[Tensor, Step]:
    """The draw and one kernel, where torch makes three passes on the CPU."""
    scale, layout = _noise_value(p, input.dtype), Layout.of_result(input.dtype, input)
    result = masked.apply(rules.dropout_by_draws, (input, draw(input, 1 - p)), (scale,), False, layout)
    (words,) = result.grad_fn.saved_tensors  # type: ignore[union-attr]
    return result, Step(arithmetic.dropped, (input, bits.Bits(words, layout.shape, layout.strides), scale))


def run(call: Callable[[], Tensor], input: Tensor, p: float) -> tuple[Tensor, Step | None]:
    """torch saves one tensor: a bool mask on CUDA, and on the CPU the noise that it multiplies by."""
    masks: list[tuple[bits.Bits, float]] = []
    shape = input.shape  # the node holds on to `pack`, which therefore must not refer to the input

    def pack(noise: Tensor) -> Saved | Kept:
        if noise.shape == shape and not noise.requires_grad and views.dense(noise):
            is_mask = noise.dtype == torch.bool
            mask, scale = bits.pack(noise), 1 / (1 - p) if is_mask else _noise_value(p, noise.dtype)
            recipe = Recipe(arithmetic.noise, True, [mask, 1.0 if is_mask else scale], Layout.of(noise), 0)
            if confirm(recipe, noise, "dropout"):
                masks.append((mask, scale))
                return Saved(View(recipe, noise.shape, noise.stride(), 0), 0, noise)
        return Kept(noise)

    # Hooks around the op reach the mask even where an in-place call on a view hides the node.
    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        result = call()
    if len(masks) != 1 or masks[0][0].strides != result.stride():
        return result, None
    return result, Step(arithmetic.dropped, (input, *masks[0]))


def _unpack(saved: Saved | Kept) -> Tensor:
    return saved.get()
