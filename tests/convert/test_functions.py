"""`convert` of a function: one budget for all that runs inside a call."""

import copy
import functools
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close

import accel
from accel.optim import FusedAdamW

from ..support import kernels_run, peak_bytes
from .sized_models import WIDTH, chain, with_gradients

pytestmark = pytest.mark.filterwarnings("error:accel .*not meet")


def contrastive(model, first, second, *, temperature=8.0):
    """Two passes and their loss."""
    scores = model(first).view(128, -1) @ model(second).view(128, -1).T
    return TF.cross_entropy(scores / temperature, torch.arange(len(scores)))


def unrolled(model, first, second):
    state = first
    for _ in range(60):
        state = model.blocks[0](state) + second
    return state.square().mean()


@functools.partial(accel.convert, budget=0.5)
def decorated(model, x):
    return model(x).sum()


def models_and_batches(depth=30):
    model, x = chain(depth)
    plain = with_gradients(model.double())
    return with_gradients(copy.deepcopy(plain)), plain, (x.double(), torch.randn_like(x).double())


def assert_same_weights_and_gradients(ours, theirs):
    assert_close(*([(each, each.grad) for each in model.parameters()] for model in (ours, theirs)))


@pytest.mark.parametrize("function", [contrastive, unrolled])
@pytest.mark.parametrize("modules_are_converted", [False, True])
def test_all_inside_a_call_shares_one_size(function, modules_are_converted):
    ours, plain, batches = models_and_batches()
    size = 0.35 * peak_bytes(lambda: function(plain, *batches).backward())
    function(plain, *batches).backward()
    lean = accel.convert(function, budget=f"{size} B")
    if modules_are_converted:
        accel.convert(ours, budget=1)
    for _ in range(2):
        assert peak_bytes(lambda: lean(ours, *batches).backward()) <= 1.05 * size
    assert_same_weights_and_gradients(ours, plain)


@pytest.mark.parametrize("steps_in_backward", [False, True])
def test_a_call_may_hold_several_backward_passes_and_the_optimizers_steps(steps_in_backward):
    """As a GAN's step does, and Lightning's under manual optimization."""

    def train(model, optimizer, batches):
        for x in batches:
            loss = model(x).square().mean()
            if steps_in_backward:
                with optimizer.step_in_backward():
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return loss.item()

    ours, plain, batches = models_and_batches(60)
    peaks = []
    for function, model in ((accel.convert(train, budget=0.35), ours), (train, plain)):
        if steps_in_backward:
            model.zero_grad()
        step = functools.partial(function, model, FusedAdamW(model.parameters()), batches)
        step()
        peaks.append(peak_bytes(step))
    assert peaks[0] <= 1.05 * 0.35 * peaks[1]
    assert_same_weights_and_gradients(ours, plain)


def test_without_a_budget_it_keeps_masks_and_ends_with_the_call():
    x = torch.randn(128, 64, requires_grad=True)
    lean = accel.convert(TF.relu)
    with kernels_run(1):
        lean(x)
    with kernels_run(0, 0):
        TF.relu(x)
        with pytest.raises(TypeError):
            lean(x, None, None)
        TF.relu(x)
        with torch.no_grad():
            lean(x)


def test_it_has_the_functions_name_and_signature_and_revert_returns_that():
    lean = accel.convert(contrastive, budget=0.5)
    assert (lean.__name__, lean.__doc__) == ("contrastive", contrastive.__doc__)
    assert inspect.signature(lean) == inspect.signature(contrastive)
    assert accel.revert(lean) is accel.revert(accel.convert(lean)) is accel.revert(contrastive) is contrastive


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain(40)[0]
        self.step = accel.convert(self.step, budget=0.4)

    def step(self, x, scale=1.0):
        return scale * self.body(x).square().mean()

    other_step = accel.convert(step, budget=0.4)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda task: pickle.loads(pickle.dumps(task)), lambda task: task])
@pytest.mark.parametrize("name", ["step", "other_step"])
def test_a_method_stays_converted_and_bound_to_its_own_copy(copied, name):
    task, x = with_gradients(copied(Task())), torch.randn(1024, WIDTH)
    method = getattr(task, name)
    assert list(inspect.signature(method).parameters) == ["x", "scale"]
    assert peak_bytes(lambda: method(x).backward()) <= 0.42 * peak_bytes(lambda: task.body(x).sum().backward())
    task.zero_grad()
    method(x, scale=2.0).backward()
    assert all(each.grad is not None for each in task.parameters())
    assert_close(accel.revert(method)(x), method(x))


def test_a_decorated_function_pickles_by_its_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_the_report_and_verify_take_it():
    ours, _, batches = models_and_batches()
    lean = accel.convert(contrastive, budget=0.35)
    report = accel.memory_report(lean, (ours, *batches), budgets=[0.6], advise=False)
    assert report.accel_peak <= 0.36 * report.torch_peak < report.budgets[0].peak <= 0.62 * report.torch_peak
    assert accel.verify(lean, (ours, *batches), {"temperature": 3.0})
    assert not any(each.grad.any() for each in ours.parameters())
    assert peak_bytes(lambda: lean(ours, *batches).backward()) <= 0.37 * report.torch_peak


def test_logits_are_deferred_to_a_loss_inside_the_call():
    def step(head, x):
        return TF.cross_entropy(head(x), torch.arange(len(x)))

    head, x = with_gradients(nn.Linear(WIDTH, 8192)), torch.randn(2048, WIDTH)
    lean = accel.convert(step, defer_logits=True)
    assert_close(lean(head, x), step(head, x))
    assert peak_bytes(lambda: lean(head, x).backward()) < 0.3 * peak_bytes(lambda: step(head, x).backward())


def test_a_miss_names_a_loss_that_is_outside_any_module():
    lean = accel.convert(lambda x: (x @ x.T).softmax(-1).square().sum(), budget=0.1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            lean(torch.randn(512, WIDTH, requires_grad=True)).backward()
    assert [str(each.message).endswith("outside any module") for each in caught] == [True]


async def awaited():
    pass


@pytest.mark.parametrize("model", [nn.ReLU, "model", None, awaited, lambda: (yield)])
def test_what_would_not_run_inside_the_call_is_refused(model):
    with pytest.raises(TypeError, match="model must"):
        accel.convert(model)
