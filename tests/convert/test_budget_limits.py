"""A budget holds from the first step, and replays no more than it must."""

import mmap
import platform
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel._convert.history import history_of

from ..support import peak_bytes, with_slow
from .sized_models import (
    SLACK,
    WIDTH,
    Dense,
    Recurrent,
    assert_within_share,
    chain,
    every_model,
    limited,
    replayed_flops,
    resnet,
    step_bytes,
    transformer,
    with_gradients,
)


@every_model
@pytest.mark.parametrize("share", [0.4, 0.25])
def test_a_share_holds_in_every_step(build, share):
    model, x = build()
    model = limited(model, share)
    for _ in range(3):
        assert_within_share(model, x, share)


@every_model
def test_a_size_holds_in_every_step(build):
    model, x = build()
    size = step_bytes(with_gradients(model), x)[1] // 4
    model = limited(model, f"{size} B")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "accel")
        for _ in range(2):
            assert 0.8 * size < step_bytes(model, x)[1] <= SLACK * size


def test_a_size_holds_where_the_first_plan_has_to_be_taken_back():
    model, x = with_gradients(Recurrent()), torch.randn(40, 512, WIDTH)
    size = 0.35 * step_bytes(model, x)[1]
    assert step_bytes(limited(model, f"{size} B"), x)[1] <= SLACK * size


def test_taking_a_plan_back_repeats_nothing_heavy_in_forward():
    def flops(subject):
        with FlopCounterMode(display=False) as counter:
            subject(x)
        return counter.get_total_flops()

    model, x = Recurrent(), torch.randn(40, 512, WIDTH)
    assert flops(limited(model, 0.25)) == flops(model)


def test_small_tensors_are_kept_so_that_their_concatenations_can_go():
    model, x = limited(Dense(), 0.5), torch.randn(4, 8, 24, 24)
    assert step_bytes(model, x)[0] <= 0.5 * step_bytes(with_gradients(Dense()), x)[0]
    assert replayed_flops(model, x) == 0
    assert_within_share(model, x, 0.5)


def test_a_size_leaves_room_for_a_wide_head():
    body, x = transformer()
    model = with_gradients(nn.Sequential(body, nn.Linear(WIDTH, 1200), nn.Tanh()))
    size = 0.55 * step_bytes(model, x)[1]
    assert step_bytes(limited(model, f"{size} B"), x)[1] <= SLACK * size


@pytest.mark.parametrize("build", with_slow([transformer, resnet, chain], transformer, resnet))
def test_a_tighter_budget_gives_no_higher_peak_and_replays_no_less(build):
    model, x = build()
    models = [limited(model, budget) for budget in (None, 1, 0.5, 0.3, 0.2, 0.1, 0)]
    first, later = ([step_bytes(each, x)[1] for each in models] for _ in range(2))
    flops = [replayed_flops(each, x) for each in models]
    assert all(tighter <= 1.07 * min(later[:index]) for index, tighter in enumerate(later) if index)
    assert all(tighter <= 1.15 * min(first[:index]) for index, tighter in enumerate(first) if index)
    assert flops[:5] == sorted(flops[:5]) and 0.5 < flops[-1] <= 1 and later[-1] < 0.5 * later[0]


@pytest.mark.parametrize("build", [transformer, resnet])
@pytest.mark.parametrize("in_bytes", [False, True])
def test_a_budget_that_plain_conversion_meets_replays_nothing_heavy(build, in_bytes):
    model, x = build()
    peak = step_bytes(limited(model, None), x)[1]
    model = limited(model, f"{1.08 * peak} B" if in_bytes else 1.08 * peak / step_bytes(with_gradients(model), x)[1])
    first, later = (replayed_flops(model, x) for _ in range(2))
    assert first <= (0 if in_bytes else 0.12) and later == 0  # a share of the first layers alone is not met
    assert step_bytes(model, x)[1] <= 1.01 * peak


@pytest.mark.parametrize("budget", with_slow([0.25, 0], 0))
def test_planning_grows_in_proportion_to_the_calls(budget):
    def calls_planned(depth):
        model, x = chain(depth)
        model = limited(model, budget)
        model(x[:128])
        return history_of(model).budget.calls_planned / depth

    assert calls_planned(1000) <= 200 and calls_planned(3000) <= 220


def test_the_report_shows_the_budget():
    model, x = transformer()
    report = accel.memory_report(model := limited(model, 0.25), (x,), advise=False)
    assert 0.1 < report.accel_bytes / report.torch_bytes <= 0.25
    assert history_of(model).budget.searches == 0


FAULTS = """
import resource, torch, accel
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        [bytearray(2**22) for _ in range(6)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
model = accel.convert(torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(60))), budget=1)
model(torch.ones(4096, 32))
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that gives memory back so soon")
def test_what_a_layer_frees_is_not_faulted_in_again_for_the_next():
    pages = 6 * 2**22 // mmap.PAGESIZE
    assert int(subprocess.run([sys.executable, "-c", FAULTS], capture_output=True, check=True).stdout) < 3 * pages


def test_nothing_outlives_the_step():
    model, x = resnet()
    model = limited(model, 0.2)
    peaks = [peak_bytes(lambda steps=steps: [model(x).sum().backward() for _ in range(steps)]) for steps in (2, 1, 3)]
    assert peaks[1] == peaks[2]
