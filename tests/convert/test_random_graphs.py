from unittest import mock

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from accel._core import fusion

from .. import as_cuda
from .budget_support import OtherAlgorithms, assert_replays_and_follows
from .odd_calls import FUNCTIONS, OF_TORCH, KeepsOnCtx
from .support import assert_follows, image_model, images, loss_of
from .unseen import MarksNothing, by_capsule, scripts


def edit_data(m, a, b):
    a.data.mul_(0.5)
    return a


def edit_with_out(m, a, b):
    torch.neg(b.detach(), out=a.detach())
    return a


def edit_slice(m, a, b):
    a[:, 1] = b[:, 2] * 2
    return a


def unseen(write, is_to_the_newest):
    def op(m, a, b):
        write(a if is_to_the_newest else b)
        return a

    return op


def log(m, a, b):
    m.logged = b.square().mean().item()
    return a


def log_late(m, a, b):
    size = a.square().mean()
    a = m.conv(a + 1)
    m.logged = size.item()
    return a


# Each takes the model and two earlier values, of which `a` is the newest.
OPS = {
    "conv": lambda m, a, b: m.conv(a),
    "linear": lambda m, a, b: TF.linear(b, m.matrix),
    "attention": lambda m, a, b: TF.scaled_dot_product_attention(a, b, a, dropout_p=0.25),
    "batch_norm": lambda m, a, b: m.bn(a),
    "layer_norm": lambda m, a, b: TF.layer_norm(a, (12,)),
    "group_norm": lambda m, a, b: TF.group_norm(b, 4, m.bn2.weight),
    "relu": lambda m, a, b: a.relu(),
    "gelu": lambda m, a, b: TF.gelu(a),
    "selu": lambda m, a, b: TF.selu(a),
    "hardswish": lambda m, a, b: TF.hardswish(b),
    "prelu": lambda m, a, b: TF.prelu(b, m.bn.bias),
    "threshold": lambda m, a, b: TF.threshold(a, 0.1, -1),
    "gate": lambda m, a, b: a * torch.sigmoid(1.7 * b),
    "exp": lambda m, a, b: torch.exp(-a.square()),
    "largest": lambda m, a, b: a - b.amax(-1, keepdim=True),
    "largest_of_a_conv": lambda m, a, b: a + m.conv(b).amax(1, keepdim=True),
    "median": lambda m, a, b: a * b.median(),
    "where": lambda m, a, b: a.where(b > 0, 0.5),
    "dropout": lambda m, a, b: TF.dropout(a, 0.25),
    "channel_dropout": lambda m, a, b: TF.dropout2d(a, 0.25),
    "shift": lambda m, a, b: TF.pad(a, (1, -1)),
    "zoom": lambda m, a, b: TF.interpolate(a[..., 2:], a.shape[2:], mode="bilinear"),
    "pool": lambda m, a, b: TF.max_pool2d(a, 3, 1, 1),
    "product": lambda m, a, b: a * b,
    "sum": lambda m, a, b: a + b,
    "scale": lambda m, a, b: a / 3 - 1,
    "log": log,
    "log_late": log_late,
    # Views and copies.
    "reshaped": lambda m, a, b: (a.flatten(1) * 2).view(a.shape),
    "transposed": lambda m, a, b: (a.mT.tanh() + b.mT).mT,
    "expanded": lambda m, a, b: a * b[:1].expand_as(a),
    "cat": lambda m, a, b: torch.cat([a[:, 4:], b[:, :4]], 1),
    "channels_last": lambda m, a, b: a.contiguous(memory_format=torch.channels_last),
    # In place.
    "relu_": lambda m, a, b: a.relu_(),
    "silu_": lambda m, a, b: TF.silu(a, inplace=True),
    "tanh_": lambda m, a, b: a.tanh_(),
    "sum_": lambda m, a, b: a.add_(b, alpha=0.5),
    "product_": lambda m, a, b: a.mul_(b.tanh()),
    "leaky_on_view": lambda m, a, b: (TF.leaky_relu_(a[:, 2:], 0.3), a)[1],
    "edit_data": edit_data,
    "edit_with_out": edit_with_out,
    "edit_slice": edit_slice,
    # Writes that no mode sees.
    "script": unseen(scripts.scale, True),
    "script_on_an_older_one": unseen(scripts.scale, False),
    "capsule": unseen(by_capsule, True),
    "capsule_on_an_older_one": unseen(by_capsule, False),
    # Other dtypes.
    "cast": lambda m, a, b: a.float().double(),
    "mixed": lambda m, a, b: a + (b.bfloat16() * 0.3).float() * 1.1,
    "signs": lambda m, a, b: a * (b > 0),
    # Inputs that need no gradient.
    "constant": lambda m, a, b: a * m.constant + m.constant,
    "constant_alone": lambda m, a, b: a + m.conv(m.constant.cos()),
    "detached": lambda m, a, b: a + m.conv(b.detach() * 2),
}
ODD_OPS = {
    **{f"odd_{name}": lambda m, a, b, call=call: call(a + b).tanh() for name, call in (FUNCTIONS | OF_TORCH).items()},
    "keeps_on_ctx": lambda m, a, b: a + KeepsOnCtx.apply(b),
    "function_on_an_older_one": lambda m, a, b: a * FUNCTIONS["draws"](b),
    "function_that_writes": unseen(MarksNothing.apply, True),
    "function_that_writes_to_an_older_one": unseen(MarksNothing.apply, False),
    "widened": lambda m, a, b: a + TF.linear(b.flatten(2), m.codes.to(b.dtype) / 2000).view(a.shape),
    "recurrent": lambda m, a, b: a + m.lstm(b.flatten(0, 1))[0].view(a.shape),
}


