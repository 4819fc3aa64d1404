"""A replay gives what its call gave, and repeats none of its effects."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._convert.ops import attention

from .budget_support import (
    BIT_FOR_BIT,
    CONVOLUTION,
    FUSED_ATTENTION,
    NAMES_THE_BUDGET,
    WIDTH,
    assert_replays_and_follows,
    attending,
    backward_from,
    count_of,
    either_step,
    heavy_calls,
    layered,
    one_step,
    rows,
    through_data,
    with_a_version,
    with_out,
    with_sines,
    without_gradients,
)
from .support import Lambda, loss_of, shaken

pytestmark = pytest.mark.usefixtures("either_way")

# What must happen once.


def convolutions(function, count=6, dtype=torch.float64, **others):
    layers = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(count))
    return shaken(Lambda(function, layers=layers, **others).to(dtype))


def on_images(model, step, dtype=torch.float64):
    x = torch.randn(4, 8, 13, 12, dtype=dtype, requires_grad=True)
    return backward_from(model(x)), x.grad


@pytest.mark.parametrize(
    "norm",
    [
        pytest.param(lambda: nn.BatchNorm2d(8), id="batch"),
        pytest.param(lambda: nn.BatchNorm2d(8, momentum=None), id="cumulative"),
        pytest.param(lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True), id="instance"),
    ],
)
@pytest.mark.parametrize("exactly", [False, True], ids=["by_a_kernel", "by_torch"])
def test_running_statistics_are_updated_once(norm, exactly):
    def forward(m, x):
        for layer, norm in zip(m.layers, m.norms, strict=True):
            x = norm(layer(x))
            x = TF.selu(x) if exactly else x
        return x

    model = convolutions(forward, norms=nn.ModuleList(norm() for _ in range(6)))
    assert_replays_and_follows(model, on_images, steps=3, replayed=CONVOLUTION)


def test_a_norm_is_replayed_with_the_statistics_that_it_read():
    def forward(m, x):
        for index, layer in enumerate(m.layers):
            x = TF.selu(m.norm.train(index % 2 == 1)(layer(x)))
        return x

    assert_replays_and_follows(convolutions(forward, norm=nn.BatchNorm2d(8, momentum=0.5)), on_images)


def test_hooks_run_once_and_in_torchs_order():
    def use(model, step):
        events = []

        def after(index, module, args, output):
            events.append(100 + index)
            output.register_hook(lambda gradient: events.append(200 + index) or gradient * 1.5)

        with contextlib.ExitStack() as stack:
            for index, layer in enumerate((*model.before, *model.after)):
                stack.enter_context(layer.register_forward_pre_hook(lambda *_, index=index: events.append(index)))
                stack.enter_context(layer.register_forward_hook(functools.partial(after, index)))
                stack.enter_context(layer.weight.register_hook(lambda _, index=index: events.append(300 + index)))
            return one_step(model, step), events

    assert_replays_and_follows(layered(), use)


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda x: TF.dropout(x, 0.25), id="dropout"),
        pytest.param(lambda x: TF.dropout1d(x, 0.25), id="row_dropout"),
        pytest.param(lambda x: TF.alpha_dropout(x, 0.25, True), id="alpha_dropout"),
        pytest.param(lambda x: TF.rrelu(x, training=True), id="rrelu"),
        pytest.param(lambda x: x + torch.randn_like(x), id="noise"),
    ],
)
def test_random_numbers_are_drawn_once(draw):
    def forward(m, x):
        for first, second in zip(m.before, m.after, strict=True):
            x = second(first(draw(x)).tanh()).tanh()
        return x

    assert_replays_and_follows(layered(forward))


def test_no_heavy_op_runs_twice_in_one_backward():
    """Each call has shapes of its own. A stem feeds three branches, and attention has two outputs."""

    def forward(m, x):
        for stem, *branches in m.blocks:
            x = stem(x)
            query, key, value = (branch(x) for branch in branches)
            x = (TF.scaled_dot_product_attention(query, key, value) * query.sin() + key.tanh()).tanh()
        return x

    def block(width):
        branches = (nn.Conv2d(width + 1, width + 1, size, padding="same") for size in (1, 3, 5))
        return nn.ModuleList([nn.Conv2d(width, width + 1, (1, 3), padding="same"), *branches])

    model = Lambda(forward, blocks=nn.ModuleList(map(block, range(8, 13)))).double()
    converted = accel.convert(copy.deepcopy(model), budget=0)
    for most in (2, 1):  # a first step may have to make checkpoints again, which it has not kept
        gradients, x = [], torch.randn(4, 8, 13, 12, dtype=torch.float64)
        for subject in (model, converted):
            loss = loss_of(subject(x))
            with heavy_calls() as calls:
                gradients.append(torch.autograd.grad(loss, list(subject.parameters())))
        assert_close(gradients[1], gradients[0], rtol=1e-9, atol=1e-13)
        assert count_of(calls, CONVOLUTION) and count_of(calls, FUSED_ATTENTION)
        assert max(calls.values()) <= most


# Attention, and the switches that pick a kernel.


@pytest.mark.parametrize("masking", ["causal", "boolean", "additive"])
def test_attention_comes_back_with_its_log_sum_exp(masking):
    """At 1024 rows the log-sum-exp is large enough to be dropped."""
    scores = torch.randn(256, 256, dtype=torch.float64)
    options = {
        "causal": {"is_causal": True}, "boolean": {"attn_mask": scores > -1},
        "additive": {"attn_mask": scores},
    }[masking]  # fmt: skip
    model = attending(functools.partial(TF.scaled_dot_product_attention, **options))
    replays = assert_replays_and_follows(model, lambda m, _: backward_from(m(rows(1024))), replayed=FUSED_ATTENTION)
    assert all(count_of(each, FUSED_ATTENTION) <= len(model.before) for each in replays)  # one serves both outputs


def test_attention_is_replayed_by_the_back_end_that_was_chosen_around_it():
    def attend(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return TF.scaled_dot_product_attention(*inputs)

    replays = assert_replays_and_follows(attending(attend), replayed="aten::bmm")
    assert not any(count_of(each, FUSED_ATTENTION) for each in replays)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_back_end_that_is_chosen_around_backward_does_not_reach_a_replay():
    def use(model, step):
        output = model(rows())
        with sdpa_kernel(SDPBackend.MATH):
            backward_from(output)
            assert not torch.backends.cuda.flash_sdp_enabled()

    assert_replays_and_follows(attending(TF.scaled_dot_product_attention), use, replayed=FUSED_ATTENTION)


@pytest.mark.parametrize("composed", [False, True], ids=["by_torch", "by_accel"])
def test_attention_is_replayed_with_the_same_dropout(composed, monkeypatch):
    if not composed:
        monkeypatch.setattr(attention, "_are_ordinary", lambda *_: False)

    def use(model, step):
        output = model(rows())
        return torch.rand(3), backward_from(output)  # a replay must not rewind the generator to the end of its call

    model = attending(functools.partial(TF.scaled_dot_product_attention, dropout_p=0.25))
    assert_replays_and_follows(model, use, replayed="aten::bmm")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.filterwarnings("ignore:TF32 acceleration")
@pytest.mark.parametrize("enabled", [False, True])
def test_a_convolution_is_replayed_with_the_flags_that_were_set_around_it(enabled):
    """The two kernels round differently."""

    def forward(m, x):
        for layer in m.layers:
            with torch.backends.mkldnn.flags(enabled=enabled):
                x = layer(x)
            x = x.sin()
        return x

    with torch.backends.mkldnn.flags(enabled=not enabled):
        use = functools.partial(on_images, dtype=torch.float32)
        assert_replays_and_follows(convolutions(forward, dtype=torch.float32), use, **BIT_FOR_BIT)
        assert torch.backends.mkldnn.enabled != enabled


def largest(x):
    return x - x.amax(-1, keepdim=True)


def on_the_kink(x):
    """SELU's slope jumps from 1.76 to 1.05 at zero, which is what it gets if `x` comes back bit for bit."""
    with torch.no_grad():
        same = x.clone()
    return TF.selu(x - same) + x


