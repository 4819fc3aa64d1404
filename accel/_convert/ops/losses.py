"""Cross entropy, and the product that `defer_logits` puts in place of a head's.

torch's loss survives a later write to the logits, but accel's keeps them. So before a write during forward, the loss
gets a copy. When forward ends it gets a copy-on-write one, which costs nothing unless the user still holds the logits
in backward.
"""

from torch import Tensor

from ..._core.calls import Effect
from ..._host.tensors import is_weight
from ..._ops.losses import cross_entropy, images
from ..._ops.losses.labels import dtype_of_loss
from ..._runtime import watch
from .declaration import Declaration, to_half

# On two cores torch's loss is as fast up to these sizes, and has little to spare.
_FEWEST_CLASSES, _FEWEST_LOGITS = 32, 1 << 15


def _is_a_small_part(logits: Tensor) -> bool:
    """Keeping a slice keeps all of its storage."""
    return logits.nbytes < 0.8 * logits.untyped_storage().nbytes()


def _cross_entropy(input: Tensor, *args: object, **kwargs: object) -> Tensor | None:
    """A parameter may be stepped before backward, which torch's loss survives."""
    if not cross_entropy.suits_kernels(input) or not input.requires_grad or is_weight(input):
        return None
    has_short_rows = input.shape[cross_entropy.class_dim(input)] < _FEWEST_CLASSES and not images.are_images(input)
    if input.numel() < _FEWEST_LOGITS or has_short_rows:
        return None
    if (labels := cross_entropy.labels_of_call(input, *args, **kwargs)) is None:  # type: ignore[arg-type]
        return None
    narrow = watch.narrowed(input)
    if narrow is None and _is_a_small_part(input):
        return None
    watch.note_loss(input.numel() * dtype_of_loss(input.dtype, input.device).itemsize)
    return cross_entropy.by_kernels(
        input, labels, narrow.clone() if narrow is not None and _is_a_small_part(narrow) else narrow
    )


DECLARATIONS = [Declaration("F.cross_entropy", continuous=True, route=_cross_entropy, keeps_input_instead=True)]
DEFERRED_LINEAR = Declaration("linear", Effect.READS, saves_only_inputs=True, smooth=True, autocast=to_half)
