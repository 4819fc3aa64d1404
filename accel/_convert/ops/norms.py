"""The norms. Their formulas read the statistics that torch's nodes save, so that a rebuild is one pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor

from ..._core.graph import Op
from ..._core.replay import Expression
from ..._lanes.values import Rule
from ..._ops.norms import local_batch_norm
from ..._rules.arithmetic import affine
from ..._rules.norms import normalise, scale_and_shift, scale_and_shift_by_variance
from ..._runtime import broadcast, devices, gate
from .declaration import Declaration, Term, to_float_like

_SAMPLES = 1024


def _formula_holds(op: Op, result: Tensor, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether a norm's formula gives what torch gave."""
    # On the CPU, a norm with half-type weights saves its statistics rounded, though it used them unrounded.
    if (op.statistics and op.statistics[-1].itemsize == 2) or gate.backend_of(result).is_capturing():
        return False
    assert op.declaration.formula is not None
    with torch.no_grad():
        formula = op.declaration.formula(op, *args, **kwargs)
        return formula is not None and _agrees(formula, result)


def _agrees(formula: Expression, result: Tensor) -> bool:
    """On a sample, so that the first step needs no more memory than the others."""
    flat = torch.arange(_SAMPLES, device=result.device) * 2654435761 % result.numel()  # a prime, to fit no stride
    index = []
    for size in reversed(result.shape):
        index.append(flat % size)
        flat = flat // size

    def sample(tensor: Tensor) -> Tensor:
        return tensor.expand(result.shape)[tuple(reversed(index))].double()

    found = formula.rule(*(sample(term) if isinstance(term, Tensor) else term for term in formula.terms))
    expected, tolerance = sample(result), 1e-2 if result.itemsize == 2 else 1e-4
    return bool((found - expected).norm() < tolerance * expected.norm())


def _viewed(shape: Sequence[int], *tensors: Tensor | None) -> list[Tensor | None]:
    return [each if each is None or each.shape == shape else each.reshape(shape) for each in tensors]


def _affine(
    op: Op, input: Term, samples: int, shape: Sequence[int], fold: Rule, *operands: broadcast.Input
) -> Expression:
    """`fold(*operands)`, in this shape, gives a scale and a shift for each channel of so many samples."""
    meta = op.result
    dtype = torch.promote_types(meta.dtype, torch.float32)
    scale, shift = (torch.empty(shape, dtype=dtype, device=meta.device) for _ in range(2))
    broadcast.run(fold, [scale, shift], *operands)
    beside_input = samples, -1, *[1] * (len(meta.shape) - 2)
    return Expression(affine, (input, scale.view(beside_input), shift.view(beside_input)), meta)


