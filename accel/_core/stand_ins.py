"""What a node gets where accel has kept only a tensor's shape, or a mask in its place."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _torch
from .._host.tensors import TensorMeta, is_weight
from .._ops.masked import function as masked
from .._rules.masked import Masked
from .._runtime import devices, fingerprints
from .._runtime.layout import Layout
from .._runtime.watch import Remake

_CHANGED = (
    "an operand of maximum, minimum or clamp was modified by an inplace operation that bumped no version, and accel "
    "had not kept the other one. Write to a clone of it instead."
)


def blank(meta: TensorMeta, storage: torch.UntypedStorage | None) -> Tensor:
    """For a node that reads only the shape. A double backward may multiply the values by zero, though."""
    with _torch.outside_transforms():
        if torch.is_grad_enabled():
            return meta.empty().zero_()
        if storage is None or not storage.nbytes():
            return meta.empty()
        alias = torch.empty(0, dtype=meta.dtype, device=meta.device)  # someone holds it anyway
        return alias.set_(storage, meta.offset, meta.shape, meta.strides)


def read_mask(rule: Masked, scalars: tuple[float, ...], result: TensorMeta, plane: int, tensor: Tensor) -> Tensor:
    layout = Layout(result.shape, result.strides, result.dtype, result.device)
    if (tensor.shape, tensor.stride()) == (result.shape, result.strides):  # in place, it may have gaps
        layout = Layout.like(tensor)
    with _torch.outside_transforms():
        return masked.masks_of(tensor, rule, scalars, layout)[plane]


class MaskOfOperands:
    """As for `where` and `maximum`, whose nodes in torch save the operands.

    A write to one of those that bumps no version changes torch's gradient. So the mask is then read off them again.
    """

    def __init__(self, sources: Sequence[Tensor | None], remake: Remake) -> None:
        """A source is None if the op has overwritten it."""
        self._remake = remake
        self._weakly = [None if each is None else weakref.ref(each) for each in sources]
        self._versions = [None if each is None else each._version for each in sources]
        self._held = [each if len(sources) > 1 and each is not None and _is_free(each) else None for each in sources]
        self._is_exposed = False
        self._earlier: list[tuple[Tensor, Tensor]] = []  # a source, and its values before it was exposed

    def expose(self, position: int, source: Tensor, old_values: Callable[[], Tensor]) -> None:
        """Call when a source may be written to unseen."""
        self._held = [
            reference() if held is None and reference is not None else held
            for held, reference in zip(self._held, self._weakly, strict=True)
        ]
        if self._held[position] is None:  # this is another tensor with its memory
            self._held[position], self._versions[position] = source, source._version
        self._is_exposed = True
        if any(each is None for each in self._held):
            self._earlier.append((source, old_values()))

    def read(self, plane: int, words: Tensor) -> Tensor:
        """What the node gets in place of the words that it saved."""
        if not self._is_exposed:
            return words
        sources = [each for each in self._held if each is not None]
        with _torch.outside_transforms(), _torch.outside_torch_function():
            if len(sources) < len(self._held):
                for source, before in self._earlier:
                    fingerprints.verify(source, fingerprints.take(before), _CHANGED)
            elif [each._version for each in sources] == self._versions:  # else torch would raise
                return self._remake(*(each.detach() for each in sources))[plane]
        return words


def _is_free(tensor: Tensor) -> bool:
    """Whether holding it costs next to nothing."""
    return is_weight(tensor) or not devices.is_large(tensor.numel(), tensor.itemsize, tensor.device)
