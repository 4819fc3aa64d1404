"""The report advises what it has measured, and following it gives what it promised."""

import copy
import re

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
from accel._report import allocator
from accel._report.blocks import repeated_blocks

from ..convert.odd_calls import Cube
from ..convert.sized_models import limited, with_gradients
from ..convert.support import Lambda
from ..support import peak_bytes, run_python, with_slow
from .support import labels, language_model, line_of, mlp, real_peak, report_of, rows, squares

pytestmark = pytest.mark.filterwarnings("error:accel", "error:defer_logits", "error:step_in_backward")


def text_of(report):
    return " ".join(str(report).split())


def followed(advice, model):
    names = {"accel": accel, "model": copy.deepcopy(model)}
    exec(advice.code, names)
    return names["model"]


def whole_step(model, x, needs=(), loss=squares, build=torch.optim.AdamW):
    """The peak of all tensors, in the third step."""
    if "fused optimizer" in needs:
        optimizer = accel.optim.FusedAdamW(model.parameters(), state_bits=8 if "state_bits=8" in needs else None)
    else:
        optimizer = build(model.parameters())

    def step():
        if "step_in_backward" in needs:
            result = loss(model(x))
            with optimizer.step_in_backward():
                result.backward()
        else:
            loss(model(x)).backward()
            optimizer.step()
            optimizer.zero_grad()

    step(), step()
    state = [each for entry in optimizer.state.values() for each in entry.values() if torch.is_tensor(each)]
    return peak_bytes(step, x.device) + sum(each.nbytes for each in (*model.parameters(), *state, x))


def assert_promised(advice, later_step):
    """The promise is for the largest step, which may be the first."""
    assert 0.98 * later_step <= advice.whole_step <= 1.02 * later_step + advice.first_peak - advice.peak


def with_functions():
    def block():
        return Lambda(lambda m, x: x + m.down(Cube.apply(m.up(x) / 8)), up=nn.Linear(32, 128), down=nn.Linear(128, 32))

    return nn.Sequential(*(block() for _ in range(6)))


MODELS = {
    "mlp": (mlp, squares, "model = accel.convert(model, budget=0)"),
    "functions": (with_functions, squares, "model = accel.convert(model, budget=0)"),
    "logits": (language_model, lambda output: output["loss"], "defer_logits=True)"),
}


@pytest.mark.parametrize("name", with_slow(MODELS, "functions"))
def test_it_ends_with_the_line_that_gives_the_lowest_peak(name):
    build, loss, ending = MODELS[name]
    model, x = build(), rows()
    report = accel.memory_report(model, x, loss=loss)
    assert str(report).endswith(f"    {report.lowest.code}") and report.lowest.code.endswith(ending)
    assert report._repr_html_().endswith(f"<pre>{report.lowest.code}</pre>") and report.fastest is None
    assert report.lowest.peak == pytest.approx(real_peak(followed(report.lowest, model), x, loss), rel=0.02)
    assert_promised(report.lowest, whole_step(followed(report.lowest, model), x, (), loss))
    assert report.lowest.peak < 0.6 * report.accel_peak


def test_the_advice_holds_with_cudas_choices_and_on_a_gpu(gpu):
    model, x = mlp().to(gpu), rows().to(gpu)
    report = accel.memory_report(model, x, loss=squares)
    assert report.lowest.peak == pytest.approx(real_peak(followed(report.lowest, model), x), rel=0.05)


def test_a_gpus_peaks_come_from_its_allocators_own_counters(monkeypatch):
    """Unlike the profiler's events, they are right under cudaMallocAsync too."""
    now, peak = {0: 100, 1: 10}, {0: 900, 1: 10}
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: now[gpu.index])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda gpu: peak[gpu.index])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda gpu: peak.update({gpu.index: now[gpu.index]}))
    meter = allocator._GpuMeter([torch.device("cuda", index) for index in now])
    now[0], peak[0], peak[1] = 150, 300, 15
    meter.mark()
    now[0] = 120
    meter.mark()
    assert meter.levels([]) == [(50, 205), (20, 20)]


@pytest.mark.slow
def test_the_profiler_writes_nothing_to_the_terminal():
    code = "import accel, torch; accel.memory_report(torch.nn.Linear(2, 2), torch.ones(2))"
    assert "profiler_start" not in run_python(code).stderr