def _batch_norm(
    op: Op, input: Term, running_mean: Tensor, running_var: Tensor, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Expression | None:  # fmt: skip
    shape = op.result.shape[1:2]
    if not training:
        operands = *_viewed(shape, running_mean, running_var, weight, bias), float(eps)
        return _affine(op, input, 1, shape, scale_and_shift_by_variance, *operands)
    if len(op.statistics) < 2:
        return None
    return _affine(op, input, 1, shape, scale_and_shift, *_viewed(shape, *op.statistics[-2:], weight, bias))


def _batch_norm_is_frozen(
    input: Tensor, running_mean: object, running_var: object, weight: Tensor | None = None, bias: object = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> bool:  # fmt: skip
    return not training and (weight is None or not weight.requires_grad)


def _by_group(op: Op, input: Term, groups: int, weight: Tensor | None, bias: Tensor | None) -> Expression | None:
    """The statistics are those of each group of channels, in each sample."""
    if len(op.statistics) < 2:
        return None
    samples, channels = op.result.shape[:2]
    shape = samples, groups, channels // groups
    operands = *_viewed((samples, groups, 1), *op.statistics[-2:]), *_viewed(shape[1:], weight, bias)
    return _affine(op, input, samples, shape, scale_and_shift, *operands)


def _group_norm(
    op: Op, input: Term, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Expression | None:  # fmt: skip
    return _by_group(op, input, num_groups, weight, bias)


def _group_norm_of_a_copy(
    call: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
) -> Callable[[], Tensor] | None:
    """CUDA's kernel wants a contiguous input, and torch would make and save that copy out of our sight."""
    if _is_followed(input) and not input.is_contiguous() and _group_norm_loses_layout(input.device):
        return lambda: call(input.contiguous(), *args, **kwargs)
    return None


@functools.cache
def _group_norm_loses_layout(device: torch.device) -> bool:
    sample = torch.ones(2, 2, 2, 2, dtype=torch.float32, device=device).contiguous(memory_format=torch.channels_last)
    return TF.group_norm(sample, 1).is_contiguous()


def _instance_norm(
    op: Op, input: Term, running_mean: object = None, running_var: object = None, weight: Tensor | None = None,
    bias: Tensor | None = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Expression | None:  # fmt: skip
    return _by_group(op, input, op.result.shape[1], weight, bias) if use_input_stats else None


def _layer_norm(
    op: Op, input: Term, normalized_shape: object, weight: Term = None, bias: Term = None, eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Expression | None:  # fmt: skip
    return (
        Expression(normalise, (input, *op.statistics[-2:], weight, bias), op.result) if len(op.statistics) > 1 else None
    )


def _rms_norm(
    op: Op, input: Term, normalized_shape: Sequence[int], weight: Term = None, eps: float | None = None
) -> Expression | None:
    """Only CUDA has it as one node, with one statistic."""
    dims = len(normalized_shape)
    shape = *op.result.shape[:-dims], *[1] * dims
    if len(op.statistics) != 1 or op.statistics[0].numel() != torch.Size(shape).numel():
        return None
    return Expression(normalise, (input, None, op.statistics[0].view(shape), weight, None), op.result)


def _is_followed(input: Tensor) -> bool:
    return gate.saves(input) and devices.is_large(input.numel(), input.itemsize, input.device)


def _composed_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Callable[[], Tensor] | None:
    """The calls of which torch composes it on the CPU."""
    if not (_is_followed(input) and input.is_contiguous()) or devices.behaviour_of(input.device).fuses_rms_norm:
        return None
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else ()
    weight_fits = weight is None or (weight.shape, weight.dtype) == (shape, input.dtype)
    if not (shape and input.shape[-len(shape) :] == shape and weight_fits) or torch.is_autocast_enabled("cpu"):
        return None
    return lambda: _by_plain_ops(input, len(shape), weight, eps)


def _by_plain_ops(input: Tensor, dims: int, weight: Tensor | None, eps: float | None) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean_square = wide.pow(2).mean(tuple(range(-dims, 0)), keepdim=True)
    result = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (result if weight is None else result * weight).to(input.dtype)


# They all repeat: running statistics are small, so a replay updates its own copies of them.
_NORM = Declaration("a norm", smooth=True, repeats=True, formula_holds=_formula_holds)
_GROUP_NORM = _NORM.but("group_norm", autocast=to_float_like(lambda x: TF.group_norm(x, 1)), formula=_group_norm)

DECLARATIONS = [
    _NORM.but(
        "F.batch_norm",
        updates_others=True, route=local_batch_norm.batch_norm, reads_only_shape=_batch_norm_is_frozen,
        formula=_batch_norm,
    ),
    _NORM.but("F.instance_norm", updates_others=True, formula=_instance_norm),
    _GROUP_NORM.but("F.group_norm", composite=functools.partial(_group_norm_of_a_copy, TF.group_norm)),
    _GROUP_NORM.but("torch.group_norm", composite=functools.partial(_group_norm_of_a_copy, torch.group_norm)),
    _NORM.but("layer_norm", autocast=to_float_like(lambda x: TF.layer_norm(x, (2,))), formula=_layer_norm),
    _NORM.but(
        "rms_norm",
        autocast=to_float_like(lambda x: TF.rms_norm(x, (2,))), composite=_composed_rms_norm, formula=_rms_norm,
    ),
    Declaration("torch.batch_norm torch.instance_norm", updates_others=True, smooth=True),
]  # fmt: skip
