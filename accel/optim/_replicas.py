"""Whether parameters belong to a wrapper that averages their gradients only as backward ends."""

import gc
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ._shards import sharding_of


class _Search(NamedTuple):
    wrappers: weakref.WeakSet[DistributedDataParallel]
    is_complete: bool  # `gc.freeze` hides whatever existed then


_last_search = _Search(weakref.WeakSet(), is_complete=False)
_last_census: object = None


def wrapper_of(params: Sequence[Tensor]) -> str | None:
    """The name of that wrapper, if there is one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    if any(map(_torch.is_sharded_by_fsdp1, params)):
        return "FSDP1"
    wrappers, is_complete = _search()
    if not is_complete and any(sharding_of(param) is None for param in params):
        return "DDP, which gc.freeze() may hide,"
    replicated = {id(param) for wrapper in wrappers if hasattr(wrapper, "reducer") for param in wrapper.parameters()}
    return None if replicated.isdisjoint(map(id, params)) else "DDP"


def _search() -> _Search:
    """DDP leaves no mark on a parameter or a graph, so this searches the heap; but only when one may have been made."""
    global _last_search, _last_census
    if _census() != _last_census:
        wrappers = weakref.WeakSet(each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        _last_search = _Search(wrappers, is_complete=any(each is DistributedDataParallel for each in gc.get_objects()))
        _last_census = _census()
    return _last_search


def _census() -> tuple[int, ...]:
    """Each instance holds a reference to its class."""
    classes: list[type] = [DistributedDataParallel]
    for kind in classes:
        classes += kind.__subclasses__()
    return len(_last_search.wrappers), *map(sys.getrefcount, classes)
