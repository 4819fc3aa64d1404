"""`record_stream` says that another stream reads a tensor. It guards memory from the allocator, but not from accel.

So each call is noted here, and a loss does not write its gradient over logits that another stream may read.
"""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _torch
from .._host import tripwires

_recorded: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_recorded(tensor: Tensor) -> bool:
    """Whether another stream may still read its memory, though no tensor does."""
    return tensor.untyped_storage() in _recorded


def noting(record_stream: Callable[[Tensor, torch.Stream], None]) -> Callable[[Tensor, torch.Stream], None]:
    @functools.wraps(record_stream)
    def noted(tensor: Tensor, /, s: torch.Stream) -> None:
        if not is_compiling():
            with _torch.outside_torch_function():
                _note(tensor, s)
        record_stream(tensor, s)

    return noted


def _note(tensor: Tensor, stream: torch.Stream) -> None:
    if type(tensor) is not Tensor or not _torch.has_storage(tensor):
        return
    _recorded.add(tensor.untyped_storage())
    if _torch.is_copy_on_write(tensor):  # which the allocator would ignore
        tripwires.trip_at(_torch.storage_address(tensor))
    if _torch.is_copy_on_write(tensor):
        # A loss has the other half, and gets the memory that `stream` has read so far. Both are on the default stream.
        home = torch.cuda.default_stream(tensor.device)
        home.wait_stream(stream)
        tensor.data_ptr()
        stream.wait_stream(home)


if torch.backends.cuda.is_built():
    Tensor.record_stream = noting(Tensor.record_stream)  # type: ignore[assignment,method-assign]
