"""A custom Function or op runs again only if that is harmless, and its replay is checked."""

import copy
import ctypes
import random
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import accel
from accel import _torch
from accel._convert import custom_functions

from .. import emulator
from .budget_support import WIDTH, assert_replays_and_follows, backward_from, either_step, rows
from .odd_calls import Cube, KeepsOnCtx, Noisy, ScalesInPlace, assert_as_lean_as_checkpointing, blocks, peak_of
from .support import Lambda, share
from .test_budget_rounding import with_other_algorithms
from .unseen import by_address, by_capsule

WIDE = 4 * WIDTH


class Runs(Function):
    """A sine, which also runs `code`."""

    count = 0

    @staticmethod
    def forward(ctx, x, code, *others):
        Runs.count += 1
        ctx.save_for_backward(x)
        ctx.others = len(others)
        result = code(x, *others)
        return x.sin() if result is None else result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), None, *[None] * ctx.others


class LooksAt(Function):
    @staticmethod
    def forward(ctx, x, code):
        code(x)


def runs_in_backward(model):
    output = model(rows())
    before = Runs.count
    backward_from(output)
    return Runs.count - before


def discarding(code):
    return lambda *args: (code(*args), None)[1]


EFFECTS = {
    "none": lambda m, h: Runs.apply(h, discarding(lambda x: m.small.sum() + m.large.sum())),
    "calls_a_module": lambda m, h: Runs.apply(h, discarding(lambda x: m.down(x))),
    "calls_its_forward": lambda m, h: Runs.apply(h, discarding(m.down.forward)),
    "calls_one_that_calls_nothing": lambda m, h: Runs.apply(h, discarding(lambda x: nn.Identity()(x))),
    "assigns_to_a_buffer": lambda m, h: Runs.apply(h, lambda x: setattr(m, "small", m.small + 1)),
    "runs_a_backward": lambda m, h: Runs.apply(h, torch.enable_grad()(lambda x: (m.up.bias * 2).sum().backward())),
    "assigns_a_gradient": lambda m, h: Runs.apply(h, lambda x: setattr(m.up.bias, "grad", x[0] * 1)),
    "writes_to_a_buffer": lambda m, h: Runs.apply(h, discarding(lambda x: m.small.add_(1))),
    "through_data": lambda m, h: Runs.apply(h, discarding(lambda x: m.large.data.add_(1))),
    "with_out": lambda m, h: Runs.apply(h, discarding(lambda x: torch.add(m.small, 1, out=m.small))),
    "through_numpy": lambda m, h: Runs.apply(h, discarding(lambda x: m.small.numpy().__iadd__(1))),
    "updates_statistics": lambda m, h: Runs.apply(
        h, discarding(lambda x: TF.batch_norm(x, *m.large[:2], training=True))
    ),
    "to_a_small_argument": lambda m, h: Runs.apply(h, lambda x, buffer: by_address(buffer), m.small),
    "to_a_large_argument": lambda m, h: Runs.apply(h, lambda x, buffer: by_address(buffer), m.large),
}


def with_buffers(middle):
    return blocks(middle, small=lambda: nn.Buffer(torch.ones(3)), large=lambda: nn.Buffer(torch.ones(64, WIDE)))


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_function_with_effects_never_runs_again(effect):
    model = with_buffers(EFFECTS[effect])
    assert_replays_and_follows(model)
    converted = accel.convert(model, budget=0)
    assert [runs_in_backward(converted) > 0 for _ in range(2)] == [effect == "none"] * 2