@pytest.mark.parametrize("exacting", [largest, on_the_kink])
@pytest.mark.parametrize("from_step", [0, 1], ids=["as_planned", "against_the_plan"])
def test_a_node_that_needs_exact_bits_gets_them_from_replays(exacting, from_step):
    """A fused norm rounds in its own way, and a product passes that on."""

    def forward(m, x, step):
        for first, second in zip(m.before, m.after, strict=True):
            x = second(m.norm(first(x)))
            x = exacting(x) if step >= from_step else x
        return x

    model = layered(forward, torch.float32, norm=nn.LayerNorm(WIDTH))
    assert_replays_and_follows(
        model, lambda m, step: backward_from(m(rows(dtype=torch.float32), step)), steps=3, rtol=1e-4, atol=1e-3
    )


def test_an_exact_product_is_replayed_by_the_kernel_that_gradients_chose():
    """torch folds these batches into one matrix only if the weight needs a gradient."""

    def forward(m, x):
        for layer in (*m.before, *m.after):
            x = (x.view(4, -1, WIDTH).transpose(0, 1) @ layer.weight).sin()
        return x

    use = functools.partial(one_step, dtype=torch.float32)
    replays = assert_replays_and_follows(layered(forward, torch.float32), use, **BIT_FOR_BIT)
    assert not any(count_of(each, "aten::bmm") for each in replays)


def test_an_exact_product_is_replayed_with_the_gradients_that_forward_wanted():
    """A library may pick another kernel for inference, which rounds in its own way."""
    wanted = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.addmm.default:
                wanted.append(args[0].requires_grad)
            return func(*args, **(kwargs or {}))

    loss = accel.convert(layered(lambda m, x: with_sines([*m.before, *m.after], x)), budget=0)(rows()).sum()
    with Products():
        loss.backward()
    assert wanted and all(wanted)


