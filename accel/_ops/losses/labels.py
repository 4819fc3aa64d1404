"""The arguments of a loss besides its logits, and what follows from them alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._host import views
from ..._runtime import devices, gate
from ..._runtime.scalars import plain


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_of_loss(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return dtype if _torch.autocast_dtype(device) is None else wide(dtype)


class Labels(NamedTuple):
    target: Tensor  # a class for each row; flat and contiguous
    weight: Tensor | None  # of each class; contiguous
    ignore_index: int
    smoothing: float
    reduction: str

    def check(self, classes: int) -> None:
        """Fails as torch does on a label out of range: on a GPU that is a device-side assertion."""
        target = self.target if devices.behaviour_of(self.target.device).runs_ahead else self.target.numpy()
        wrong = ((target < 0) | (target >= classes)) & (target != self.ignore_index)
        if isinstance(wrong, Tensor):
            _torch.assert_on_device(~wrong.any(), f"A target is out of bounds for {classes} classes.")
        elif wrong.any():
            raise IndexError(f"Target {self.target[int(wrong.argmax())]} is out of bounds.")

    def copied(self) -> "Labels":
        return self._replace(target=self.target.clone(), weight=None if self.weight is None else self.weight.clone())

    def of_rows(self, chosen: slice | Tensor) -> "Labels":
        return self._replace(target=self.target[chosen])

    def counted(self) -> Tensor:
        return self.target != self.ignore_index

    def counted_on_host(self) -> np.ndarray | None:
        """On a GPU this synchronises. So while a graph is captured it is None: any row may count."""
        return None if gate.backend_of(self.target).is_capturing() else self.counted().cpu().numpy()

    def reduced(self, losses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss from those of the rows, and the divisor if it is a mean."""
        if self.reduction != "mean":
            return losses if self.reduction == "none" else losses.sum(), None
        divisor = shares.sum()
        return losses.sum() / divisor, divisor


def labels_for(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, target: object, weight: object,
    ignore_index: object, smoothing: object, reduction: object,
) -> Labels | None:  # fmt: skip
    """For logits of this shape, with the classes last. None where torch must serve the call, or refuse it."""
    ignore_index, smoothing = plain(ignore_index), plain(smoothing)
    if not (
        _is_ordinary(target, shape[:-1], device)
        and isinstance(target, Tensor)
        and target.dtype == torch.int64
        and type(ignore_index) is int
        and abs(ignore_index) < 2**63
        and isinstance(smoothing, (int, float))
        and 0 <= smoothing <= 1
        and isinstance(reduction, str)
        and reduction in ("none", "mean", "sum")
    ):
        return None
    if weight is None:
        return Labels(target.contiguous().view(-1), None, ignore_index, float(smoothing), reduction)
    if not (_is_ordinary(weight, shape[-1:], device) and isinstance(weight, Tensor) and gate.serves(weight)):
        return None
    if weight.requires_grad or dtype_of_loss(weight.dtype, device) != dtype_of_loss(dtype, device):
        return None
    return Labels(target.contiguous().view(-1), weight.contiguous(), ignore_index, float(smoothing), reduction)


def _is_ordinary(tensor: object, shape: tuple[int, ...], device: torch.device) -> bool:
    is_plain = isinstance(tensor, Tensor) and views.plain_device(tensor) is not None
    return is_plain and isinstance(tensor, Tensor) and (tensor.shape, tensor.device) == (shape, device)
