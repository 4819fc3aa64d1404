"""Dynamo stays at work in code that it has given up on, and must not compile what torch calls of accel's from there."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as TF
from torch import Tensor, nn
from torch.testing import assert_close

import accel

from ..support import kernels_run
from .support import Lambda, loss_of


@pytest.fixture
def graphs():
    """Of each compilation, with the backend that collects them."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph)
            return graph

    torch.compiler.reset()
    return Graphs()


def loop_with_a_break(x):
    for _ in range(2):
        x = TF.relu(x.sin().cos().exp().relu() - 2).view(x.shape)
        torch._dynamo.graph_break()
    return x


def test_a_compiled_part_that_dynamo_gives_up_on(graphs):
    part = torch.compile(loop_with_a_break, backend=graphs.backend)
    model, x = accel.convert(Lambda(lambda m, x: part(x))), torch.randn(128, 64, requires_grad=True)
    with kernels_run(4), warnings.catch_warnings(action="error"):
        outputs = model(x), loop_with_a_break(x)
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in outputs))
    assert graphs == []


def between_layers(m, x):
    dropouts = TF.dropout, lambda x: TF.dropout(x, inplace=True)
    ops = Tensor.sin, Tensor.cos, Tensor.atan, TF.silu, lambda x: m.norm(x).relu(), *dropouts
    for layer, op in zip(m.layers, ops, strict=True):
        x = op(layer(x))
    return m.layers[0](x)


@pytest.mark.parametrize("budget", [None, 0])
def test_backward_inside_a_compiled_function(budget, graphs):
    plain = Lambda(between_layers, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(7)), norm=nn.BatchNorm1d(64))
    x, model = torch.randn(128, 64, dtype=torch.float64), accel.convert(copy.deepcopy(plain.double()), budget=budget)
    backward = torch.compile(lambda loss: loss.backward(), backend=graphs.backend)

    def gradients(subject):
        torch.manual_seed(0)
        loss = loss_of(subject(x))
        with warnings.catch_warnings(record=True, action="always") as caught:
            backward(loss)
        return [parameter.grad for parameter in subject.parameters()], {str(each.message) for each in caught}

    expected, torchs_warnings = gradients(plain)
    with kernels_run(4):
        found, our_warnings = gradients(model)
    assert_close(found, expected)
    assert graphs == [] and our_warnings <= torchs_warnings
