"""Where a budget cannot be met, it says why, once, and is never worse than plain torch."""

import copy
import itertools
import re
import warnings

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import accel

from ..support import peak_bytes
from .sized_models import WIDTH, Stack, chain, limited, step_bytes, transformer, with_gradients
from .support import Lambda


def warnings_of(model, x, steps=3):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(steps):
            model(x).sum().backward()
    return [str(each.message) for each in caught if "budget" in str(each.message)]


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


def test_a_share_that_is_missed_names_what_was_reached_and_who_holds_it():
    head = nn.Sequential(nn.Linear(WIDTH, 2048), nn.Softmax(-1))
    plain, x = with_gradients(Lambda(lambda m, x: m.head(m.body(x)), body=chain(4)[0], head=head)), torch.randn(512, 32)
    (message,) = warnings_of(model := limited(plain, 0.1), x)
    assert "budget of 0.1" in message and message.endswith("softmax, in Softmax 'head.1'")
    reached = float(re.search(r"or ([\d.]+) of plain torch's peak", message)[1])
    assert reached == pytest.approx(step_bytes(model, x)[1] / step_bytes(plain, x)[1], abs=0.1)


class Halved(torch.autograd.Function):
    """Its backward has no temporaries, which accel cannot know."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().div_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def test_a_miss_that_rests_on_a_guess_is_not_told_as_a_fact():
    layers = (
        nn.Sequential(nn.Linear(WIDTH, 512), Lambda(lambda _, x: Halved.apply(x)), nn.Linear(512, WIDTH))
        for _ in range(4)
    )
    plain, x = with_gradients(nn.Sequential(*layers)), torch.randn(1024, WIDTH)
    floor = max(step_bytes(limited(plain, 0), x)[1] for _ in range(2))
    (message,) = warnings_of(model := limited(plain, f"{floor} B"), x)
    assert step_bytes(model, x)[1] <= floor
    assert re.match(r"accel may not meet .* a guess at the temporaries of Halved, in Lambda '\d\.1'", message)
    (message,) = warnings_of(limited(plain, f"{floor // 2} B"), x)
    assert message.startswith("accel cannot meet")


def test_a_later_and_larger_batch_that_misses_warns():
    model, x = transformer()
    model = limited(model, f"{step_bytes(with_gradients(model), x)[1] // 4} B")
    assert warnings_of(model, x) == []
    assert len(warnings_of(model, x.repeat(4, 1, 1))) == 1 and warnings_of(model, x.repeat(5, 1, 1)) == []


@pytest.mark.parametrize("budget", [0, 0.25, 1])
def test_a_budget_that_is_met_and_budget_zero_are_silent(budget):
    model, x = transformer()
    assert warnings_of(limited(model, budget), x) == []


@pytest.mark.filterwarnings("ignore:accel .*not meet")
def test_a_peak_that_no_plan_lowers_leaves_the_limit_on_what_is_held():
    """As in VGG, whose peak is in its first layers."""
    stages = [(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for _ in range(3)]
    plain = with_gradients(nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), *itertools.chain(*stages)))
    model, x = limited(plain, 0.25), torch.randn(4, 3, 64, 64)
    assert [step_bytes(model, x) for _ in range(2)][-1][0] <= 0.25 * step_bytes(plain, x)[0]


def slopes(m, points):
    """As in a physics-informed network."""
    points = points.detach().requires_grad_()
    (first,) = torch.autograd.grad(m.net(points).sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
    return (first[:, 1:] - second[:, :1]).square()


def with_a_penalty(model, x):
    """As in a gradient penalty, where the backward that builds a graph is outside the model."""
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square()


@pytest.mark.parametrize("budget", [0, 0.5])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_backward_that_builds_a_graph_takes_no_more_than_torch_and_warns(budget, is_inside):
    net, x = chain(16)
    plain, x = with_gradients((Lambda(slopes, net=net) if is_inside else net).double()), x.double()
    model = limited(plain, budget)
    ours, theirs = (each if is_inside else lambda x, each=each: with_a_penalty(each, x) for each in (model, plain))
    with warnings.catch_warnings(record=True, action="always") as caught:
        peaks = [[peak_bytes(lambda run=run: run(x).sum().backward()) for _ in range(3)] for run in (ours, theirs)]
    assert max(peaks[0]) <= 1.02 * peaks[1][-1]
    assert_close(*([each.grad for each in subject.parameters()] for subject in (model, plain)))
    assert sum(bool(re.search("create_graph.*held by tanh", str(each.message))) for each in caught) == (budget > 0)


def spread(m, x):
    """A graph convolution, whose messages are far larger than all that it saves."""
    targets = torch.arange(8 * len(x)) % len(x)
    return x.new_zeros(x.shape).index_add_(0, targets, m.mix(x)[targets.flip(0)] * 0.1).relu()


LAYERS = {
    "spread": spread,
    "dense": lambda m, x: m.mix(x).tanh(),
    "gate": lambda m, x: x * m.mix(x).sigmoid(),
    "wide_sum": lambda m, x: (m.mix(x).repeat(1, 6) + 1).unflatten(1, (6, -1)).mean(1).sin(),
    "pool": lambda m, x: m.mix(x[::2]).relu().repeat(2, 1),
    "norm": lambda m, x: torch.nn.functional.normalize(x + m.mix(x)),
    "skip": lambda m, x: x + m.mix(x.relu()),
}


@pytest.mark.filterwarnings("ignore:accel .*not meet")
@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=7), st.sampled_from([0, 0.3, 1, "1 MiB"]))
@example(["spread", "skip", "skip"], "1 MiB")
def test_no_budget_peaks_above_plain_torch(names, budget):
    plain = with_gradients(nn.Sequential(*(Lambda(LAYERS[name], mix=nn.Linear(WIDTH, WIDTH)) for name in names)))
    model, x = limited(plain, budget), torch.randn(4096, WIDTH)
    assert max(step_bytes(model, x)[1] for _ in range(3)) <= 1.02 * step_bytes(plain, x)[1]


@pytest.mark.filterwarnings("ignore:accel .*not meet")
@pytest.mark.parametrize("budget", [0, 0.5, 0.7])
def test_nor_does_one_where_a_convolution_copies_each_window_of_its_input(budget):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    plain, x = with_gradients(nn.Sequential(*layers).double()), torch.randn(256, 3, 12, 12, dtype=torch.float64)
    model = limited(plain, budget)
    assert max(step_bytes(model, x)[1] for _ in range(3)) <= 1.02 * step_bytes(plain, x)[1]


def forward_compiled(model):
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return model


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize(
    "compile_whole",
    [
        lambda model: torch.compile(model, backend="aot_eager"),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: accel.convert(torch.compile(accel.revert(model), backend="aot_eager"), budget=0.3),
        lambda model: torch.compile(accel.convert(accel.revert(model).forward, budget=0.3), backend="aot_eager"),
        forward_compiled,
        compiled_in_place,
    ],
    ids=["wrapped", "fullgraph", "converted_after", "function", "forward", "in_place"],
)
def test_a_model_that_is_compiled_whole_warns_once_and_says_what_to_do(compile_whole):
    torch.compiler.reset()
    plain, x = chain(6)
    model = limited(with_gradients(plain), 0.3)
    (message,) = warnings_of(compile_whole(model), x)
    assert "Compile the model's blocks one by one" in message
    warnings_of(plain, x)
    assert_close(*([each.grad for each in subject.parameters()] for subject in (model, plain)))


def test_compiling_is_silent_without_a_budget_and_without_gradients():
    torch.compiler.reset()
    plain, x = chain(3)
    assert warnings_of(torch.compile(limited(plain, None), backend="aot_eager"), x) == []
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        torch.compile(limited(plain, 0.3), backend="aot_eager")(x)
    assert not any("budget" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("backend", "share"),
    [("aot_eager", 0.22), *(pytest.param(each, 0.3, marks=pytest.mark.slow) for each in ("aot_eager", "inductor"))],
)
def test_a_budget_holds_round_blocks_that_are_compiled_one_by_one(backend, share):
    def block():
        layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, WIDTH)
        return Lambda(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))

    torch.compiler.reset()
    plain = with_gradients(Stack(block, 16))
    model = accel.convert(with_gradients(copy.deepcopy(plain)), budget=share)
    for each in (*model.blocks, *plain.blocks):
        each.compile(backend=backend, dynamic=True)
    for subject in (plain, limited(model, None)):  # compiling allocates too
        subject(torch.randn(700, WIDTH)).sum().backward()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "accel")
        for count in (1024, 2048, 1500):
            x, peaks = torch.randn(count, WIDTH), []
            for subject in (model, plain):
                torch.manual_seed(count)
                peaks.append(step_bytes(with_gradients(subject), x)[1])
            assert peaks[0] <= 1.02 * share * peaks[1]
            assert_close(*([each.grad for each in subject.parameters()] for subject in (model, plain)))
