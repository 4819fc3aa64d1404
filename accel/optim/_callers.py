"""Wrappers that change what a step must do, and leave no mark on the optimizer. The call stack shows them."""

import sys
from types import FrameType

import torch

# Each gives the optimizer of a rank a part of the model, or of its flattened weights.
_PARTITIONERS = (
    "torch.distributed.optim.zero_redundancy_optimizer", "deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer",
    "fairscale.optim.oss",
)  # fmt: skip


def partitioner() -> str | None:
    """The module of the wrapper that is stepping this rank's part, if there is one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (module := str(frame.f_globals.get("__name__"))).startswith(_PARTITIONERS):
            return module
        frame = frame.f_back
    return None


def is_sharded_scaler(frame: FrameType) -> bool:
    """Whether the frame runs a method of a ShardedGradScaler."""
    module = sys.modules.get("torch.distributed.fsdp.sharded_grad_scaler")
    is_scalers = module is not None and frame.f_code.co_name == "step"
    return is_scalers and isinstance(frame.f_locals.get("self"), module.ShardedGradScaler)  # type: ignore[union-attr]
