"""A budget runs heavy ops again in backward. Whatever happens around them, the gradients stay plain torch's."""

import contextlib
import copy
import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert.ops import attention
from accel.nn.functional import set_replace_torch

from ..support import peak_bytes
from .budget_support import (
    CONVOLUTION,
    FUSED_ATTENTION,
    WIDTH,
    around,
    assert_replays_and_follows,
    backward_from,
    chain,
    count_of,
    heavy_calls,
    layered,
    one_step,
    outcome_of,
    rows,
    through,
)
from .support import Lambda, loss_of, shaken

CHANGED = "modified by an inplace operation"
NAMES_THE_BUDGET = "between forward and backward. With a budget"
BIT_FOR_BIT = {"rtol": 0, "atol": 0}
either_step = pytest.mark.parametrize("earlier_steps", [0, 1], ids=["first_step", "planned_step"])


def with_a_version(tensor):
    tensor.detach().mul_(-0.5)


def without_gradients(tensor):
    with torch.no_grad():
        tensor.mul_(-0.5)


def through_data(tensor):
    tensor.data.mul_(-0.5)


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= -0.5


def with_out(tensor):
    torch.mul(tensor.detach(), -0.5, out=tensor.detach())


def one_element(tensor):
    tensor.data.view(-1)[tensor.numel() // 3] += 0.25


def swap_data(tensor):
    tensor.data = tensor.data * -0.5


def transpose_data(tensor):
    """Its memory keeps every bit."""
    tensor.data = tensor.data.t()


def fused_optimizer(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.AdamW([tensor], lr=0.1, fused=True).step()
    tensor.grad = None


def after_steps(model, count, use=one_step):
    """A copy under the tightest budget, which has taken so many steps."""
    converted = accel.convert(copy.deepcopy(model), budget=0)
    assert_replays_and_follows(model, use, steps=count, converted=converted)
    return converted


# Changes between forward and backward that spoil torch's gradient too.


@either_step
@pytest.mark.parametrize(
    "change", [with_a_version, through_data, one_element, fused_optimizer, swap_data, transpose_data]
)
def test_a_changed_weight_raises_where_it_is_replayed(change, earlier_steps):
    model = after_steps(layered(), earlier_steps)
    output = model(rows().requires_grad_())
    change(model.before[0].weight)
    with pytest.raises(RuntimeError, match=f"{CHANGED}.*{NAMES_THE_BUDGET}"):
        backward_from(output)


@either_step
def test_no_change_to_one_weight_goes_unnoticed_and_alters_the_gradient(earlier_steps):
    errors = []
    for name in [name for name, _ in layered().named_parameters() if name.endswith("weight")]:

        def use(model, step, name=name):
            output = model(rows().requires_grad_())
            one_element(model.get_parameter(name))
            return backward_from(output)

        model = layered()
        converted = after_steps(model, earlier_steps)
        try:
            assert_replays_and_follows(model, use, steps=1, converted=converted)
        except RuntimeError as error:
            errors.append(str(error))
    assert errors
    assert all(NAMES_THE_BUDGET in error for error in errors)


@either_step
@pytest.mark.parametrize("change", [with_a_version, through_data])
def test_a_changed_input_that_torch_saves_raises(change, earlier_steps):
    model, x = after_steps(layered(), earlier_steps), rows().requires_grad_()
    output = model(x)
    change(x)
    with pytest.raises(RuntimeError, match=NAMES_THE_BUDGET):
        backward_from(output)


def test_weights_may_change_between_steps():
    def use(model, step):
        for parameter in model.parameters():
            (through_data, swap_data, fused_optimizer)[step](parameter)
        return one_step(model, step)

    assert_replays_and_follows(layered(), use, steps=3)


# Changes between forward and backward that torch does not mind.

refills = pytest.mark.parametrize("refill", [with_a_version, through_data, swap_data])


def changing(refill, tensors_of):
    def use(model, step):
        output = model(rows())
        for tensor in tensors_of(model):
            refill(tensor)
        return backward_from(output)

    return use


@refills
def test_a_first_weight_that_torch_does_not_save_may_change(refill):
    assert_replays_and_follows(layered(), changing(refill, lambda m: [m.before[0].weight]))


@refills
def test_biases_may_change(refill):
    assert_replays_and_follows(layered(), changing(refill, lambda m: [each.bias for each in (*m.before, *m.after)]))


def shifted(m, x, shift):
    for layer in (*m.before, *m.after):
        x = (layer(x) + shift).tanh()
    return x


@refills
@pytest.mark.parametrize(("kind", "count"), [("buffer", 1), ("buffer", 256), ("parameter", 256), ("attribute", 256)])
def test_an_added_tensor_may_change(refill, kind, count):
    model = layered(lambda m, x: shifted(m, x, m.shift))
    model.shift = {"buffer": nn.Buffer, "parameter": nn.Parameter, "attribute": torch.clone}[kind](rows(count))
    assert_replays_and_follows(model, changing(refill, lambda m: [m.shift]))


class Masked(nn.Module):
    """No node saves either argument."""

    def __init__(self):
        super().__init__()
        self.layers = layered()

    def forward(self, x, mask):
        return shifted(self.layers, x + 1, mask)


@pytest.mark.parametrize("refill", [with_a_version, through_data, swap_data, "its_array"])
@pytest.mark.parametrize("by_keyword", [False, True], ids=["positional", "keyword"])
@pytest.mark.parametrize("refilled", ["x", "mask"])
def test_an_input_that_torch_does_not_save_may_be_refilled(refilled, by_keyword, refill):
    def use(model, step):
        arrays = {"x": rows().numpy().copy(), "mask": rows().numpy().copy()}
        make = torch.from_numpy if refill == "its_array" else torch.tensor
        given = {name: make(array) for name, array in arrays.items()}
        output = model(**given) if by_keyword else model(*given.values())
        if refill == "its_array":
            arrays[refilled].fill(3)
        else:
            refill(given[refilled])
        return backward_from(output)

    assert_replays_and_follows(Masked(), use)


@refills
def test_the_input_of_a_frozen_layer_may_be_refilled(refill):
    def use(model, step):
        x = rows().requires_grad_()
        output = model(x)
        refill(x)
        return backward_from(output), x.grad

    model = layered()
    model.before[0].requires_grad_(False)
    assert_replays_and_follows(model, use)


@refills
@pytest.mark.parametrize("aside_comes", ["first", "last"])
def test_an_input_that_only_an_unused_output_saves_may_be_refilled(aside_comes, refill):
    def forward(m, x, shift):
        if aside_comes == "first":
            return m.head(shift), shifted(m, x, shift)
        output = shifted(m, x, shift)
        return m.head(shift), output

    def use(model, step):
        shift = rows()
        aside, output = model(rows(), shift)
        refill(shift)
        return backward_from(output), aside.detach()

    assert_replays_and_follows(layered(forward, head=nn.Linear(WIDTH, 1)), use)


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.as_tensor])
def test_an_array_that_forward_wraps_may_be_refilled(wrap):
    def use(model, step):
        array = np.array(rows().tolist())
        output = model(rows(), array)
        array.fill(3)
        return backward_from(output)

    assert_replays_and_follows(layered(lambda m, x, array: shifted(m, x, wrap(array))), use)