def wide():
    """Its weights outweigh its activations."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(8))), torch.randn(64, 256)


@pytest.mark.parametrize("share", with_slow([0.45, 0.7, 1.1], 0.7, 1.1))
def test_the_fastest_line_fits_in_the_limit(share):
    model, x = mlp(), rows()
    limit = int(share * whole_step(copy.deepcopy(model), x))
    report = accel.memory_report(model, x, loss=squares, limit=f"{limit} B")
    assert str(report).endswith(report.fastest.code) and not report.fastest.needs
    found = whole_step(followed(report.fastest, model), x)
    assert_promised(report.fastest, found)
    assert report.fastest.whole_step <= limit
    assert bool(re.search(r'^budget="', str(report), re.MULTILINE)) == (share == 0.45)  # else it needs none


@pytest.mark.parametrize(
    ("limit", "needs"),
    [
        ("7.7MiB", ("step_in_backward",)),
        ("5.9MiB", ("state_bits=8",)),
        ("4.6MiB", ("step_in_backward", "state_bits=8")),
    ],
)
@pytest.mark.slow
def test_the_optimizers_options_are_advised_where_nothing_else_fits(limit, needs):
    model, x = wide()
    report = accel.memory_report(model, x, loss=squares, limit=limit)
    assert all(each in str(report).rpartition("fastest")[2] for each in ("FusedAdamW(", *needs))
    assert report.fastest.needs == (needs := ("fused optimizer", *needs))
    assert whole_step(followed(report.fastest, model), x, needs) == pytest.approx(report.fastest.whole_step, rel=0.05)


def test_it_says_when_nothing_fits_and_when_state_bits_is_what_helps():
    report = accel.memory_report(*wide(), limit="1MiB")
    assert report.fastest is None and "No line fits in 1MiB" in text_of(report)
    assert "state_bits=8, which gives up precision, would take 2.9 MiB off" in text_of(report)
    assert "step_in_backward would take" in text_of(report)
    assert not re.search("state_bits|step_in_backward", str(accel.memory_report(mlp(), torch.randn(2048, 32))))


@pytest.mark.parametrize(
    "build",
    [
        lambda weights: torch.optim.SGD(weights),
        lambda weights: torch.optim.SGD(weights, momentum=0.9),
        lambda weights: torch.optim.Adam(weights, amsgrad=True),
        lambda weights: torch.optim.Adagrad(weights),
        lambda weights: accel.optim.FusedAdamW(weights, master_weights=True),
        lambda weights: accel.optim.FusedAdamW(weights, master_weights=True, state_bits=8),
    ],
)
def test_an_optimizers_state_is_counted_before_its_first_step(build):
    model, x = nn.Linear(128, 128).bfloat16(), torch.ones(4, 128).bfloat16()
    optimizer = build(model.parameters())
    report = accel.memory_report(model, x, optimizer=optimizer, advise=False)
    model(x).sum().backward()
    optimizer.step()
    state = [each for entry in optimizer.state.values() for each in entry.values() if torch.is_tensor(each)]
    assert report.state_bytes == pytest.approx(sum(each.nbytes for each in state), rel=0.01)
    assert report.weight_bytes == report.gradient_bytes == 129 * 128 * 2
    assert f"of your {type(optimizer).__name__}" in text_of(report)


@pytest.mark.parametrize(
    "build",
    [
        torch.optim.AdamW,
        lambda weights: torch.optim.AdamW(weights, foreach=True),
        lambda weights: torch.optim.Adam(weights, weight_decay=0.1, foreach=True),
        lambda weights: torch.optim.SGD(weights, weight_decay=0.1, foreach=True),
        lambda weights: torch.optim.AdamW(weights, fused=True),
    ],
)
@pytest.mark.slow
def test_the_whole_step_has_the_temporaries_of_torchs_optimizers(build):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.randn(4, 256)
    report = accel.memory_report(model, x, loss=squares, optimizer=build(model.parameters()))
    assert report.lowest.whole_step == pytest.approx(whole_step(model, x, build=build), rel=0.06)


@pytest.mark.slow
def test_only_an_optimizer_that_takes_the_same_steps_is_advised():
    model, x = wide()
    adam, other = torch.optim.Adam(model.parameters()), torch.optim.RMSprop(model.parameters())
    assert "FusedAdam(..." in str(accel.memory_report(model, x, limit="7.7MiB", optimizer=adam))
    assert "your RMSprop has none" in text_of(accel.memory_report(model, x, optimizer=other, advise=False))
    model(x).sum().backward(), other.step()
    report = accel.memory_report(model, x, limit="5MiB", optimizer=other)
    assert report.fastest is None and "Fused" not in str(report) and "state_bits" not in str(report)


@pytest.mark.slow
def test_a_librarys_checkpointing_is_turned_off_for_a_budget_and_any_other_is_named():
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False) if getattr(m, "gradient_checkpointing", True) else block(x)
        return x

    model, x = Lambda(forward, blocks=mlp()), rows()
    report = accel.memory_report(model, x)
    assert "Turn it off, and ask again" in text_of(report) and "budget" not in report.lowest.code
    model.gradient_checkpointing = True
    report = accel.memory_report(model, x)
    assert line_of(report, "budget=0, no checkpointing") and model.gradient_checkpointing
    assert ("no checkpointing" in report.lowest.needs) == ("budget" in report.lowest.code)
    assert "\ncheckpointing" not in str(report)


@pytest.mark.slow
def test_a_budget_that_would_warn_of_checkpointing_is_not_advised():
    model = Lambda(lambda m, x: m.rest(checkpoint(m.first, x, use_reentrant=False)), first=mlp(1), rest=mlp())
    report = accel.memory_report(model, rows())
    assert line_of(report, "budget=0") and report.lowest.code == "model = accel.convert(model)"


@pytest.mark.slow
def test_the_floor_is_advised_as_a_size_where_that_spares_the_first_step():
    blocks = (Lambda(lambda m, x: x + m.rnn(x)[0], rnn=nn.LSTM(64, 64, batch_first=True)) for _ in range(12))
    model, x = nn.Sequential(*blocks), torch.randn(16, 32, 64)
    advice = accel.memory_report(model, x, loss=squares).lowest
    sized, zero = with_gradients(followed(advice, model)), limited(model, 0)
    first, at_zero = (peak_bytes(lambda each=each: squares(each(x)).backward()) for each in (sized, zero))
    assert 'budget="' in advice.code and first <= 1.02 * advice.first_peak < at_zero


@pytest.mark.slow
def test_only_the_size_that_fits_is_shown():
    """The first one does not, since the gradients pile up."""
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(12))), torch.randn(512, 128)
    limit = int(0.8 * whole_step(copy.deepcopy(model), x))
    report = accel.memory_report(
        model, x, loss=squares, limit=f"{limit} B", optimizer=torch.optim.AdamW(model.parameters())
    )
    sizes = re.findall(r'^budget=".* ([\d.]+) MiB +[\d.]+x$', str(report), re.MULTILINE)
    assert sizes and all(float(whole) <= limit / 2**20 + 0.05 for whole in sizes)


@pytest.mark.slow
def test_a_wide_layer_that_is_no_head_gets_no_trial_of_defer_logits():
    model = nn.Sequential(nn.Linear(32, 8192), nn.ReLU(), nn.Linear(8192, 4))
    assert "defer_logits" not in str(accel.memory_report(model, rows())).partition("tried")[2]


@pytest.mark.slow
def test_a_weight_that_gets_several_gradients_counts_once():
    def forward(m, x):
        for _ in range(3):
            x = checkpoint(m.fc, x, use_reentrant=True)
        return x

    model, x = Lambda(forward, fc=nn.Linear(512, 512)), torch.randn(4, 512, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())
    found = whole_step(copy.deepcopy(model), x, build=torch.optim.SGD)
    assert accel.memory_report(model, x, loss=squares, optimizer=optimizer).lowest.whole_step == pytest.approx(
        found, rel=0.05
    )


def test_the_scales_of_a_quantised_weight_and_the_state_behind_a_wrapper_count():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer

    model = nn.Linear(32, 32, bias=False)
    model.weight.scales = torch.ones(32)
    report = report_of(model, rows(), optimizer=Wrapper(torch.optim.SGD(model.parameters(), momentum=0.9)))
    assert (report.weight_bytes, report.state_bytes) == (33 * 32 * 4, 32 * 32 * 4)


@pytest.mark.slow
def test_checkpointing_is_tried_without_the_key_value_cache():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    model, x = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=3, **sizes)), torch.randint(64, (2, 64))
    reports = (accel.memory_report(model, x, {"use_cache": each}) for each in (True, False))
    with_cache, without = (float(line_of(report, "checkpointing").split()[1]) for report in reports)
    assert with_cache == pytest.approx(without, rel=0.05)


def test_a_large_output_is_named():
    assert "holding on to the output adds up to 2.0 MiB" in text_of(accel.memory_report(nn.Linear(32, 1024), rows()))


class Greedy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.repeat(50, 1, 1).mean(0)


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        (lambda m, x: x * x.detach().repeat(50, 1, 1).mean(), "set by repeat, in 3."),
        (lambda m, x: Greedy.apply(x), "set by the backward of Greedy, in 3."),
        (lambda m, x: x.expand(50, -1, -1)[0], "set by the backward of getitem, in 3."),
    ],
)
def test_the_floor_is_named_with_its_op_and_module(odd, named):
    model = mlp()
    model[3] = Lambda(odd)
    assert named in text_of(accel.memory_report(model, rows()))


def test_checkpointing_has_its_real_peak_in_the_table_and_the_plot():
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    pytest.importorskip("matplotlib").use("agg")
    model, x = mlp(), rows()
    report = accel.memory_report(model, x, loss=squares)
    points = {line.get_label(): line.get_ydata()[0] * 2**20 for line in report.plot().figure.axes[-1].lines}
    assert points["checkpointing"] == pytest.approx(real_peak(Lambda(forward, blocks=model), x), rel=0.01)
    assert (points["torch"], points["budget=0"]) == (report.torch_peak, report.lowest.peak)
    assert line_of(report, "checkpointing") and not any("forward" in vars(block) for block in model)
    assert "checkpointing" not in str(accel.memory_report(mlp(1), x))
    assert "checkpointing" not in str(accel.memory_report(mlp(2), x, compare=False))  # it may not fit


def test_blocks_are_found_inside_stages_but_not_split():
    def stage():
        return Lambda(None, blocks=nn.Sequential(*(mlp(3) for _ in range(2))))

    stages, deep = nn.ModuleList(stage() for _ in range(2)), nn.ModuleList(stage() for _ in range(5))
    assert repeated_blocks([stages]) == [block for each in stages for block in each.blocks]
    assert repeated_blocks([deep]) == list(deep)
    assert repeated_blocks([nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))]) == []


@pytest.mark.slow
def test_a_way_that_fails_is_named_and_not_advised():
    class Counting(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x):
            Counting.calls += 1
            return x * Counting.calls

        @staticmethod
        def backward(ctx, grad):
            return grad

    model = nn.Sequential(
        *(Lambda(lambda m, x: m.body(Counting.apply(x) / Counting.calls), body=mlp(1)) for _ in range(6))
    )
    report = accel.memory_report(model, rows().requires_grad_())
    assert "With budget=0, the step failed: RuntimeError" in text_of(report) and "budget" not in report.lowest.code


@pytest.mark.slow
def test_a_function_is_advised_by_its_name_and_a_model_that_gains_nothing_is_left_plain():
    model = language_model(loss_inside=False)

    def loss_of(x):
        return TF.cross_entropy(model(x), labels())

    assert accel.memory_report(loss_of, rows()).lowest.code.startswith("loss_of = accel.convert(loss_of, ")
    task = Lambda(lambda m, x: m.inner(x), inner=accel.convert(nn.Linear(32, 32)))
    for method in (task.forward, accel.convert(task.forward)):  # `revert` would leave the inner one converted
        assert accel.memory_report(method, rows()).lowest.code.startswith("self.forward = accel.convert(self.forward")
    assert accel.memory_report(nn.Linear(32, 32), rows()).lowest.code == "model = accel.revert(model)"


def test_without_advice_no_option_is_tried():
    model, calls = mlp(2), []
    model.register_forward_hook(lambda *_: calls.append(None))
    report = accel.memory_report(model, rows(), advise=False)
    assert report.lowest is None and len(calls) == 4 and "floor" not in str(report)
