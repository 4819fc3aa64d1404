"""Under a budget no call cuts a chain of replays, unless it has effects."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as TF
from torch import nn

import accel
from accel._convert.history import history_of
from accel._runtime import gate

from ..support import kernels_run, with_slow
from .budget_support import (
    CHANGED,
    WIDTH,
    assert_replays_and_follows,
    backward_from,
    count_of,
    layered,
    rows,
    through_data,
)
from .odd_calls import FUNCTIONS, OF_TORCH, assert_as_lean_as_checkpointing, blocks, peak_of
from .support import Lambda, share
from .test_budget_rounding import with_other_algorithms

CALLS = FUNCTIONS | OF_TORCH
WIDE = 4 * WIDTH


def with_call(name):
    return blocks(lambda m, h: CALLS[name](h))


@pytest.mark.parametrize("name", CALLS)
def test_the_gradients_are_torchs(name):
    assert_replays_and_follows(with_call(name), with_other_algorithms)


@pytest.mark.parametrize("name", ["function", "custom_op_that_draws", "nests", "slices", "sort_and_topk", "fft"])
def test_what_they_save_counts_for_a_share(name):
    converted = accel.convert(with_call(name), budget=0.6)
    assert 0.3 < share(converted, rows()) <= 0.6 and peak_of(converted) <= 0.6 * 1.03 * peak_of(with_call(name))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "uses_torch_func"])
def test_the_peak_is_no_higher_than_checkpointings(name):
    if name == "several_results":  # checkpointing refuses a node that asks twice
        assert peak_of(accel.convert(with_call(name), budget=0)) < 0.4 * peak_of(with_call(name))
    else:
        assert_as_lean_as_checkpointing(with_call(name))


@pytest.mark.parametrize("name", CALLS)
def test_nothing_heavy_or_custom_runs_twice_without_a_budget(name):
    def calls_of(model):
        with torch.profiler.profile() as profile:
            backward_from(model(rows()))
        names = [event.name for event in profile.events()]
        return [
            sum(part in each for each in names) for part in ("addmm", "rand", "sort", "fft", "accel_tests::", "Cube")
        ]

    model = with_call(name)
    assert calls_of(accel.convert(copy.deepcopy(model))) == calls_of(model)


@pytest.mark.parametrize("name", ["function", "writes_by_capsule", "slices", "sort_and_topk", "random"])
def test_a_retained_graph_gives_the_same_gradients_again(name, either_detector):
    def twice(model, step):
        loss = model(rows()).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss.detach()

    assert_replays_and_follows(with_call(name), twice)


@pytest.mark.parametrize("name", ["function", "saves_its_result", "slices", "index_add", "fft"])
def test_a_double_backward(name):
    def penalised(model, step):
        x = rows().requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slopes.square().sum().backward()
        return slopes.detach()

    assert_replays_and_follows(with_call(name), penalised)


RECURRENT = {
    "lstm": lambda: nn.LSTM(WIDTH, WIDTH),
    "gru": lambda: nn.GRU(WIDTH, WIDTH),
    "two_layers_with_dropout": lambda: nn.LSTM(WIDTH, WIDTH // 2, 2, dropout=0.2, bidirectional=True),
}


@pytest.mark.parametrize("kind", with_slow(RECURRENT, "two_layers_with_dropout"))
def test_recurrent_layers_in_a_row(kind):
    """Each one's output is kept while all else that it made comes back."""

    def layer():
        return Lambda(lambda m, x: m.rnn(x.view(16, -1, WIDTH))[0].view(x.shape), rnn=RECURRENT[kind]())

    model = nn.Sequential(*(layer() for _ in range(6))).double()
    assert_replays_and_follows(model)
    assert_as_lean_as_checkpointing(model, beside=2 * rows().nbytes)  # checkpointing stops before the output is joined


def test_compiled_blocks():
    model = blocks(lambda m, h: TF.gelu(h))
    converted = accel.convert(copy.deepcopy(model), budget=0)
    for block in converted:
        block.forward = torch.compile(block.forward, backend="aot_eager")
    assert peak_of(converted) < 0.4 * peak_of(model)
    assert_replays_and_follows(model, converted=converted)


def test_a_cell_with_small_tensors_is_followed_once_they_are_seen_to_matter():
    def unrolled(m, x):
        state, states = x[:16], []
        for part in x.split(16):
            states.append(state := (state @ m.weight + part).tanh().sin().cos())
        return torch.cat(states)

    model = nn.Sequential(*(Lambda(unrolled, weight=nn.Parameter(rows(WIDTH) / 8)) for _ in range(8)))
    converted = accel.convert(copy.deepcopy(model), budget=0)
    assert peak_of(converted) < 0.5 * peak_of(model) and history_of(converted).budget.follows_small
    assert_replays_and_follows(model, converted=converted)