def programs_of(*tables):
    names = st.one_of(*(st.sampled_from(sorted(table)) for table in tables))
    return st.lists(st.tuples(names, st.integers(0, 8)), min_size=4, max_size=9)


programs, odd_programs = programs_of(OPS), programs_of(OPS, ODD_OPS)


def run(m, x, program):
    values = [m.bn2(m.first(x))]
    for name, other in program:
        values.append((OPS | ODD_OPS)[name](m, values[-1], values[other % len(values)]))
    return m.last(TF.silu(m.conv(values[-1])))  # so that each graph has something to save


def model_of(forward):
    torch.manual_seed(0)
    model = image_model(forward)
    model.first.bias = None  # before a batch norm, its gradient is nothing but rounding
    model.matrix = torch.nn.Parameter(torch.randn(12, 12, dtype=torch.float64) / 3)
    model.register_buffer("constant", images())
    model.register_buffer("codes", torch.randint(-127, 128, (13 * 12, 13 * 12), dtype=torch.int8))
    model.lstm = torch.nn.LSTM(12, 12).double()
    return model


def assume_a_gradient(model, *args):
    try:
        loss = model(*args).sum()
        with OtherAlgorithms():
            loss.backward()
    except RuntimeError:  # it overwrites something that torch saved: there is no gradient to compare with
        assume(False)
    assume(model.first.weight.grad.isfinite().all())  # not after an unseen write to what `amax` saved
    model.zero_grad()


@settings(max_examples=150)
@given(programs)
def test_random_graphs_follow_torch(program):
    model, x = model_of(lambda m, x: run(m, x, program)), images()
    assume_a_gradient(model, x)
    assert_follows(model, x)


@pytest.mark.parametrize("either_detector", ["clones"], indirect=True)
@settings(max_examples=40)
@given(programs)
def test_random_graphs_follow_torch_without_storage_hooks(either_detector, program):
    with without_new_kernels():
        test_random_graphs_follow_torch.hypothesis.inner_test(program)


@pytest.mark.as_cuda
@pytest.mark.emulator
@settings(max_examples=25)
@given(programs)
def test_random_graphs_follow_torch_with_cudas_choices(program):
    with as_cuda.pretending():
        test_random_graphs_follow_torch.hypothesis.inner_test(program)