@pytest.mark.parametrize("refill", [with_a_version, through_data, through_numpy, swap_data])
@pytest.mark.parametrize("returned", ["products", "views_of_products", "noise"])
def test_a_returned_tensor_that_torch_does_not_save_may_be_overwritten(returned, refill):
    def forward(m, x):
        noise, products = torch.randn_like(x), []  # no call can make the noise again
        for layer in (*m.before, *m.after):
            products.append(layer(x))
            x = (products[-1] + noise).tanh()
        views = [product[1:] for product in products]
        return x, {"products": products, "views_of_products": views, "noise": [noise]}[returned]

    def use(model, step):
        output, others = model(rows())
        for tensor in others:
            refill(tensor)
        return backward_from(output)

    assert_replays_and_follows(layered(forward), use)


# Writes during forward. They do not show among the calls, so a stored plan may not expect them.

writes = pytest.mark.parametrize("write", [with_a_version, through_data, through_numpy, with_out, swap_data])


def assert_write_is_followed(model, write, earlier_steps):
    def use(model, step):
        model.write = write if step >= earlier_steps else lambda tensor: None
        return one_step(model, step)

    assert_replays_and_follows(model, use, steps=earlier_steps + 2)


@either_step
@writes
@pytest.mark.parametrize("written", ["products", "noise"])
def test_forward_may_overwrite_an_activation_that_only_a_replay_reads(written, write, earlier_steps):
    def forward(m, x):
        noise, products = torch.randn_like(x), []
        for layer in m.before:
            products.append(layer(x))
            x = (products[-1] + noise).tanh()
        x = through(m.after, x)
        for tensor in products if written == "products" else [noise]:
            m.write(tensor)
        return chain(m, x)

    assert_write_is_followed(layered(forward), write, earlier_steps)


