"""DTensors, as FSDP2 and tensor parallelism make them. Each rank steps its own part."""

import sys
from typing import Any, NamedTuple

from torch import Size, Tensor

from .._runtime.layout import Dims, strides_in_order

ParamTensors = dict[str, Tensor]  # a parameter, its gradient and its state, by name


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]

    def total(self, own_sum: Tensor) -> Tensor:
        """The sum over all ranks, with replicas counted once. It is a collective."""
        from torch.distributed.tensor import DTensor, Partial

        placements = [each if each.is_replicate() else Partial() for each in self.placements]
        return DTensor.from_local(own_sum, self.mesh, placements).full_tensor()


def sharding_of(tensor: Tensor) -> Sharding | None:
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return None
    return Sharding(tensor.device_mesh, tuple(tensor.placements))


def own_part(tensor: Any) -> Tensor:
    return tensor if sharding_of(tensor) is None else tensor.to_local()


def joined(part: Tensor, shape: Dims, sharding: Sharding | None) -> Tensor:
    """The tensor of which this rank has that contiguous part."""
    if sharding is None:
        return part
    from torch.distributed.tensor import DTensor

    strides = strides_in_order(shape, range(len(shape))[::-1])
    whole = DTensor.from_local(part, *sharding, shape=Size(shape), stride=strides)
    return whole.to(part.device)  # `from_local` moves it to the mesh's device, where offloaded shards are not


def resharded(tensor: Any, sharding: Sharding | None) -> Tensor:
    """A plain tensor is taken to be the same on all ranks."""
    if sharding_of(tensor) == sharding:
        return tensor
    if sharding is None:
        return tensor.full_tensor()
    from torch.distributed.tensor import distribute_tensor

    if sharding_of(tensor) is None:
        return distribute_tensor(tensor, *sharding, src_data_rank=None)
    return tensor.redistribute(*sharding)
