"""What a training step holds besides activations: weights, their gradients, optimizer state and inputs."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._core.arguments import parts_of
from ..optim._early import bucket_bytes
from .allocator import AllocatorReading, gpus_among
from .objective import tensors_of
from .optimizer_memory import OptimizerMemory, local_elements, memory_of
from .workload import Workload


class Savings(NamedTuple):
    """What accel's optimizers offer, which changes no activation. The last two need the first."""

    fused: bool = False
    step_in_backward: bool = False
    state_bits: bool = False


class WholeStep(NamedTuple):
    """Bytes on this rank, and on the GPUs if the step uses any."""

    weights: int
    gradients: int
    inputs: int
    optimizer: OptimizerMemory
    local_share: float  # of a gradient as backward makes it

    def fixed(self, savings: Savings) -> int:
        return (
            self.weights + self.inputs + (self.optimizer.packed_state if savings.state_bits else self.optimizer.state)
        )

    def offers(self) -> list[Savings]:
        """In the order in which they are advised. Those with `state_bits` give up precision."""
        ours = [Savings(True, in_backward, packed) for packed in (False, True) for in_backward in (False, True)]
        return [Savings(), *(ours if self.optimizer.fused else ())]

    def peak_of(self, reading: AllocatorReading, savings: Savings) -> int:
        """Of a step that starts without gradients. Each stays from when it is complete until it is applied."""
        peak, waiting = 0, 0.0
        for span in reading.spans:
            peak = max(peak, span.peak + int(waiting))
            waiting += span.gradient * self.local_share
            if savings.step_in_backward and waiting >= bucket_bytes(self.gradients):
                waiting = 0
        return self.fixed(savings) + max(peak, 0 if savings.fused else int(waiting) + self.optimizer.temporaries)


def _own_parts(tensor: Tensor) -> list[Tensor]:
    """With the scales that a quantised weight has as attributes."""
    if _torch.inner_tensors_of(tensor) is not None or tensor.layout != torch.strided:
        return parts_of(tensor)
    return [tensor, *tensors_of(vars(tensor))]


def _bytes_in(tensors: Iterable[Tensor], on_gpus: bool) -> int:
    parts = (part for tensor in tensors for part in _own_parts(tensor) if part.is_cuda or not on_gpus)
    storages = (_torch.own_storage(part) for part in parts if _torch.has_storage(part))
    return sum({_torch.address_of(storage): storage.nbytes() for storage in storages}.values())


def whole_step_of(workload: Workload, devices: set[torch.device], optimizer: object) -> WholeStep:
    on_gpus = bool(gpus_among(devices))
    modules = workload.modules()
    attributes = [each for module in modules for each in (*vars(module).values(), *_torch.buffers_of(module).values())]
    weights = [*workload.parameters.values(), *(each for each in attributes if isinstance(each, Tensor))]
    trained = [each for each in workload.parameters.values() if each.requires_grad and (each.is_cuda or not on_gpus)]
    gradients = sum(local_elements(each) * each.itemsize for each in trained)
    bytes_in = functools.partial(_bytes_in, on_gpus=on_gpus)
    own = memory_of(optimizer, trained, bytes_in, on_gpus)
    inputs = [each for argument in (*workload.args, *workload.kwargs.values()) for each in tensors_of(argument)]
    local_share = gradients / max(1, sum(each.numel() * each.itemsize for each in trained)) if trained else 1.0
    return WholeStep(bytes_in(weights), gradients, bytes_in(inputs), own, local_share)
