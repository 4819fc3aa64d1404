"""What the tests of budgets share."""

import collections
import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import accel

from .support import Lambda, loss_of, shaken

WIDTH = 64  # the least at which a square weight is read in place by a replay, rather than copied
CONVOLUTION = "aten::convolution"
FUSED_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
HEAVY = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", CONVOLUTION, FUSED_ATTENTION}


@contextlib.contextmanager
def heavy_calls():
    """A Counter that afterwards holds the block's heavy ops, by name and shapes of their arguments.

    It asks the profiler, since under a dispatch mode torch composes some ops in another way.
    """
    calls = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield calls
    events = profile.profiler.kineto_results.events()
    calls.update((event.name(), str(event.shapes())) for event in events if event.name() in HEAVY)


class OtherAlgorithms(TorchDispatchMode):
    """Heavy ops round in another way, as under `cudnn.benchmark`, with atomics, or on another number of threads."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func._schema.name in {*HEAVY, "aten::cumsum"}:
            first = result[0] if isinstance(result, tuple) else result
            first.mul_(1 + 2 * torch.finfo(first.dtype).eps)
        return result


def count_of(calls, name=None):
    return sum(count for (each, _), count in calls.items() if name in (None, each))


def rows(count=256, dtype=torch.float64):
    return torch.randn(count, WIDTH, dtype=dtype)


def through(layers, x):
    for layer in layers:
        x = layer(x).tanh()
    return x


def chain(m, x):
    return through([*m.before, *m.after], x)


def layered(function=chain, dtype=torch.float64, depth=4, **others):
    """A model with two lists of linear layers, `before` and `after`, between which a test can put its hazard."""
    before, after = (nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth)) for _ in range(2))
    for layer in (*before, *after):
        nn.init.orthogonal_(layer.weight, 1.3)  # the first layer's gradient stays as large as the last one's
    return shaken(Lambda(function, before=before, after=after, **others).to(dtype))


def around(middle, dtype=torch.float64, **others):
    return layered(lambda m, x: through(m.after, middle(m, through(m.before, x))), dtype, **others)


def backward_from(output):
    (loss_of(output) * len(output)).backward()
    return output.detach()


def one_step(model, step, dtype=torch.float64):
    x = rows(dtype=dtype).requires_grad_()
    return backward_from(model(x)), x.grad


def outcome_of(model, use, step):
    """All that `use` leaves behind, and its heavy calls."""
    torch.manual_seed(step)
    model.zero_grad()
    with heavy_calls() as calls:
        result = use(model, step)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"result": result, "gradients": gradients, "state": model.state_dict(), "draws": torch.rand(3)}, calls


def assert_replays_and_follows(model, use=one_step, budget=0, steps=2, replayed=None, converted=None, **tolerance):
    """At each step, `use(model, step)` runs more heavy ops under the budget than in plain torch, to the same outcome.

    The first step is planned as it runs, and the next follows a stored plan. `replayed` names the op that must run
    more often. Returns the calls of each step that plain torch does not make.
    """
    converted = converted or accel.convert(copy.deepcopy(model), budget=budget)
    tolerance, replays = tolerance or {"rtol": 1e-9, "atol": 1e-11}, []
    for step in range(steps):
        expected, plain_calls = outcome_of(model, use, step)
        found, calls = outcome_of(converted, use, step)
        assert_close(found, expected, **tolerance, msg=lambda text, step=step: f"step {step}: {text}")
        assert count_of(calls, replayed) > count_of(plain_calls, replayed), f"step {step} replayed nothing"
        replays.append(calls - plain_calls)
    return replays


CHANGED = "modified by an inplace operation"
NAMES_THE_BUDGET = "since forward used it. With a budget"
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


def attending(attend, dtype=torch.float64):
    def forward(m, x):
        for first, second in zip(m.before, m.after, strict=True):
            heads = first(x).view(4, -1, 4, WIDTH // 4).transpose(1, 2)
            x = second(attend(heads, heads.sin(), heads.cos()).transpose(1, 2).reshape(x.shape)).tanh()
        return x

    return layered(forward, dtype)


def with_sines(layers, x):
    """accel has no formula for a sine, so a replay rounds as forward did."""
    for layer in layers:
        x = layer(x).sin()
    return x
