"""What a training step holds besides activations: weights, their gradients, optimizer state and inputs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._core.arguments import parts_of
from ..optim import FusedAdam, FusedAdamW, FusedSGD
from ..optim._early import bucket_bytes
from ..optim._packing import SMALLEST
from .allocator import AllocatorReading, gpus_among
from .objective import tensors_of
from .workload import Workload

_PACKED = 1 + 2 / 32  # bytes for each element: a code, and its share of a scale
_ADAMS = torch.optim.Adam, torch.optim.AdamW, FusedAdam, FusedAdamW
_SGDS = torch.optim.SGD, FusedSGD
_DEFAULT_GROUP: dict[str, Any] = {"betas": None}  # AdamW's


class Savings(NamedTuple):
    """The optimizer's options, which change no activation."""

    step_in_backward: bool = False
    state_bits: bool = False


class WholeStep(NamedTuple):
    """Bytes on this rank, and on the GPUs if the step uses any."""

    weights: int
    gradients: int
    state: int
    packed_state: int  # with `state_bits=8`
    inputs: int
    optimizer: str | None  # the name of the one whose state is counted, if it is the user's
    local_share: float  # of a gradient as backward makes it

    def fixed(self, savings: Savings) -> int:
        return self.weights + self.inputs + (self.packed_state if savings.state_bits else self.state)

    def peak_of(self, reading: AllocatorReading, savings: Savings) -> int:
        """Of a step that starts without gradients. Each stays from when it is complete until it is applied."""
        peak, waiting = 0, 0.0
        for span in reading.spans:
            peak = max(peak, span.peak + int(waiting))
            waiting += span.gradient * self.local_share
            if savings.step_in_backward and waiting >= bucket_bytes(self.gradients):
                waiting = 0
        return self.fixed(savings) + peak


def _own_parts(tensor: Tensor) -> list[Tensor]:
    """With the scales that a quantised weight has as attributes."""
    if _torch.inner_tensors_of(tensor) is not None or tensor.layout != torch.strided:
        return parts_of(tensor)
    return [tensor, *tensors_of(vars(tensor))]


def _bytes_in(tensors: Iterable[Tensor], on_gpus: bool) -> int:
    parts = (part for tensor in tensors for part in _own_parts(tensor) if part.is_cuda or not on_gpus)
    storages = (_torch.own_storage(part) for part in parts if _torch.has_storage(part))
    return sum({_torch.address_of(storage): storage.nbytes() for storage in storages}.values())


def _local_elements(param: Tensor) -> int:
    return (param.to_local() if hasattr(param, "to_local") else param).numel()  # type: ignore[attr-defined]


def _state_of(param: Tensor, group: dict[str, Any], is_packed: bool) -> float:
    """Adam's or SGD's, which they make only at their first step."""
    count = 2 + bool(group.get("amsgrad")) if "betas" in group else int(bool(group.get("momentum")))
    has_master = bool(group.get("master_weights")) and param.itemsize == 2
    if is_packed and param.numel() >= SMALLEST and not param.is_complex():
        return _local_elements(param) * (count * _PACKED + has_master)
    is_wide = has_master or (is_packed and param.itemsize == 2)
    return _local_elements(param) * (count + has_master) * (4 if is_wide else param.itemsize)


def _state(optimizer: Any, trained: list[Tensor], on_gpus: bool) -> tuple[int, int, str | None]:
    """As it is, and packed. An optimizer of another kind counts as AdamW until it has state."""
    while hasattr(optimizer, "optimizer"):  # Accelerate's and Lightning's wrappers
        optimizer = optimizer.optimizer
    is_known = isinstance(optimizer, (*_ADAMS, *_SGDS))
    actual = 0 if optimizer is None else _bytes_in(tensors_of(list(optimizer.state.values())), on_gpus)
    if not is_known and actual:
        return actual, actual, type(optimizer).__name__
    groups = optimizer.param_groups if is_known else [_DEFAULT_GROUP | {"params": trained}]
    params = [
        (each, group) for group in groups for each in group["params"]
        if each.requires_grad and (each.is_cuda or not on_gpus)
    ]  # fmt: skip
    state = max(actual, int(sum(_state_of(each, group, bool(group.get("state_bits"))) for each, group in params)))
    packed = min(state, int(sum(_state_of(each, group, True) for each, group in params)))
    return state, packed, type(optimizer).__name__ if is_known else None


def whole_step_of(workload: Workload, devices: set[torch.device], optimizer: object) -> WholeStep:
    on_gpus = bool(gpus_among(devices))
    modules = [module for model in workload.models for module in nn.Module.modules(model)]
    attributes = [each for module in modules for each in (*vars(module).values(), *_torch.buffers_of(module).values())]
    weights = [*workload.parameters.values(), *(each for each in attributes if isinstance(each, Tensor))]
    trained = [each for each in workload.parameters.values() if each.requires_grad and (each.is_cuda or not on_gpus)]
    gradients = sum(_local_elements(each) * each.itemsize for each in trained)
    state, packed, name = _state(optimizer, trained, on_gpus)
    inputs = [each for argument in (*workload.args, *workload.kwargs.values()) for each in tensors_of(argument)]
    local_share = gradients / max(1, sum(each.numel() * each.itemsize for each in trained)) if trained else 1.0
    return WholeStep(
        _bytes_in(weights, on_gpus), gradients, state, packed, _bytes_in(inputs, on_gpus), name, local_share
    )
