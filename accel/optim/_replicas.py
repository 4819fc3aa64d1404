"""Whether parameters belong to a wrapper that averages their gradients only as backward ends."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ._instances import Instances
from ._shards import sharding_of

_wrappers = Instances(DistributedDataParallel)


def wrapper_of(params: Sequence[Tensor]) -> str | None:
    """The name of that wrapper, if there is one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    if any(map(_torch.is_sharded_by_fsdp1, params)):
        return "FSDP1"
    wrappers = _wrappers.find()
    if not _wrappers.is_complete and any(sharding_of(param) is None for param in params):
        return "DDP, which gc.freeze() may hide,"
    replicated = {id(param) for wrapper in wrappers if hasattr(wrapper, "reducer") for param in wrapper.parameters()}
    return None if replicated.isdisjoint(map(id, params)) else "DDP"
