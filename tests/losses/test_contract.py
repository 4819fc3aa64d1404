"""What holds for all of accel's ways to a language model's loss."""

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import accel
from accel._convert.logits import heads
from accel._convert.logits.tensor import DeferredLogits
from accel._convert.ops import losses

from ..convert.support import Lambda
from ..support import kernels_run
from .support import materializes

F = accel.nn.functional


def unfused(hidden, weight, bias, target, /, **settings):
    return TF.cross_entropy(TF.linear(hidden, weight, bias), target, **settings)


def cross_entropy(hidden, weight, bias, target, /, **settings):
    return F.cross_entropy(TF.linear(hidden, weight, bias), target, **settings)


def linear_cross_entropy(hidden, weight, bias, target, /, **settings):
    return F.linear_cross_entropy(hidden, weight, target, linear_bias=bias, **settings)


def converted(*args, **settings):
    return accel.convert(Lambda(lambda _: unfused(*args, **settings)))()


def deferred(hidden, weight, bias, target, /, **settings):
    logits = accel.convert(Lambda(lambda _: TF.linear(hidden, weight, bias)), defer_logits=True)()
    assert type(logits) is DeferredLogits
    return TF.cross_entropy(logits, target, **settings)


@pytest.fixture(params=[cross_entropy, linear_cross_entropy, converted, deferred], ids=lambda way: way.__name__)
def way(request, monkeypatch):
    """With no least sizes, so that the emulator can keep up. No test may need the logits whole."""
    for name in ("_SURE_CLASSES", "_SURE_WIDENING", "FEWEST_CLASSES", "FEWEST_LOGITS"):
        monkeypatch.setattr(heads, name, 1)
    monkeypatch.setattr(losses, "_FEWEST_LOGITS", 1)

    def run(*args, **settings):
        with kernels_run(0 if (args[3] == -100).all() else 2):
            return request.param(*args, **settings)

    with materializes(0):
        yield run


def operands(device, dtype=torch.float64, rows=12, features=5, classes=350, scale=1.0):
    shapes = (rows, features), (classes, features), (classes,)
    hidden, weight, bias = (torch.randn(shape, device=device) for shape in shapes)
    leaves = [each.to(dtype).requires_grad_() for each in (hidden, weight * scale, bias * scale)]
    return leaves, torch.randint(classes, (rows,), device=device)


def outcome(function, leaves, target, upstream=None, **settings):
    loss = function(*leaves, target, **settings)
    return loss, *torch.autograd.grad(loss, leaves, upstream)


def assert_follows(way, leaves, target, upstream=None, **settings):
    found, expected = (outcome(each, leaves, target, upstream, **settings) for each in (way, unfused))
    assert_close(found, expected, rtol=1e-10, atol=1e-12, equal_nan=True)
    return found


def test_each_token_weighted_afterwards_and_again_with_other_weights(way, device):
    leaves, target = operands(device)
    target[::3] = -100
    found, expected = (each(*leaves, target, reduction="none") for each in (way, unfused))
    assert_close(found, expected)
    for weights in (torch.rand_like(found), torch.randn_like(found).relu()):
        grads = (torch.autograd.grad((each * weights).sum(), leaves, retain_graph=True) for each in (found, expected))
        assert_close(*grads)


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_label_ignored(way, device, reduction, smoothing):
    leaves, target = operands(device)
    loss, *grads = assert_follows(way, leaves, target.fill_(-100), reduction=reduction, label_smoothing=smoothing)
    assert loss.isnan() if reduction == "mean" else loss == 0
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("ignore_index", [-100, -1, 0])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights_with_label_smoothing(way, device, ignore_index, reduction):
    leaves, target = operands(device)
    target[1::4] = ignore_index
    weight = torch.rand_like(leaves[2])
    upstream = torch.randn_like(leaves[0][:, 0]) if reduction == "none" else None
    settings = {"ignore_index": ignore_index, "reduction": reduction}
    assert_follows(way, leaves, target, upstream, weight=weight, label_smoothing=0.2, **settings)


@pytest.mark.parametrize("label", [350, -1, 2**40])
def test_a_label_out_of_range_raises_before_anything_is_written(way, label):
    leaves, target = operands("cpu")
    target[5] = label
    with pytest.raises(IndexError) as expected:
        unfused(*leaves, target)
    with pytest.raises(IndexError) as found:
        way(*leaves, target)
    assert str(found.value) == str(expected.value)
    assert all(leaf.grad is None for leaf in leaves)