@either_step
@writes
def test_forward_may_write_to_an_activation_before_it_is_read(write, earlier_steps):
    def middle(m, x):
        x = m.layer(x)
        m.write(x)
        return x

    assert_write_is_followed(around(middle, layer=nn.Linear(WIDTH, WIDTH)), write, earlier_steps)


@either_step
@pytest.mark.parametrize("write", [through_data, through_numpy])
def test_an_unseen_write_to_a_saved_activation_has_the_effect_that_it_has_in_torch(write, earlier_steps):
    def forward(m, x):
        hidden = through(m.before, x)
        output = through(m.after, hidden)
        m.write(hidden)
        return output

    assert_write_is_followed(layered(forward), write, earlier_steps)


@either_step
def test_a_write_to_a_saved_activation_raises_as_in_torch(earlier_steps):
    def forward(m, x, write=lambda tensor: None):
        hidden = through(m.before, x)
        output = through(m.after, hidden)
        write(hidden)
        return output

    model = layered(forward)
    for subject in (after_steps(model, earlier_steps), model):
        with pytest.raises(RuntimeError, match=CHANGED):
            backward_from(subject(rows(), with_a_version))


@either_step
@writes
def test_forward_may_write_to_weights_before_their_use(write, earlier_steps):
    def forward(m, x):
        for layer in (*m.before, *m.after):
            m.write(layer.weight)
            x = layer(x).tanh()
        return x

    assert_write_is_followed(layered(forward), write, earlier_steps)


@either_step
@writes
def test_forward_may_write_to_what_torch_does_not_save_after_its_use(write, earlier_steps):
    def forward(m, x):
        x = shifted(m, m.first(x.detach()), m.shift)
        for tensor in (m.shift, m.first.weight, m.before[2].bias, m.after[1].bias):
            m.write(tensor)
        return chain(m, x)

    model = layered(forward, first=nn.Linear(WIDTH, WIDTH))
    model.shift = nn.Buffer(rows())
    assert_write_is_followed(model, write, earlier_steps)


@either_step
@pytest.mark.parametrize("write", [through_data, through_numpy, swap_data])
def test_an_unseen_write_to_a_used_weight_gives_torchs_gradient_or_names_the_cause(write, earlier_steps):
    def middle(m, x):
        m.write(m.before[1].weight)
        return x

    try:
        assert_write_is_followed(around(middle), write, earlier_steps)
    except RuntimeError as error:
        assert NAMES_THE_BUDGET in str(error)


@either_step
def test_forward_may_clamp_a_used_weight_that_is_within_bounds(earlier_steps):
    def middle(m, x):
        for layer in m.before:
            m.write(layer.weight)
        return x

    assert_write_is_followed(around(middle), lambda weight: weight.data.clamp_(-9, 9), earlier_steps)


@pytest.mark.parametrize(
    "transposed",
    [
        pytest.param(lambda weight: weight.transpose(0, 1), id="transpose"),
        pytest.param(lambda weight: weight.t(), id="t"),
        pytest.param(lambda weight: weight.T, id="T"),
    ],
)
def test_a_view_of_a_shared_weight_is_not_taken_for_a_write(transposed):
    def forward(m, x):
        for _ in range(8):
            x = (x @ transposed(m.before[0].weight)).tanh()
        return x

    assert_replays_and_follows(layered(forward))


def test_in_place_ops_are_replayed_on_copies():
    def forward(m, x):
        for layer in (*m.before, *m.after):
            x = layer(x).mul_(0.7).add_(x).tanh_()
        return x

    assert_replays_and_follows(layered(forward))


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
    for _ in range(2):
        gradients, x = [], torch.randn(4, 8, 13, 12, dtype=torch.float64)
        for subject in (model, converted):
            loss = loss_of(subject(x))
            with heavy_calls() as calls:
                gradients.append(torch.autograd.grad(loss, list(subject.parameters())))
        assert_close(gradients[1], gradients[0], rtol=1e-9, atol=1e-13)
        assert count_of(calls, CONVOLUTION) and count_of(calls, FUSED_ATTENTION)
        assert set(calls.values()) == {1}


# Attention, and the switches that pick a kernel.


