"""Batch norm and an activation under autograd, over the batches of all ranks.

A rank runs the same collectives whether kernels or torch's ops serve it, so its batch may be empty or odd.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ... import _torch
from ..._comm import collectives
from ..._rules import norms
from ..._runtime import gate, links, watch
from . import passes

# How many times an output's rounding error may grow when it is undone. Half types have few digits to spare.
_TOLERATED_GROWTH = {torch.float64: 2.0**12, torch.float32: 2.0**8, torch.bfloat16: 8.0, torch.float16: 8.0}

Count = int | Tensor  # of the values of each channel; a tensor if there are other ranks
Gradients = tuple[Tensor | None, ...]


@dataclass
class BatchNormArguments:
    eps: float
    from_batch: bool  # the statistics are the batch's, not the running ones
    momentum: float
    synced: bool  # the batch is spread over the ranks of `group`
    group: collectives.Group
    activation: str
    param: float
    keeps_output: bool  # rather than the input


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor] | None,
    settings: BatchNormArguments,
) -> Tensor:
    """The caller has checked the arguments. `running` is updated if the statistics come from the batch."""
    if settings.synced and not is_compiling() and _torch.is_transforming():
        raise RuntimeError("batch norm across ranks cannot run under torch.func, forward-mode AD or a tracer")
    recorded = gate.wants_grad(x, weight, bias)
    found: list[Tensor] = []

    def run() -> Tensor:
        with torch.no_grad():
            moments, count = _moments(x, running, settings)
            found.append(moments)
            lost = None
            if settings.keeps_output and gate.serves(x) and recorded:
                lost = _lost_channels(x, weight, bias, moments, settings)
        undoes = lost is not None and len(lost) < x.shape[1]
        kept = x.index_select(1, lost) if undoes and lost is not None and len(lost) else None
        link = links.shaped(x) if undoes and settings.from_batch else None
        call = _BatchNormCall(settings, count, undoes, link)
        return _BatchNorm.apply(x, weight, bias, kept, None if kept is None else lost, moments, call)

    watcher = None if is_compiling() else watch.current.watcher
    if watcher is None:
        return run()
    if settings.keeps_output or not gate.serves(x):
        return watcher.watch(run)

    def formula() -> watch.Formula:
        per_channel = [passes.per_channel(each, x) for each in (*found[0], weight, bias)]
        return watch.Formula(norms.normalise, [x, *per_channel])

    return watcher.watch(run, formula=formula)


def _moments(x: Tensor, running: tuple[Tensor, Tensor] | None, settings: BatchNormArguments) -> tuple[Tensor, Count]:
    """[mean, rstd], and the count."""
    real = passes.real_type(x)
    if running is not None and not settings.from_batch:
        return torch.stack([running[0].to(real), (running[1].to(real) + settings.eps).rsqrt()]), 0
    own = x.numel() // x.shape[1]
    # Two passes: a sum of squares loses its digits unless it is centred near the mean.
    centre = passes.fold(norms.itself, 1, x)[0] / max(own, 1)
    precise = torch.float32 if x.device.type == "mps" else torch.float64
    drift, squares = passes.fold(norms.deviations, 2, x, centre).to(precise)
    offset = drift / max(own, 1)
    mean, squares = offset + centre, squares.addcmul(drift, offset, value=-1).clamp_min(0)
    count: Count = own
    if settings.synced:
        ranks = collectives.from_each_rank(torch.stack([mean, squares, torch.full_like(mean, own)]), settings.group)
        means, sums, counts = torch.stack(ranks, 1)
        count = counts[:, 0].sum()
        # Reading the count waits for the GPU, but only a rank with next to nothing has to.
        if own < 2 and (total := int(count)) < 2:
            check_count(total, x)
            return torch.stack([mean, squares]).to(real), count + 1
        mean = (means * counts).sum(0) / count
        squares = (sums + counts * (means - mean).square()).sum(0)
    if running is not None:
        for buffer, value in zip(running, (mean, squares / (count - 1)), strict=True):
            buffer.copy_(buffer.to(precise).lerp(value, settings.momentum))
    return torch.stack([mean, (squares / count + settings.eps).rsqrt()]).to(real), count


def check_count(count: int, x: Tensor) -> None:
    if count == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")


def _affine(rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return (
        torch.ones_like(rstd) if weight is None else weight.to(rstd.dtype),
        torch.zeros_like(rstd) if bias is None else bias.to(rstd.dtype),
    )


def _lost_channels(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, moments: Tensor, settings: BatchNormArguments
) -> Tensor | None:
    """The channels whose input the output would not tell precisely enough; None if the host cannot wait to know."""
    if gate.backend_of(x).is_capturing():
        return None
    mean, rstd = moments
    weight, bias = _affine(rstd, weight, bias)
    # The error of z, in units of the output's rounding: from the bias, from underflow, and from a flat ELU.
    slope = 1.0 if settings.activation == "identity" else min(settings.param, 1.0)
    error = bias.abs() + max(torch.finfo(x.dtype).tiny, 1e-30) / slope
    if settings.activation == "elu":
        error += passes.fold(norms.depth, 1, x, mean, rstd * weight, bias, combine=norms.highest)[0].expm1()
    return (error <= weight.abs() * _TOLERATED_GROWTH[x.dtype]).logical_not().nonzero().view(-1)


class _BatchNormCall(NamedTuple):
    settings: BatchNormArguments
    values: Count
    undoes: bool
    link: Tensor | None  # to the input, where that is not kept


class _BatchNorm(torch.autograd.Function):
    """If it `undoes` its output, `kept` has the input of the `lost` channels, if there are any."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, kept: Tensor | None, lost: Tensor | None,
        moments: Tensor, call: _BatchNormCall,
    ) -> Tensor:  # fmt: skip
        settings, (mean, rstd) = call.settings, moments
        factor, term = _affine(rstd, weight, bias)
        rule = norms.ACTIVATIONS[settings.activation].forward
        y = passes.apply(rule, x, mean, rstd * factor, term, settings.param)
        ctx.call = call
        ctx.save_for_backward(y if call.undoes else x, weight, bias, kept, lost, moments)
        return _torch.as_output(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        call, (source, *others, moments) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() and call.settings.from_batch:
            y, moments = _BatchNormWithMoments.apply(
                call.link if call.undoes else source, *others, moments, source.detach(), call
            )
            source = y if call.undoes else source
        return _gradients(call, ctx.needs_input_grad, (source, *others, moments), grad, None)


class _BatchNormWithMoments(torch.autograd.Function):
    """The same node again, with the moments as a second output, which leads a double backward back to the input.

    It stands in for the first node on every rank, whichever tensor that one keeps, so their collectives still match.
    """

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, kept: Tensor | None, lost: Tensor | None,
        moments: Tensor, source: Tensor, call: _BatchNormCall,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        return source.detach(), moments.clone()  # the first is read only if the source is the output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        (x, *others, _, _, ctx.call), (y, moments) = inputs, output
        ctx.save_for_backward(y if ctx.call.undoes else x, *others, moments)

    @staticmethod
    def vmap(*_: object) -> NoReturn:
        """torch wants one for a backward under `vmap`. There only the gradient is batched, so it is not called."""
        raise NotImplementedError("batch norm cannot be retraced from batched tensors")

    @staticmethod
    def backward(ctx: Any, grad: Tensor, moments_grad: Tensor) -> Gradients:
        return *_gradients(ctx.call, ctx.needs_input_grad, ctx.saved_tensors, grad, moments_grad), None


def _gradients(
    call: _BatchNormCall, wanted: Sequence[bool], saved: Sequence[Any], grad: Tensor, moments_grad: Tensor | None
) -> Gradients:
    settings, (source, weight, bias, kept, lost, moments) = call.settings, saved
    rules = norms.ACTIVATIONS[settings.activation]
    grad = passes.in_layout_of(source, grad.to_dense() if grad.is_sparse else grad)
    mean, rstd = moments
    factor, term = _affine(rstd, weight, bias)
    scale = rstd * factor

    rule, centre, spread = rules.from_input, mean, rstd
    if call.undoes:
        if lost is not None:  # their results are replaced below, but an inf would reach a double backward
            factor = factor.index_fill(0, lost, 1)
            source = source.index_fill(1, lost, 0) if torch.is_grad_enabled() else source
        rule, centre, spread = rules.from_output, term, factor.reciprocal()
    operands = grad, source, centre, spread, scale, term, settings.param
    if lost is not None:
        rest = grad.index_select(1, lost), kept, *[each[lost] for each in (mean, rstd, scale, term)], settings.param

    weight_grad = bias_grad = x_grad = None
    shares: Sequence[Tensor | None] = None, None
    if settings.from_batch or wanted[1] or wanted[2]:
        sums = passes.fold(rule.terms, 2, *operands)
        if lost is not None:
            sums = sums.index_copy(1, lost, passes.fold(rules.from_input.terms, 2, *rest))
        weight_grad = sums[1].to(weight.dtype) if wanted[1] else None
        bias_grad = sums[0].to(bias.dtype) if wanted[2] else None
    if settings.from_batch:
        paths = sums * scale
        if moments_grad is not None:
            paths = paths + torch.stack([-moments_grad[0], moments_grad[1] * rstd.square()])
        if settings.synced:  # even if this rank's input needs no gradient: another's may
            paths = collectives.all_reduce(paths, settings.group)
        shares = (paths / call.values).unbind()
    if wanted[0]:
        x_grad = passes.apply(rule.input_grad, *operands, *shares)
        if lost is not None:
            lost_shares = [None if share is None else share[lost] for share in shares]
            x_grad.index_copy_(1, lost, passes.apply(rules.from_input.input_grad, *rest, *lost_shares))
    return x_grad, weight_grad, bias_grad, None, None, None, None
