import copy
import itertools

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert import scope
from accel._core import replay
from accel._report.differences import outcome_of
from accel._report.workload import RunConfig, Workload

from ..convert.support import Lambda, image_model, images, loss_of, residual
from ..support import kernels_run
from .support import labels, language_model, line_of, mlp, rows, squares

PRECISIONS = ["float64", "float32", "bfloat16", "float16", "autocast"]


def verified(model, x, precision="float32", **options):
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        return accel.verify(model.to(dtype), x.to(dtype), **options)


def prose(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_healthy_model_passes(precision, either_way):
    with kernels_run():
        result = verified(image_model(residual), images(), precision)
    assert result.ok is bool(result) is True, result
    assert str(result).startswith("OK: 10 gradients") and "saved nothing" not in str(result)


@settings(max_examples=10)
@given(st.integers(0, 2**31), st.sampled_from([None, 0.2]))
def test_relus_that_rounding_switches_raise_no_alarm(seed, budget):
    """accel's batch norm rounds in its own way, and a bias puts the kinks right where many results lie."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1))
    x = torch.randint(5, (4, 4, 64, 64)).float() + 1e-6 * torch.randn(4, 4, 64, 64)
    model[0].bias.data = (x.mean((0, 2, 3)) - 3) / (x.var((0, 2, 3), correction=0) + 1e-5).sqrt()
    assert (result := accel.verify(accel.convert(model, budget=budget), x)), result


@pytest.mark.parametrize("loss_inside", [True, False])
@pytest.mark.parametrize("precision", ["float32", pytest.param("autocast", marks=pytest.mark.slow)])
def test_a_language_model_with_all_options(loss_inside, precision):
    model = accel.convert(language_model(loss_inside), budget=0.1, defer_logits=True)
    loss = None if loss_inside else lambda logits: TF.cross_entropy(logits, labels())
    assert (result := verified(model, rows(), precision, loss=loss)), result
    assert float(line_of(result, "peak").split()[-1]) < 0.4 and float(line_of(result, "step time").split()[2]) > 0


def with_a_wrong_rebuild(monkeypatch, factor):
    """Stands for a fault of accel's in an activation that it recomputes in backward."""
    monkeypatch.setattr(replay, "call_again", lambda op, args, kwargs: op.func(*args, **kwargs) * factor)
    return Lambda(lambda m, x: m.down(TF.gelu(m.up(x))), up=nn.Linear(32, 128), down=nn.Linear(128, 32))


@pytest.mark.parametrize("precision", PRECISIONS[:-1])
def test_a_wrong_gradient_fails(monkeypatch, precision):
    result = verified(accel.convert(with_a_wrong_rebuild(monkeypatch, 0.5)), rows(), precision)
    assert result.ok is bool(result) is False
    assert str(result).startswith("NOT OK: 1 of 5") and "without convert" in str(result)
    name, error, _, verdict = str(result).partition("the worst")[2].splitlines()[1].split()
    assert (name, float(error), verdict) == ("down.weight", 0.5, "WRONG")
    assert "down.weight" in result._repr_html_()


def test_a_small_fault_is_found_in_a_model_that_is_converted_for_the_check(monkeypatch):
    assert not accel.verify(with_a_wrong_rebuild(monkeypatch, 1.001), rows())
    assert accel.verify(with_a_wrong_rebuild(monkeypatch, 1.0), rows())


class Faulty(torch.autograd.Function):
    """Stands for a fault of accel's: it changes the gradient only where `convert` is at work."""

    @staticmethod
    def forward(ctx, x, change):
        own = scope.current.scope
        ctx.change = change if own.mode is not None else None
        ctx.is_planned = any(each.budget and each.budget.paths for each in own.observer.config.histories.values())
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad if ctx.change is None else ctx.change(grad, ctx.is_planned)), None


def raising(*_):
    raise RuntimeError("a complaint")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda grad, _: grad * torch.nan, "inf"),
        (lambda grad, _: None, "inf"),
        (lambda grad, is_planned: grad * (1 + is_planned), "1.0e+00"),
        (lambda grad, is_planned: grad * (2 - is_planned), "1.0e+00"),
        (raising, "raised with accel, and not in plain torch. RuntimeError: a complaint"),
    ],
    ids=["nan", "missing", "second_step", "first_step", "error"],
)
def test_a_fault_in_the_gradient_of_an_input_alone_fails(change, text):
    model = accel.convert(Lambda(lambda m, x: m.body(Faulty.apply(x, change)), body=mlp(1)), budget=0.5)
    result = accel.verify(model, rows().requires_grad_())
    assert not result and text in (str(result) if change is raising else line_of(result, "input 0"))


