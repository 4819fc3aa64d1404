"""A budget gives plain torch's gradients however backward is run, and whatever surrounds the model."""

import contextlib
import copy
import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert.ops import attention
from accel.nn.functional import set_replace_torch

from ..support import peak_bytes
from .budget_support import (
    FUSED_ATTENTION,
    WIDTH,
    after_steps,
    around,
    assert_replays_and_follows,
    attending,
    backward_from,
    either_step,
    layered,
    one_step,
    outcome_of,
    rows,
    through,
    with_sines,
)
from .support import Lambda, loss_of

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


def backward_in_inference_mode(model, step):
    loss = loss_of(model(rows()))
    with torch.inference_mode():
        loss.backward()


@pytest.mark.parametrize(
    "use",
    [
        retained_twice, double_backward, partial_gradients, two_forwards, two_forwards_of_different_shapes,
        fed_its_own_output, backwards_in_the_order_of_forwards, after_a_discarded_forward, with_torch_replaced,
        backward_in_inference_mode,
    ],
)  # fmt: skip
@pytest.mark.parametrize("budget", [0, 0.6])
def test_other_ways_to_run_backward(use, budget):
    assert_replays_and_follows(layered(), use, budget)


@pytest.mark.parametrize("use", [retained_twice, backward_in_inference_mode])
def test_attention_is_replayed_for_any_backward(use):
    assert_replays_and_follows(attending(TF.scaled_dot_product_attention), use, replayed=FUSED_ATTENTION)


def test_exact_products_are_replayed_in_inference_mode():
    assert_replays_and_follows(layered(lambda m, x: with_sines([*m.before, *m.after], x)), backward_in_inference_mode)


def test_attention_draws_its_dropout_again_for_batched_gradients(monkeypatch):
    def use(model, step):
        x = rows().requires_grad_()
        output = model(x)
        return torch.autograd.grad(output, x, torch.randn(2, *output.shape).double(), is_grads_batched=True)

    monkeypatch.setattr(attention, "_attends_as_torch", lambda dtype: False)
    assert_replays_and_follows(attending(functools.partial(TF.scaled_dot_product_attention, dropout_p=0.2)), use)


def test_a_replay_inside_forward_leaves_wide_running_statistics_alone():
    def forward(m, x):
        hidden = x
        for norm in m.norms:
            hidden = TF.selu(norm(hidden.view(4, -1) * 2)).view(x.shape)
            hidden = through(m.before, hidden)
        (force,) = torch.autograd.grad(hidden.square().sum(), x, retain_graph=True)
        return through(m.after, hidden + force)

    norms = nn.ModuleList(nn.BatchNorm1d(4096) for _ in range(3))
    assert_replays_and_follows(layered(forward, norms=norms), steps=3)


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


@pytest.mark.parametrize(("checkpointed", "reentrant"), [("modules", False), ("modules", True), ("a_function", False)])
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
    def forward(m, x, length):
        x = m.layer(x).tanh()
        for _ in range(length):  # none of these saves a tensor, so they are replayed in one segment
            x = x.roll(1, 0)
        x = x.repeat(6, 1)
        return x.sin()

    def gradients(subject):
        loss = loss_of(subject(x, 3000))
        with Rolls() as rolls:
            return torch.autograd.grad(loss, list(subject.parameters())), rolls.count

    model, x = Lambda(forward, layer=nn.Linear(WIDTH, WIDTH).double()), rows(64)
    converted, (expected, _) = copy.deepcopy(model), gradients(model)
    with contextlib.ExitStack() as stack:  # compiled code knows no recursion limit, so give it little room
        stack.callback(threading.stack_size, threading.stack_size(256 * 1024))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        for _ in range(2):
            found = thread.submit(gradients, accel.convert(converted, budget=0.3)).result()
            assert_close(found, (expected, 3000), rtol=1e-9, atol=1e-13)
        thread.submit(lambda: converted(x, 3000).shape).result()
