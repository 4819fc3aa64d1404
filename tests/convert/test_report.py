import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel

from ..support import kernels_run, saved_bytes
from .support import Lambda, image_model, images, loss_of, residual, train_step


@pytest.mark.parametrize("converted", [False, True])
def test_the_figures_are_what_autograd_keeps(converted):
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(128, 64)
    report = accel.memory_report(accel.convert(model) if converted else model, (x,))
    existing = x.nbytes + model[2].weight.nbytes
    assert report.torch_bytes == saved_bytes(lambda: model(x)) - existing == 2 * 128 * 256 * 4
    assert report.accel_bytes == 128 * 256 * 4


def test_both_passes_pay_for_the_casts_of_weights_under_autocast():
    with torch.autocast("cpu"):
        report = accel.memory_report(nn.Linear(256, 256), (torch.randn(4, 256, requires_grad=True),))
    assert report.accel_bytes == report.torch_bytes == (256 + 1 + 4) * 256 * 2  # weight, bias, input


def test_it_leaves_everything_as_it_was():
    model, x = image_model(lambda m, x: residual(m, x.mul_(2))), images()
    pending = loss_of(model(x.clone()))
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    accel.memory_report(model, x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    pending.backward()
    with kernels_run(0, 0):
        train_step(model, x)


def test_text_html_and_plot_name_modules_and_reasons():
    model = Lambda(
        lambda m, x: checkpoint(m.late, m.early(x), use_reentrant=False), early=image_model(residual), late=nn.GELU()
    )
    report = accel.memory_report(model, (images(),))
    for form in (str(report), report._repr_html_()):
        assert "early.conv" in form and "needed by batch_norm" in form
        assert "late: saved-tensor hooks are active" in form
    pytest.importorskip("matplotlib").use("agg")
    bars = report.plot().patches
    assert sum(bar.get_width() for bar in bars) * 2**20 == pytest.approx(report.torch_bytes + report.accel_bytes)


def test_it_undoes_what_forward_does_to_parameters_buffers_and_other_generators():
    def forward(m, x):
        m.filled = x * (random.random() + np.random.rand())
        m.register_buffer("new", x.clone())
        m.linear.bias.data = m.linear.bias + 1
        return m.scripted(m.linear(m.embedding(x.long())))

    layers = {"embedding": nn.Embedding(3, 9, max_norm=0.1), "linear": nn.Linear(9, 9)}
    model = Lambda(forward, scripted=torch.jit.script(nn.BatchNorm1d(9)), **layers)
    model.register_buffer("filled", None)
    before, states = copy.deepcopy(model.state_dict()), (random.getstate(), np.random.get_state()[1:3])
    accel.memory_report(model, torch.arange(3.0))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states)


def test_lazy_modules_are_refused_untouched():
    model = nn.LazyBatchNorm1d()
    with pytest.raises(ValueError, match="run one forward pass first"):
        accel.memory_report(model, torch.ones(3, 3))
    assert model.has_uninitialized_params()