def test_small_factors_of_adapters_are_followed_too():
    low, high = (lambda: nn.Linear(WIDE, 15, False)), (lambda: nn.Linear(15, WIDE, False))
    model = blocks(lambda m, h: h + m.high(m.low(h)), depth=16, low=low, high=high)
    assert_as_lean_as_checkpointing(model)


@pytest.mark.parametrize("changes", [False, True])
def test_layers_that_add_one_small_tensor_share_its_copy_unless_it_changes(changes):
    def shifted(m, x):
        shifts = torch.linspace(0, 1, 16 * WIDTH, dtype=x.dtype).view(16, 1, WIDTH)
        for layer in (*m.before, *m.after):
            x = (layer(x).view(16, -1, WIDTH) + shifts).sin().view(x.shape)
            if changes:
                shifts.numpy()[3] += 1
        return x

    model = layered(shifted)
    assert_replays_and_follows(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        accel.convert(model, budget=0)(rows(1024))
    shapes = [event.concrete_inputs[1] for event in profile.events() if event.name == "aten::new_empty_strided"]
    assert shapes.count([16, 1, WIDTH]) == (8 if changes else 1)


def test_a_sparse_matrix_may_be_a_factor():
    edges = ((torch.rand(256, 256) < 0.02).double() / 4).to_sparse()
    model = blocks(lambda m, h: torch.sparse.mm(edges, h).tanh())
    assert_replays_and_follows(model)
    assert_as_lean_as_checkpointing(model)


# Weights that are made anew at each call.


def codes():
    return nn.Buffer(torch.randint(-127, 128, (WIDE, WIDE), dtype=torch.int8))


class Quantised(torch.Tensor):
    """As torchao's weights are: it has no memory, and serves each op from its codes."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=torch.float64)

    def __init__(self, codes):
        self.codes = codes

    def __deepcopy__(self, memo):
        return nn.Parameter(Quantised(self.codes.clone()), requires_grad=False)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return Quantised(func(args[0].codes))
        return func(*(each.codes.double() / 2000 if isinstance(each, cls) else each for each in args), **kwargs or {})


class Packed(nn.Parameter):
    """As bitsandbytes' weights are: it has memory, and Python of its own."""

    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls += func is TF.linear
        return super().__torch_function__(func, types, args, kwargs or {})


def without_gradients(m):
    with torch.no_grad():
        return m.codes.double() / 2000


WIDENED = {
    "cast": lambda m: m.codes.to(torch.float64) / 2000,
    "looked_up": lambda m: torch.linspace(-0.1, 0.1, 16, dtype=torch.float64)[(m.codes >> 4).long()],
    "without_gradients": without_gradients,
}


def widening(name):
    return blocks(lambda m, h: TF.linear(h, WIDENED[name](m)).tanh(), codes=codes)


@pytest.mark.parametrize("name", WIDENED)
def test_a_widened_weight_is_made_again(name):
    assert_replays_and_follows(widening(name))
    assert_as_lean_as_checkpointing(widening(name))


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_codes_that_change_after_forward_raise(earlier_steps):
    model = accel.convert(widening("cast"), budget=0)
    for _ in range(earlier_steps):
        backward_from(model(rows()))
    output = model(rows())
    model[3].codes.data.neg_()
    with pytest.raises(RuntimeError, match=f"has changed: it was {CHANGED}"):
        backward_from(output)


def test_codes_that_change_unseen_during_a_first_forward_are_never_read():
    def middle(m, h):
        weight = WIDENED["cast"](m)
        ctypes.memset(m.address, 0, m.codes.nbytes)
        return TF.linear(h, weight).tanh()

    model = accel.convert(blocks(middle, codes=codes), budget=0)
    for block in model:
        block.address = block.codes.data_ptr()
    with pytest.raises(RuntimeError, match="has changed"):
        backward_from(model(rows()))


def test_a_buffer_that_was_cloned_may_change():
    def use(model, step):
        output = model(rows())
        for block in model:
            through_data(block.queue)
        return backward_from(output)

    model = blocks(lambda m, h: (h @ m.queue.clone()).tanh(), queue=lambda: nn.Buffer(torch.randn(WIDE, WIDE) / 16))
    assert_replays_and_follows(model, use)


def test_an_embedding_may_change():
    def use(model, step):
        output = model(torch.randint(256, (256,)))
        through_data(model[0].weight)
        return backward_from(output)

    assert_replays_and_follows(nn.Sequential(nn.Embedding(256, WIDTH).double(), *with_call("function")), use)


def test_an_embedding_that_renorms_its_weight_is_not_replayed():
    def middle(m, h):
        return h * m.table(torch.arange(len(h)) % 64)

    model = blocks(middle, table=lambda: nn.Embedding(64, WIDE, max_norm=1).requires_grad_(False))
    assert_replays_and_follows(model)
    output = accel.convert(model, budget=0)(rows())
    with torch.profiler.profile() as profile:
        backward_from(output)
    assert not any("renorm" in event.name for event in profile.events())


def test_a_factory_runs_again_with_the_default_dtype_that_it_had():
    def use(model, step):
        torch.set_default_dtype(torch.float64)
        try:
            output = model(rows())
        finally:
            torch.set_default_dtype(torch.float32)
        return backward_from(output)

    assert_replays_and_follows(blocks(lambda m, h: h * torch.rand(h.shape)), use)


def with_quantised_weights():
    model = blocks(lambda m, h: TF.linear(h, m.weight).tanh())
    for block in model:
        block.weight = nn.Parameter(Quantised(codes().data), requires_grad=False)
    return model


def test_a_weight_may_be_a_subclass_that_serves_its_ops():
    model = with_quantised_weights()
    assert_as_lean_as_checkpointing(model)
    converted = accel.convert(copy.deepcopy(model), budget=0)
    for subject in (model, converted):
        torch.manual_seed(0)
        output = subject(rows())
        backward_from(output)
    torch.testing.assert_close(converted[0].up.weight.grad, model[0].up.weight.grad, rtol=1e-9, atol=1e-11)


def test_what_lies_inside_such_a_weight_may_not_change():
    model = accel.convert(with_quantised_weights(), budget=0)
    output = model(rows())
    model[3].weight.codes.data[7, 7] += 1
    with pytest.raises(RuntimeError, match="has changed"):
        backward_from(output)


def test_the_python_of_a_weights_subclass_runs_once():
    model = blocks(lambda m, h: h.tanh())
    for block in model:
        block.up.weight = Packed(block.up.weight.data)
    assert_as_lean_as_checkpointing(model)
    before = Packed.calls
    assert_replays_and_follows(model, steps=2)
    assert Packed.calls - before == 2 * 2 * len(model)


# Indices that are read off floats.


class Shuffles(torch.utils._python_dispatch.TorchDispatchMode):
    """Products round so differently that near ties change places."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.addmm.default, torch.ops.aten.convolution.default):
            result.add_(torch.arange(result.numel()).view(result.shape).sin(), alpha=1e-4)
        return result


def by_order(m, h):
    return h.gather(-1, h.argsort(-1)).tanh()


def test_indices_that_come_back_in_another_order_raise():
    loss = accel.convert(blocks(by_order), budget=0)(rows()).sum()
    with Shuffles(), pytest.raises(RuntimeError, match="argsort again for backward, and got other values"):
        loss.backward()


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, h: by_order(m, TF.conv1d(h.T, m.filters).T),
        lambda m, h: h.gather(-1, h.topk(16).indices).tanh().repeat(1, 16),
    ],
    ids=["after_a_convolution", "of_a_router"],
)
def test_indices_never_change_where_they_are_few_or_their_input_is_known_to_vary(middle):
    model = accel.convert(blocks(middle, filters=lambda: nn.Parameter(torch.randn(WIDE, WIDE, 1) / 16)), budget=0)
    loss = model(rows()).sum()
    with torch.profiler.profile() as profile, Shuffles():
        loss.backward()
    assert "aten::addmm" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("positive", "is_known"),
    [
        (lambda h: h.square() + 1, True), (lambda h: 1e-3 + h.abs() * 2, True), (lambda h: h.clamp(min=0.1), True),
        (lambda h: h.exp() / 2 + h.relu(), True), (lambda h: h.square(), False), (lambda h: h.exp() + 9 - 1, False),
        (lambda h: h.sin() + 2, False), (lambda h: (h.exp() * -1) * -1, False), (lambda h: h.clamp(max=0.1) + 9, False),
    ],
)  # fmt: skip
def test_a_pole_takes_a_replay_only_of_what_is_known_to_be_positive(positive, is_known):
    replays = assert_replays_and_follows(blocks(lambda m, h: positive(h).log().tanh()), with_other_algorithms)[-1]
    ups = sum(count for (_, shapes), count in replays.items() if shapes.startswith(f"[[{WIDE}]"))
    assert (ups > 0) == is_known


# Without kernels, as on ROCm and MPS.


@pytest.mark.parametrize("name", ["function", "writes_by_capsule", "slices", "keywords", "dropout"])
def test_a_budget_needs_no_kernel(name, monkeypatch):
    monkeypatch.setitem(gate._usable, gate.CPU, False)
    middle = CALLS.get(name, lambda h: TF.dropout(TF.layer_norm(h, (WIDE,)).relu(), 0.2))
    model = blocks(lambda m, h: middle(h))
    with kernels_run(0, 0):
        assert count_of(assert_replays_and_follows(model)[-1]) >= len(model) - 1
        assert_as_lean_as_checkpointing(model)


def test_a_changed_weight_is_noticed_without_kernels(monkeypatch):
    monkeypatch.setitem(gate._usable, gate.CPU, False)
    model = accel.convert(with_call("function"), budget=0)
    output = model(rows())
    through_data(model[3].up.weight)
    with pytest.raises(RuntimeError, match=CHANGED):
        backward_from(output)
