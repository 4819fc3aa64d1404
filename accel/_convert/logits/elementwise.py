"""Any pure elementwise op keeps deferred logits deferred: torch's own op is called later, on each tile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._ops.losses import tiled
from ..._ops.losses.lazy import DisjointSum, LazyMatrix, Mapped, RowMask, cast
from ..._runtime import gate
from .handlers import below_autograd
from .layouts import Order, in_own_order, order_of
from .operands import can_be_lazy, operand
from .tensor import DEEPEST, DeferredLogits, aten, deferred, is_lazy, matrix_of, values_to_read

# torch does not tag these as pointwise. The losses are elementwise if they reduce nothing.
_UNTAGGED = [
    "masked_fill", "fill", "floor_divide", "rsub", "hardswish", "leaky_relu", "log_sigmoid_forward", "mse_loss",
    "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "hardtanh_backward",
    "softplus_backward", "leaky_relu_backward", "elu_backward", "hardswish_backward", "hardsigmoid_backward",
    "hardshrink_backward", "softshrink_backward", "log_sigmoid_backward", "mse_loss_backward",
    "smooth_l1_loss_backward", "huber_loss_backward", "binary_cross_entropy_backward",
]  # fmt: skip
_NO_REDUCTION = 0

# Neither they nor their derivatives jump. A mask that comes from a comparison is marked by that.
_SMOOTH = [
    "add", "sub", "rsub", "mul", "div", "neg", "pow", "exp", "log", "xlogy", "tanh", "tanh_backward", "sigmoid",
    "sigmoid_backward", "masked_fill", "where",
]  # fmt: skip


def _name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__).removesuffix("_")


@functools.cache
def _is_pointwise(op: Any) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags or op.is_view:
        return False
    is_in_place = op.overloadpacket.__name__.endswith("_")
    like_its_twin = _name_of(op) in _UNTAGGED or (is_in_place and "pointwise" in _torch.tags_of(_name_of(op)))
    return torch.Tag.pointwise in op.tags or (op.namespace == "aten" and like_its_twin)


def is_elementwise(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """With all of its tensors among `args`, so without `out`."""
    if not _is_pointwise(op) or any(isinstance(each, Tensor) for each in kwargs.values()):
        return False
    return _torch.argument_of(op, args, kwargs, "reduction") in (None, _NO_REDUCTION)


def _nonzero_rows(name: str, masks: Sequence[RowMask | None]) -> RowMask | None:
    """Of an op's result, from those of its arguments. So the gradient of an ignored row is never computed."""
    if _torch.current_backward() < 0:  # elsewhere, 0 / 0 must give NaN
        return None
    if name in ("neg", "div") or name.endswith("_backward"):
        return masks[0]
    if name not in ("mul", "add", "sub"):
        return None
    first, second = masks[:2]
    if name == "mul":
        return second if first is None else first if second is None else first & second
    return None if first is None or second is None else first | second


def _are_apart(first: LazyMatrix, second: LazyMatrix) -> bool:
    """As the gradients of two sequences' losses are. A loop may add up any number of those."""
    return first.dtype == second.dtype and not (first.nonzero_mask() & second.nonzero_mask()).any()


def _is_a_number(argument: object) -> bool:
    """CUDA's `log_sigmoid` also passes an empty tensor along."""
    if not isinstance(argument, Tensor):
        return True
    return type(argument) in (Tensor, torch.nn.Parameter, DeferredLogits) and not (argument.dim() and argument.numel())


def results_of(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], like: Tensor, order: Order, call: Callable[..., Any]
) -> list[LazyMatrix | Tensor] | None:
    """Of an elementwise op, with the shape of `like`. `call` stands for the op, and must write to no tile."""
    found = {place: operand(each, like, order) for place, each in enumerate(args) if not _is_a_number(each)}
    matrices = {place: each for place, each in found.items() if each is not None and each.depth < DEEPEST}
    if len(matrices) < len(found):
        return None
    if op is aten.add.Tensor and not kwargs and len(matrices) == 2 and _are_apart(*matrices.values()):
        return [DisjointSum(list(matrices.values()))]
    numbers = [
        None if place in matrices else values_to_read(each).detach().clone() if isinstance(each, Tensor) else each
        for place, each in enumerate(args)
    ]
    places, inputs = list(matrices), list(matrices.values())

    def compute(*tiles: Tensor, result: int | None) -> Any:
        given = numbers.copy()
        for place, tile in zip(places, tiles, strict=True):
            given[place] = tile
        results = call(*given, **kwargs)
        return results if result is None else results[result]

    # torch says what the result's dtype is, and raises for bad arguments.
    trial = compute(*(torch.ones(1, 1, dtype=each.dtype, device=each.device) for each in inputs), result=None)
    trials = dict(enumerate(trial)) if isinstance(trial, tuple) else {None: trial}
    if not all(isinstance(each, Tensor) and can_be_lazy(each.dtype) for each in trials.values()):
        return None
    if not next(iter(trials.values())).numel():
        return None
    nonzero = _nonzero_rows(_name_of(op), [matrices[at].nonzero if at in matrices else None for at in range(len(args))])
    is_smooth = _name_of(op) in _SMOOTH and not kwargs.get("rounding_mode")
    return [
        Mapped(functools.partial(compute, result=key), inputs, each.dtype, nonzero, is_smooth) if each.numel() else each
        for key, each in trials.items()
    ]


def _out_of_place(op: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_elementwise(op, args, kwargs) or _torch.written_by(op, args, kwargs):
        return None
    like = max(filter(is_lazy, args), key=lambda each: (each.numel(), each.dim()), default=None)
    if like is None or not (order := order_of(like)) or not (results := results_of(op, args, kwargs, like, order, op)):
        return None
    tensors = [each if isinstance(each, Tensor) else deferred(each, like.shape, order) for each in results]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


DeferredLogits._for_other_ops.append(_out_of_place)


@below_autograd(aten.clone.default, aten._to_copy.default)
def _copy(
    op: Any, tensor: Tensor, *, dtype: torch.dtype | None = None, layout: torch.layout | None = None,
    device: torch.device | None = None, pin_memory: bool | None = None, non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor | None:  # fmt: skip
    if layout not in (None, torch.strided) or pin_memory or not can_be_lazy(dtype or tensor.dtype):
        return None
    order = order_for(tensor, memory_format)
    if order is None or (matrix := matrix_of(tensor, order)) is None or matrix.depth >= DEEPEST:
        return None
    there = torch.empty(1, dtype=torch.float32, device=device or tensor.device)  # it knows that "cpu:0" is "cpu"
    if there.device != tensor.device and not gate.serves(there):
        return None
    matrix = cast(matrix, dtype or tensor.dtype, there.device)
    if there.is_cpu and not tensor.is_cpu and not tensor.requires_grad and _torch.current_backward() < 0:
        return in_own_order(tiled.materialize(matrix), tensor.shape, order)  # `.cpu()` is meant to outlast the weights
    return deferred(matrix, tensor.shape, order)


def order_for(tensor: Tensor, memory_format: torch.memory_format | None) -> Order | None:
    """That of a copy."""
    if memory_format == torch.contiguous_format:
        return tuple(range(tensor.dim())) or None
    return order_of(tensor) if memory_format in (None, torch.preserve_format) else None
