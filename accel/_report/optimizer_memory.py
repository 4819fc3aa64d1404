"""What an optimizer holds. Adam and SGD make their state only at their first step, so theirs is worked out."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..optim import FusedAdam, FusedAdamW, FusedSGD
from ..optim._packing import SMALLEST
from .objective import tensors_of

Group = dict[str, Any]

_PACKED = 1 + 2 / 32  # bytes for each element: a code, and its share of a scale
_OURS = FusedAdamW, FusedAdam, FusedSGD
_TORCHS = torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD  # in the same order
_ADAMW: Group = {"betas": None}


class OptimizerMemory(NamedTuple):
    state: int
    packed_state: int  # with `state_bits=8`
    temporaries: int  # of its step, which a fused one does without
    whose: str  # for the reader
    fused: str | None  # the class of accel's that takes the same steps


def local_elements(param: Tensor) -> int:
    return (param.to_local() if hasattr(param, "to_local") else param).numel()  # type: ignore[attr-defined]


def _state_of(param: Tensor, group: Group, is_packed: bool) -> float:
    count = 2 + bool(group.get("amsgrad")) if "betas" in group else int(bool(group.get("momentum")))
    has_master = bool(group.get("master_weights")) and param.itemsize == 2
    if is_packed and param.numel() >= SMALLEST and not param.is_complex():
        return local_elements(param) * (count * _PACKED + has_master)
    is_wide = has_master or (is_packed and param.itemsize == 2)
    return local_elements(param) * (count + has_master) * (4 if is_wide else param.itemsize)


def _temporaries_of(params: list[Tensor], group: Group) -> int:
    """In torch. With `foreach`, its default on a GPU, it makes a copy of all the tensors at once."""
    sizes = [local_elements(each) * each.itemsize for each in params]
    is_adam = "betas" in group
    decays = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    if group.get("fused") or not sizes:
        return 0
    if group.get("foreach") or (group.get("foreach") is None and params[0].is_cuda):
        return sum(sizes) * (is_adam or decays)
    # The last tensor's result lives on while the next one's two are made.
    pairs = zip([0, *sizes], sizes, strict=False)
    return max(is_adam * (last + 2 * size) + (decays + bool(group.get("nesterov"))) * size for last, size in pairs)


def memory_of(
    optimizer: Any, trained: list[Tensor], bytes_in: Callable[[Iterable[Tensor]], int], on_gpus: bool
) -> OptimizerMemory:
    """Without an optimizer, that of torch's AdamW for the `trained` tensors."""
    while hasattr(optimizer, "optimizer"):  # Accelerate's and Lightning's wrappers
        optimizer = optimizer.optimizer
    name = type(optimizer).__name__
    actual = 0 if optimizer is None else bytes_in(tensors_of(list(optimizer.state.values())))
    fused = next((pair[0] for pair in zip(_OURS, _TORCHS, strict=True) if isinstance(optimizer, pair)), None)
    if fused is None and actual:
        return OptimizerMemory(actual, actual, 0, f"of your {name}, without the temporaries of its step", None)
    state = packed = temporaries = 0.0
    for group in [_ADAMW | {"params": trained}] if fused is None else optimizer.param_groups:
        params = [each for each in group["params"] if each.requires_grad and (each.is_cuda or not on_gpus)]
        state += sum(_state_of(each, group, bool(group.get("state_bits"))) for each in params)
        packed += sum(_state_of(each, group, True) for each in params)
        temporaries = max(temporaries, 0 if isinstance(optimizer, _OURS) else _temporaries_of(params, group))
    state = max(state, actual)
    if optimizer is None:
        whose, fused = "if it is torch's AdamW; optimizer= names yours", FusedAdamW
    else:
        whose = f"of your {name}" if fused else f"as AdamW's, since your {name} has none before its first step"
    twin = None if fused is None else fused.__name__
    return OptimizerMemory(int(state), int(min(state, packed)), int(temporaries), whose, twin)
