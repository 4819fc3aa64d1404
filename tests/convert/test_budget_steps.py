"""A budget holds while shapes and paths change, with few plans, and in a step that it knows nothing of."""

import copy
import gc
import random
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert import ops, plans
from accel._convert.history import history_of
from accel._host import tripwires

from ..support import peak_bytes, with_slow
from .budget_support import count_of, heavy_calls
from .odd_calls import assert_as_lean_as_checkpointing, blocks, in_frequencies
from .sized_models import (
    SLACK,
    WIDTH,
    Recurrent,
    Stack,
    assert_within_share,
    chain,
    limited,
    step_bytes,
    transformer,
    with_gradients,
)
from .support import Lambda

pytestmark = pytest.mark.filterwarnings("error:accel .*not meet")


def linear(outputs=WIDTH, inputs=WIDTH):
    return nn.Linear(inputs, outputs)


def attention_by_products():
    """Its largest tensors grow with the square of the length, and one stays in a variable after its last use."""

    def forward(m, x):
        q, k, v = m.qkv(m.norm(x)).chunk(3, -1)
        weights = (q @ k.mT / 8).softmax(-1)
        x = x + weights @ v
        return x + m.down(m.up(x).square()) / 9

    return Lambda(forward, norm=nn.LayerNorm(WIDTH), qkv=linear(3 * WIDTH), up=linear(128), down=linear(inputs=128))


def attention_with_a_learnt_bias():
    """It has no fused kernel, so one call makes several tensors far larger than its arguments."""

    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        bias = m.bias[: x.shape[1]].expand(x.shape[1], -1)
        return x + TF.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)

    return Lambda(forward, qkv=linear(3 * WIDTH), bias=nn.Parameter(torch.randn(256)))


def inverted_residual():
    layers = nn.Conv2d(8, 64, 1), nn.BatchNorm2d(64), nn.ReLU6(), nn.Conv2d(64, 8, 1), nn.BatchNorm2d(8)
    return Lambda(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))


def gathering():
    """Nothing declares how much larger than its arguments a gather's result is."""

    def forward(m, x):
        neighbours = torch.arange(12 * x.shape[1]) % x.shape[1]
        return x + m.mix(x).tanh()[:, neighbours].sin().unflatten(1, (-1, 12)).mean(2)

    return Lambda(forward, mix=linear())