def test_grouped_products_are_replayed():
    def forward(m, x):
        for _ in range(8):
            x = TF.grouped_mm(x, m.experts, offs=torch.tensor([96, 256], dtype=torch.int32)).sin()
        return x

    model = layered(forward, torch.float32, experts=nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 8))
    assert_replays_and_follows(model, functools.partial(one_step, dtype=torch.float32), **BIT_FOR_BIT)


# Autocast and frozen weights.


def under_autocast(model, step):
    x = rows(dtype=torch.float32).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = model(x)
    return backward_from(output.float()), x.grad


@pytest.mark.parametrize("weights", ["used_once", "used_twice", "frozen"])
def test_autocast(weights):
    def forward(m, x):
        return with_sines([*m.before, *m.after, *(m.before if weights == "used_twice" else ())], x)

    model = layered(forward, torch.float32)
    if weights == "frozen":
        model.before.requires_grad_(False)
    # torch sums the two gradients of a cast in bfloat16, and accel in float32.
    tolerance = {"rtol": 2**-7, "atol": 2**-10} if weights == "used_twice" else BIT_FOR_BIT
    assert_replays_and_follows(model, under_autocast, **tolerance)


def test_autocast_inside_the_model_and_around_backward():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = with_sines(m.before, x)
        return with_sines(m.after, x.float())

    def use(model, step):
        output = model(rows(dtype=torch.float32))
        with torch.autocast("cpu", torch.bfloat16):
            return backward_from(output)

    assert_replays_and_follows(layered(forward, torch.float32), use, **BIT_FOR_BIT)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_autocasts_copies_of_the_weights_are_not_all_held(frozen):
    layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(12)).requires_grad_(not frozen)
    model = Lambda(lambda m, x: with_sines(m.layers, x), layers=layers)
    converted, x = accel.convert(copy.deepcopy(model), budget=0), torch.randn(32, 256, requires_grad=True)
    casts = sum(layer.weight.nbytes for layer in layers) // 2

    def held_and_gradient(subject):
        with torch.profiler.profile(profile_memory=True) as profile, torch.autocast("cpu", torch.bfloat16):
            output = subject(x)
        events = profile.profiler.kineto_results.events()
        held = sum(event.nbytes() for event in events if event.name() == "[memory]")
        return held, torch.autograd.grad(loss_of(output.float()), x)

    plain_held, expected = held_and_gradient(model)
    assert plain_held > casts
    for _ in range(2):
        held, gradient = held_and_gradient(converted)
        assert held < casts / 2
        assert_close(gradient, expected, **BIT_FOR_BIT)


@either_step
@pytest.mark.parametrize("change", [with_a_version, through_data])
def test_a_changed_weight_is_not_cast_again_unnoticed(change, earlier_steps):
    def use(model, step):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(rows(dtype=torch.float32))
        for layer in model.before if step == earlier_steps else ():
            change(layer.weight)
        return backward_from(output.float())

    model = layered(lambda m, x: with_sines([*m.before, *m.after], x), torch.float32)
    try:
        assert_replays_and_follows(model, use, steps=earlier_steps + 1, **BIT_FOR_BIT)
    except RuntimeError as error:
        assert NAMES_THE_BUDGET in str(error)


@either_step
@pytest.mark.parametrize("write", [without_gradients, with_a_version, with_out, through_data])
def test_forward_may_write_to_a_weight_of_which_torch_saved_a_cast(write, earlier_steps):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = with_sines(m.before, x)
            for layer in m.before:
                m.write(layer.weight)
            return with_sines([*m.after, *m.last], x).float()

    def use(model, step):
        model.write = write if step >= earlier_steps else lambda tensor: None
        return one_step(model, step, torch.float32)

    model = layered(forward, torch.float32, last=layered().after)
    assert_replays_and_follows(model, use, steps=earlier_steps + 2, **BIT_FOR_BIT)


@pytest.mark.parametrize("autocast", [False, True], ids=["float64", "autocast"])
def test_lora(autocast):
    def forward(m, x):
        for layer, down, up in zip((*m.before, *m.after), m.downs, m.ups, strict=True):
            x = (layer(x) + up(down(TF.dropout(x, 0.5))) * 2).sin()
        return x

    downs = nn.ModuleList(nn.Linear(WIDTH, 16, bias=False) for _ in range(8))
    ups = nn.ModuleList(nn.Linear(16, WIDTH, bias=False) for _ in range(8))
    model = layered(forward, torch.float32 if autocast else torch.float64, downs=downs, ups=ups)
    for frozen in (model.before, model.after):
        frozen.requires_grad_(False)
    if autocast:
        assert_replays_and_follows(model, under_autocast, **BIT_FOR_BIT)
    else:
        assert_replays_and_follows(model, lambda m, _: backward_from(m(rows())))


def test_a_weight_that_is_used_many_times_is_cast_no_more_than_twice():
    converted = accel.convert(layered(lambda m, x: with_sines([m.before[0]] * 12, x), torch.float32), budget="1GB")
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu", torch.bfloat16):
        converted(rows(dtype=torch.float32))
    casts = [each for each in profile.events() if each.name == "aten::_to_copy"]
    assert sum(each.input_shapes[0] == [WIDTH, WIDTH] for each in casts) == 2
