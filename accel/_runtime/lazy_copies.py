"""Copies that cost nothing until one side is written to, by any means."""

import torch
from torch import Tensor

from .. import _torch


def of(tensor: Tensor) -> Tensor:
    """Of a detached tensor, with its strides. Where torch cannot safely put the copying off, it is done now."""
    if _torch.owns_its_memory(tensor) and (tensor.is_cpu or _is_at_home(tensor.device)):
        return _torch.lazy_clone(tensor)
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_at_home(gpu: torch.device) -> bool:
    """torch makes such a copy on the current GPU's default stream, whoever asks for it."""
    return gpu.index == torch.cuda.current_device() and torch.cuda.current_stream() == torch.cuda.default_stream()
