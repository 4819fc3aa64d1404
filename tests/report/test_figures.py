"""The report's figures are those of a real step."""

import copy
import dataclasses
import itertools
import types

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel._report.op_profile import profile_ops
from accel._report.workload import RunConfig, Workload

from ..convert.support import Lambda, image_model, images, residual
from ..support import peak_bytes, saved_bytes
from .support import CLASSES, labels, language_model, line_of, mlp, real_peak, report_of, rows, squares


def figures(report):
    return report.torch_bytes, report.accel_bytes, report.torch_peak, report.accel_peak


@pytest.mark.parametrize("converted", [False, True])
def test_held_bytes_are_what_autograd_keeps(converted):
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(128, 64)
    report = report_of(accel.convert(model) if converted else model, (x,))
    existing = x.nbytes + model[2].weight.nbytes
    assert report.torch_bytes == saved_bytes(lambda: model(x)) - existing == 2 * 128 * 256 * 4
    assert report.accel_bytes == 128 * 256 * 4


def test_both_passes_pay_for_the_casts_of_weights_under_autocast():
    with torch.autocast("cpu"):
        report = report_of(nn.Linear(256, 256), (torch.randn(4, 256, requires_grad=True),))
    assert report.accel_bytes == report.torch_bytes == (256 + 1 + 4) * 256 * 2  # weight, bias, input
    assert line_of(report, "casts")


@settings(max_examples=6)
@given(st.integers(2, 6), st.sampled_from([None, 0.4, 0.0, "1MiB"]))
@pytest.mark.filterwarnings("ignore:accel .*not meet")
def test_the_peaks_are_those_of_real_steps_with_the_models_own_options(blocks, budget):
    plain, x = mlp(blocks), rows()
    model = accel.convert(copy.deepcopy(plain), budget=budget)
    report = report_of(model, x, loss=squares)
    assert report.torch_peak == pytest.approx(real_peak(plain, x), rel=0.001)
    assert report.accel_peak == pytest.approx(real_peak(model, x), rel=0.001)
    assert report.accel_peak < 0.9 * report.torch_peak


def test_with_cudas_choices_and_on_a_gpu(gpu):
    model, x = accel.convert(image_model(residual).to(gpu), budget=0.3), images(device=gpu)
    assert (result := accel.verify(model, x)), result
    report = report_of(model, x, loss=squares)
    assert report.accel_peak == pytest.approx(real_peak(model, x), rel=0.01)
    assert report.accel_bytes < 0.5 * report.torch_bytes


def test_the_peak_has_what_ops_allocate_inside():
    model, x = image_model(residual), images()
    report = report_of(model, x, loss=squares)
    assert report.accel_peak == pytest.approx(real_peak(accel.convert(model), x), rel=0.01)


def test_a_first_step_that_overshoots_is_named():
    layers = (layer for _ in range(200) for layer in (nn.Linear(32, 32), nn.Tanh()))
    model, x = accel.convert(nn.Sequential(*layers), budget=0), rows()
    report = report_of(model, x, loss=squares)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    first = peak_bytes(lambda: squares(model(x)).backward())
    assert first > 1.05 * report.accel_peak
    assert f"first step peaks at {first / 2**20:.1f} MiB" in str(report)


@pytest.mark.parametrize("loss_inside", [True, False])
def test_deferred_logits(loss_inside):
    model, x = accel.convert(language_model(loss_inside), defer_logits=True), rows()
    loss = (lambda output: output["loss"]) if loss_inside else (lambda logits: TF.cross_entropy(logits, labels()))
    report = report_of(model, x, loss=None if loss_inside else loss)
    assert report.accel_bytes < 0.1 * 512 * CLASSES * 4 < 0.1 * report.torch_bytes
    assert report.accel_peak == pytest.approx(real_peak(model, x, loss), rel=0.001)
    assert "meta" not in str(report)


def test_logits_that_two_nodes_keep_count_once():
    model = Lambda(lambda m, x: TF.cross_entropy(z := m.head(x), labels()) + z.sin().sum(), head=nn.Linear(32, 2048))
    assert report_of(model, rows()).accel_bytes < 1.01 * 512 * 2048 * 4


@dataclasses.dataclass(slots=True)
class Record:
    value: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [lambda y: [{"y": y, "index": y.argmax(-1)}], Record, lambda y: types.SimpleNamespace(y=y, loss=None)],
    ids=["nested", "dataclass", "object"],
)
def test_the_default_loss_finds_the_outputs_and_keeps_nothing(wrap):
    model, x = mlp(), rows()
    assert figures(report_of(lambda x: wrap(model(x)), x)) == figures(report_of(model, x))


