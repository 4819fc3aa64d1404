"""The loss of each pixel of images whose channels are the classes, and its gradient."""

from torch import Tensor

from ..._kernels import image_losses as kernels
from ..._lanes.kernel import SPAN
from .labels import Labels, wide

_FEWEST_PIXELS = 16  # to fill the lanes
_MOST_INTERLEAVED = 31  # with more classes side by side, as with channels last, the kernels for rows are faster


def are_images(logits: Tensor) -> bool:
    """Whether these kernels suit them better than those for rows."""
    if logits.dim() < 3 or logits.shape[2:].numel() < _FEWEST_PIXELS:
        return False
    return logits.stride(1) != 1 or logits.shape[1] <= _MOST_INTERLEAVED


def flattened(logits: Tensor) -> Tensor:
    """With the shape (images, classes, pixels). Either pixels or classes lie side by side."""
    flat = logits.flatten(2)
    return flat if 1 in flat.stride()[1:] else flat.contiguous()


def is_planar(flat: Tensor) -> bool:
    return flat.stride(2) == 1


def _arguments(flat: Tensor, labels: Labels) -> tuple[Tensor | float | None, ...]:
    return flat, *flat.stride(), flat.shape[1], labels.target, labels.ignore_index, labels.weight, labels.smoothing


def losses_of(flat: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """The losses and their shares of a mean's divisor. Where they are to be reduced, some are added up already."""
    (count, _, pixels), is_reduced = flat.shape, labels.reduction != "none"
    losses = flat.new_empty(count * (-(-pixels // SPAN) if is_reduced else pixels), dtype=wide(flat.dtype))
    shares = losses.new_empty(len(losses) if is_reduced else 0)
    launch = kernels.pixel_losses(is_planar(flat), labels.smoothing > 0)
    launch(count, pixels, losses, shares if is_reduced else None, *_arguments(flat, labels))
    return losses, shares


def write_gradient(result: Tensor, flat: Tensor, scales: Tensor, labels: Labels) -> None:
    """`result` is dense, with the dims in the order that they have in the memory of `flat`. It may be that memory."""
    launch = kernels.pixel_gradients(is_planar(flat), labels.smoothing > 0, scales.dim() > 0)
    launch(len(flat), flat.shape[2], result, scales.contiguous(), *_arguments(flat, labels))
