"""Wrappers that change what a step or a load must do, and leave no mark on the optimizer. The call stack shows them."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling

# Each gives the optimizer of a rank a part of the model, or of its flattened weights.
_PARTITIONERS = (
    "torch.distributed.optim.zero_redundancy_optimizer", "deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer",
    "fairscale.optim.oss",
)  # fmt: skip
# Each stands in for an optimizer, but keeps an attribute that is assigned to it.
_STAND_INS = (
    "accelerate.optimizer", "lightning.pytorch.core.optimizer", "pytorch_lightning.core.optimizer",
    "torch.distributed.optim.zero_redundancy_optimizer",
)  # fmt: skip


def _frames_in(modules: tuple[str, ...]) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame
        frame = frame.f_back


def partitioner() -> str | None:
    """The module of the wrapper that is stepping this rank's part, if there is one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return next((frame.f_globals["__name__"] for frame in _frames_in(_PARTITIONERS)), None)


def wrapper_with_own_limit(limit: object) -> str | None:
    """The class of a wrapper that is stepping, if it has another `max_grad_norm` than this."""
    if is_dynamo_compiling() or sys.modules.keys().isdisjoint(_STAND_INS):
        return None
    for frame in _frames_in(_STAND_INS):
        wrapper = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        own = getattr(wrapper, "__dict__", {}).get("max_grad_norm", limit)
        if own is not limit and own != limit:
            return type(wrapper).__name__
    return None


def is_loading_from_rank0() -> bool:
    """Whether torch's helper is loading a state dict on all ranks, which it has just broadcast."""
    frames = _frames_in(("torch.distributed.checkpoint.state_dict",))
    options = (frame.f_locals.get("info") for frame in frames if frame.f_code.co_name == "_load_optim_state_dict")
    return any(getattr(each, "broadcast_from_rank0", False) for each in options) and torch.distributed.is_initialized()


def is_sharded_scaler(frame: FrameType) -> bool:
    """Whether the frame runs a method of a ShardedGradScaler."""
    module = sys.modules.get("torch.distributed.fsdp.sharded_grad_scaler")
    is_scalers = module is not None and frame.f_code.co_name == "step"
    return is_scalers and isinstance(frame.f_locals.get("self"), module.ShardedGradScaler)  # type: ignore[union-attr]
