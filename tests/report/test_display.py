"""The report's tables, advice and plot."""

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel

from ..convert.support import Lambda, image_model, images, residual
from .support import labels, language_model, line_of, mlp, report_of, rows


def test_text_and_html_name_modules_and_reasons():
    model = Lambda(
        lambda m, x: checkpoint(m.late, m.early(x), use_reentrant=False), early=image_model(residual), late=nn.GELU()
    )
    report = report_of(model, (images(),))
    for form in (str(report), report._repr_html_()):
        assert "early.conv" in form and "needed by batch_norm" in form
        assert "late: saved-tensor hooks are active" in form


def test_html_is_escaped():
    model = nn.Sequential()
    model.add_module("<b>", mlp(1))
    assert "<b>" not in (html := report_of(model, rows())._repr_html_()) and "&lt;b&gt;" in html


@pytest.mark.parametrize("compare", [True, False])
def test_the_plot_has_the_reports_figures(compare):
    pytest.importorskip("matplotlib").use("agg")
    report = report_of(mlp(), rows(), budgets=[0.4, 0.2], compare=compare)
    axes = report.plot()
    modules, ops, budgets = axes.figure.axes
    for panel in (axes, ops):
        assert sum(bar.get_width() for bar in panel.patches) * 2**20 == (report.torch_bytes or 0) + report.accel_bytes
    peaks = {line.get_label(): line.get_ydata()[0] * 2**20 for line in budgets.lines}
    assert [peaks[f"budget={row.budget}"] for row in report.budgets] == [row.peak for row in report.budgets]
    assert modules is axes and [text.get_text() for text in budgets.texts] == sorted(peaks, key=peaks.get)


def test_the_plot_of_a_model_that_holds_nothing():
    pytest.importorskip("matplotlib").use("agg")
    assert [bar.get_width() for bar in report_of(nn.Identity(), rows()).plot().patches] == [0, 0]


def modules_in(report):
    return [line.split()[0] for line in str(report).partition("held, by module")[2].splitlines()[1:]]


@pytest.mark.parametrize("layers", [30, 50])
def test_each_layer_of_a_deep_model_has_a_row(layers):
    model = Lambda(lambda m, x: m.model(x), model=Lambda(lambda m, x: m.layers(x), layers=mlp(layers)))
    assert modules_in(report_of(model, rows()[:128])) == [f"model.layers.{each}" for each in range(layers)]


@pytest.mark.parametrize(
    ("depth", "expected"), [(0, ["(model)"]), (1, ["0", "1"]), (9, ["0.norm", "0.up", "0", "1.norm", "1.up", "1"])]
)
def test_depth(depth, expected):
    assert modules_in(report_of(mlp(2), rows(), depth=depth)) == expected


def test_a_helper_that_layers_share_is_counted_with_each():
    helper = nn.GELU()
    model = nn.Sequential(*(Lambda(lambda m, x: m.fc(helper(x)), fc=nn.Linear(32, 32)) for _ in range(2)))
    report = report_of(model, rows(), depth=1)
    assert line_of(report, "0").split()[1:3] == ["128.0", "KiB"] and line_of(report, "1").split()[1:3] == [
        "64.0",
        "KiB",
    ]


def held_by(report, op):
    return report._ops.get(op, (0, 0))[1]


@pytest.mark.parametrize(
    ("build", "op", "remedy", "options"),
    [
        (mlp, "linear", "a budget", {"budget": 0}),
        (lambda: accel.convert(mlp(), budget=0.5), "linear", "a tighter budget, down to the floor", {"budget": 0}),
        (language_model, "logits", "defer_logits=True", {"defer_logits": True}),
        (lambda: nn.Sequential(accel.convert(mlp(1)), mlp()), "gelu", "converting the outermost module", {}),
    ],
)
def test_a_remedy_removes_what_it_is_advised_for(build, op, remedy, options):
    model = build()
    report = report_of(model, rows())
    assert line_of(report, op).endswith(f"  {remedy}")
    assert held_by(report_of(accel.convert(model, **options), rows()), op) < 0.3 * held_by(report, op)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    ("middle", "op", "cause"),
    [
        (lambda h: (h.data.clamp_(-1, 1), h.sin())[1], "linear", "change it unseen"),
        (torch.relu, "relu", "packed bits"),
    ],
)
def test_no_remedy_is_advised_where_none_helps(middle, op, cause):
    model = Lambda(lambda m, x: middle(m.fc(x)), fc=nn.Linear(32, 256))
    report, limited = report_of(model, rows()), report_of(accel.convert(model, budget=0), rows())
    assert cause in line_of(report, op) and line_of(limited, op).endswith("  nothing")
    assert held_by(limited, op) >= held_by(report, op) > 0


@pytest.mark.parametrize(("middle", "op"), [(Opaque.apply, "linear"), (lambda h: h.sort().values, "sort")])
def test_a_budget_is_advised_for_calls_that_only_it_replays(middle, op):
    model = nn.Sequential(*(Lambda(lambda m, x: middle(m.fc(x))[:, :32] * 1, fc=nn.Linear(32, 256)) for _ in range(6)))
    report = report_of(model, rows())
    assert line_of(report, op).endswith("  a budget")
    assert held_by(report_of(accel.convert(model, budget=0), rows()), op) < 0.5 * held_by(report, op)


def test_logits_are_told_with_a_loss_outside_and_without_one():
    model = language_model(loss_inside=False)
    assert "looks like logits" in str(report_of(model, rows()))
    report = report_of(model, rows(), loss=lambda logits: TF.cross_entropy(logits, labels()))
    assert line_of(report, "logits").endswith("defer_logits=True") and "looks like logits" not in str(report)


def test_weights_are_named_and_a_gradient_that_makes_the_peak():
    model = nn.Sequential(nn.Linear(32, 1024, bias=False).requires_grad_(False), nn.Linear(1024, 1024, bias=False))
    text = " ".join(str(report_of(model, rows()[:8])).split())
    assert "weights (4.1 MiB), their gradients (4.0 MiB)" in text and "that of 1.weight, 4.0 MiB" in text
    assert "The largest is" not in " ".join(str(report_of(mlp(), rows())).split())
