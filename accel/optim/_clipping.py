"""`max_grad_norm`: the norm of all gradients, and what it does to a step."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._kernels import optimizers as kernels
from .._rules.optimizers import GRAD, OVERFLOW_GUARDS
from ._buckets import Bucket
from ._engine import Scaling, for_kernel
from ._numbers import Number, beside
from ._shards import Sharding, own_part

_UNIT = 2.0**24  # in which no norm of up to 2^48 finite gradients overflows

Sums = dict[Sharding | None, list[Tensor]]  # of the squares of this rank's gradients; see `OverflowGuard`


def clips(limit: Number | None) -> bool:
    """An infinite limit only asks for the norm."""
    return isinstance(limit, Tensor) or limit not in (None, math.inf)


def add_squares(sums: Sums, buckets: Sequence[Bucket], grad_scale: Number | None) -> None:
    for bucket in buckets:
        sums.setdefault(bucket.sharding, []).extend(_sums_in(bucket, grad_scale))


def clipped(sums: Sums, scaling: Scaling, limit: Number, runs_ahead: bool) -> tuple[Tensor, Scaling]:
    """The 2-norm of all unscaled gradients, in float32 or wider, and the scaling that holds it to `limit`.

    That skips the step if the norm is not finite. If the host `runs_ahead` of the device, only the device knows.
    Over DTensors it is a collective.
    """
    totals = [_total(own) if each is None else each.total(_total(own)) for each, own in sums.items() if own]
    roots = (_total(totals) if totals else torch.zeros(2, dtype=torch.float32)).sqrt()
    in_units = torch.hypot(roots[0] / _UNIT, roots[1] / (OVERFLOW_GUARDS[roots.dtype].shrink * _UNIT))
    norm = (in_units * _UNIT).clamp(max=torch.finfo(roots.dtype).max).maximum(in_units)  # inf and NaN stay
    if not clips(limit):
        return norm, scaling
    clip = (limit / _UNIT / (in_units + 1e-6 / _UNIT)).clamp(max=1)  # as torch clips
    spoiled: Number = norm - norm  # 0, or else NaN
    if scaling.found_inf is not None:
        spoiled = spoiled + beside(norm, scaling.found_inf)
    return norm, Scaling(scaling.grad_scale, spoiled if runs_ahead else float(spoiled) or None, clip)


def _sums_in(bucket: Bucket, grad_scale: Number | None) -> Iterator[Tensor]:
    for table in bucket.chunk_tables:
        grad = table.sample[GRAD]
        sums = grad.new_empty(table.chunks, 2, dtype=torch.promote_types(grad.dtype, torch.float32))
        squares, scale = kernels.squares(table.dtypes, dtype=grad.dtype), for_kernel(table, grad, grad_scale)
        squares(table.chunks, table.mean_chunk, sums, table.rows, len(table.rows), scale)
        yield sums.sum(0)
    for tensors in bucket.rest:
        grad = own_part(tensors[GRAD])
        grad = grad.coalesce().values() if grad.is_sparse else grad
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
        grad = grad if grad_scale is None else grad / beside(grad, grad_scale)
        plain = torch.linalg.vector_norm(grad).square()
        guard = OVERFLOW_GUARDS[plain.dtype]
        is_large = plain > guard.largest
        shrunk = torch.linalg.vector_norm(grad * (is_large.to(plain.dtype) * guard.shrink)).square()
        yield torch.stack([plain.masked_fill(is_large, 0), torch.where(is_large, shrunk, 0)])


def _total(terms: list[Tensor]) -> Tensor:
    if any(term.dtype == torch.float64 for term in terms):
        terms = [term if term.dtype == torch.float64 else _widened(term) for term in terms]
    return terms[0] if len(terms) == 1 else torch.stack([term.to(terms[0].device) for term in terms]).sum(0)


def _widened(sums: Tensor) -> Tensor:
    plain, shrunk = sums.double()
    return torch.stack([plain + shrunk / OVERFLOW_GUARDS[sums.dtype].shrink ** 2, torch.zeros_like(plain)])
