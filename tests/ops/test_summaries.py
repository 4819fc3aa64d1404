"""Summaries, which tell rounding from other values."""

import pytest
import torch

from accel._runtime import summaries

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]
KINDS = {
    "noise": lambda x: x,
    "far_from_zero": lambda x: x + 100,
    "columns_that_cancel": lambda x: torch.cat([x, -x]),
    "with_infinities": lambda x: x.masked_fill(x.abs() > 2, torch.inf),
    "with_gaps": lambda x: x[:, ::2],
    "transposed": lambda x: x.T,
}


def is_near(found, expected):
    try:
        summaries.verify(found, summaries.take(expected, summaries.precision_of([expected])), "differs")
    except RuntimeError as error:
        assert str(error) == "differs"
        return False
    return True


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_rounding_passes_and_other_values_do_not(dtype, kind):
    x = KINDS[kind](torch.randn(200, 251, dtype=dtype))
    rounded = x.clone(memory_format=torch.preserve_format)
    parts = torch.view_as_real(rounded) if rounded.is_complex() else rounded
    parts *= 1 + 4 * torch.finfo(dtype).eps * torch.randn(parts.shape).sign()
    assert is_near(x, x) and is_near(rounded, x) and not is_near(x * 1.5, x)


def test_a_few_elements_show():
    x = torch.randn(512, 128)
    one, swapped = x.clone(), x.clone()
    one[301, 7] += 1
    swapped[[5, 6]] = x[[6, 5]]
    assert not is_near(one, x) and not is_near(swapped, x) and not is_near(x[:1], x)


def test_the_coarsest_precision_counts():
    x = torch.ones(1)
    assert summaries.precision_of([x.double(), x, x.long()]) == torch.finfo(torch.float32).eps
    assert summaries.precision_of([x, x.half()]) == torch.finfo(torch.float16).eps
    with torch.autocast("cpu"):
        assert summaries.precision_of([x]) == torch.finfo(torch.bfloat16).eps
