"""A linear layer and cross entropy as one op, whose logits exist only a tile at a time."""

import functools
import math
import numbers
import weakref
from typing import Any, ClassVar

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._runtime import fingerprints, gate, watch
from . import rows, tile_sizes, tiled
from .cross_entropy import shaped_loss
from .labels import Labels, dtype_of_loss, labels_for, wide
from .lazy import LazyMatrix, Mapped, Product
from .softmaxes import LossGradient

_TORCHS_OWN = getattr(TF, "linear_cross_entropy", None)
_CHANGED = (
    "an argument of linear_cross_entropy was modified by an inplace operation since forward. Backward computes the "
    "logits from it again: step the optimizer, or change the tensor, only after backward."
)


class _ChangeCheck:
    """Versions miss fused optimizers and `.data`."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._fingerprint = weakref.ref(tensor.untyped_storage()), fingerprints.take(tensor)

    def check(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() is self._storage():  # else hooks have copied it, or made it again
            fingerprints.verify(tensor, self._fingerprint, _CHANGED)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits.to(wide(logits.dtype)) / cap) * cap


def _through_cap(grad: Tensor, capped: Tensor, cap: float, dtype: torch.dtype) -> Tensor:
    return torch.ops.aten.tanh_backward(grad, capped / cap).to(dtype)


def _logits(input: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> LazyMatrix:
    product = Product(input, weight, bias)
    return product if cap is None else Mapped(functools.partial(_capped, cap=cap), [product], wide(input.dtype))


class _EarlyGradients:
    """Those of the sum of the losses. Only one loss has them at a time, so they add nothing to backward's peak."""

    waiting: ClassVar[weakref.WeakSet["_EarlyGradients"]] = weakref.WeakSet()

    def __init__(self, gradients: tiled.LinearGradients) -> None:
        self.gradients = gradients
        self.waiting.add(self)


def _pays_to_differentiate_early(input: Tensor, linear_weight: Tensor, labels: Labels) -> bool:
    """That spares a product. In float16 the gradients would underflow before a loss scale arrives."""
    return (
        torch.is_grad_enabled()
        and labels.reduction != "none"
        and input.dtype != torch.float16
        and tiled.can_add_up_blocks(input.dtype, linear_weight.requires_grad)
        and tile_sizes.has_high_blocks(len(input), input.device)
        and not (linear_weight.requires_grad and len(input) < input.shape[1])  # they would outweigh the logits
        and not (_EarlyGradients.waiting or _torch.saving_is_customised() or watch.current.watcher)  # or a budget
    )


def _operands(ctx: Any, input: Tensor, linear_weight: Tensor) -> tuple[Tensor | None, Tensor | None, bool]:
    needs = ctx.needs_input_grad
    return input if needs[1] else None, linear_weight if needs[0] else None, needs[2]


class LinearCrossEntropy(torch.autograd.Function):
    """Backward computes the logits again, unless forward has made the gradients."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, bias: Tensor | None, labels: Labels, cap: float | None,
        shape: tuple[int, ...], is_early: bool,
    ) -> Tensor:  # fmt: skip
        is_trained = any(ctx.needs_input_grad)
        ctx.change_checks = [
            _ChangeCheck(each) for each in (input, linear_weight, bias) if each is not None and is_trained
        ]
        ctx.counted, ctx.early = labels.counted_on_host(), None
        if is_early and is_trained and cap is None and ctx.counted is not None and ctx.counted.any():
            summary, gradients = tiled.summarise_with_gradients(
                Product(input, linear_weight, bias), labels, ctx.counted, *_operands(ctx, input, linear_weight)
            )
            ctx.early = _EarlyGradients(gradients)
        else:
            summary = tiled.summarise(_logits(input, linear_weight, bias, cap), labels, ctx.counted)
        loss, divisor = labels.reduced(summary.losses, summary.shares)
        ctx.save_for_backward(input, linear_weight, bias, summary.norms, divisor, labels.target, labels.weight)
        ctx.labels, ctx.cap = labels._replace(target=None, weight=None), cap  # type: ignore[arg-type]
        return shaped_loss(loss, shape, dtype_of_loss(input.dtype, input.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, linear_weight, bias, norms, divisor, target, weight = ctx.saved_tensors
        labels, scales = ctx.labels._replace(target=target, weight=weight), rows.scales_from(grad, divisor)
        for change_check, each in zip(ctx.change_checks, (input, linear_weight, bias), strict=False):
            change_check.check(each)
        operands, cap, unused = _operands(ctx, input, linear_weight), ctx.cap, (None,) * 4
        early, ctx.early = ctx.early, None  # a second backward computes them
        through_cap = functools.partial(_through_cap, cap=cap, dtype=input.dtype)
        if gate.serves_backward(scales, input, linear_weight):
            if early is not None:
                return *(None if each is None else each.mul_(scales) for each in early.gradients), *unused
            logits = _logits(input, linear_weight, bias, cap)
            of_logits: LazyMatrix = LossGradient(logits, norms, scales, labels, ctx.counted)
            if cap is not None:
                of_logits = Mapped(through_cap, [of_logits, logits], input.dtype, of_logits.nonzero)
            return *tiled.linear_backward(of_logits, *operands), *unused
        with _torch.outside_autocast():
            all_logits = _capped(TF.linear(input, linear_weight, bias), cap)
            dense = rows.gradient_by_torch(all_logits, scales, labels)
            dense = dense.to(input.dtype) if cap is None else through_cap(dense, all_logits)
        return *tiled.linear_backward_by_torch(dense, *operands), *unused


def dtype_of_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The one type that `linear` would get its operands in, after autocast. None if they differ."""
    half = _torch.autocast_dtype(input.device)
    given = {each.dtype for each in (input, weight, bias) if each is not None}
    dtypes = {dtype if half is None or dtype == torch.float64 else half for dtype in given}
    return dtypes.pop() if len(dtypes) == 1 else None


