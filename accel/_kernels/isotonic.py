"""Soft sorting and ranking, from Blondel et al. 2020, "Fast Differentiable Sorting and Ranking".

Both project a descending row z onto the permutahedron of a descending row t. Pooling adjacent violators cuts the row
into blocks; in each, the projection is z - pool(z) + pool(t), where pool is the mean ("l2") or logsumexp ("kl").
Ranking has the values as z and n..1 as t; sorting has them the other way round. The solver is sequential, so
each thread takes a row.
"""

from collections.abc import Iterator
from typing import Any

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Variable
from .._lanes.values import Lanes, fma, larger, where
from .._rules.exponentials import exp, log, log1p

_one_thread_per_row = kernel(cooperative=False, whole_rows=True, cpu_lanes=1, cuda_lanes=1, grain=2048)


def _blocks(team: Team, ends: Pointer) -> Iterator[tuple[Lanes, Lanes, Lanes]]:
    """Loops over each block's number, start and end."""
    number, start = Variable(team.integer(0)), Variable(team.integer(0))
    for _ in team.repeat(lambda: start.value < team.columns):
        end = ends[number.value]
        yield number.value, start.value, end
        number.value, start.value = number.value + 1, end


def _rows(team: Team, pointers: tuple[Any, ...]) -> list[Any]:
    return [None if pointer is None else pointer + team.row * team.columns for pointer in pointers]


@_one_thread_per_row
def project(team: Team, ranking: bool, kl: bool, strength: Lanes, *pointers: Any) -> None:
    """`values` are sorted: descending to rank, ascending to sort. `shares` gets each value's softmax in its block."""
    output, ends, shares, pooled_z, pooled_t, values, order = _rows(team, pointers)

    def pair(index: Lanes) -> tuple[Lanes, Lanes]:
        rank = (team.columns - index).to(team.real)
        return (values[index] / strength, log(rank) if kl else rank) if ranking else (rank / strength, -values[index])

    def merged(earlier: Lanes, later: Lanes, earlier_share: Lanes) -> Lanes:
        if kl:
            return larger(earlier, later) + log1p(exp(-abs(earlier - later)))
        return fma(earlier - later, earlier_share, later)

    depth = Variable(team.integer(0))  # of the stack of finished blocks
    for index in team.range(0, team.columns):
        z, t = map(Variable, pair(index))
        start = Variable(index)

        def violates(z: Variable = z, t: Variable = t) -> Lanes:
            top = larger(depth.value - 1, 0)
            return (depth.value > 0) & (pooled_z[top] - z.value <= pooled_t[top] - t.value)

        for _ in team.repeat(violates):
            depth.value -= 1
            earlier_start = where(depth.value > 0, ends[larger(depth.value - 1, 0)], 0)
            share = (start.value - earlier_start).to(team.real) / (index + 1 - earlier_start).to(team.real)
            z.value = merged(pooled_z[depth.value], z.value, share)
            t.value = merged(pooled_t[depth.value], t.value, share)
            start.value = earlier_start
        pooled_z[depth.value], pooled_t[depth.value], ends[depth.value] = z.value, t.value, index + 1
        depth.value += 1
    for unused in team.range(depth.value, team.columns):
        ends[unused] = team.columns

    for number, first, end in _blocks(team, ends):
        # Each merge rounded. A second pass, around the rough pools, takes that error out again.
        rough = pooled_z[number], pooled_t[number]
        sums = [Variable(team.full(0)[0]) for _ in rough]
        for index in team.range(first, end):
            for total, value, pool in zip(sums, pair(index), rough, strict=True):
                total.value += exp(value - pool) if kl else value - pool
        fixes = [log(total.value) if kl else total.value / (end - first).to(team.real) for total in sums]
        for index in team.range(first, end):
            centred = [value - pool - fix for value, pool, fix in zip(pair(index), rough, fixes, strict=True)]
            projection = centred[0] + fixes[1] + rough[1]
            if kl:
                shares[index] = exp(centred[0 if ranking else 1])
            if ranking:
                output[order[index]] = exp(projection) if kl else projection
            else:
                output[index] = -projection


@_one_thread_per_row
def project_backward(team: Team, ranking: bool, kl: bool, strength: Lanes, *pointers: Any) -> None:
    result, grad, ends, order, shares, output = _rows(team, pointers)

    def arriving(index: Lanes) -> Lanes:
        if not ranking:
            return grad[index]
        return grad[order[index]] * output[order[index]] if kl else grad[order[index]]

    for _, first, end in _blocks(team, ends):
        total = Variable(team.full(0)[0])
        for index in team.range(first, end):
            total.value += arriving(index)
        mean = total.value / (end - first).to(team.real)
        for index in team.range(first, end):
            pooled = total.value * shares[index] if kl else mean
            result[order[index]] = (arriving(index) - pooled) / strength if ranking else pooled