@pytest.mark.slow
def test_packed_and_jagged_sequences():
    parts = [torch.randn(length, 32) for length in (300, 212)]
    assert accel.memory_report(nn.GRU(32, 8), nn.utils.rnn.pack_sequence(parts)).torch_peak
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    jagged = accel.memory_report(model, torch.nested.nested_tensor(parts, layout=torch.jagged))
    assert jagged.torch_peak > jagged.torch_bytes >= accel.memory_report(model, torch.cat(parts)).torch_bytes


def test_a_peak_that_an_older_graph_raises_is_flagged():
    model, code = mlp(1), mlp(1)(rows())
    assert "a graph from before" in str(accel.memory_report(lambda: model(code)))
    assert "a graph from before" not in str(accel.memory_report(model, code))


def test_without_gradients_there_is_no_peak():
    report = accel.memory_report(mlp().requires_grad_(False), rows())
    assert figures(report) == (0, 0, None, None) and "Nothing needs a gradient" in str(report)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_turns_gradients_on(context):
    model, x = mlp(2), rows()
    with context():
        report = accel.memory_report(model, x)
    assert figures(report) == figures(accel.memory_report(model, x))


def test_a_backward_that_raises_leaves_the_held_bytes():
    model = mlp(2)
    model[0].register_full_backward_hook(lambda *_: {}["mine"])
    with pytest.warns(UserWarning, match="no peak.*KeyError: 'mine'"):
        report = accel.memory_report(model, rows().requires_grad_())
    assert report.torch_peak is report.accel_peak is None and 0 < report.accel_bytes < report.torch_bytes


@pytest.mark.parametrize("compare", [True, False])
@pytest.mark.parametrize("options", [None, {"budget": 0.2}], ids=str)
@pytest.mark.parametrize("wrap", ["function", "method", "module"])
def test_what_calls_a_model_has_its_figures_and_its_options(wrap, options, compare):
    model, x = mlp() if options is None else accel.convert(mlp(), **options), rows()
    outer = Lambda(lambda m, x: m.inner(x), inner=model)
    caller = {"function": lambda x: model(x), "method": outer.forward, "module": outer}[wrap]
    found, expected = (report_of(each, x, compare=compare) for each in (caller, model))
    assert figures(found) == figures(expected)


def test_a_function_of_tensors():
    weight = torch.randn(32, 32, requires_grad=True)
    report = report_of(lambda x, scale: TF.gelu(x @ weight * scale) @ weight, rows(), {"scale": 2})
    assert (report.torch_bytes, report.accel_bytes) == (2 * 512 * 32 * 4, 512 * 32 * 4)


def test_without_comparing_no_step_needs_more_than_accel_does():
    model, x, reports = accel.convert(mlp(12), budget=0.1), rows(), []
    peak = peak_bytes(lambda: reports.append(accel.memory_report(model, x, compare=False)))
    assert peak < 1.3 * real_peak(model, x) < 0.4 * real_peak(accel.revert(model), x)
    assert reports[0].torch_bytes is reports[0].torch_peak is None and "torch " not in str(reports[0]).splitlines()[0]


def test_nor_does_the_step_that_finds_what_a_function_calls():
    models, x = {"hidden": mlp(12)}, rows()
    peak = peak_bytes(lambda: accel.memory_report(lambda x: models["hidden"](x), x, compare=False))
    assert peak < 0.7 * real_peak(models["hidden"], x)


def test_the_buffers_of_a_module_that_turns_up_later_do_not_count():
    models, x = {"hidden": mlp(1)}, rows()
    models["hidden"].register_buffer("table", torch.zeros(1 << 16))
    report = report_of(lambda x: models["hidden"](x), x)
    assert figures(report) == figures(report_of(models["hidden"], x))


def test_what_a_compiler_allocates_does_not_count():
    torch.compiler.reset()
    model = torch.compile(mlp(1), backend=lambda graph, _: (torch.zeros(1 << 22), graph)[1])
    report = report_of(model, rows())
    assert max(report.torch_peak, report.accel_peak) < 1 << 22


@pytest.mark.slow
def test_under_a_profiler_the_peaks_are_estimates():
    model, x = mlp(), rows()
    with torch.profiler.profile():
        report = accel.memory_report(model, x)
    assert figures(report) == pytest.approx(figures(accel.memory_report(model, x)), rel=0.1)
    assert "while a profiler runs" in " ".join(str(report).split())


