"""Less Python runs for each call and each module, and nothing else shows it."""

import collections
import copy
import pickle
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert.hooks import IdleHooks

from ..support import kernels_run, needs_torchscript
from .support import Lambda, assert_follows


def python_calls(run):
    calls = collections.Counter()
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code.co_name] * (event == "call")))
    try:
        run()
    finally:
        sys.setprofile(None)
    return calls


def rows():
    return torch.randn(128, 64, requires_grad=True)


def trained():
    """Converted, and after its first pass."""
    model = accel.convert(nn.Sequential(nn.Linear(64, 64), nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Linear(64, 64)))
    model(rows())
    assert type(model[1]._forward_pre_hooks) is IdleHooks
    return model


def test_torchs_compiled_ops_reach_the_recorder_with_no_python_between():
    model, x = accel.convert(Lambda(lambda m, x: x.relu().sin().view(-1) * x.shape[0])), rows()
    model(x)
    with kernels_run():
        assert python_calls(lambda: model(x))["__torch_function__"] == 0


def test_only_the_outermost_modules_hooks_run():
    model, x = trained(), rows()
    assert python_calls(lambda: model(x))["forward_hook"] == 2  # before its forward, and after


def test_no_inner_hook_runs_without_gradients():
    model, x = trained(), rows()
    with torch.no_grad():
        assert python_calls(lambda: model(x))["forward_hook"] == 2


@pytest.mark.parametrize("at_first", [True, False])
def test_a_part_still_defers_logits_without_gradients(at_first):
    model = accel.convert(nn.Sequential(nn.Sequential(nn.Linear(16, 8192))), defer_logits=at_first)
    model(x := torch.randn(512, 16))
    if not at_first:
        with model[0].register_forward_pre_hook(lambda *_: None):
            accel.convert(model, defer_logits=True)
    with torch.no_grad():
        assert type(model[0]._forward_pre_hooks) is IdleHooks and type(model[0](x)) is not torch.Tensor


def test_a_part_is_still_converted_when_it_is_called_alone():
    model = trained()
    with kernels_run():
        model[1](rows())


def test_a_part_is_converted_on_another_thread_meanwhile():
    def forward(m, x):
        (thread := threading.Thread(target=lambda: nodes.append(type(m.part(x).grad_fn).__name__))).start()
        thread.join()
        return m.part(x)

    model, nodes = accel.convert(Lambda(forward, part=nn.ReLU())), []
    for _ in range(2):
        model(rows())
    assert nodes == ["MaskedOpBackward"] * 2


@pytest.mark.parametrize("passes_before", [0, 1])
def test_other_hooks_run_until_they_are_removed(passes_before):
    model, seen = accel.convert(nn.Sequential(nn.ReLU(), nn.Tanh())), []
    for _ in range(passes_before):
        model(rows())
    with model[0].register_forward_pre_hook(lambda *_: seen.append(1)):
        model(rows()), model(rows())
    model(rows())
    assert seen == [1, 1]


def test_a_hook_outlives_revert_and_runs_inside_another_converted_model():
    model, seen = trained(), []
    model[1].register_forward_pre_hook(lambda *_: seen.append(1))
    accel.revert(model)
    with kernels_run():
        accel.convert(Lambda(lambda m, x: model(x)))(rows())
    assert seen == [1]


def test_revert_leaves_torchs_own_dicts():
    assert {type(module._forward_pre_hooks) for module in accel.revert(trained()).modules()} == {
        collections.OrderedDict
    }


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_names_no_further_class_and_stays_converted(duplicate):
    model = trained()
    assert b"IdleHooks" not in pickle.dumps(model)
    with kernels_run():
        duplicate(model)[1](rows())


def test_a_copy_that_is_taken_during_forward_stays_converted():
    model, copies = trained(), []
    model[2].register_forward_hook(lambda *_: copies.append(copy.deepcopy(model[1])))
    model(rows())
    with kernels_run():
        copies[0](rows())


@pytest.mark.parametrize("part", ["whole", "inner"])
def test_it_compiles_whole_after_an_eager_pass(part):
    model, x = trained(), rows()
    expected = model(x)
    torch.compiler.reset()
    (model if part == "whole" else model[1]).compile(backend="eager", fullgraph=True)
    assert_close(model(x), expected)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_tracing_leaves_no_trace_in_later_passes():
    def forward(m, x):
        return m.last(m.first(x + 1).tanh() + 1)

    model, x = Lambda(forward, first=nn.Linear(64, 67), last=nn.Linear(67, 3)), torch.randn(131, 64, requires_grad=True)
    with warnings.catch_warnings(action="error", category=torch.jit.TracerWarning):
        traced = torch.jit.trace(accel.convert(copy.deepcopy(model)), x, check_trace=False)
    assert "aten::size" not in str(traced.inlined_graph)
    assert_follows(model, x.detach())


def test_a_transformer_layer_compiles_whole_for_inference_after_training():
    model = accel.convert(nn.Sequential(nn.Linear(64, 64), nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)))
    model(x := torch.randn(4, 32, 64))
    assert type(model[1].self_attn._forward_pre_hooks) is IdleHooks
    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(model.eval(), backend="eager", fullgraph=True)(x), model(x))
