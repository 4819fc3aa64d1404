"""`memory_report` and `verify` leave everything as it was."""

import collections
import copy
import dataclasses
import functools
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert.history import history_of

from ..convert.support import Lambda, image_model, images, loss_of, residual, train_step
from ..support import kernels_run
from .support import mlp, rows, squares

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(params=["report", "no_comparison", "verify"])
def look(request):
    def run(*args, **options):
        if request.param == "verify":
            assert (result := accel.verify(*args, **options)), result
        else:
            is_full = request.param == "report"
            assert accel.memory_report(*args, budgets=[0.3], compare=is_full, advise=is_full, **options).accel_peak

    return run


@pytest.mark.parametrize("through_function", [False, True])
def test_state_gradients_and_a_pending_backward(look, through_function, either_way):
    model, x = image_model(lambda m, x: residual(m, x.mul_(2))), images()
    train_step(model, x)
    model.last.zero_grad()
    pending = loss_of(model(x.clone()))

    def state():
        return model.state_dict(), [param.grad for param in model.parameters()], x, torch.get_rng_state()

    before = copy.deepcopy(state())
    look((lambda x: model(x)) if through_function else model, x)
    assert_close(state(), before, **EXACTLY)
    pending.backward()
    with kernels_run(0, 0):
        train_step(model, x)


@pytest.mark.parametrize("options", [None, {}, {"budget": 0.5, "defer_logits": True}], ids=str)
def test_the_conversion_and_what_it_has_learnt(look, options):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    if options is not None:
        squares(accel.convert(model, **options)(rows())).backward()
    history, before = history_of(model), repr([vars(module) for module in model.modules()])
    paths = history.budget and repr(history.budget.paths)
    look(model, rows()[:256])
    assert repr([vars(module) for module in model.modules()]) == before
    assert history_of(model) is history and (history.budget and repr(history.budget.paths)) == paths
    assert (b"accel" in pickle.dumps(model)) == (options is not None)


def test_what_forward_does_to_parameters_buffers_attributes_and_generators(look):
    def forward(m, x):
        m.filled = x * (random.random() + np.random.rand() + torch.rand((), generator=m.generator))
        m.register_buffer("new", x.clone())
        m.linear.bias.data = m.linear.bias + 1
        m.calls += 1
        m.log.append(m.average.add_(1))
        return m.scripted(m.linear(m.embedding(x.long()))) * m.calls * m.filled.sum() * m.average * len(m.log)

    layers = {"embedding": nn.Embedding(3, 9, max_norm=0.1), "linear": nn.Linear(9, 9)}
    others = {"calls": 0, "log": [], "average": torch.zeros(()), "generator": torch.Generator()}
    script = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 has none
    model = Lambda(forward, scripted=script(nn.BatchNorm1d(9)), **layers, **others)
    model.register_buffer("filled", None)

    def tensors():
        return model.state_dict(), model.average, model.generator.get_state()

    before, states = copy.deepcopy(tensors()), (random.getstate(), np.random.get_state()[1:3])
    look(model, torch.arange(3.0))
    assert_close(tensors(), before, **EXACTLY)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states)
    assert (model.calls, model.log) == (0, [])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.steps, self.totals = mlp(1), 0, collections.defaultdict(list, a=torch.zeros(()))
        self.mean, self.variance = (nn.Parameter(torch.ones(32), requires_grad=False) for _ in range(2))

    def step(self, x, index=0):
        self.zero_grad(set_to_none=False)
        self.steps += 1
        self.totals["a"] += 1
        self.totals["b"].append(index)
        self.body[0].up.bias.requires_grad_(False)
        return self.body(nn.functional.batch_norm(x, self.mean, self.variance, training=True))


@pytest.mark.parametrize("reach", ["bound", "closure", "partial", "partial_of_class"])
def test_a_method_other_than_forward(look, reach):
    model = Stateful()
    squares(model.body(rows())).backward()
    pending, gradient = (model.body(rows()) * model.totals["a"]).sum(), model.body[0].up.weight.grad.clone()
    functions = {
        "bound": model.step, "closure": lambda x: model.step(x), "partial": functools.partial(model.step, index=1),
        "partial_of_class": functools.partial(Stateful.step, model),
    }  # fmt: skip
    look(functions[reach], rows())
    assert (model.steps, model.totals) == (0, {"a": 0}) and model.mean.eq(1).all()
    assert model.body[0].up.bias.requires_grad and model.body[0].up.weight.grad.equal(gradient)
    pending.backward()


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    data: dict


