"""The scalar that a measured backward starts from."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _torch

Loss = Callable[[Any], Tensor]


def tensors_of(output: object) -> list[Tensor]:
    """Those in containers and dataclasses; or, if none of them needs a gradient, in any object's attributes."""
    found = _search(output, set(), in_any_object=False)
    return found if any(tensor.requires_grad for tensor in found) else _search(output, set(), in_any_object=True)


def bytes_of(output: object) -> int:
    """With those of a key-value cache, and without deferred logits."""
    tensors = _search(output, set(), in_any_object=True)
    ordinary = (each for each in tensors if type(each) is Tensor and _torch.has_storage(each))
    return sum({_torch.storage_address(each): _torch.own_storage(each).nbytes() for each in ordinary}.values())


def _search(value: object, seen: set[int], in_any_object: bool) -> list[Tensor]:
    if id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, (tuple, list)):
        parts = list(value)
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif in_any_object and not callable(value):  # no class, function or module
        parts = list(getattr(value, "__dict__", {}).values())
    else:
        return []
    return [tensor for part in parts for tensor in _search(part, seen, in_any_object)]


class _Projection(torch.autograd.Function):
    """Has the gradient of a sum with fixed random weights, and keeps nothing for it. Its value is not computed."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.kinds = [(output.shape, output.dtype, output.device) for output in outputs]
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        def weights(seed: int, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
            generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
            spread = max(1, shape.numel()) ** -0.5  # a gradient of norm 1, so that float16 does not overflow
            return torch.empty(shape, dtype=dtype, device=device).normal_(0, spread, generator=generator)

        # Seeds that no user has: weights equal to the input would make the gradient of a norm vanish.
        return tuple(weights(0xACCE1 + index, *kind) for index, kind in enumerate(ctx.kinds))


def flat(nested: Tensor) -> Tensor:
    return nested.values() if nested.layout == torch.jagged else torch.cat([part.flatten() for part in nested.unbind()])


def results_of(output: object, loss: Loss | None) -> list[Tensor]:
    """What backward starts from: the loss, or without one every tensor of the output that needs a gradient."""
    if loss is not None:
        result = loss(output)
        if not isinstance(result, Tensor) or result.numel() != 1:
            found = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise ValueError(f"loss must return a tensor with one element, not {found}")
        candidates = [result]
    else:
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        candidates = [own] if isinstance(own, Tensor) else tensors_of(output)
    return [flat(tensor) if tensor.is_nested else tensor for tensor in candidates if tensor.requires_grad]


def is_loss(results: list[Tensor]) -> bool:
    return len(results) == 1 and results[0].numel() == 1 and not results[0].is_complex()


def scalar_of(results: list[Tensor]) -> Tensor:
    """A new tensor, so that holding it holds nothing of the model's."""
    return results[0].clone() if is_loss(results) else _Projection.apply(*results)
