"""Which op a tensor is counted under, why it stays, and what would remove it."""

import math
from typing import NamedTuple

import torch

from .._convert import ops
from .._core.calls import Effect
from .._runtime import devices
from .op_profile import Allocation, OpProfile

_NOTHING = "nothing"
_FACTORIES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CASTS = {"to", "float", "double", "half", "bfloat16", "type", "type_as"}
_PLAINER_NAMES = {
    "Projection": "the loss",  # the report's own
    "truediv": "div",
    "rdiv": "div",
    "rtruediv": "div",
    "radd": "add",
    "rmul": "mul",
    "rsub": "sub",
    "scaled_dot_product_attention": "attention",
    "multi_head_attention_forward": "attention",
}


class Advice(NamedTuple):
    cause: str
    remedy: str


def plainer(name: str) -> str:
    return _PLAINER_NAMES.get(name.strip("_"), name.strip("_"))


def op_of(tensor: Allocation) -> str:
    name = plainer(getattr(tensor.function, "__name__", tensor.aten_op))
    if tensor.is_logits:
        return "logits"
    if tensor.aten_op == "_to_copy" or name in _CASTS:
        return "casts"
    return "custom ops" if name in _FACTORIES and tensor.is_in_function else name


def _can_be_replayed(tensor: Allocation) -> bool:
    if op_of(tensor) == "custom ops":  # if they have no effects
        return tensor.keeper is not None and tensor.dtype.is_floating_point
    declared = ops.declaration_of(tensor.function)
    return declared.effect not in (Effect.UNKNOWN, Effect.BACKWARD) and declared.pure is not False


def advice_for(tensor: Allocation, profile: OpProfile) -> Advice:
    """For a tensor that is held with accel."""
    has_budget, defers_logits = profile.has_budget, profile.defers_logits
    if tensor.device.type == "meta":
        return Advice("it is on the meta device", _NOTHING)
    if tensor.is_logits and not defers_logits:
        return Advice("the loss keeps them", "defer_logits=True")
    if tensor.is_logits:
        return Advice("they were needed whole, or come from outside the converted model", _NOTHING)
    if tensor.is_in_loss:
        return Advice("the loss is outside the converted model", "computing it inside")
    if not tensor.is_recorded:
        return Advice("it is outside the converted modules", "converting the outermost module")
    if tensor.is_bypassed:
        return Advice("convert is off there", "a budget, in place of any checkpointing")
    if tensor.dtype == torch.int32 and tensor.aten_op in _FACTORIES:
        return Advice("packed bits", _NOTHING)
    if not devices.is_large(math.prod(tensor.shape), tensor.dtype.itemsize, tensor.device):
        return Advice("too small to be worth recomputing", _NOTHING)
    if tensor.has_escaped:
        remedy = _NOTHING if has_budget else "a budget, if it was a custom op"
        return Advice("it went to code that may change it unseen: .data, numpy or a custom op", remedy)
    if tensor.keeper is None and not has_budget:
        return Advice("kept where only a budget looks, as by a custom autograd Function", "a budget")
    cause = "the budget keeps it" if tensor.keeper is None else f"needed by {plainer(tensor.keeper)}"
    if not _can_be_replayed(tensor):
        return Advice(f"{cause}, and cannot be recomputed", _NOTHING)
    return Advice(cause, "a tighter budget, down to the floor" if has_budget else "a budget")
