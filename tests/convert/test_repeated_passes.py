"""A pass whose calls match the last one's records only those that led to a drop, and keeps no more for it."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accel
from accel import _torch
from accel._core.graph import Slot

from .support import Lambda, image_model, images, loss_of
from .test_random_graphs import assume_a_gradient, model_of, programs, run, without_new_kernels
from .unseen import WRITES


def held_by(model, *args):
    """The bytes that one forward pass leaves allocated. Its backward runs too."""
    gc.collect(1)
    torch.manual_seed(0)
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        loss = model(*args).float().sum()
    loss.backward()
    return sum(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")


def slots_of(output):
    """How many saved tensors have gone through accel's hooks."""
    nodes, count = [output.grad_fn], 0
    for node in nodes:
        count += sum(isinstance(saved.data, Slot) for saved in _torch.all_saved(node))
        nodes += {each for each, _ in node.next_functions if each is not None and each not in nodes}
    return count


def mostly_convolutions(m, x):
    return m.last(TF.gelu(m.conv(m.conv(m.first(x)))))


def test_only_the_calls_that_led_to_a_drop_are_hooked_again():
    model, x = accel.convert(image_model(mostly_convolutions)), images()
    assert [slots_of(model(x)) for _ in range(3)] == [9, 3, 3]  # GELU's input, and the last input and weight


def test_a_new_shape_is_recorded_in_full_and_learnt():
    model, x = accel.convert(image_model(mostly_convolutions)), images()
    assert [slots_of(model(each)) for each in (x, x, x[..., 1:].clone(), x, x)] == [9, 3, 9, 9, 3]


def outcome(model, *args):
    torch.manual_seed(3)
    model.zero_grad()
    loss_of(output := model(*args)).backward()
    return output.detach(), [parameter.grad for parameter in model.parameters()]


@settings(max_examples=60)
@given(programs, st.booleans())
def test_a_repeated_pass_holds_what_the_first_did_and_follows_torch(program, is_frozen):
    plain, x = model_of(run), images()
    assume_a_gradient(plain, x, program)
    for layer in (plain.first, plain.bn2) if is_frozen else ():
        layer.requires_grad_(False)
    with without_new_kernels():
        held_by(accel.convert(copy.deepcopy(plain)), x, program)  # what is allocated once for each process
        model = accel.convert(copy.deepcopy(plain))
        assert held_by(model, x, program) >= held_by(model, x, program)
        assert_close(outcome(model, x, program), outcome(plain, x, program), rtol=1e-9, atol=1e-11, equal_nan=True)


@settings(max_examples=30)
@given(programs, programs, st.integers(0, 8))
def test_a_pass_that_leaves_the_last_ones_path_follows_torch(program, other, shared):
    plain, x, branched = model_of(run), images(), program[:shared] + other
    for each in (program, branched):
        assume_a_gradient(plain, x, each)
    model = accel.convert(copy.deepcopy(plain))
    with without_new_kernels():
        for each in (program, branched, branched, program):
            assert_close(outcome(model, x, each), outcome(plain, x, each), rtol=1e-9, atol=1e-11)


def read_data(m, x):
    h = m.first(x)
    m.size = h.data if m.before else None
    return m.last(h.sin())


def checkpointed(m, x):
    h = m.first(x)
    return m.last((checkpoint(torch.sin, h, use_reentrant=False) if m.before else torch.sin(h)) * 2)


def of_another_format(m, x):
    x = x.clone(memory_format=torch.contiguous_format if m.before else torch.channels_last)
    return m.last(m.first(x).tanh().contiguous(memory_format=torch.contiguous_format))


def other_flow(m, x):
    h = m.first(x)
    rebuildable, doubled = TF.gelu(h), m.conv(x) * 2
    return m.last(doubled if m.before else rebuildable) + rebuildable.sum()


def unfrozen(m, x):
    m.last.weight.requires_grad_(not m.before)
    return torch.matmul(m.first(x).sin(), m.last.weight.view(12, -1))


def under_autocast(m, x):
    h = m.first(x)
    with torch.autocast("cpu", enabled=not m.before):
        return h.sin().sum() + TF.conv2d(h, m.last.weight).float()