def _check_shapes(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> None:
    shape, weights = tuple(input.shape), tuple(linear_weight.shape)
    if len(shape) not in (1, 2):
        raise RuntimeError(f"expected input with dimensionality 1 or 2, got {len(shape)}: flatten its leading dims")
    if len(weights) < 2 or weights[-1] != shape[-1] or (len(weights) > 2 and len(shape) == 1):
        raise RuntimeError(f"linear_weight of shape {weights} does not fit the in_features of input of shape {shape}")
    if bias is not None and bias.shape != weights[:-1]:
        raise RuntimeError(f"expected linear_bias shape {weights[:-1]}, got {tuple(bias.shape)}")


def _checked_cap(softcap: object) -> float | None:
    if softcap is None:
        return None
    if isinstance(softcap, bool) or not isinstance(softcap, (float, int, numbers.Real)):
        raise TypeError(f"softcap must be a number or None, not {softcap!r}")
    if not 0 < float(softcap) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, not {softcap!r}")
    return float(softcap)


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = None,
    weight: Tensor | None = None, reduction: str = "mean", ignore_index: int | None = None,
    label_smoothing: float = 0.0, options: object = None, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without ever holding the logits whole.

    Keeps its arguments and each row's log-sum-exp. Backward raises if an argument has changed since forward, even
    through `.data`; on a GPU that is a device-side assertion. Rows whose label is `ignore_index` (by default -100) are
    not computed, and finding them waits once for a GPU. `softcap=c` turns the logits into `c * tanh(logits / c)`. It
    picks its own tiles, so `options` counts only in the calls that go to torch: with probabilities as targets, or a
    `linear_weight` of more than two dims.

    It computes the logits twice, unless it can make the gradients in forward, a block of rows at a time. That takes
    1,024 rows (4,096 on a GPU), a mean or a sum, and no soft cap. It does not do so in float16, where the gradients
    would underflow before the loss scale arrives; nor for a trained weight in bfloat16, whose gradient would be rounded
    once for each block; nor where they would add to the peak: for a second loss before backward, under checkpointing or
    in a converted model.

    >>> hidden, weight = torch.randn(64, 16, requires_grad=True), torch.randn(1000, 16, requires_grad=True)
    >>> accel.nn.functional.linear_cross_entropy(hidden, weight, torch.randint(1000, (64,))).backward()
    """
    cap, ignored = _checked_cap(softcap), -100 if ignore_index is None else ignore_index
    operands = (input, linear_weight) if linear_bias is None else (input, linear_weight, linear_bias)
    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    if cap is not None or _TORCHS_OWN is None or gate.serves_all(*operands):
        _check_shapes(input, linear_weight, linear_bias)
    if gate.serves_all(*operands) and linear_weight.dim() == 2:
        dtype = dtype_of_product(input, linear_weight, linear_bias)
        labels = dtype and labels_for(shape, dtype, input.device, target, weight, ignored, label_smoothing, reduction)
        if labels:
            cast = input.reshape(-1, input.shape[-1]).to(dtype), linear_weight.to(dtype)
            bias = None if linear_bias is None else linear_bias.to(dtype)
            with _torch.outside_torch_function():
                labels.check(len(linear_weight))
                is_early = _pays_to_differentiate_early(*cast, labels)
                return LinearCrossEntropy.apply(*cast, bias, labels, cap, shape[:-1], is_early)
    settings: dict[str, Any] = {"weight": weight, "reduction": reduction, "label_smoothing": label_smoothing}
    if cap is None and _TORCHS_OWN is not None:
        settings |= {"linear_bias": linear_bias, "ignore_index": ignore_index, "options": options}
        return _TORCHS_OWN(input, linear_weight, target, **settings)
    if target.shape == shape and ignore_index is not None:
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    logits = TF.linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    return TF.cross_entropy(
        _capped(logits, cap).to(logits.dtype).reshape(shape), target, ignore_index=ignored, **settings
    )