def attending(attend, dtype=torch.float64):
    def forward(m, x):
        for first, second in zip(m.before, m.after, strict=True):
            heads = first(x).view(4, -1, 4, WIDTH // 4).transpose(1, 2)
            x = second(attend(heads, heads.sin(), heads.cos()).transpose(1, 2).reshape(x.shape)).tanh()
        return x

    return layered(forward, dtype)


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
    """The two kernels round differently, and `amax` looks for the very bits of its result."""

    def forward(m, x):
        for layer in m.layers:
            with torch.backends.mkldnn.flags(enabled=enabled):
                x = layer(x)
            x = x - x.amax(-1, keepdim=True)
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
            x = largest(x.view(4, -1, WIDTH).transpose(0, 1) @ layer.weight).sin()
        return x

    use = functools.partial(one_step, dtype=torch.float32)
    replays = assert_replays_and_follows(layered(forward, torch.float32), use, **BIT_FOR_BIT)
    assert not any(count_of(each, "aten::bmm") for each in replays)


# Autocast and frozen weights.


def under_autocast(model, step):
    x = rows(dtype=torch.float32).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = model(x)
    return backward_from(output.float()), x.grad


def with_sines(layers, x):
    """accel has no formula for a sine, so a replay rounds as forward did."""
    for layer in layers:
        x = layer(x).sin()
    return x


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
@pytest.mark.parametrize("write", [without_gradients, with_a_version, with_out])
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


# Other ways to run backward.


def retained_twice(model, step):
    loss = loss_of(model(rows()))
    for retain_graph in (True, True, False):
        loss.backward(retain_graph=retain_graph)


def double_backward(model, step):
    x = rows().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return backward_from(gradient), x.grad


def partial_gradients(model, step):
    loss = model(rows()).square().sum()
    layers = model.after[2], model.before[1], model.after[0], model.after[3]
    return [torch.autograd.grad(loss, layer.weight, retain_graph=True) for layer in layers]


def two_forwards(model, step):
    return backward_from(model(rows()) * model(rows()))


def two_forwards_of_different_shapes(model, step):
    return backward_from(torch.cat([model(rows()), model(rows(300))]))


def fed_its_own_output(model, step):
    return backward_from(model(model(rows())))


def backwards_in_the_order_of_forwards(model, step):
    return [backward_from(output) for output in [model(rows()), model(rows())]]


def after_a_discarded_forward(model, step):
    model(rows())
    with torch.no_grad():
        model(rows())
    return one_step(model, step)


def with_torch_replaced(model, step):
    with set_replace_torch("_accel_options" in vars(model)):
        return backward_from(model(rows().requires_grad_().tanh()).tanh())


@pytest.mark.parametrize(
    "use",
    [
        retained_twice, double_backward, partial_gradients, two_forwards, two_forwards_of_different_shapes,
        fed_its_own_output, backwards_in_the_order_of_forwards, after_a_discarded_forward, with_torch_replaced,
    ],
)  # fmt: skip
@pytest.mark.parametrize("budget", [0, 0.6])
def test_other_ways_to_run_backward(use, budget):
    assert_replays_and_follows(layered(), use, budget)


def test_attention_is_replayed_for_each_retained_backward():
    assert_replays_and_follows(attending(TF.scaled_dot_product_attention), retained_twice, replayed=FUSED_ATTENTION)


def test_retaining_the_graph_does_not_keep_what_was_rebuilt():
    def run(subject):
        loss = subject(x).sum()
        for _ in range(2):
            loss.backward(retain_graph=True)

    model, x = layered(depth=16), rows(1024)
    converted = accel.convert(copy.deepcopy(model), budget=0)
    for _ in range(2):
        assert peak_bytes(lambda: run(converted)) < 0.55 * peak_bytes(lambda: run(model))
        assert_close([p.grad for p in converted.parameters()], [p.grad for p in model.parameters()])


def test_retaining_the_graph_costs_no_more_while_the_user_holds_activations():
    def forward(m, x):
        states = [x]
        for layer in (*m.before, *m.after):
            states.append(through([layer, layer], states[-1]))
        return states

    def peak_of_backward(subject, retain_graph):
        subject.zero_grad()
        states = subject(x)
        return peak_bytes(lambda: states[-1].sum().backward(retain_graph=retain_graph))

    model, x = layered(forward, depth=12), rows(1024)
    converted = after_steps(model, 1, lambda m, _: backward_from(m(x)[-1]))
    assert peak_of_backward(converted, True) < peak_of_backward(model, True) + 12 * x.nbytes
    assert_close([p.grad for p in converted.parameters()], [p.grad for p in model.parameters()])


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_inside_forward(create_graph):
    def forward(m, x):
        hidden = through(m.before, x)
        (force,) = torch.autograd.grad(hidden.square().sum(), x, retain_graph=True, create_graph=create_graph)
        return through(m.after, hidden + force)

    assert_replays_and_follows(layered(forward), steps=3)


# Steps that go wrong, and what surrounds the model.


@either_step
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, RuntimeError])
def test_a_good_step_follows_an_exception_in_forward(error, earlier_steps):
    def forward(m, x, fails=False):
        x = through(m.before, x)
        if fails and error is RuntimeError:
            x @ x  # inside a call that is being recorded
        if fails:
            raise error
        return through(m.after, x)

    model = layered(forward)
    converted = after_steps(model, earlier_steps)
    with pytest.raises(error):
        converted(rows().requires_grad_(), True)
    assert_replays_and_follows(model, converted=converted)


