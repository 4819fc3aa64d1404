"""What `convert` does with each torch callable. It knows ops, never models."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from .. import _torch
from .._ops.masked import activations, bounds, pooling, selection
from .._ops.norms import local_batch_norm
from .._rules import arithmetic, norms, smooth
from .._rules import masked as masked_rules
from .._runtime import broadcast
from .._runtime.scalars import narrowed
from .ledger import Owned, Step
from .nodes import BATCH_NORMS


def _callables(names: str, *owners: Any) -> list[Any]:
    return [
        getattr(owner, name)
        for name in names.split()
        for owner in owners or (torch, Tensor, TF)
        if hasattr(owner, name)
    ]


def _table(*rows: tuple[list[Any], Any]) -> dict[Any, Any]:
    return {func: value for funcs, value in rows for func in funcs}


def _same_name(module: Any, names: str) -> list[tuple[list[Any], Any]]:
    return [(_callables(name), getattr(module, name)) for name in names.split()]


# Calls that go to accel's op, which takes the same arguments. torch has parsed them by the time they arrive.
# dropout and rrelu are not here: they must draw torch's own numbers.
ROUTES: dict[Any, Callable[..., Any]] = _table(
    *_same_name(activations, "relu relu_ relu6 hardtanh hardtanh_ threshold threshold_ leaky_relu leaky_relu_"),
    *_same_name(activations, "hardsigmoid hardshrink softshrink abs abs_"),
    *_same_name(bounds, "clamp clamp_ clamp_min clamp_min_ clamp_max clamp_max_ clip clip_ maximum minimum max min"),
    *_same_name(selection, "masked_fill masked_fill_ masked_select masked_scatter masked_scatter_"),
    *_same_name(pooling, "max_pool1d max_pool2d max_pool3d"),
    (_callables("__abs__ absolute"), activations.abs),
    ([torch.where], selection.where),
    ([Tensor.where], lambda input, condition, other: selection.where(condition, input, other)),
)


# How a result follows from the arguments: describe(result, *args, **kwargs) -> Step, or None.
# The masked ops need no row: every continuous rule in `_rules/masked.py` is a step.


def _statistics(result: Tensor, *node_names: str) -> list[Tensor] | None:
    """The mean and the inverse deviation that a norm's node saved."""
    node = _torch.base_of(result).grad_fn
    if type(node).__name__ not in node_names:
        return None
    return [each.detach() for name in ("result1", "result2") if (each := _torch.saved(node, name)) is not None]


def _coarse(statistics: list[Tensor]) -> bool:
    """On the CPU, a norm with half-type weights saves its statistics rounded, though it used them unrounded."""
    return any(each.itemsize == 2 for each in statistics)


def _per_channel(input: Tensor, *tensors: Tensor | None) -> list[Any]:
    shape = (-1, *[1] * (input.dim() - 2))
    return [None if each is None else each.detach().reshape(shape) for each in tensors]


