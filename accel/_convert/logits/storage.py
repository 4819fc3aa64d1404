"""What deferred logits and their views have in place of memory."""

import torch
from torch import Tensor

from ... import _torch
from ..._ops.losses import tiled
from ..._ops.losses.lazy import LazyMatrix
from ..._runtime import fingerprints
from .product import usages_behind


class LazyStorage:
    """What a storage is to an ordinary tensor: a matrix, which views share. It is lazy until materialized."""

    def __init__(self, matrix: LazyMatrix) -> None:
        self.matrix: LazyMatrix | None = matrix
        self.elements, self.dtype, self.device = matrix.count * matrix.width, matrix.dtype, matrix.device
        self.data: Tensor | None = None
        self.copies = 0  # of its parts, which were computed without it
        self.has_a_reshaped_view = False  # in place, as by `squeeze_`
        self._is_checkpointed = False
        self._fingerprint: fingerprints.Fingerprint | None = None

    def usable_matrix(self) -> LazyMatrix | None:
        """Checkpointing makes its calls twice, and both must save the same, even if it is materialized in between."""
        under_hooks = _torch.saving_is_customised()
        if self.data is None:
            self._is_checkpointed |= under_hooks
            return self.matrix
        is_needed = under_hooks and self.matrix is not None
        return self.matrix if is_needed and fingerprints.take(self.data) == self._fingerprint else None

    def materialize(self) -> Tensor:
        if self.data is None:
            assert self.matrix is not None
            with torch.inference_mode(False):
                self.data = computed(self.matrix)
            if self._is_checkpointed:
                self._fingerprint = fingerprints.take(self.data)
            else:
                self.matrix = None
        return self.data


def computed(matrix: LazyMatrix) -> Tensor:
    for usage in usages_behind(matrix):  # first, as the memory may not suffice
        usage.note_whole(matrix.count * matrix.width, matrix.dtype)
    return tiled.materialize(matrix)
