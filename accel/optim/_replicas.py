"""Whether parameters belong to a wrapper that averages their gradients only as backward ends."""

import gc
import sys
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ._shards import sharding_of

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_last_census: object = None


def wrapper_of(params: Sequence[Tensor]) -> str | None:
    """The name of that wrapper, if there is one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    if any(map(_torch.is_sharded_by_fsdp1, params)):
        return "FSDP1"
    if gc.get_freeze_count():  # the search would miss what is frozen
        return "DDP" if any(sharding_of(param) is None for param in params) else None
    replicated = {id(param) for wrapper in _live_wrappers() for param in wrapper.parameters()}
    return "DDP" if not replicated.isdisjoint(map(id, params)) else None


def _live_wrappers() -> list[DistributedDataParallel]:
    """DDP leaves no mark on a parameter or a graph, so this searches the heap; but only when one may have been made."""
    global _last_census
    if _census() != _last_census:
        _wrappers.update(each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        _last_census = _census()
    return [wrapper for wrapper in _wrappers if hasattr(wrapper, "reducer")]


def _census() -> tuple[int, ...]:
    """Each instance holds a reference to its class."""
    classes: list[type] = [DistributedDataParallel]
    for kind in classes:
        classes += kind.__subclasses__()
    return len(_wrappers), *map(sys.getrefcount, classes)