def test_another_output_fails():
    model = Lambda(lambda m, x: m.body(x) + (scope.current.scope.mode is None), body=mlp(1))
    assert line_of(accel.verify(model, rows()), "(output 0)").endswith("WRONG")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_that_runs_twice_and_routes_by_its_values(reentrant):
    def routed(x):
        scores = layer(x)
        return scores + scores[scores[:, 0] > 0].square().mean()

    layer = mlp(1)
    model = Lambda(
        lambda m, x: checkpoint(routed, checkpoint(routed, x, use_reentrant=reentrant), use_reentrant=reentrant),
        layer=layer,
    )
    assert (result := verified(model, rows().requires_grad_(), "bfloat16")), result


def test_the_reference_is_plain_torchs_whole_gradient_under_reentrant_checkpoints(gpu):
    def twice(m, x):
        return checkpoint(m.layer, checkpoint(m.layer, x, use_reentrant=True), use_reentrant=True)

    model, x = Lambda(twice, layer=mlp(1)).to(gpu), rows().to(gpu).requires_grad_()
    workload = Workload(accel.convert(copy.deepcopy(model)), x, None, squares)
    with kernels_run(0, 0):
        found = outcome_of(workload, RunConfig(is_plain=True))
    squares(model(x)).backward()
    torch.testing.assert_close(found["layer.0.up.weight"], model.layer[0].up.weight.grad.cpu())


def test_backward_runs_outside_autocast_as_in_training():
    model, seen = mlp(1), set()
    model[0].up.weight.register_hook(lambda _: seen.add(torch.is_autocast_enabled("cpu")))
    assert verified(model, rows(), "autocast") and seen == {False}


def test_a_product_that_makes_indices_stays_exact():
    model = Lambda(lambda m, x: m.body(m.table((x @ torch.arange(9.0)).long())), table=nn.Embedding(9, 32), body=mlp(1))
    result = accel.verify(model, TF.one_hot(torch.randint(9, (512,))).float())
    assert result and "could hide" not in prose(result)


def test_sparse_gradients_masked_outputs_and_saturated_probabilities():
    def forward(m, tokens):
        hidden = m.body(m.embedding(tokens))
        probabilities = torch.sigmoid(100 * hidden) * 1.0
        return TF.binary_cross_entropy(probabilities, torch.ones_like(hidden)), hidden.masked_fill(
            hidden < 0, -torch.inf
        )

    model = Lambda(forward, embedding=nn.Embedding(9, 32, sparse=True), body=mlp(1))
    assert (result := accel.verify(model, torch.randint(9, (512,)))), result


def test_a_compiled_model():
    torch.compiler.reset()
    result = accel.verify(torch.compile(accel.convert(mlp(1)), backend="aot_eager"), rows())
    assert result and "is compiled" in str(result)


def test_it_says_where_a_pass_shows_little():
    model = mlp(2)
    assert not any(words in prose(accel.verify(model, rows())) for words in ("saved nothing", "are zero", "could hide"))
    assert "saved nothing" in prose(accel.verify(model, rows()[:2]))
    nn.init.zeros_(model[0].down.weight)
    assert "4 gradients are zero" in prose(accel.verify(model, rows()))
    chaotic = Lambda(lambda m, x: (300 * m.body(x)).sin(), body=mlp(1))
    assert "could hide a fault" in prose(verified(chaotic, rows(), "bfloat16"))


def test_a_step_that_does_not_repeat_is_named_as_the_cause():
    body, scales = mlp(1), itertools.count(1)
    result = accel.verify(lambda x: body(x) * next(scales), rows())
    assert not result and "two steps of plain torch differ" in prose(result) and "TorchScript" not in str(result)


def test_a_slight_drift_raises_no_alarm():
    body, steps = mlp(1), itertools.count()
    assert accel.verify(lambda x: body(x) * (1 + 1e-4 * next(steps)), rows())


def test_running_out_of_memory_is_no_verdict():
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = Lambda(lambda m, x: Faulty.apply(m.body(x), exhausted), body=mlp(1))
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        accel.verify(model, rows())


def test_gradients_that_torch_itself_loses_are_not_ok():
    result = accel.verify(mlp(1), rows(), loss=lambda output: squares(output) * torch.inf)
    assert not result and "not finite in plain torch" in prose(result)


def test_what_cannot_be_verified_raises():
    with pytest.raises(ValueError, match="no gradients"):
        accel.verify(mlp(1).requires_grad_(False), rows())
    with pytest.raises(ValueError, match="meta device"), torch.device("meta"):
        accel.verify(mlp(1), rows())
    with pytest.raises(RuntimeError, match="inplace operation"):
        accel.verify(mlp(1), rows(), loss=lambda output: output.exp().add_(1).sum())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resnet_50(precision):
    import transformers as hf

    model, x = hf.ResNetModel(hf.ResNetConfig()), torch.randn(4, 3, 64, 64)
    with kernels_run():
        assert (result := verified(copy.deepcopy(model), x, precision, loss=lambda output: loss_of(output[0]))), result
