"""A budget holds from the first step, whatever the shapes and the path, and replays no more than it must."""

import copy
import itertools
import mmap
import platform
import re
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel._convert.history import history_of

from ..support import peak_bytes

WIDTH = 32
SLACK = 1.04  # the loss, and gradients of weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(TF.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Conv2d(16, 16, 1),
            nn.BatchNorm2d(16),
        )  # fmt: skip

    def forward(self, x):
        return (x + self.body(x)).relu_()


class Stack(nn.Module):
    def __init__(self, block, depth):
        super().__init__()
        self.blocks, self.skipped = nn.ModuleList(block() for _ in range(depth)), ()

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x if index in self.skipped else block(x)
        return x


def transformer():
    return Stack(Block, 16), torch.randn(8, 64, WIDTH)


def resnet():
    return Stack(Residual, 24), torch.randn(4, 16, 24, 24)


class Recurrent(nn.Module):
    """Its gates need their very bits, and its cell state is cheap to rebuild through all of time."""

    def __init__(self):
        super().__init__()
        self.of_input, self.of_state = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x):
        state = cell = torch.zeros_like(x[0])
        for each in x:
            enter, forget, new, leave = (self.of_input(each) + self.of_state(state)).chunk(4, 1)
            cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
            state = leave.sigmoid() * cell.tanh()
        return state


def norm_and_convolution(inputs, outputs):
    return nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, 1)


class Dense(nn.Module):
    """Every layer reads all earlier ones, so no cut holds once forward has freed them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*norm_and_convolution(8 * count, 32), *norm_and_convolution(32, 8)) for count in range(1, 13)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]


def chain(depth=200):
    return Stack(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), depth), torch.randn(1024, WIDTH)


every_model = pytest.mark.parametrize("build", [transformer, resnet, chain])


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return model


def limited(model, budget):
    return accel.convert(with_gradients(copy.deepcopy(model)), budget=budget)


def step_bytes(model, x):
    """What one step holds after forward, and its peak."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss = model(x).sum()
        with torch.profiler.record_function("backward"):
            loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
    forward = next(index for index, event in enumerate(events) if event.name() == "backward")
    return sum(changes[:forward]), max(itertools.accumulate(changes))


def replayed_flops(model, x):
    """As a share of those of forward."""

    def flops(subject):
        loss = subject(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    plain = accel.revert(copy.deepcopy(model))
    with FlopCounterMode(display=False) as forward:
        plain(x)
    return (flops(model) - flops(plain)) / forward.get_total_flops()


def assert_within_share(model, x, share):
    plain = accel.revert(with_gradients(copy.deepcopy(model)))
    (held, peak), (torch_held, torch_peak) = step_bytes(model, x), step_bytes(plain, x)
    assert held <= SLACK * share * torch_held and peak <= SLACK * share * torch_peak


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
    assert step_bytes(limited(model, f"{size} B"), x)[1] <= 1.2 * size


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


@pytest.mark.parametrize("in_bytes", [False, True])
def test_it_holds_when_shapes_and_paths_change(in_bytes):
    model, x = transformer()
    size = int(0.3 * step_bytes(with_gradients(model), x)[1])
    model = limited(model, f"{size} B" if in_bytes else 0.3)
    late, early = range(12, 16), (2, 5)
    for rows, model.skipped in [(4, late), (4, late), (8, late), (8, late), (8, ()), (8, early), (8, early), (8, late)]:
        if in_bytes:
            assert step_bytes(model, x[:rows])[1] <= SLACK * size
        else:
            assert_within_share(model, x[:rows], 0.3)


@every_model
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
    held, peak = step_bytes(limited(model, None), x)
    model = limited(model, f"{1.08 * peak} B" if in_bytes else 1.08 * peak / step_bytes(with_gradients(model), x)[1])
    assert [replayed_flops(model, x) for _ in range(2)] == [0, 0]
    assert step_bytes(model, x)[0] <= 1.01 * held


def test_a_size_below_the_floor_warns_once_with_the_floor():
    model, x = transformer()
    tiny = limited(model, "1 kB")
    with pytest.warns(UserWarning, match="cannot meet a budget of 1.0 KiB") as caught:
        peaks = [step_bytes(tiny, x)[1] for _ in range(3)]
    (floor,) = [
        re.search(r"about ([\d.]+ MiB)", str(each.message))[1] for each in caught if "accel" in str(each.message)
    ]
    assert peaks[-1] == pytest.approx(float(floor.split()[0]) * 2**20, rel=0.12)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "accel")
        limited(model, floor)(x)
        limited(model, 0)(x)


def test_a_step_like_the_last_one_reuses_its_plan():
    model, x = transformer()
    model = limited(model, 0.25)

    def searches(x):
        before = history_of(model).budget.searches
        model(x).sum().backward()
        return history_of(model).budget.searches - before

    assert searches(x) > 0 and searches(x) == 1
    with torch.no_grad():
        model(x[:2])
    assert [searches(x), searches(x)] == [0, 0] and searches(x[:4]) > 0


@pytest.mark.parametrize("budget", [0.25, 0])
def test_planning_grows_no_faster_than_n_log_n(budget):
    def calls_planned(depth):
        model, x = chain(depth)
        model = limited(model, budget)
        model(x[:128])
        return history_of(model).budget.calls_planned / depth

    assert calls_planned(1000) <= 1.5 * calls_planned(100) or calls_planned(1000) <= 70


def test_the_report_shows_the_budget():
    model, x = transformer()
    report = accel.memory_report(model := limited(model, 0.25), (x,))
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