@pytest.mark.parametrize("kind", [Batch, collections.UserDict, lambda data: types.SimpleNamespace(data=data)])
def test_a_batch_that_the_model_takes_apart(look, kind):
    batch = kind({"x": (x := rows())})
    before = x.clone()
    look(Lambda(lambda m, batch: m.body(batch.data.pop("x").mul_(2)), body=mlp(1)), batch)
    assert batch.data["x"] is x and x.equal(before)


def test_a_gradient_that_no_longer_fits_its_parameter():
    squares((model := mlp(1))(rows())).backward()
    grads = [param.grad for param in model.parameters()]
    for param in model.parameters():
        param.data = param.data.double()
    assert accel.memory_report(model, rows().double()).accel_peak
    assert all(param.grad is grad for param, grad in zip(model.parameters(), grads, strict=True))


class Entry:
    def __init__(self):
        self.keys, self.total = None, torch.zeros(32)


class Cache:
    def __init__(self):
        self.entries, self.calls = [Entry()], 0


def test_an_argument_with_state_of_its_own(look):
    def forward(m, x, cache, generator):
        (entry, *_), cache.calls = cache.entries, cache.calls + 1
        entry.keys = x if entry.keys is None else torch.cat([entry.keys, x])
        entry.total += x.detach().mean(0)
        cache.entries.append(Entry())
        return m.mlp(entry.keys + entry.total + torch.rand(32, generator=generator)) * cache.calls

    cache, generator = Cache(), torch.Generator().manual_seed(3)
    look(Lambda(forward, mlp=mlp()), (rows(), cache, generator))
    (entry,) = cache.entries
    assert (entry.keys, cache.calls, entry.total.any()) == (None, 0, False)
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(3).get_state())


def test_a_function_that_steps_an_optimizer_is_refused(look):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def whole_step(x):
        squares(model(x)).backward()
        optimizer.step()
        return model(x)

    with pytest.raises(RuntimeError, match="steps its Adam"):
        look(whole_step, rows())
    assert not optimizer.state
    whole_step(rows())
    assert optimizer.state


def test_no_hook_steps_an_optimizer(look):
    model, stepped = mlp(1), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(stepped.append)
    node = torch.autograd.graph.get_gradient_edge(param).node
    node.register_hook(lambda *_: stepped.append(node))
    look(model, rows())
    assert not stepped
    squares(model(rows())).backward()
    assert len(stepped) == 7


@pytest.mark.parametrize("reentrant", [False, True])
def test_tensors_and_modules_that_a_function_or_the_loss_reaches(look, reentrant):
    weight, critic, x = torch.randn(32, 32, requires_grad=True), nn.BatchNorm1d(32), rows().requires_grad_()

    def model(x):
        return checkpoint(lambda x: (x @ weight).tanh(), x, use_reentrant=reentrant)

    look(model, x, loss=lambda output: loss_of(critic(output)))
    assert weight.grad is critic.weight.grad is x.grad is None
    assert not critic.running_mean.any() and not critic.num_batches_tracked


@pytest.mark.parametrize("as_input", [True, False])
def test_an_earlier_graph_stays_whole(look, as_input):
    encoder, model = mlp(1), mlp(1)
    code = encoder(rows())
    look(*((model, code) if as_input else (lambda: model(code), ())))
    assert all(param.grad is None for param in encoder.parameters())
    squares(code).backward()


def test_an_error_in_forward(look):
    def forward(m, x):
        m.norm(x)
        raise KeyError("mine")

    model = Lambda(forward, norm=nn.BatchNorm1d(32), body=mlp(1))
    with pytest.raises(KeyError, match="mine"):
        look(model, rows())
    assert not model.norm.num_batches_tracked and not torch.overrides.has_torch_function((rows(),))
    with kernels_run():
        squares(accel.convert(model.body)(rows())).backward()
    assert model.body[0].up.weight.grad.any()


def test_the_plain_pass_is_plain_under_set_replace_torch():
    model, x = mlp(1), rows()
    with accel.nn.functional.set_replace_torch():
        report = accel.memory_report(model, x)
        with kernels_run():
            x.requires_grad_().relu()
    assert report.torch_bytes > 1.5 * report.accel_bytes


@pytest.mark.parametrize("through_function", [False, True])
def test_lazy_modules_are_refused_untouched(look, through_function):
    model = nn.LazyBatchNorm1d()
    with pytest.raises(ValueError, match="run one forward pass first"):
        look((lambda x: model(x)) if through_function else model, torch.ones(3, 3))
    assert model.has_uninitialized_params()