def errors(way, leaves, target, upstream=None):
    """Of each gradient, ours and torch's, against float64."""
    precise = [leaf.detach().double().requires_grad_() for leaf in leaves]
    references = outcome(unfused, precise, target, None if upstream is None else upstream.double())[1:]
    for each in (way, unfused):
        grads = outcome(each, leaves, target, upstream)[1:]
        yield grads, [(grad - reference).norm() for grad, reference in zip(grads, references, strict=True)]


def test_bfloat16_in_many_pieces_is_as_precise_as_torch(way):
    leaves, target = operands("cpu", torch.bfloat16, rows=600, features=16, classes=2100, scale=0.3)
    (_, ours), (_, theirs) = errors(way, leaves, target)
    assert all(one <= 2 * other for one, other in zip(ours, theirs, strict=True))


def test_float16_with_a_loss_scale_underflows_no_more_than_torch(way):
    leaves, target = operands("cpu", torch.float16, rows=600, features=16, classes=2100, scale=0.5)
    (ours, our_errors), (theirs, their_errors) = errors(way, leaves, target, torch.tensor(1024.0).half())
    assert (ours[1] == 0).sum() <= (theirs[1] == 0).sum()
    assert all(one <= 2 * other for one, other in zip(our_errors, their_errors, strict=True))


def test_a_weight_that_is_tied_to_an_embedding_gets_both_gradients(way, device):
    (_, weight, _), target = operands(device)
    weight = torch.nn.Parameter(weight)
    grads = (
        torch.autograd.grad(each(TF.embedding(target.roll(1), weight).tanh(), weight, None, target), weight)
        for each in (way, unfused)
    )
    assert_close(*grads)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(way, device, half):
    leaves, target = operands(device, torch.float32)
    weight = torch.rand_like(leaves[2])
    with torch.autocast(device.type, half):
        found, expected = (outcome(each, leaves, target, weight=weight) for each in (way, unfused))
    assert_close(found, expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("trained", range(3))
def test_any_one_operand_may_need_a_gradient(way, trained):
    leaves, target = operands("cpu")
    leaves = [leaf.requires_grad_(index == trained) for index, leaf in enumerate(leaves)]
    assert_close(*(torch.autograd.grad(each(*leaves, target), leaves[trained]) for each in (way, unfused)))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("bias", ["far", "huge", "banned", "all_low"])
def test_extreme_logits(way, device, bias, smoothing):
    (hidden, weight, _), target = operands(device, classes=1100)
    columns = torch.arange(1100, device=device, dtype=torch.float64)
    values = {
        "far": columns * 0 + 1e6,
        "huge": columns * 1e200,
        "banned": torch.where(columns < 1030, -torch.inf, columns / 99),
        "all_low": columns * 0 + torch.finfo(torch.float64).min / 1e6,
    }[bias]
    leaves = hidden, weight, values.requires_grad_()
    found, expected = (outcome(each, leaves, 1099 - target % 50, label_smoothing=smoothing) for each in (way, unfused))
    assert_close(found, expected)


@given(
    rows=st.integers(5, 40), classes=st.sampled_from([1024, 1025, 1087, 2049, 3000]), seed=st.integers(0, 99),
    smoothing=st.sampled_from([0, 0.3, 1]), weighted=st.booleans(), ignored=st.floats(0, 0.9),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)  # fmt: skip
def test_any_settings(way, rows, classes, seed, smoothing, weighted, ignored, reduction):
    torch.manual_seed(seed)
    leaves, target = operands("cpu", rows=rows, classes=classes)
    target[torch.rand(rows) < ignored] = -100
    upstream = torch.randn((rows,) if reduction == "none" else (), dtype=torch.float64)
    weight = torch.rand_like(leaves[2]) if weighted else None
    assert_follows(way, leaves, target, upstream, weight=weight, label_smoothing=smoothing, reduction=reduction)


def test_the_loss_may_be_edited_in_place(way):
    leaves, target = operands("cpu")
    found, expected = (each(*leaves, target, reduction="none").mul_(3).sum() for each in (way, unfused))
    assert_close(torch.autograd.grad(found, leaves), torch.autograd.grad(expected, leaves))