either_checkpointing = pytest.mark.parametrize("reentrant", [False, True], ids=["by_hooks", "reentrant"])


@either_checkpointing
@pytest.mark.parametrize("checkpointed", ["modules", "a_function"])
def test_checkpointing_inside_gives_torchs_gradient_and_one_warning_for_each_model(checkpointed, reentrant):
    """The function calls only linear layers, which have no hook of accel's."""

    def middle(m, x):
        for block in m.blocks:
            part = block if checkpointed == "modules" else functools.partial(through, [block[0]])
            x = checkpoint(part, x, use_reentrant=reentrant)
        return x

    for _ in range(2):
        blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        model = around(middle, blocks=blocks)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_replays_and_follows(model, steps=3)
        assert sum("The budget replaces checkpointing" in str(each.message) for each in caught) == 1


@either_checkpointing
def test_checkpointing_around_gives_torchs_gradient_and_one_warning(reentrant):
    def use(model, step):
        return one_step(lambda x: checkpoint(model, x, use_reentrant=reentrant), step)

    model = layered()
    converted = accel.convert(copy.deepcopy(model), budget=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            assert_close(outcome_of(converted, use, step)[0], outcome_of(model, use, step)[0])
    assert sum("The budget replaces checkpointing" in str(each.message) for each in caught) == 1
    assert_replays_and_follows(model, converted=converted)


@pytest.mark.parametrize(("outer", "inner"), [(0, None), (0, 1), (0.6, 0), (1, 0), (None, 0)])
def test_the_outermost_budget_counts(outer, inner):
    model = nn.Sequential(layered(), layered())
    alike, nested = (accel.convert(copy.deepcopy(model), budget=outer) for _ in range(2))
    accel.convert(nested[0], budget=inner)
    for step in range(2):
        expected, plain_calls = outcome_of(model, one_step, step)
        found, calls = outcome_of(nested, one_step, step)
        assert_close(found, expected, rtol=1e-9, atol=1e-11)
        assert calls == outcome_of(alike, one_step, step)[1]
        assert (calls == plain_calls) == (outer in (1, None))
    if inner == 0:  # on its own, it is the outermost
        assert_replays_and_follows(model[0], converted=nested[0])


class Rolls(TorchDispatchMode):
    """Counts those in the direction of forward. The profiler would take seconds for so many calls."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.roll.default and args[1] == [1]
        return func(*args, **(kwargs or {}))


def test_a_chain_of_thousands_of_calls_is_replayed_and_freed_without_recursion():
    def forward(m, x, length=0):
        x = chain(m, x)
        for _ in range(length):  # none of these saves a tensor, so they are replayed in one stretch
            x = x.roll(1, 0)
        return chain(m, x)

    def gradients(subject):
        loss = loss_of(subject(x, 3000))
        with Rolls() as rolls:
            return torch.autograd.grad(loss, list(subject.parameters())), rolls.count

    model, x = layered(forward), rows(64)
    converted, (expected, _) = after_steps(model, 1), gradients(model)  # which compiles, on a full stack
    with contextlib.ExitStack() as stack:  # compiled code knows no recursion limit, so give it little room
        stack.callback(threading.stack_size, threading.stack_size(256 * 1024))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        for _ in range(2):
            assert_close(thread.submit(gradients, converted).result(), (expected, 3000), rtol=1e-9, atol=1e-13)
        thread.submit(lambda: converted(x, 3000).shape).result()
