import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import isotonic_regression
from scipy.special import logsumexp
from torch.testing import assert_close

from accel._ops.sequences.soft_sort import _sorted
from accel._runtime import gate
from accel.nn.functional import soft_rank, soft_sort

from ..support import kernels_run

both = pytest.mark.parametrize("op", [soft_rank, soft_sort])
either = pytest.mark.parametrize("regularization", ["l2", "kl"])


@pytest.mark.parametrize(
    ("op", "strength", "expected"),
    [
        (soft_sort, 1, [5 / 3, 8 / 3, 11 / 3]),
        (soft_sort, 0.1, [1, 2, 5]),
        (soft_rank, 2, [3, 1.25, 1.75]),
        (soft_rank, 1, [3, 1, 2]),
    ],
)
def test_known_answers(device, op, strength, expected):
    with kernels_run():
        found = op(torch.tensor([5.0, 1, 2], device=device), regularization_strength=strength)
    assert found.tolist() == pytest.approx(expected)


def dual(z, t, regularization):
    if regularization == "l2":
        return isotonic_regression(z - t, increasing=False).x
    # The min-max formula of isotonic regression, which shares nothing with pooling adjacent violators.
    pooled = lambda i, j: logsumexp(z[i : j + 1]) - logsumexp(t[i : j + 1])  # noqa: E731
    table = {(i, j): pooled(i, j) for i in range(len(z)) for j in range(i, len(z))}
    return np.array([min(max(table[i, j] for j in range(k, len(z))) for i in range(k + 1)) for k in range(len(z))])


@either
@given(st.lists(st.floats(-9, 9), min_size=1, max_size=12), st.sampled_from([0.1, 1, 7]))
def test_against_scipy(device, regularization, values, strength):
    row, ranks = np.array(values), np.arange(len(values), 0, -1.0)
    order, kl = np.argsort(-row, kind="stable"), regularization == "kl"
    z = row[order] / strength
    projected = (z - dual(z, np.log(ranks) if kl else ranks, regularization))[np.argsort(order)]
    ranked = np.exp(projected) if kl else projected
    ordered = dual(ranks / strength, -np.sort(row), regularization) - ranks / strength
    for op, expected in ((soft_rank, ranked), (soft_sort, ordered)):
        assert_close(op(torch.tensor(row, device=device), regularization, strength).cpu().numpy(), expected)


@both
@either
def test_gradients_by_finite_differences(device, op, regularization):
    x = (torch.randn(2, 2, 7, dtype=torch.float64, device=device) * 2).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: op(x, regularization, 0.8), x, check_batched_grad=True)
    if (op, regularization) == (soft_sort, "kl"):
        with pytest.raises(NotImplementedError, match="double backward"):
            torch.autograd.grad(op(x, "kl").sum(), x, create_graph=True)
    else:
        jitter = 1e-12 if x.is_cuda else 0  # there `scatter_add` adds in any order
        assert torch.autograd.gradgradcheck(lambda x: op(x, regularization, 0.8), x, fast_mode=True, nondet_tol=jitter)


@both
@either
def test_small_strengths_and_bad_rows(device, op, regularization):
    x = torch.randn(4, 50, device=device)
    x[1, 3], x[2, 5] = math.nan, math.inf
    y = op(x.requires_grad_(), regularization, 1e-4)
    y.square().sum().backward()
    assert x.grad[[0, 3]].isfinite().all()
    assert torch.equal(y[[0, 3]], op(x[[0, 3]], regularization, 1e-4))
    if op is soft_sort:
        assert_close(y[0], x[0].sort().values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_the_radix_sort_is_torchs_stable_sort(dtype, descending):
    rows = (torch.randn(5, 999, dtype=dtype) * 10.0 ** torch.randint(-30, 30, (5, 999))).round(decimals=2)
    rows[0, :4] = torch.tensor([0.0, -0.0, math.inf, -math.inf])
    assert gate.serves(rows)
    with kernels_run():
        assert_close(_sorted(rows, descending), tuple(rows.sort(descending=descending, stable=True)), rtol=0, atol=0)


def test_long_float32_rows_keep_their_precision():
    x = torch.randn(100_000)
    assert_close(soft_rank(x), soft_rank(x.double()).float(), rtol=5e-7, atol=0)


@both
def test_shapes_dtypes_and_bad_arguments(op):
    x = torch.randn(5, 3).T
    assert torch.equal(op(x.bfloat16()), op(x.bfloat16().float()).bfloat16())
    assert op(torch.empty(2, 0)).shape == (2, 0) and op(torch.tensor(2)).shape == ()
    assert torch.equal(torch.compile(op, backend="eager")(x), op(x))
    for strength in (0, -1, math.inf, math.nan):
        with pytest.raises(ValueError, match="regularization_strength"):
            op(x, "l2", strength)
    with pytest.raises(ValueError, match="'l1'"):
        op(x, "l1")
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(op)(x)