@torch.library.custom_op("accel_tests::counted", mutates_args=["count"])
def counted(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count += 1
    return x.cos()


@torch.library.custom_op("accel_tests::secretly_counted", mutates_args=())
def secretly_counted(x: torch.Tensor) -> torch.Tensor:
    SECRET.add_(1)
    return x.cos()


SECRET = torch.zeros(())


def test_a_custom_op_that_writes_to_a_buffer_never_runs_again():
    assert_replays_and_follows(with_buffers(lambda m, h: h * counted(h.detach(), m.small)))


@pytest.mark.parametrize("op", [secretly_counted, torch.ops.accel_tests.secretly_counted], ids=["overload", "packet"])
@pytest.mark.parametrize("is_old_torch", [False, True])
def test_nor_one_that_does_not_say_so(op, is_old_torch, monkeypatch):
    if is_old_torch:  # 2.10 to 2.12
        monkeypatch.setattr("accel._torch._redispatch", None)
    model = accel.convert(blocks(lambda m, h: h * op(h.detach())), budget=0)
    SECRET.zero_()
    backward_from(model(rows()))
    assert len(model) == SECRET


def test_torchs_own_ops_work_in_an_old_torch_too(monkeypatch):
    monkeypatch.setattr("accel._torch._redispatch", None)
    assert_replays_and_follows(blocks(lambda m, h: torch.ops.aten.mul(h, torch.ops.prim.dtype(h)).sin()))


def test_statistics_inside_a_reentrant_checkpoint_move_as_torchs_do():
    model = blocks(lambda m, h: checkpoint(m.norm, h, use_reentrant=True).tanh(), norm=lambda: nn.BatchNorm1d(WIDE))
    assert_replays_and_follows(model)


def test_backward_hooks_cut_no_chain():
    model = blocks(lambda m, h: h.tanh())
    for block in model:
        block.down.register_full_backward_hook(lambda *_: None)
    assert_as_lean_as_checkpointing(model)


def seeded_python():
    random.seed(0)
    return lambda x: torch.full_like(x, random.random())


def seeded_numpy():
    np.random.seed(0)
    return lambda x: torch.tensor(np.random.rand(*x.shape))


def own_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda x: torch.rand(x.shape, dtype=x.dtype, generator=generator)


@pytest.mark.parametrize("source", [seeded_python, seeded_numpy, own_generator])
def test_a_function_draws_the_same_numbers_again(source):
    def use(model, step):
        draw = source()
        for block in model:
            block.draw = draw
        return backward_from(model(rows())), draw(rows(1))

    model = blocks(lambda m, h: Noisy.apply(h, m.draw))
    assert count_ups(assert_replays_and_follows(model, use, steps=3)[-1]) > 0


def count_ups(replays):
    return sum(count for (_, shapes), count in replays.items() if shapes.startswith(f"[[{WIDE}]"))


def test_one_of_torchs_ops_may_have_a_generator_of_its_own():
    def use(model, step):
        generator.manual_seed(step)
        return backward_from(model(rows())), generator.get_state()

    generator = torch.Generator()
    model = blocks(lambda m, h: h * torch.rand(h.shape, dtype=h.dtype, generator=generator))
    assert_replays_and_follows(model, use)
    assert_as_lean_as_checkpointing(model)


class SavesNoise(Function):
    @staticmethod
    def forward(ctx, x, draw):
        ctx.save_for_backward(draw(x))
        return x.clone()

    backward = Noisy.backward


class SavesAll(Function):
    @staticmethod
    def forward(ctx, x, draw):
        ctx.save_for_backward(draw(x), x)
        return x.clone()

    backward = Noisy.backward


def everywhere(generator):
    return lambda x: torch.tensor(generator.random(x.shape)) + 0


def into_empty(generator):
    return lambda x: torch.empty_like(x).copy_(torch.tensor(generator.random(x.shape)))


def a_scalar(generator):
    return lambda x: torch.tensor(generator.random(), dtype=x.dtype)


def in_one_element(generator):
    def draw(x):
        noise = torch.ones_like(x)
        noise[100, 7] = 100 * generator.random()
        return noise

    return draw


@either_step
@pytest.mark.parametrize("function", [Noisy, SavesNoise, SavesAll])
@pytest.mark.parametrize("noise", [everywhere, into_empty, a_scalar, in_one_element])
def test_a_replay_with_other_values_raises_and_names_the_function(function, noise, earlier_steps):
    model = accel.convert(blocks(lambda m, h: function.apply(h, draws[0]).tanh()), budget=0)
    draws = [noise(SimpleNamespace(random=lambda shape=None: np.ones(shape) if shape else 1.0))]
    for _ in range(earlier_steps):
        backward_from(model(rows()))
    draws[0] = noise(np.random.default_rng(0))
    with pytest.raises(RuntimeError, match=f"ran {function.__name__} again for backward, and got other values"):
        backward_from(model(rows()))


class HasScratch(Function):
    @staticmethod
    def forward(ctx, x):
        scratch = torch.empty_like(x)
        ctypes.memset(scratch.data_ptr(), np.random.default_rng().integers(32, 64).item(), scratch.nbytes)
        ctx.save_for_backward(x, scratch)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def test_scratch_memory_that_is_saved_may_differ():
    assert_replays_and_follows(blocks(lambda m, h: HasScratch.apply(h)))


def test_a_result_may_be_padded():
    def padded(x):
        result = torch.empty(2, *x.shape, dtype=x.dtype)
        ctypes.memset(result.data_ptr(), np.random.default_rng().integers(32, 64).item(), result.nbytes)
        result[0] = x.sin()
        return result

    class Pads(Function):
        forward = staticmethod(lambda ctx, x: padded(x))
        backward = staticmethod(lambda ctx, grad: grad[0])

    assert_replays_and_follows(blocks(lambda m, h: Pads.apply(h)[0].tanh()))


def test_a_function_may_set_the_random_state_back():
    def draw(x):
        with torch.random.fork_rng():
            return torch.rand_like(x)

    assert_replays_and_follows(blocks(lambda m, h: TF.dropout(Noisy.apply(h, draw), 0.1)))


def test_an_object_has_the_attributes_again_that_it_had():
    def scaled(x, state):
        state.calls += 1
        return x.sin() * (1 + state.calls / 1e6)

    def use(model, step):
        state.calls = 0
        return backward_from(model(rows())), state.calls

    state = SimpleNamespace()
    assert count_ups(assert_replays_and_follows(blocks(lambda m, h: Runs.apply(h, scaled, state).tanh()), use)[-1]) > 0


def test_a_tensor_that_is_given_twice_is_one_in_a_replay_too():
    assert_replays_and_follows(blocks(lambda m, h: Runs.apply(h, lambda x, y: x.sin() + (x is y), h).tanh()))


def test_a_write_through_data_reaches_the_nodes_that_saved_the_tensor():
    def middle(m, h):
        return m.mix(h) * Runs.apply(h, discarding(lambda x: x.data.clamp_(-1, 1)))

    assert_replays_and_follows(blocks(middle, mix=lambda: nn.Linear(WIDE, WIDE)))


def scaled_by_a_buffer(m, h):
    return Runs.apply(h, lambda x: x.sin() + m.large[0]).tanh()


def test_a_buffer_that_it_finds_by_itself_may_not_change_after_forward():
    model = accel.convert(with_buffers(scaled_by_a_buffer), budget=0)
    output = model(rows())
    model[3].large.data[0, 0] += 1e-9
    with pytest.raises(RuntimeError, match="has changed"):
        backward_from(output)


def test_but_later_in_forward():
    def middle(m, h):
        h = scaled_by_a_buffer(m, h)
        m.large.add_(1)
        return h

    assert_replays_and_follows(with_buffers(middle))


def test_lists_that_it_changes_are_given_as_they_were():
    def middle(m, h):
        return Runs.apply(h, lambda x, parts: x.sin() + parts["all"].pop(), {"all": [h.detach() * 2]}).tanh()

    assert_replays_and_follows(blocks(middle))


class ReadsAttributes(Function):
    """As Megatron's and bitsandbytes' Functions do."""

    @staticmethod
    def forward(ctx, x, weight, tagged):
        ctx.save_for_backward(weight, tagged)
        return x * weight.factor * tagged.factor

    @staticmethod
    def backward(ctx, grad):
        weight, tagged = ctx.saved_tensors
        return grad * weight.factor * tagged.factor, torch.ones_like(weight), None


def test_weights_and_buffers_keep_their_attributes():
    def middle(m, h):
        m.up.bias.factor = m.large.factor = 2
        return ReadsAttributes.apply(h, m.up.bias, m.large).tanh()

    assert count_ups(assert_replays_and_follows(with_buffers(middle))[-1]) > 0


class KeepsItsInput(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.x.cos()


@pytest.mark.parametrize("function", [KeepsOnCtx, KeepsItsInput])
def test_tensors_on_ctx_count_and_stay(function):
    model = blocks(lambda m, h: function.apply(h))
    assert_replays_and_follows(model)
    assert peak_of(accel.convert(copy.deepcopy(model), budget=0.75)) <= 0.75 * 1.03 * peak_of(model)
    assert 0.4 < share(accel.convert(model, budget=0), rows()) < 0.65


class ComparesWithCtx(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.largest = x.amax(-1, keepdim=True)
        return ctx.largest.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] == ctx.largest)


def test_an_input_that_may_be_compared_with_a_tensor_on_ctx_keeps_its_bits():
    model = blocks(lambda m, h: m.mix((h - ComparesWithCtx.apply(h)).exp()).tanh(), mix=lambda: nn.Linear(WIDE, WIDE))
    assert_replays_and_follows(model, with_other_algorithms)


@either_step
def test_a_write_reaches_the_nodes_that_saved_the_tensor_and_no_replay(earlier_steps, either_detector):
    def middle(m, h):
        before = m.mix(h.sin() + (h + 1).tanh())
        Runs.apply(h, by_capsule if writes else lambda x: discarding(torch.from_dlpack)(x.detach()))
        return (before + h).tanh()

    def use(model, step):
        nonlocal writes
        writes = step >= earlier_steps
        return backward_from(model(rows()))

    writes = False
    assert_replays_and_follows(blocks(middle, mix=lambda: nn.Linear(WIDE, WIDE)), use, steps=earlier_steps + 2)


def test_a_kept_tensor_that_others_are_rebuilt_from_may_be_written_to(either_detector):
    def middle(m, h):
        h = Runs.apply(h, discarding(m.down))  # so it is kept
        before = m.mix((h + 1).tanh()).tanh()
        return before + ScalesInPlace.apply(h, by_capsule, False)

    assert_replays_and_follows(blocks(middle, mix=lambda: nn.Linear(WIDE, WIDE)))


@pytest.mark.parametrize(
    "way_in",
    [lambda x: x.detach().numpy(), lambda x: torch.from_dlpack(x.detach()), lambda x: torch.from_dlpack(to_dlpack(x))],
)
def test_an_array_that_it_leaves_behind_may_be_written_to_later(way_in):
    def middle(m, h):
        arrays = []
        LooksAt.apply(h, lambda x: arrays.append(way_in(x)))
        result = h.sin()
        arrays[0] *= -0.5
        return m.mix(result).tanh()

    assert_replays_and_follows(blocks(middle, mix=lambda: nn.Linear(WIDE, WIDE)))


def test_a_result_that_others_can_reach_may_be_written_to_later():
    def middle(m, h):
        capsules = []
        result = Runs.apply(h, lambda x: capsules.append(torch.from_dlpack(made := x.sin()).detach()) or made)
        capsules[0].mul_(-0.5)
        return m.mix(result).tanh()

    assert_replays_and_follows(blocks(middle, mix=lambda: nn.Linear(WIDE, WIDE)))


def test_it_runs_again_under_autocast_and_on_the_default_device():
    def use(model, step):
        with torch.autocast("cpu", torch.bfloat16), torch.device("cpu"):
            output = model(rows(dtype=torch.float32))
        with torch.device("meta"):
            output.sum().backward()
        return output.detach()

    model = blocks(lambda m, h: Runs.apply(h, lambda x: x.float() @ torch.eye(WIDE)).tanh()).float()
    assert_replays_and_follows(model, use, rtol=0, atol=0)


@pytest.mark.emulator
@pytest.mark.parametrize("writes", [False, True])
def test_only_the_first_call_of_a_kind_waits_for_a_gpu(writes):
    def conditions():
        with mock.patch.object(_torch, "assert_on_device") as assertion, emulator.emulating():
            model(rows())
        assert all("Kernel wrote to an argument" in call.args[1] for call in assertion.call_args_list)
        return [bool(call.args[0]) for call in assertion.call_args_list]

    kernel = type("Kernel", (ScalesInPlace,), {})
    write = by_capsule if writes else lambda x: torch.from_dlpack(x.detach())
    model = accel.convert(blocks(lambda m, h: kernel.apply(h, write, False), depth=3), budget="1 TB")
    assert conditions() == ([] if writes else [True, True])
    write = by_capsule
    assert conditions() == ([] if writes else [False] * 3)


def is_hooked():
    """Whether a Function that is applied now is shown to accel."""
    with mock.patch.object(custom_functions, "_is_known", return_value=True) as asked:
        Cube.apply(torch.ones(1))
    return asked.called


@pytest.mark.parametrize("budget", [None, 0])
def test_functions_are_watched_only_while_a_pass_under_a_budget_is_open(budget):
    def forward(m, x):
        seen.append(is_hooked())
        raise KeyError

    seen = []
    with pytest.raises(KeyError):
        accel.convert(Lambda(forward), budget=budget)(rows())
    assert seen == [budget is not None] and not is_hooked()


def test_other_threads_pass_through():
    def elsewhere(x):
        result = Cube.apply(x)
        found.append(result.grad_fn._raw_saved_tensors[0].unpack_hook)

    def forward(m, x):
        thread = threading.Thread(target=elsewhere, args=(x * 2,))
        thread.start()
        thread.join()
        elsewhere(x * 2)
        return x

    found = []
    accel.convert(Lambda(forward), budget=0)(rows().requires_grad_())
    assert found[0] is None and found[1] is not None


def test_an_exception_inside_a_function_leaves_the_pass_as_it_was():
    def middle(m, h):
        with pytest.raises(ZeroDivisionError):
            Runs.apply(h, lambda x: 1 / 0)
        result = h.sin()
        by_capsule(h)
        return m.mix(result).tanh()

    assert_replays_and_follows(blocks(middle, mix=lambda: nn.Linear(WIDE, WIDE)))
