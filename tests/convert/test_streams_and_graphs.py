"""Budgets under `cudnn.benchmark`, on a side stream and in CUDA graphs. Most of this needs a real GPU."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert import scope

from .budget_support import count_of, heavy_calls

pytestmark = pytest.mark.filterwarnings("ignore:accel .*not meet")


def convolutions(device, dtype=torch.float64):
    layers = [each for _ in range(6) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())]
    return nn.Sequential(*layers).to(device, dtype), torch.randn(4, 8, 16, 16, device=device, dtype=dtype)


def train(model, x, steps=3):
    for _ in range(steps):
        model.zero_grad()
        model(x).sin().mean().backward()
    return [param.grad for param in model.parameters()], dict(model.named_buffers())


def test_a_budget_under_cudnn_benchmark(gpu, monkeypatch):
    """Backward runs on a thread of its own, where cuDNN chooses its algorithms anew."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, x = convolutions(gpu, torch.float32)
    converted = accel.convert(copy.deepcopy(model), budget=0)
    found = train(converted, x)
    assert_close(found, train(model, x), rtol=1e-3, atol=1e-5)
    assert accel.memory_report(converted, (x,), budgets=[0], advise=False).budgets[0].extra_flops > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 0])
def test_a_step_on_a_side_stream(real_gpu, budget):
    model, x = convolutions(real_gpu)
    converted, stream = accel.convert(copy.deepcopy(model), budget=budget), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on any other stream would run ahead of its inputs
        found = train(converted, x * 1)
    torch.cuda.current_stream().wait_stream(stream)
    assert_close(found, train(model, x))


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 0])
def test_a_whole_step_in_a_graph(real_gpu, budget):
    model, x = convolutions(real_gpu)
    converted = accel.convert(copy.deepcopy(model), budget=budget)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(converted, x)
    torch.cuda.current_stream().wait_stream(stream)
    train(model, x)
    converted.zero_grad()
    with torch.cuda.graph(graph):
        found = train(converted, x, steps=1)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(found, train(model, x, steps=1))


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 0])
def test_graphed_callables_give_torchs_gradients(real_gpu, budget):
    model, x = convolutions(real_gpu)
    converted = accel.convert(copy.deepcopy(model), budget=budget)
    model, converted = (torch.cuda.make_graphed_callables(each, (x.clone(),)) for each in (model, converted))
    x.normal_()
    assert_close(train(converted, x), train(model, x))


@pytest.fixture
def graphs_that_run_at_once(monkeypatch):
    """torch's own `make_graphed_callables` then works on CPU tensors. Its graphs replay nothing."""
    for name in ("CUDAGraph", "Stream", "synchronize", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", mock.MagicMock())


@pytest.mark.usefixtures("graphs_that_run_at_once")
def test_a_converted_module_is_captured_with_its_budget_and_stays_converted():
    (model, x), counts = convolutions("cpu"), []
    for each in (model, converted := accel.convert(copy.deepcopy(model), budget=0)):
        with heavy_calls() as calls:
            assert torch.cuda.make_graphed_callables((each,), ((x,),), num_warmup_iters=1) == (each,)
        counts.append(count_of(calls))
    assert counts[1] > counts[0]
    for expected, change in ((True, lambda m: m), (False, accel.revert)):
        with heavy_calls() as calls:
            train(change(converted.eval()), x, steps=1)  # the mode that was not captured
        assert (count_of(calls) > counts[0] / 2) == expected


@pytest.mark.usefixtures("graphs_that_run_at_once")
def test_a_plain_module_stays_plain():
    model, x = convolutions("cpu")
    assert not torch.cuda.make_graphed_callables(model, (x,), num_warmup_iters=1)._forward_pre_hooks


@pytest.mark.usefixtures("graphs_that_run_at_once")
def test_a_part_that_is_captured_too_stays_within_the_budget_of_the_whole():
    (part, x), calls = convolutions("cpu"), []
    whole = accel.convert(nn.Sequential(part, nn.Identity()), budget=0)
    whole[1].register_forward_pre_hook(lambda *_: calls.append(scope.current.scope.thread.in_forward()))
    torch.cuda.make_graphed_callables((whole, part), ((x,), (x,)), num_warmup_iters=1)
    assert calls == [True, True]


@pytest.mark.usefixtures("graphs_that_run_at_once")
def test_another_hook_is_still_refused_and_nothing_changes():
    model, x = convolutions("cpu")
    accel.convert(model).register_forward_hook(lambda *_: None)
    before = set(model._forward_pre_hooks), set(model._forward_hooks), set(vars(model))
    with pytest.raises(AssertionError, match="must not have hooks"):
        torch.cuda.make_graphed_callables(model, (x,))
    assert before == (set(model._forward_pre_hooks), set(model._forward_hooks), set(vars(model)))
