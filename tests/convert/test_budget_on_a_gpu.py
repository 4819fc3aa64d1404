"""Budgets on a GPU: unknown code, changing shapes and functions. Without one, they run with CUDA's choices."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from torch.testing import assert_close

import accel

from ..support import peak_bytes
from .budget_support import WIDTH, assert_replays_and_follows, backward_from
from .odd_calls import FUNCTIONS, OF_TORCH, blocks
from .support import assert_follows, image_model, images
from .unseen import by_capsule

pytestmark = pytest.mark.filterwarnings("error:accel")
CALLS = FUNCTIONS | OF_TORCH


def rows_on(device, count=256):
    return torch.randn(count, WIDTH, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize(
    "name", ["function", "draws", "writes_by_capsule", "custom_op_that_draws", "slices", "sort_and_topk"]
)
def test_unknown_code_is_replayed(gpu, name):
    model = blocks(lambda m, h: CALLS[name](h), depth=3).to(gpu)
    assert_replays_and_follows(model, lambda subject, _: backward_from(subject(rows_on(gpu))), steps=3)


def test_a_size_holds_while_the_batch_changes(gpu):
    plain = blocks(lambda m, h: FUNCTIONS["function"](h)).to(gpu)
    backward_from(plain(x := rows_on(gpu, 512)))  # the gradients and any workspace exist from here on
    size = peak_bytes(lambda: backward_from(plain(x)), gpu) // 2
    model = accel.convert(plain, budget=f"{size} B")
    for count in (448, 512, 320, 480):
        x = rows_on(gpu, count)
        assert 0.5 * size < peak_bytes(lambda x=x: backward_from(model(x)), gpu) <= 1.1 * size


def test_a_function_shares_one_budget(gpu):
    model, x = blocks(lambda m, h: TF.gelu(h), depth=4).to(gpu), rows_on(gpu)

    def loss_of_two(x):
        return (model(x) * model(x.flip(0))).mean()

    found, peaks = [], []
    for function in (loss_of_two, loss_of_two, accel.convert(loss_of_two, budget=0.4)):
        peaks.append(peak_bytes(lambda function=function: found.append(torch.autograd.grad(function(x), x)), gpu))
    assert_close(found[2], found[1])
    assert peaks[2] <= 0.44 * peaks[1]


def test_a_write_through_a_capsule_is_noticed(gpu):
    model = image_model(lambda m, x: (m.last(h := TF.gelu(m.first(x))), by_capsule(h))[0]).to(gpu)
    assert_follows(model, images(device=gpu), most=None)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 0])
def test_a_step_that_was_seen_before_never_waits_for_the_device(real_gpu, budget):
    plain, x = blocks(lambda m, h: TF.dropout(FUNCTIONS["function"](h), 0.1)).to(real_gpu), rows_on(real_gpu)
    model = accel.convert(copy.deepcopy(plain), budget=budget)
    for _ in range(3):
        model(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(param.grad.isfinite().all() for param in model.parameters())
