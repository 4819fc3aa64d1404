"""DTensors, as FSDP2 and tensor parallelism make them. Each rank steps its own part."""

import sys
from typing import Any, NamedTuple

from torch import Tensor

from .._rules.optimizers import COUNTER, GRAD, PARAM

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


def own_parts(tensors: ParamTensors) -> ParamTensors:
    """This rank's part of each. State that is placed unlike its parameter leaves them all to DTensor's own ops."""
    sharding = sharding_of(tensors[PARAM])
    if sharding is None:
        return tensors
    grad: Any = tensors[GRAD]
    if sharding_of(grad) not in (sharding, None):  # such as a partial sum
        tensors = tensors | {GRAD: grad.redistribute(*sharding)}
    if any(sharding_of(tensor) != sharding for name, tensor in tensors.items() if name != COUNTER):
        return tensors
    return {name: own_part(tensor) for name, tensor in tensors.items()}