def test_a_mask_of_a_view_with_gaps_follows_an_unseen_write():
    """The view is large enough for a mask only from a batch of five on."""
    model = model_of(lambda m, x: run(m, x, [("leaky_on_view", 0), ("edit_data", 0)]))
    assert_follows(model, torch.randn(5, 8, 13, 12, dtype=torch.float64))


budgets = pytest.mark.parametrize("budget", [0, 0.4])


def run_between_layers(m, x, program):
    """With so many heavy ops around it, any program is over a budget without their replay."""
    for _ in range(3):
        x = m.first(x).tanh()
    x = run(m, x, program)
    for _ in range(5):
        x = m.last(x).tanh()
    return x


def assert_steps_follow(steps, budget):
    """Each step is a program and a batch size. No replay of a heavy op gives the bits of forward."""

    def use(model, step):
        program, batch = steps[step]
        x = torch.randn(batch, 8, 13, 12, dtype=torch.float64, requires_grad=True)
        model.constant = torch.randn_like(x)
        loss = loss_of(output := model(x, program)) * batch
        with OtherAlgorithms():
            loss.backward()
        return output.detach(), x.grad

    model = model_of(run_between_layers)
    for program, _ in steps:
        assume_a_gradient(model, images(), program)
    assert_replays_and_follows(model, use, budget, len(steps))


@pytest.mark.parametrize(
    "program",
    [
        [("channels_last", 0), ("layer_norm", 3), ("script_on_an_older_one", 7), ("conv", 5)],
        [("relu_", 8), ("hardswish", 5), ("sum", 8), ("product_", 3), ("threshold", 8), ("signs", 8),
         ("capsule_on_an_older_one", 7)],
        [("selu", 0), ("sum_", 1), ("signs", 2), ("log", 0), ("channel_dropout", 1), ("script_on_an_older_one", 0)],
        [("leaky_on_view", 0), ("function_that_writes", 0)],
    ],
    ids=["after_the_write", "with_its_earlier_version", "and_keeps_after_all", "after_a_small_part_of_it"],
)  # fmt: skip
@budgets
def test_a_written_tensor_that_a_budget_drops(either_detector, program, budget):
    assert_steps_follow([(program, 4)] * 2, budget)


def without_new_kernels():
    """Chains that have no kernel yet run step by step. Compiling them would take most of the time."""
    return mock.patch.object(fusion, "_MOST_FREE_CHAINS", 0)


@budgets
@settings(max_examples=12)
@given(programs)
def test_random_graphs_follow_torch_under_a_budget(budget, program):
    with without_new_kernels():
        assert_steps_follow([(program, 4)] * 2, budget)


@budgets
@settings(max_examples=25)
@given(odd_programs)
def test_random_graphs_with_odd_calls_follow_torch_under_a_budget(budget, program):
    with without_new_kernels():
        assert_steps_follow([(program, 4)] * 2, budget)


@settings(max_examples=20)
@given(odd_programs)
def test_random_graphs_with_odd_calls_follow_torch(program):
    with without_new_kernels():
        test_random_graphs_follow_torch.hypothesis.inner_test(program)


@settings(max_examples=4)
@given(programs)
def test_random_graphs_follow_torch_under_a_budget_with_fused_kernels(either_way, program):
    assert_steps_follow([(program, 4)] * 2, budget=0)


@pytest.mark.parametrize("budget", [0, 0.4, pytest.param("300 KiB", marks=pytest.mark.slow)])
@settings(max_examples=8, phases=[Phase.generate])  # shrinking two programs takes over a minute
@given(odd_programs, odd_programs, st.integers(0, 8))
def test_random_graphs_follow_torch_where_they_leave_a_stored_plan(budget, program, other, shared):
    branched = program[:shared] + other
    with without_new_kernels():
        assert_steps_follow([(program, 4), (branched, 4), (branched, 5), (program, 7)], budget)
