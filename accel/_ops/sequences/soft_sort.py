"""Differentiable sorting and ranking. The method is described in `_kernels/isotonic.py`."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ... import _torch
from ..._kernels import isotonic as kernels
from ..._kernels import sorting
from ..._runtime import gate


class _Problem(NamedTuple):
    ranking: bool
    kl: bool
    strength: float


def _sorted(rows: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    if not gate.backend_of(rows).on_host or rows.shape[1] < sorting.DIGITS // 2:  # short rows do not repay the counting
        values, order = rows.sort(dim=1, descending=descending, stable=True)
        return values, order
    values = torch.empty_like(rows)
    order, spare, keys = (torch.empty_like(rows, dtype=torch.int64) for _ in range(3))
    counts = order.new_zeros(len(rows), rows.itemsize, sorting.DIGITS)
    sorting.radix_sort(descending)(*rows.shape, counts, values, order, spare, keys, rows)
    return values, order


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, problem: _Problem) -> Tensor:
        ranking, kl, strength = ctx.problem = problem
        values, order = _sorted(rows, descending=ranking)
        output, pooled_z, pooled_t = (torch.empty_like(rows) for _ in range(3))
        ends, shares = torch.empty_like(order), torch.empty_like(rows) if kl else None
        kernels.project(ranking, kl)(*rows.shape, strength, output, ends, shares, pooled_z, pooled_t, values, order)
        ctx.save_for_backward(ends, order, shares, output if kl else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ranking, kl, strength = ctx.problem
        saved = [None if tensor is None else tensor.contiguous() for tensor in ctx.saved_tensors]
        if gate.serves_backward(grad):
            result = grad.new_empty(grad.shape)
            kernels.project_backward(ranking, kl)(*grad.shape, strength, result, grad.contiguous(), *saved)
            return result, None
        return _backward_with_torch(ctx.problem, grad, *ctx.saved_tensors), None


def _backward_with_torch(
    problem: _Problem, grad: Tensor, ends: Tensor, order: Tensor, shares: Any, output: Any
) -> Tensor:
    """For batched gradients and double backward."""
    positions = torch.arange(ends.shape[1], device=ends.device).expand_as(ends).contiguous()
    blocks = torch.searchsorted(ends, positions, right=True)

    def block_sum(rows: Tensor) -> Tensor:
        return torch.zeros_like(rows).scatter_add(1, blocks, rows).gather(1, blocks)

    if not problem.kl:
        shares = 1 / block_sum(torch.ones_like(ends, dtype=grad.dtype))
    elif problem.ranking:
        ranks = output.gather(1, order)
        shares = ranks / block_sum(ranks)  # the saved shares, as a differentiable function of the output
    elif torch.is_grad_enabled():
        raise NotImplementedError('soft_sort has no double backward with regularization="kl"')
    arriving = (grad * output if problem.kl else grad).gather(1, order) if problem.ranking else grad
    pooled = shares * block_sum(arriving)
    result = (arriving - pooled) / problem.strength if problem.ranking else pooled
    return result.gather(1, order.argsort(1))


def _solve(values: Tensor, ranking: bool, regularization: str, strength: float) -> Tensor:
    if regularization not in ("l2", "kl"):
        raise ValueError(f'regularization must be "l2" or "kl", not {regularization!r}')
    if not isinstance(strength, numbers.Real) or not 0 < float(strength) < math.inf:
        raise ValueError(f"regularization_strength must be a positive, finite number, not {strength!r}")
    if not isinstance(values, Tensor) or values.is_complex():
        raise TypeError(f"values must be a real tensor, not {getattr(values, 'dtype', values)!r}")
    if _torch.is_transforming():
        raise NotImplementedError("soft_rank and soft_sort do not work under torch.func, forward-mode AD or tracing")
    dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
    if not values.numel() or values.is_meta:
        return values.to(dtype, copy=True)
    rows = values.to(torch.promote_types(dtype, torch.float32)).reshape(-1, values.shape[-1] if values.dim() else 1)
    rows = rows.as_subclass(Tensor).resolve_neg().contiguous()
    if not gate.serves(rows):  # torch has no such op to hand over to
        rows = rows.cpu()
    if not gate.serves(rows):
        raise TypeError(f"values must be a dense tensor with memory of its own, not a {type(values).__name__}")
    result = Project.apply(rows, _Problem(ranking, regularization == "kl", float(strength)))
    return result.view(values.shape).to(values.device, dtype)


_solve_eagerly = _torch.outside_compiler(_solve)


def soft_rank(values: Tensor, regularization: str = "l2", regularization_strength: float = 1.0) -> Tensor:
    """Differentiable ranks along the last dim, ascending from 1, in O(n log n). A small strength gives hard ranks.

    `regularization` is "l2" or "kl" (Blondel et al. 2020, "Fast Differentiable Sorting and Ranking"). Half types solve
    in float32. torch has no such op to hand over to, so it raises under `torch.func` and forward-mode AD, and breaks a
    compiled graph.

    >>> accel.nn.functional.soft_rank(torch.tensor([5.0, 1.0, 2.0]), regularization_strength=2)
    tensor([3.0000, 1.2500, 1.7500])
    """
    return (_solve_eagerly if is_compiling() else _solve)(values, True, regularization, regularization_strength)


def soft_sort(values: Tensor, regularization: str = "l2", regularization_strength: float = 1.0) -> Tensor:
    """Differentiable ascending sort along the last dim, in O(n log n). A small strength gives the sorted values.

    Its arguments and limits are those of `soft_rank`. With "kl" it has no double backward, and says so.

    >>> accel.nn.functional.soft_sort(torch.tensor([5.0, 1.0, 2.0]), regularization_strength=0.1)
    tensor([1., 2., 5.])
    """
    return (_solve_eagerly if is_compiling() else _solve)(values, False, regularization, regularization_strength)