def in_halves():
    """Each half is too small to be followed at first."""
    return Lambda(lambda m, x: x + torch.cat([m.half_wide(part).tanh() for part in x.chunk(2, -1)], -1) / 4,
                  half_wide=linear(WIDTH // 2, WIDTH // 2))  # fmt: skip


def experts():
    """The backward of each expert makes a gradient for the weights of all."""

    def forward(m, x):
        parts = (TF.linear(part, m.stacked[index]).tanh() for index, part in enumerate(x.chunk(2, 1)))
        return x + torch.cat(list(parts), 1)[..., :WIDTH]

    return Lambda(forward, stacked=nn.Parameter(torch.randn(12, 128, WIDTH) / 8))


def sequences(*shapes):
    return [(count, length, WIDTH) for count, length in shapes]


LENGTHS = sequences((8, 64), (4, 160), (16, 40), (1, 256), (4, 163))
SCHEDULES = {
    "products": (lambda: Stack(attention_by_products, 12), LENGTHS),
    "learnt_bias": (lambda: Stack(attention_with_a_learnt_bias, 12), LENGTHS[:3]),
    "images": (lambda: Stack(inverted_residual, 12), [(4, 8, 24, 24), (2, 8, 40, 40), (6, 8, 20, 20)]),
    "gathers": (lambda: Stack(gathering, 12), LENGTHS[:3]),
    "experts": (lambda: Stack(experts, 16), LENGTHS[:3]),
    "small_tensors": (lambda: Stack(in_halves, 60), sequences((2, 64), (2, 96), (2, 70))),
    "loop": (Recurrent, [(steps, 512, WIDTH) for steps in (40, 30, 50)]),
}


def floor_of(model, x):
    """As a share of torch's peak, in a step that has been seen."""
    least = limited(model, 0)
    for _ in range(2):
        least(x).sum().backward()
    return step_bytes(least, x)[1] / step_bytes(model, x)[1]


@pytest.mark.parametrize("name", with_slow(SCHEDULES, "loop", "small_tensors", "images"))
def test_a_budget_near_the_floor_holds_in_every_step_of_a_new_shape(name):
    build, shapes = SCHEDULES[name]
    plain, batches = with_gradients(build()), [torch.randn(shape) for shape in shapes]
    peaks = [step_bytes(plain, x)[1] for x in batches]
    share = 1.12 * max(floor_of(plain, x) for x in batches)
    assert share < 0.5
    model = limited(plain, share)
    first, *later = (step_bytes(model, x)[1] / (share * peak) for x, peak in zip(batches, peaks, strict=True))
    assert first <= 1.1 and max(later) <= 1.05
    model = limited(plain, f"{share * max(peaks)} B")
    largest_first = [batches[peaks.index(max(peaks))], *batches]
    first, *later = (step_bytes(model, x)[1] / (share * max(peaks)) for x in largest_first)
    assert first <= 1.1 and max(later) <= 1.05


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


@pytest.mark.parametrize("keeps_the_graph", [False, True])
def test_checkpoints_that_forward_had_no_room_for_are_made_in_backward(keeps_the_graph):
    """The last call needs nearly all of the budget, so nothing can be held across it."""
    body, x = chain(100)
    head = Lambda(lambda m, x: x * x.detach().repeat(1, 9).sum(-1, keepdim=True) @ m.wide(x).detach()[:WIDTH, :WIDTH],
                  wide=linear(20 * WIDTH))  # fmt: skip
    plain, x = with_gradients(nn.Sequential(body, head).double()), x.double()
    size = 32 * x.nbytes
    model, calls = limited(plain, f"{size} B"), []

    def step(subject):
        loss = subject(x).sum()
        for is_last in (False, True) if keeps_the_graph else (True,):
            loss.backward(retain_graph=not is_last)

    assert peak_bytes(lambda: step(model)) <= (1.1 + keeps_the_graph) * size
    step(plain)
    assert_close(*([each.grad for each in subject.parameters()] for subject in (model, plain)), rtol=1e-9, atol=0)
    for subject in (limited(plain, f"{size} B"), plain):
        loss = subject(x).sum()
        with heavy_calls() as counts:
            loss.backward()
        calls.append(count_of(counts))
    assert 100 < calls[0] - calls[1] <= 200


def searches_for(model, x):
    before = history_of(model).budget.searches
    model(x).sum().backward()
    return history_of(model).budget.searches - before


def test_a_step_with_the_same_calls_reuses_a_plan():
    model, x = transformer()
    model = limited(model, 0.25)
    assert searches_for(model, x) > 0 and searches_for(model, x) <= 1
    with torch.no_grad():
        model(x[:2])
    assert searches_for(model, x) == 0 < searches_for(model, x[:4])
    assert [searches_for(model, each) for each in (x, x[:7], x[:4], x[:5], x)] == [0] * 5


def test_steps_that_take_turns_on_a_few_paths_need_no_more_searches():
    model, x = transformer()
    model = limited(model, 0.3)
    counts = []
    for model.skipped in [(), (3,), (5, 9), (15,)] * 4:
        counts.append(searches_for(model, x))
    assert sum(counts[-8:]) == 0 < sum(counts[:4])


def test_the_plans_of_endless_paths_are_bounded():
    model, x = chain(24)
    model = limited(model, 0.6)
    for skipped in range(24):
        model.skipped = (skipped, skipped + 1) if skipped % 2 else tuple(range(skipped // 2))
        model(x[: 256 + skipped]).sum().backward()
    assert 1 < len(history_of(model).budget.paths) <= plans.MOST_PATHS


@pytest.mark.parametrize("budget", with_slow([0.45, "1.4 MiB"], 0.45))
@pytest.mark.parametrize("steps_between", [0, pytest.param(1700, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_memory_and_planning_stay_flat_over_random_lengths(budget, steps_between):
    model, lengths = accel.convert(Stack(attention_by_products, 6), budget=budget), random.Random(0)
    state = history_of(model).budget

    def searches_in(steps):
        before = state.searches
        for _ in range(steps):
            model(torch.randn(lengths.randint(2, 4), lengths.randint(64, 72), WIDTH)).sum().backward()
        gc.collect()
        return state.searches - before

    searches_in(200 + steps_between)
    tracemalloc.start()
    try:
        late, before = searches_in(50), tracemalloc.get_traced_memory()[0]
        late += searches_in(50)
        assert tracemalloc.get_traced_memory()[0] - before < 20_000
    finally:
        tracemalloc.stop()
    assert late <= 5 and all(len(path.plans) <= plans.MOST_PLANS for path in state.paths)


def test_a_share_and_the_gradients_hold_while_sizes_change_in_the_middle_of_a_step():
    """The decoder's length says nothing of the encoder's, so the plan is changed under way."""

    def forward(m, x, length):
        return m.decoder(m.encoder(x).repeat(1, 4, 1)[:, :length])

    plain = Lambda(forward, encoder=Stack(attention_by_products, 5), decoder=Stack(attention_by_products, 5)).double()
    model = accel.convert(copy.deepcopy(plain), budget=0.4)
    for first, second in [(64, 64), (64, 200), (128, 40), (48, 190), (128, 128)]:
        x = torch.randn(4, first, WIDTH, dtype=torch.float64)
        peaks = []
        for subject in (with_gradients(model), with_gradients(plain)):
            peaks.append(peak_bytes(lambda: subject(x, second).square().mean().backward()))  # noqa: B023
        assert_close(*([each.grad for each in subject.parameters()] for subject in (model, plain)))
        assert peaks[0] <= 1.05 * 0.4 * peaks[1]


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


@pytest.mark.parametrize(
    ("func", "args", "kwargs"),
    [
        (TF.linear, (ones(4, 64, 8), ones(512, 8)), {}),
        (torch.matmul, (ones(3, 1, 64, 8), ones(5, 8, 96)), {}),
        (torch.baddbmm, (ones(1), ones(3, 64, 8), ones(3, 8, 96)), {"beta": 0}),
        (TF.conv2d, (ones(4, 8, 32, 32), ones(256, 8, 1, 1)), {"stride": (2, 1)}),
        (TF.conv2d, (ones(4, 8, 32, 32).double(), ones(8, 8, 3, 3).double()), {"padding": 1}),
        (TF.conv1d, (ones(8, 2048), ones(64, 4, 1)), {"groups": 2, "stride": [2]}),
        (TF.conv_transpose2d, (ones(4, 32, 16, 16), ones(32, 32, 4, 4), None, 4), {}),
        (torch.sub, (ones(256, 1, 8), ones(128, 8)), {"alpha": 2}),
        (TF.scaled_dot_product_attention, (*[ones(2, 2, 256, 8)] * 3, ones(256, 256)), {}),
        (TF.scaled_dot_product_attention, (ones(64, 2, 128, 64),) * 3, {"is_causal": True}),
    ],
)
def test_a_footprint_is_near_what_torch_allocates(func, args, kwargs):
    expected = peak_bytes(lambda: func(*args, **kwargs))
    assert 0.8 * expected <= ops.declaration_of(func).footprint(*args, **kwargs) <= 2.3 * expected


@pytest.mark.parametrize(
    "widen",
    [
        lambda x: x.repeat(1, 20),
        lambda x: TF.interpolate(x[None], scale_factor=20)[0],
        lambda x: x[:, torch.arange(20 * WIDTH) % WIDTH],
        lambda x: x[:, None] - torch.ones(20, 1),
        lambda x: torch.einsum("nc,k->nck", x, torch.ones(20)),
    ],
    ids=["repeat", "interpolate", "index", "broadcast", "einsum"],
)
def test_a_first_step_makes_room_for_a_late_result_that_is_larger_than_any_before(widen):
    body, x = chain(60)
    model = Lambda(lambda m, x: (y := m.body(x)) * widen(y.detach()).sum(), body=body)
    size = 40 * x.nbytes
    assert step_bytes(limited(model, f"{size} B"), x)[1] <= 1.1 * size


class Spline(torch.autograd.Function):
    """It saves ten times its input."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.repeat(10, 1, 1))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0][0] > -9)


@pytest.mark.parametrize("tensors", [27, 31])
def test_a_first_step_expects_of_unknown_code_what_it_took_before(tensors):
    def block():
        return Lambda(lambda m, x: m.body(Spline.apply(x)), body=chain(16)[0])

    model, x = nn.Sequential(linear(), Stack(block, 4)), torch.randn(1024, WIDTH)
    assert step_bytes(limited(model, f"{tensors * x.nbytes} B"), x)[1] <= 1.05 * tensors * x.nbytes


class FusedHead(torch.autograd.Function):
    """As TRL's, it takes far more than its arguments and its result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.repeat(1, 20).exp().sum(1)

    @staticmethod
    def backward(ctx, gradient):
        tiles = ctx.saved_tensors[0].repeat(1, 20).exp_()
        return gradient[:, None] * tiles.unflatten(1, (20, -1)).sum(1)


def test_a_plan_leaves_room_for_the_temporaries_that_unknown_code_was_seen_to_take():
    body, x = chain(60)
    model, size = Lambda(lambda m, x: FusedHead.apply(m.body(x)), body=body), 50 * x.nbytes
    model = limited(model, f"{size} B")
    assert [step_bytes(model, x)[1] for _ in range(2)][1] <= 1.05 * size


@pytest.mark.parametrize("share", [0.35, 0.4, 0.45])
def test_a_plan_counts_a_tensor_for_as_long_as_the_model_has_it_in_a_variable(share):
    def forward(m, x):
        weights = m.wide(x).tanh()
        x = m.narrow(weights)
        return x + x.detach().repeat(1, 12).mean()  # `weights` is still there

    model = Stack(lambda: Lambda(forward, wide=linear(8 * WIDTH), narrow=linear(inputs=8 * WIDTH)), 10)
    model, x = limited(model, share), torch.randn(1024, WIDTH)
    model(x).sum().backward()
    assert_within_share(model, x, share)


def test_a_first_step_leaves_room_to_take_back_a_large_cheap_drop():
    def residual():
        body = nn.Sequential(linear(8 * WIDTH, 8 * WIDTH), nn.BatchNorm1d(8 * WIDTH))
        return Lambda(lambda m, x: (x + m.body(x)).relu(), body=body)

    tail, x = chain(60)
    model = nn.Sequential(linear(8 * WIDTH), Stack(residual, 3), linear(inputs=8 * WIDTH), tail)
    assert step_bytes(limited(model, f"{64 * x.nbytes} B"), x)[1] <= SLACK * 64 * x.nbytes


def test_a_call_that_takes_far_less_than_was_expected_does_not_put_off_later_plans():
    """A sum of an expanded tensor seems to have huge arguments."""
    body, x = chain(200)
    model = limited(Lambda(lambda m, x: m.body(x + x.expand(300, -1, -1).sum(0) / 300), body=body), 0)
    first, later = (step_bytes(model, x)[1] for _ in range(2))
    assert first <= 1.2 * later


def test_a_stride_may_be_a_numpy_number():
    plain = Lambda(lambda m, x: TF.conv2d(x, ones(8, 8, 3, 3).double(), stride=np.int64(2)))
    x = torch.randn(4, 8, 32, 32, dtype=torch.float64)
    assert_close(limited(plain, 1)(x), plain(x))


def test_arguments_that_a_footprint_cannot_read_get_torchs_error():
    model = accel.convert(Lambda(lambda m, x: TF.conv2d(x, ones(8))), budget=0.5)
    with pytest.raises(RuntimeError, match="dimensions"):
        model(torch.ones(4, 8, 16, 16))
    x = ones(8192)
    assert accel.convert(Lambda(lambda m, x: x @ x), budget=1)(x) == 8192


@pytest.mark.parametrize("name", ["sqrt", "square", "rsqrt", "cos", "erf", "reciprocal", "log1p", "exp", "tanh"])
def test_the_temporaries_of_a_backward_are_torchs(name):
    x, func = ones(2**14), getattr(torch, name)
    result, gradient = func(x), torch.ones_like(x)
    tensors = peak_bytes(lambda: torch.autograd.grad(result, x, gradient)) / x.nbytes
    assert round(tensors) == 1 + ops.declaration_of(func).temporaries


@pytest.mark.parametrize(("autocast", "share"), [(False, 0.35), (False, 0.5), (True, 0.5)])
def test_a_share_holds_where_the_loss_is_most_of_the_step(autocast, share):
    warnings.filterwarnings("ignore", "accel .*not meet")  # it would be missed if the user kept the logits

    def forward(m, x):
        with torch.autocast("cpu", enabled=autocast):
            logits = m.head(m.body(x)).flatten(0, 1)
        return TF.cross_entropy(logits.float(), torch.arange(len(logits)))

    body, x = transformer()
    model = limited(Lambda(forward, body=body, head=linear(4000)), share)
    plain = accel.revert(with_gradients(copy.deepcopy(model)))
    assert max(step_bytes(model, x)[1] for _ in range(3)) <= 1.05 * share * step_bytes(plain, x)[1]


@pytest.fixture
def without_storage_hooks():
    """As in torch 2.10 to 2.12."""
    tripwires.use_hooks(False)
    yield
    tripwires.use_hooks(True)


@pytest.mark.usefixtures("without_storage_hooks")
def test_with_an_older_torchs_tripwires_a_drop_frees_its_tensor_at_once():
    body, x = chain(60)
    model = limited(with_gradients(body), f"{20 * x.nbytes} B")
    assert all(step_bytes(model, x)[1] <= SLACK * 20 * x.nbytes for _ in range(2))


@pytest.mark.usefixtures("without_storage_hooks")
def test_and_a_conjugate_view_trips_none():
    assert_as_lean_as_checkpointing(blocks(lambda _, h: in_frequencies(h)))
