"""The fused loss in a converted model. It keeps the logits, where torch's keeps a tensor of its own."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close

import accel

from ..convert.budget_support import count_of, heavy_calls, through_data, through_numpy, with_a_version, with_out
from ..convert.support import Lambda
from ..convert.unseen import WRITES
from ..support import kernels_run, peak_bytes
from .support import LOGITS, flat_loss, gradients_of, hidden, language_model

pytestmark = pytest.mark.usefixtures("either_way")

EDITS = [with_a_version, through_data, through_numpy, with_out]


def outcome(model, x):
    loss = model(x)
    loss.backward()
    return loss, gradients_of(model)


def assert_follows(model, x, fused=True, **options):
    found = outcome(accel.convert(copy.deepcopy(model), **options), x)
    assert ("CrossEntropy" in found[0].grad_fn.name()) == fused
    assert_close(found, outcome(model, x), **({"rtol": 0.02, "atol": 2e-3} if x.itemsize == 2 else {}))


def test_modules_and_set_replace_torch_use_it():
    logits, target = torch.randn(64, 1000, requires_grad=True), torch.randint(1000, (64,))
    with kernels_run(2):
        by_module = accel.convert(nn.CrossEntropyLoss())(logits, target)
    with kernels_run(2), accel.nn.functional.set_replace_torch():
        replaced = TF.cross_entropy(logits, target=target)
    expected = TF.cross_entropy(logits, target)
    for found in (by_module, replaced):
        assert_close(*((each, torch.autograd.grad(each, logits, retain_graph=True)) for each in (found, expected)))


@pytest.mark.parametrize(
    "logits",
    [
        torch.ones(8, 1000, requires_grad=True),
        torch.ones(9000, 10, requires_grad=True),
        nn.Parameter(torch.ones(64, 1000)),
    ],
    ids=["small", "narrow", "parameter"],
)
def test_what_is_left_to_torch(logits):
    with kernels_run(0, 0):
        accel.convert(Lambda(lambda _, z: flat_loss(z)))(logits).backward()


WIDENINGS = {
    "cast": lambda z: z.float(),
    "cast_of_a_temporary": lambda z: (z * 1).float(),
    "cast_then_shift": lambda z: z.float()[:, :-1].contiguous(),
    "cast_then_reshape": lambda z: z.float()[:, :-1],
    "shift_then_cast": lambda z: z[:, 1:].to(torch.float32),
    "later_rows": lambda z: z.float()[1:],
    "cast_of_later_rows": lambda z: z[1:].float(),
}


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("widen", WIDENINGS.values(), ids=WIDENINGS)
def test_half_type_logits_are_kept_rather_than_their_float32_copy(widen, half):
    model, x = language_model(lambda _, z: flat_loss(widen(z)), half), hidden(half)
    assert accel.memory_report(model, (x,), advise=False).accel_bytes < 1.01 * 2 * LOGITS.numel()
    assert_follows(model, x)


def test_the_backward_of_half_type_logits_makes_one_float32_gradient():
    model, x = language_model(lambda _, z: flat_loss(z.float()), torch.bfloat16), hidden(torch.bfloat16)
    loss = accel.convert(model)(x)
    assert peak_bytes(loss.backward) < 1.6 * 4 * LOGITS.numel()


def test_the_original_is_kept_rather_than_a_second_copy():
    model = language_model(lambda m, z: flat_loss(z.float()) + z.amax(), torch.bfloat16)  # amax keeps them too
    assert accel.memory_report(model, (hidden(torch.bfloat16),), advise=False).accel_bytes < 1.01 * 2 * LOGITS.numel()


@pytest.mark.parametrize("edit", [with_a_version, through_data, with_out])
@pytest.mark.parametrize("edited", ["half", "wide"])
def test_a_write_between_the_cast_and_the_loss_is_followed(edit, edited):
    def loss(_, logits):
        wide = logits.float()
        edit(logits) if edited == "half" else (edit(wide), wide.detach().add_(torch.linspace(0, 1e-2, LOGITS[-1])))
        return flat_loss(wide)

    model, x = language_model(loss, torch.bfloat16), hidden(torch.bfloat16)
    found, expected = outcome(accel.convert(copy.deepcopy(model)), x), outcome(model, x)
    assert_close(found[0], expected[0], rtol=1e-6, atol=0)
    assert_close(found[1], expected[1], rtol=0.02, atol=2e-3)


def test_the_float32_copy_gets_its_gradient_and_a_double_backward_reaches_it():
    def derivatives(convert):
        half = torch.linspace(-3, 3, 64_000).view(64, 1000).bfloat16().requires_grad_()
        loss, wide = convert(Lambda(lambda _, z: (flat_loss(wide := (z * 2).float()), wide)))(half)
        (grad,) = torch.autograd.grad(loss, wide, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), wide)

    with kernels_run():
        assert_close(derivatives(accel.convert), derivatives(lambda model: model), rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("budget", [None, 0])
@pytest.mark.parametrize("edit", EDITS)
def test_the_model_may_edit_its_logits_after_the_loss(edit, budget):
    def loss(_, logits):
        result = flat_loss(logits)
        edit(logits)
        return result

    assert_follows(language_model(loss), hidden(), budget=budget)


@pytest.mark.parametrize("budget", [None, 0])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_even_where_no_mode_sees_it(write, budget):
    assert_follows(language_model(lambda _, z: (flat_loss(z), write(z))[0]), hidden(), budget=budget)


@pytest.mark.parametrize("budget", [None, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("edit", [with_a_version, through_data, with_out])
def test_so_may_its_user_between_forward_and_backward(edit, dtype, budget):
    def edited(model):
        loss, logits = model(x)
        edit(logits)
        loss.backward()
        return loss.grad_fn.name(), (logits, gradients_of(model))

    model, x = language_model(lambda _, z: (flat_loss(z.float()), z), dtype), hidden(dtype)
    name, found = edited(accel.convert(copy.deepcopy(model), budget=budget))
    assert "CrossEntropy" in name
    assert_close(found, edited(model)[1], **({"rtol": 0.02, "atol": 2e-3} if dtype.itemsize == 2 else {}))


@pytest.mark.parametrize("lent", [False, True], ids=["later_array", "earlier_array"])
def test_or_through_numpy(lent):
    logits = torch.randn(64, 1000, requires_grad=True)
    expected, array = torch.autograd.grad(flat_loss(logits), logits), logits.detach().numpy() if lent else None
    with kernels_run():
        loss = accel.convert(Lambda(lambda _, z: flat_loss(z)))(logits)
    (array if lent else logits.detach().numpy()).fill(0)
    assert not logits.any()
    assert_close(torch.autograd.grad(loss, logits), expected)


@pytest.mark.parametrize("is_written", [True, False])
def test_logits_whose_version_changed_unseen_before_the_loss(is_written):
    def loss(_, logits):
        logits = logits.flatten(0, 1).clone()  # a recorded call, so its result is followed
        with torch._C.DisableTorchFunction():
            logits.mul_(2) if is_written else torch.autograd.graph.increment_version(logits)
        result = TF.cross_entropy(logits, torch.arange(21))
        with_a_version(logits)
        return result

    assert_follows(language_model(loss), hidden(), fused=not is_written)


def test_the_peak_is_one_tensor_of_the_logits_size_or_two_while_the_user_holds_them():
    model, x = accel.convert(language_model(lambda _, z: (flat_loss(z), z)).requires_grad_(False)), hidden()
    x.requires_grad_()
    assert peak_bytes(lambda: model(x)[0].backward()) < 1.1 * 8 * LOGITS.numel()
    assert peak_bytes(lambda: (output := model(x), output[0].backward())) < 2.1 * 8 * LOGITS.numel()


@pytest.mark.parametrize("part", [lambda z: z[0], lambda z: z.bfloat16()[0].float()], ids=["view", "cast_of_a_view"])
def test_a_small_part_of_the_logits_does_not_keep_them_all(part):
    model = language_model(lambda _, z: flat_loss(view := part(z)) + 0 * view[0, 0])
    report = accel.memory_report(model, (hidden(),), advise=False)
    assert report.accel_bytes <= 1.001 * report.torch_bytes


def test_compiled_autograd():
    model, x = language_model(lambda _, z: flat_loss(z)), hidden()
    converted = accel.convert(copy.deepcopy(model))
    loss = converted(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert "CrossEntropy" in loss.grad_fn.name()
    assert_close(gradients_of(converted), outcome(model, x)[1])


def test_logits_that_are_returned_survive_backward():
    model, x = language_model(lambda _, z: (flat_loss(z), z.detach())), hidden()
    loss, logits = accel.convert(copy.deepcopy(model))(x)
    loss.backward()
    assert "CrossEntropy" in loss.grad_fn.name() and torch.equal(logits, model(x)[1])


@pytest.mark.parametrize("defer_logits", [False, True])
def test_a_budget_counts_what_torchs_loss_would_hold(defer_logits):
    """The layers alone are far over this share of themselves, and far under it with the logits."""
    layers = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh())), nn.Linear(64, 8200))
    model = Lambda(lambda m, x: flat_loss(m.layers(x).float()), layers=layers).bfloat16()
    counts = []
    for budget in (None, 0.1 if defer_logits else 0.6):
        converted = accel.convert(copy.deepcopy(model), budget=budget, defer_logits=defer_logits)
        converted(torch.ones(128, 64).bfloat16()).backward()
        with heavy_calls() as calls:
            converted(torch.ones(128, 64).bfloat16()).backward()
        counts.append(count_of(calls))
    assert counts[0] == counts[1]