def test_each_budget_has_a_row_that_is_true():
    plain, x = mlp(), rows()
    report = report_of(plain, x, loss=squares, budgets=[None, 0.3, "1.5 MiB"])

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            squares(model(x)).backward()
        return counter.get_total_flops()

    for row in report.budgets:
        model = accel.convert(copy.deepcopy(plain), budget=row.budget)
        assert row.peak == pytest.approx(real_peak(model, x), rel=0.001)
        assert row.held == report_of(model, x, loss=squares, compare=False).accel_bytes
        assert row.extra_flops == pytest.approx(flops(model) / flops(plain) - 1)
        assert f"{row.extra_flops:.0%}" in line_of(report, str(row.budget))
    assert [row.extra_flops > 0 for row in report.budgets] == [False, True, True]
    assert report.budgets[0].peak == report.accel_peak


def test_a_budgets_row_keeps_the_logits_deferred_and_does_not_warn(recwarn):
    report = report_of(accel.convert(language_model(), defer_logits=True), rows(), budgets="1KB")
    assert report.budgets[0].held < report.accel_bytes < 0.1 * report.torch_bytes and not recwarn


def test_running_out_of_memory():
    def forward(m, x):
        y = m.body(x)
        if next(answers):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return y

    model, answers = Lambda(forward, body=mlp(2)), itertools.chain([True, False, False, True], itertools.repeat(False))
    with pytest.raises(torch.OutOfMemoryError, match="compare=False"):
        report_of(model, rows())
    report = report_of(model, rows(), budgets=[0.5], compare=False)
    assert report.budgets == [(0.5, None, None, None)] and "out of memory" in line_of(report, "0.5")


@pytest.mark.parametrize(
    ("layer", "shape", "multiplications"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), (5, 4, 7, 7), 3 * 5 * 49 * 6 * 2 * 9),
        (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), (5, 4, 7), 3 * 5 * 7 * 4 * 6 * 3),
        (lambda: lambda x: TF.scaled_dot_product_attention(x, x, x), (2, 3, 16, 8), (2 + 5) * 6 * 16 * 16 * 8),
    ],
    ids=["grouped", "transposed", "attention"],
)
def test_flops(layer, shape, multiplications):
    workload = Workload(layer(), torch.randn(shape, requires_grad=True), None, None)
    assert profile_ops(workload, RunConfig(is_plain=True)).flops == 2 * multiplications


@pytest.mark.parametrize("compiled", ["model", "half", "function"])
def test_compiled_code_has_its_real_figures(compiled):
    torch.compiler.reset()
    body, x = mlp(2), rows()
    if compiled == "half":
        body[0].compile(backend="aot_eager")
    inner = torch.compile(lambda x: body(x), backend="aot_eager") if compiled == "function" else body
    model = accel.convert(Lambda(lambda m, x: inner(x), body=body))
    model = torch.compile(model, backend="aot_eager") if compiled == "model" else model
    report = accel.memory_report(model, x, loss=squares)
    assert report.accel_peak == pytest.approx(real_peak(model, x), rel=0.001)
    assert (report.accel_bytes < report.torch_bytes) == (compiled == "half")
    assert str(report).startswith("The model is compiled") and "by op" not in str(report)
    assert report.lowest is None


def test_the_meta_device_has_torchs_figures_and_no_saving():
    with torch.device("meta"):
        report = accel.memory_report(mlp(), rows())
    real = report_of(mlp(), rows())
    assert report.accel_bytes == report.torch_bytes == pytest.approx(real.torch_bytes, rel=0.01)
    assert report.torch_peak == pytest.approx(real.torch_peak, rel=0.1)
    assert str(report).startswith("The model is on the meta device") and "a budget" not in str(report)
    assert report.lowest is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_model(reentrant):
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    model, x = Lambda(forward, blocks=mlp()), rows().requires_grad_()
    report = accel.memory_report(model, x, loss=squares)
    assert report.torch_peak == pytest.approx(real_peak(model, x), rel=0.001)
    assert "convert is off in blocks.0 and 5 more" in str(report)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": 3}, TypeError, "model.*3"),
        ({"model": nn.ReLU}, TypeError, "model.*ReLU"),
        ({"kwargs": [1]}, TypeError, r"kwargs.*\[1\]"),
        ({"loss": "mse"}, TypeError, "loss.*mse"),
        ({"loss": lambda y: y}, ValueError, r"loss.*\(512, 32\)"),
        ({"loss": lambda y: 1.5}, ValueError, "loss.*1.5"),
        ({"budgets": [0.5, 2]}, ValueError, "budget.*not 2"),
        ({"limit": 24}, TypeError, "limit.*24"),
        ({"limit": "24G"}, ValueError, "limit must be a size.*24G.*GiB"),
        ({"limit": "1GiB", "advise": False}, ValueError, "limit.*advise=False"),
        ({"optimizer": "adam"}, TypeError, "optimizer.*adam"),
        ({"depth": 1.5}, TypeError, "depth.*1.5"),
        ({"depth": -1}, ValueError, "depth.*-1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        accel.memory_report(**{"model": mlp(1), "args": rows()} | arguments)
