"""Cross entropy of logits that exist. torch keeps their log-softmax, and makes two more such tensors in backward."""

from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._runtime import gate, links, streams
from . import images, rows
from .labels import Labels, dtype_of_loss, labels_for


def class_dim(logits: Tensor) -> int:
    return min(1, logits.dim() - 1)


def _as_matrix(logits: Tensor) -> Tensor:
    return logits if logits.dim() == 2 else logits.reshape(-1, logits.shape[-1])


def _classes_last(logits: Tensor) -> Tensor:
    return logits.movedim(1, -1) if logits.dim() > 2 else logits


def _room_for_gradient(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """The logits themselves, if nothing else reaches their memory."""
    fills_it = logits.is_contiguous() and logits.nbytes == logits.untyped_storage().nbytes()
    is_free = _torch.owns_its_memory(logits) and not (_torch.is_shared(logits) or streams.is_recorded(logits))
    if logits.dtype == dtype and fills_it and is_free:
        return logits
    return views.prefer_huge_pages(logits.new_empty(logits.shape, dtype=dtype))


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, link: Tensor | None, narrow: Tensor | None, labels: Labels) -> Tensor:
        """`narrow` has the input's values in a half type, and `link` its history. They come together."""
        kept = input if narrow is None else narrow
        logits = _classes_last(kept)
        if images.are_images(kept):
            norms, (losses, shares) = None, images.losses_of(images.flattened(kept), labels)
        else:
            norms, losses, shares = rows.summarise([slice(0, logits.shape[-1])], [_as_matrix(logits)], labels)
        loss, divisor = labels.reduced(losses, shares)
        ctx.save_for_backward(kept, link, norms, divisor, labels.target, labels.weight)
        ctx.dtype, ctx.labels = input.dtype, labels._replace(target=None, weight=None)  # type: ignore[arg-type]
        return shaped_loss(loss, logits.shape[:-1], dtype_of_loss(input.dtype, input.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, link, norms, divisor, target, weight = ctx.saved_tensors
        labels, scales = ctx.labels._replace(target=target, weight=weight), rows.scales_from(grad, divisor)
        shape = _classes_last(kept).shape
        if norms is None and gate.serves_backward(scales, kept):
            flat = images.flattened(kept).detach()
            del kept  # so that `flat` may be all that is left of them
            _torch.release_saved(ctx)
            dims = (0, 1, 2) if images.is_planar(flat) else (0, 2, 1)
            flat = flat.permute(dims).detach()
            result = _room_for_gradient(flat, ctx.dtype)
            images.write_gradient(result, flat.permute(dims), scales, labels)
            return result.permute(dims).unflatten(2, shape[1:-1]), None, None, None
        if gate.serves_backward(scales, kept):
            matrix = _as_matrix(_classes_last(kept)).detach()
            del kept  # so that the matrix may be all that is left of them
            _torch.release_saved(ctx)
            result = _room_for_gradient(matrix, ctx.dtype)
            rows.Gradient(norms, scales, shape[-1], labels).of(matrix, out=result)
        else:
            if link is not None and torch.is_grad_enabled():
                kept = links.filled(link, kept)
            result = rows.gradient_by_torch(_as_matrix(_classes_last(kept)), scales, labels).to(ctx.dtype)
        result = result.reshape(shape)
        return result.movedim(-1, 1) if result.dim() > 2 else result, None, None, None


def shaped_loss(loss: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A Function's result. It is no view, which autograd would forbid writing to."""
    return loss.view(shape).to(dtype, copy=True) if loss.dim() else loss.to(dtype)


def suits_kernels(input: Tensor) -> bool:
    """Not where classes lie apart and pixels are few: rows would take two more copies, and twice torch's time."""
    return gate.serves(input) and (input.dim() < 3 or input.stride(1) == 1 or images.are_images(input))


def labels_of_call(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Labels | None:  # fmt: skip
    """From the arguments of `cross_entropy`, unless only torch can serve them."""
    if size_average is not None or reduce is not None or not input.dim():
        return None
    shape = tuple(input.shape) if input.dim() < 3 else (input.shape[0], *input.shape[2:], input.shape[1])
    return labels_for(shape, input.dtype, input.device, target, weight, ignore_index, label_smoothing, reduction)


def by_kernels(input: Tensor, labels: Labels, narrow: Tensor | None = None) -> Tensor:
    """Keeps `narrow` in place of the input, if it is given: a half-type tensor with the same values."""
    with _torch.outside_torch_function():
        labels.check(input.shape[class_dim(input)])
        return CrossEntropy.apply(input, None if narrow is None else links.shaped(input), narrow, labels)


def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """torch's `cross_entropy`. Keeps the logits and each row's log-sum-exp; backward makes only their gradient.

    If nothing else holds the logits by then, their gradient takes their memory. That holds for the channels of images
    too, in either memory format; of those it keeps only the logits. Rows whose label is `ignore_index` are skipped, and
    get a zero gradient even if they hold NaN, where torch's is NaN.

    torch serves targets that are probabilities, and images of under 16 pixels whose classes lie apart in memory.
    """
    arguments = input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    if suits_kernels(input) and (labels := labels_of_call(*arguments)) is not None:
        return by_kernels(input, labels)
    return TF.cross_entropy(*arguments)