def _batch_norm(
    result: Tensor, input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Step | None:  # fmt: skip
    if isinstance(node := result.grad_fn, local_batch_norm.NODE):
        return Step(arithmetic.affine, (input, *map(Owned, node.statistics.unbind()[2:])))
    if training:
        statistics = _statistics(result, *BATCH_NORMS)
    else:
        statistics = [running_mean.clone(), (broadcast.widened(running_var) + eps).rsqrt()]
    if statistics is None:
        return None
    if training and _coarse(statistics):
        return Step(lambda x, w, b: TF.batch_norm(x, None, None, w, b, True, 0.0, eps), (input, weight, bias), False)
    mean, inverse, *affine = _per_channel(input, *statistics, weight, bias)
    return Step(norms.normalise, (input, Owned(mean), Owned(inverse), *affine), kind=(type(result.grad_fn), training))


def _instance_norm(
    result: Tensor, input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Step | None:  # fmt: skip
    statistics = _statistics(result, *BATCH_NORMS) if use_input_stats else None
    if statistics is None:
        return None
    if _coarse(statistics):
        return Step(lambda x, w, b: TF.instance_norm(x, weight=w, bias=b, eps=eps), (input, weight, bias), False)
    spread = [Owned(each.view(*input.shape[:2], *[1] * (input.dim() - 2))) for each in statistics]
    return Step(norms.normalise, (input, *spread, *_per_channel(input, weight, bias)), kind="instance")


def _layer_norm(
    result: Tensor, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    *_: Any, **__: Any,
) -> Step | None:  # fmt: skip
    statistics = _statistics(result, "NativeLayerNormBackward0")
    if statistics is None:
        return None
    if _coarse(statistics):
        return Step(lambda x, w, b: TF.layer_norm(x, normalized_shape, w, b, eps), (input, weight, bias), False)
    return Step(norms.normalise, (input, *map(Owned, statistics), weight, bias), kind="layer")


def _group_norm(
    result: Tensor, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    *_: Any, **__: Any,
) -> Step | None:  # fmt: skip
    statistics = _statistics(result, "NativeGroupNormBackward0")
    if statistics is None:
        return None
    if _coarse(statistics):
        return Step(lambda x, w, b: torch.group_norm(x, num_groups, w, b, eps), (input, weight, bias), False)
    shape = (*input.shape[:2], *[1] * (input.dim() - 2))
    spread = [Owned(each.repeat_interleave(shape[1] // num_groups).view(shape)) for each in statistics]
    return Step(norms.normalise, (input, *spread, *_per_channel(input, weight, bias)), kind="group")


def _rms_norm(result: Tensor, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Step | None:
    """Only CUDA has it as one node. For the CPU, see `composites`."""
    statistics = _statistics(result, "FusedRmsNormBackward0")
    if statistics is None or _coarse(statistics):
        return None
    inverse = statistics[0].view(*input.shape[: -len(normalized_shape)], *[1] * len(normalized_shape))
    return Step(norms.normalise, (input, None, Owned(inverse), weight, None), kind="rms")


def _unary(rule: Callable[..., Any]) -> Callable[..., Step]:
    return lambda result, input, *_, **__: Step(rule, (input,))


def _frozen(option: Any) -> Any:
    """An argument in a form that its owner cannot change before backward."""
    if isinstance(option, list | tuple):
        return tuple(map(_frozen, option))
    if option is None or isinstance(option, numbers.Real | str):
        return option
    raise TypeError(f"{type(option)} may change")


def _by_torch(function: Callable[..., Tensor]) -> Callable[..., Step]:
    """For an op that has no rule: torch's own runs again, as a pass of its own."""

    def describe(result: Tensor, input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Step:
        dtype = result.dtype  # autocast may have changed it
        args, kwargs = _frozen(args), {name: _frozen(option) for name, option in kwargs.items()}
        return Step(lambda x: function(x.to(dtype), *args, **kwargs), (input,), fused=False)

    return describe


def _prelu(result: Tensor, input: Tensor, weight: Tensor) -> Step | None:
    if input.dtype != result.dtype or weight.dtype != result.dtype:  # autocast has cast them, and torch keeps the casts
        return None
    return Step(masked_rules.leaky_relu.forward, (input, *_per_channel(input, weight)))


def _channel_dropout(result: Tensor, input: Tensor, *_: Any, **__: Any) -> Step | None:
    """torch multiplies by one number for each channel of each sample, and saves those."""
    if type(node := result.grad_fn).__name__ != "MulBackward0":
        return None
    return Step(arithmetic.product, (input, Owned(_torch.saved(node, "other"))), kind="channel dropout")


def _binary(rule: Callable[..., Any], result: Tensor, *operands: Any) -> Step | None:
    """None beside a 0-d tensor of another dtype: whether torch rounds it first depends on the op and the device."""
    if any(isinstance(x, Tensor) and not x.dim() and x.dtype != result.dtype for x in operands):
        return None
    return Step(rule, operands)


def _sum(sign: int) -> Callable[..., Step | None]:
    def describe(result: Tensor, input: Any, other: Any, *deprecated: Any, alpha: Any = 1) -> Step | None:
        if deprecated:
            return None
        if result.is_cpu and result.itemsize == 2:  # there, unlike in a product, torch first rounds the numbers
            other, alpha = (
                each if isinstance(each, Tensor) else narrowed(each, result.dtype) for each in (other, alpha)
            )
        return _binary(arithmetic.scaled_sum, result, input, other, sign * alpha)

    return describe


def _product(result: Tensor, input: Any, other: Any) -> Step | None:
    return _binary(arithmetic.product, result, input, other)


def _quotient(result: Tensor, input: Any, other: Any, rounding_mode: str | None = None) -> Step | None:
    return None if rounding_mode else _binary(arithmetic.quotient, result, input, other)


REBUILDS: dict[Any, Callable[..., Step | None]] = _table(
    ([TF.batch_norm], _batch_norm),
    ([TF.instance_norm], _instance_norm),
    (_callables("layer_norm"), _layer_norm),
    (_callables("group_norm"), _group_norm),
    (_callables("rms_norm"), _rms_norm),
    ([TF.silu], _unary(smooth.silu)),
    ([TF.hardswish], _unary(arithmetic.hardswish)),
    (_callables("prelu"), _prelu),
    (_callables("dropout1d dropout2d dropout3d"), _channel_dropout),
    *[([func], _by_torch(func)) for func in _callables("gelu mish elu selu celu softplus glu pad interpolate", TF)],
    (_callables("to type type_as float double half bfloat16 contiguous clone", Tensor), _unary(arithmetic.copy)),
    (_callables("mul mul_ multiply __mul__ __rmul__ __imul__"), _product),
    (_callables("div div_ true_divide __truediv__ __itruediv__"), _quotient),
    (_callables("add add_ __add__ __radd__ __iadd__"), _sum(1)),
    (_callables("sub sub_ __sub__ __isub__"), _sum(-1)),
)  # fmt: skip

DROPOUTS = frozenset([TF.dropout, torch.dropout, torch.dropout_])

# Python functions of torch's whose inner calls are worth seeing.
LOOKED_INTO = frozenset([TF.multi_head_attention_forward])

# Autocast casts the arguments of these out of our sight. So we cast first, and the copies get recipes.
AUTOCAST_TO_HALF = frozenset(
    _callables("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
    + _callables("matmul __matmul__ mm bmm addmm baddbmm scaled_dot_product_attention")
)
AUTOCAST_TO_FLOAT_ON_CUDA = frozenset(_callables("layer_norm group_norm"))

# Only for speed: their other nodes are views and casts, which need not be searched.
ONE_NODE_SAVES = frozenset(_callables("linear matmul __matmul__"))

BACKWARDS = frozenset([Tensor.backward, torch.autograd.backward, torch.autograd.grad])