# Each makes the same calls before and after a change, or nearly, and has more to drop afterwards.
CHANGES = {
    "size": lambda m, x: m.last(m.first(x[:1] if m.before else x).sin()),
    "batch": lambda m, x: m.last((m.first(x.repeat(16 if m.before else 1, 1, 1, 1)).tanh() + 1)[:4] * 2),
    "strides": of_another_format,
    "rate": lambda m, x: m.last(TF.dropout(m.first(x).tanh(), 0.0 if m.before else 0.5)),
    "flag": lambda m, x: m.last(TF.dropout(m.first(x).tanh(), 0.5, training=not m.before)),
    "dtype": lambda m, x: m.first(x).tanh().to(dtype=torch.float32 if m.before else torch.float64).square(),
    "flow": other_flow,
    "gradient": unfrozen,
    "escape": read_data,
    "checkpoint": checkpointed,
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_was_learnt_does_not_outlast_a_change(name):
    plain, x = image_model(CHANGES[name], torch.float32), images(torch.float32)
    plain.before = False
    fresh, model = accel.convert(copy.deepcopy(plain)), accel.convert(copy.deepcopy(plain))
    expected = [held_by(fresh, x) for _ in range(2)][-1]
    for model.before in (True, True, False):
        held_by(model, x)
    assert [held_by(model, x) for _ in range(2)] == [expected] * 2
    assert expected < held_by(plain, x)


def test_a_model_with_many_paths_comes_to_be_recorded_in_full():
    def forward(m, x, is_long):
        h = m.first(x).tanh()
        return m.last(h * 2) if is_long else h

    plain, x = image_model(forward), images()
    model, expected = accel.convert(copy.deepcopy(plain)), held_by(accel.convert(copy.deepcopy(plain)), x, True)
    found = [(held_by(model, x, False), held_by(model, x, True))[1] for _ in range(5)]
    assert found[2] > expected and found[3:] == [expected] * 2


def input_is_saved_later(m, x):
    doubled = m.first(x) * 2
    total = doubled + m.conv(x).tanh()
    return doubled.sin().sum() + m.last(total)


def source_needs_no_gradient(m, x):
    constant = (m.first(x) * 3).detach() * 2
    return m.conv(constant) + m.last(constant + 1)


def two_nodes_save_it(m, x):
    h = m.first(x).sin()
    return m.conv(h) + m.last(h)


@pytest.mark.parametrize("forward", [input_is_saved_later, source_needs_no_gradient, two_nodes_save_it])
def test_a_drop_that_takes_several_calls_is_made_again(forward):
    plain, x = image_model(forward, torch.float32), images(torch.float32)
    model = accel.convert(copy.deepcopy(plain))
    assert held_by(model, x) == held_by(model, x) < held_by(plain, x)


def test_a_checkpointed_part_is_no_change_of_path():
    model = image_model(lambda m, x: mostly_convolutions(m, checkpoint(m.conv, x, use_reentrant=False)))
    model, x = accel.convert(model), images()
    assert [slots_of(model(x)) for _ in range(3)] == [9, 3, 3]


def test_calls_before_the_model_teach_it_nothing():
    plain, x = image_model(mostly_convolutions), images()
    model = accel.convert(copy.deepcopy(plain))
    with accel.nn.functional.set_replace_torch():
        model(x.sin())
    assert held_by(model, x) == held_by(accel.convert(plain), x)


def test_a_frozen_layer_lets_go_of_its_input_again():
    plain, x = image_model(lambda m, x: m.last(m.first(x))), images()
    plain.last.requires_grad_(False)
    model = accel.convert(copy.deepcopy(plain))
    assert held_by(model, x) == held_by(model, x) < held_by(plain, x)


def test_a_loss_keeps_half_type_logits_again():
    plain = Lambda(lambda m, x, y: TF.cross_entropy(m.head(x).float(), y), head=nn.Linear(8, 512).bfloat16())
    model, x, y = accel.convert(plain), torch.randn(128, 8).bfloat16(), torch.randint(512, (128,))
    assert held_by(model, x, y) == held_by(model, x, y) < 1.1 * 128 * 512 * 2


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_unseen_write_that_first_happens_in_a_repeated_pass(write, either_detector):
    def forward(m, x, writes):
        h = m.conv(m.first(x))
        y = m.last(TF.leaky_relu(h))
        if writes:
            write(h)
        return y

    plain, x = image_model(forward), images()
    model = accel.convert(copy.deepcopy(plain))
    assert slots_of(model(x, False)) > slots_of(model(x, False))
    assert_close(outcome(model, x, True), outcome(plain, x, True), rtol=1e-9, atol=1e-11)
