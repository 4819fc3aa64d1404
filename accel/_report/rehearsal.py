"""A forward pass that leaves no trace in the model's tensors, nor in the random state."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .._host.conversion import tensors_in


class _Backups(_torch.DispatchMode):
    """Copies a parameter just before it is written, as `Embedding(max_norm=...)` does. All would double the memory."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.unwritten = {id(storage): storage for storage in map(_storage_of, params) if storage is not None}
        self.copies: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.outside_torch_function():
            for tensor in tensors_in(_torch.written_by(func, args, kwargs or {})):
                if (storage := self.unwritten.pop(id(_storage_of(tensor)), None)) is not None:
                    self.copies.append((storage, storage.clone()))
            return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        for storage, copy in self.copies:
            storage.copy_(copy)


def _storage_of(tensor: Tensor) -> Any:
    return (
        tensor.untyped_storage() if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided else None
    )


@contextlib.contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"model has the uninitialised tensor {name}: run one forward pass first")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        # Copies stand in, so not even the versions of the originals change: a pending backward may have saved them.
        copies: dict[int, Tensor] = {id(buffer): buffer.clone() for buffer in model.buffers()}
        for buffers in map(_torch.buffers_of, model.modules()):
            stack.callback(_assign, buffers, dict(buffers.items()))
            _assign(buffers, {name: copies.get(id(buffer)) for name, buffer in buffers.items()})
        params: list[Tensor] = [param for param in model.parameters() if _storage_of(param) is not None]
        for param in params:
            stack.callback(setattr, param, "data", param.data)
        backups = _Backups(params)
        stack.callback(backups.restore)
        with backups:
            yield


def _assign(buffers: dict[str, Any], values: dict[str, Any]) -> None:
    for name in [name for name, _ in buffers.items() if name not in values]:
        del buffers[name]
    for name, value in values.items():
        buffers[name] = value
