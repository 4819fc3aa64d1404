"""Losses of elementwise ops and reductions over the classes stay in tiles, and give torch's values and gradients."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from accel._convert.logits.tensor import DeferredLogits
from accel._ops.losses import lazy

from .. import emulator
from ..support import kernels_run, peak_bytes
from .support import (
    BATCH,
    CLASSES,
    assert_use_follows,
    both_logits,
    deferring,
    flat_loss,
    hidden,
    index,
    labels,
    language_model,
    low_blocks,
    materializes,
    ramp,
)


@pytest.fixture(autouse=True)
def in_blocks():
    with low_blocks():
        yield


def entropy(z):
    log_p = z.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def jensen_shannon(z, teacher):
    log_p, log_q = z.log_softmax(-1), teacher.log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - 0.693
    return sum(TF.kl_div(log_m, each, reduction="batchmean", log_target=True) for each in (log_p, log_q))


def focal(z):
    p, is_label = z.sigmoid(), torch.zeros_like(z).scatter_(-1, index(), 1.0)
    missed = p * (1 - is_label) + (1 - p) * is_label
    return (TF.binary_cross_entropy_with_logits(z, is_label, reduction="none") * missed**2).mean(-1)


def top_k_filtered(z):
    return z.masked_fill(z < z.topk(5).values[..., -1:], -torch.inf).softmax(-1).square().sum(-1)


def top_k_distillation(z, teacher):
    best = teacher.topk(300, dim=2)
    return -(best.values.softmax(-1) * z.log_softmax(-1).gather(-1, best.indices)).sum(-1)


def written(write):
    def loss(z, _):
        write(z)
        return flat_loss(z) + z[:, 1:].square().mean()

    return loss


def like(z, *shape):
    return ramp(*shape).to(z.dtype)


# Each takes a student's logits and a teacher's, which need no gradient.
LOSSES = {
    "entropy": lambda z, _: entropy(z),
    "entropy_by_softmax": lambda z, _: z.logsumexp(-1) - (z.softmax(-1) * z).sum(axis=-1),
    "entropy_of_sequences": lambda z, _: torch.special.entr(TF.softmax(z.mT, 1)).sum(1),
    "categorical": lambda z, t: (p := Categorical(logits=z)).log_prob(index()[..., 0]) + p.entropy(),
    "categorical_kl": lambda z, t: kl_divergence(Categorical(logits=z), Categorical(logits=t)),
    "distillation": lambda z, t: TF.kl_div((z / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="batchmean"),
    "shifted_distillation": lambda z, t: TF.kl_div(z[:, :-1].log_softmax(-1), t[:, 1:].softmax(-1), reduction="sum"),
    "masked_distillation": lambda z, t: (t.softmax(-1) * z.log_softmax(-1))[labels() >= 0].sum(-1),
    "jensen_shannon": jensen_shannon,
    "soft_targets": lambda z, t: TF.cross_entropy(z.mT, t.softmax(-1).mT, like(z, CLASSES), label_smoothing=0.1),
    "soft_targets_of_each_row": lambda z, t: TF.cross_entropy(z[0], like(z, 7, CLASSES) / CLASSES, reduction="none"),
    "as_the_target": lambda z, _: TF.cross_entropy(like(z, 7, CLASSES), z[0].softmax(-1)),
    "top_k_distillation": top_k_distillation,
    "one_row_of_the_teacher": lambda z, t: (z - t[0, 0]).square().mean(-1),
    "an_ordinary_teacher": lambda z, _: (z[:, 1:].softmax(-1) * like(z, *BATCH, CLASSES)[:, :-1]).sum(-1),
    "a_mask_for_each_sequence": lambda z, _: flat_loss(z * like(z, 3, 1, CLASSES)),
    "mse": lambda z, t: torch.nn.MSELoss()(z, t) + TF.l1_loss(t, z) + TF.huber_loss(z, t) + TF.smooth_l1_loss(z, t),
    "bce": lambda z, t: TF.binary_cross_entropy(z.sigmoid(), t.sigmoid(), like(z, CLASSES)),
    "focal": lambda z, _: focal(z),
    "preference": lambda z, t: TF.logsigmoid(z.log_softmax(-1) - t.log_softmax(-1)).gather(-1, index()).sum(1),
    "softmin": lambda z, _: (TF.softmin(z, -1) * z).sum(-1),
    "max": lambda z, _: (best := z.max(-1)).values + best.indices + torch.min(z.mT, 1, True)[0].squeeze(1),
    "amax": lambda z, _: z.amax(-1) + z.mT.amin(1) + z.argmin(-1),
    "ties": lambda z, _: z.round().amax(-1) + z.clamp(max=1).amax(2) + z.clamp(min=-1).min(-1)[0],
    "ties_across_rows": lambda z, _: (z - z.detach() + z.detach().round()).amax((1, 2)) + z.clamp(max=2).max(),
    "topk": lambda z, _: (best := z.mT.topk(3, 1, largest=False)).values + best.indices,
    "top_k_filtered": lambda z, _: top_k_filtered(z),
    "counts": lambda z, t: flat_loss(z) + (z > t).sum(-1) + (z > 3).any(-1) + z.isfinite().all() + z.long().sum(),
    "rank": lambda z, _: (z >= z.gather(-1, index())).sum(-1) + flat_loss(z),
    "where": lambda z, t: torch.where(z > t, z, t * 2).mean(-1) + torch.maximum(z, t).mean(),
    "halves": lambda z, _: (z.chunk(2, -1)[0] * z.chunk(2, -1)[1]).mean(-1) + flat_loss(z.split(5000, -1)[1]),
    "joined_by_classes": lambda z, t: flat_loss(torch.cat([t[..., :50], z], -1)),
    "listed_classes": lambda z, _: z.log_softmax(-1)[:, 1:, [3, 900]] + z[:, 1:].index_select(2, torch.tensor([5, 6])),
    "joined_with_ordinary_ones": lambda z, _: flat_loss(torch.cat([z, like(z, *BATCH, 1)], -1)),
    "one_class_split_off": lambda z, _: (parts := z.split([1, CLASSES - 1], -1))[0].sum() + flat_loss(parts[1]),
    "last_positions": lambda z, _: entropy(z[torch.arange(3), torch.tensor([6, 0, -2]), :]),
    "reordered_sequences": lambda z, _: entropy(z[torch.tensor([2, 0])]) + entropy(z[:2, ramp(7) > 0]),
    "mixture": lambda z, t: entropy(torch.stack([z.log_softmax(-1) - 1, t.log_softmax(-1)]).logsumexp(0)),
    "ensemble": lambda z, t: entropy(torch.stack([z, t, z * t], 1).mean(1, keepdim=True)) + entropy(z.sum(0)),
    "less_the_first_class": lambda z, _: (z - z[..., :1]).square().mean(-1),
    "times_one_logit": lambda z, _: entropy(z.masked_fill(z > 2, z[0, 0, 0]) * z[0, 1, 1].tanh()),
    "listed_sequences": lambda z, _: entropy(z[[2, 0], ...]),
    "one_of_each_row": lambda z, _: z.log_softmax(-1)[torch.arange(3)[:, None], torch.arange(7), index()[..., 0] - 9],
    "smoothed_by_hand": lambda z, _: (torch.empty_like(z).fill_(1e-5).scatter_(2, index(), 0.9) * z).sum(-1),
    "moved": lambda z, _: flat_loss(z.to("cpu:0")),
    "temperature_in_place": lambda z, _: flat_loss(z[:, :-1].div_(0.7)),
    "activation_in_place": written(lambda z: TF.silu(z.clamp_(-3, 3), inplace=True)),
    "masked_in_place": written(lambda z: z.masked_fill_(ramp(CLASSES) > 1.4, -9)),
    "rows_in_place": written(lambda z: z[:, 2].mul_(2)),
    "classes_in_place": written(lambda z: z[1:, :, 100:-7].exp_()),
    "rows_assigned": written(lambda z: z.__setitem__((0, slice(2, 4)), z[1, :2] * 2)),
    "class_assigned": written(lambda z: z.__setitem__((..., 7), 3.0)),
    "class_in_place": written(lambda z: z[..., 7].sub_(like(z, *BATCH))),
    "listed_classes_assigned": written(lambda z: z.__setitem__((..., [7, -2]), 3.0)),
    "listed_classes_filled": written(lambda z: z.index_fill_(-1, torch.tensor([7, -2]), 3.0)),
    "assigned_by_a_mask": written(lambda z: z.__setitem__(z > 1, 0)),
    "rows_assigned_by_a_mask": written(lambda z: z.__setitem__(labels() < 0, 0)),
    "edited_after_the_loss": lambda z, _: (flat_loss(z) + z.amax(-1).detach(), z.detach().fill_(1))[0],
}  # fmt: skip


def outcomes(loss, dtype=torch.float64, models=None):
    """With the option, where nothing may be made whole, and torch's."""
    models, x = models or [language_model(dtype=dtype), language_model(dtype=dtype)], hidden(dtype)

    def outcome(student, teacher):
        with torch.no_grad():
            target = teacher(x.flip(1))
        result = loss(student(x), target)
        scales = ramp(*result.shape).to(result.dtype)
        return result, torch.autograd.grad(result, list(student.parameters()), scales)

    converted = list(map(deferring, models))
    assert type(converted[0](x)) is DeferredLogits
    with materializes(0):
        found = outcome(*converted)
    return found, outcome(*models)


def assert_near(found, expected, share):
    assert (found.dtype, found.shape, found.stride()) == (expected.dtype, expected.shape, expected.stride())
    assert (found.double() - expected.double()).norm() <= share * expected.double().norm() + 1e-12


@pytest.mark.parametrize("name", LOSSES)
def test_it_stays_in_tiles(name):
    assert_close(*outcomes(LOSSES[name]), rtol=1e-9, atol=1e-10)


def assert_as_precise_as_torch(loss):
    """In bfloat16. torch's own results are too coarse to be the reference."""
    models, state = [language_model(dtype=torch.bfloat16) for _ in range(2)], torch.get_rng_state()
    (found, grads), (expected, torchs_grads) = outcomes(loss, torch.bfloat16, models)
    torch.set_rng_state(state)
    x, student = hidden(torch.bfloat16), copy.deepcopy(models[0]).double()
    exact = loss(student(x.double()), models[1](x.flip(1)).detach().double())
    exact_grads = torch.autograd.grad(exact, list(student.parameters()), ramp(*exact.shape))
    for ours, torchs, wanted in zip((found, *grads), (expected, *torchs_grads), (exact, *exact_grads), strict=True):
        assert ours.dtype == torchs.dtype
        assert (ours - wanted).norm() <= 2 * (torchs - wanted).norm() + 2**-8 * wanted.norm()


@pytest.mark.parametrize("name", ["entropy", "jensen_shannon", "soft_targets", "temperature_in_place"])
def test_in_bfloat16(name):
    assert_as_precise_as_torch(LOSSES[name])


@pytest.mark.parametrize("name", ["amax", "max", "topk"])
def test_the_ties_of_bfloat16_go_as_in_torch(name):
    (found, grads), (expected, torchs_grads) = outcomes(lambda z, t: LOSSES[name](z + 50, t), torch.bfloat16)
    assert torch.equal(found, expected)
    for pair in zip(grads, torchs_grads, strict=True):
        assert_near(*pair, 0.02)


@pytest.mark.parametrize("name", ["entropy_by_softmax", "distillation", "top_k_filtered"])
def test_on_each_device(name, device):
    models = [language_model(dtype=torch.float32).to(device) for _ in range(2)]
    with torch.device(device), kernels_run():
        (found, grads), (expected, torchs_grads) = outcomes(LOSSES[name], torch.float32, models)
    for pair in zip((found, *grads), (expected, *torchs_grads), strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("name", ["entropy", "distillation", "soft_targets", "bce", "max", "amax", "topk", "counts"])
@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_torchs_dtype_in_inference_mode_and_under_autocast(name, context):
    _, logits, expected = both_logits(torch.bfloat16)
    exact = LOSSES[name](expected.double(), expected.detach().double() / 2)
    with context(), materializes(0):
        found, torchs = (LOSSES[name](each, each.detach() / 2) for each in (logits, expected))
    assert found.dtype == torchs.dtype
    assert_near(found, exact.to(found.dtype), 0.02)  # torch's own bfloat16 may be as far off, the other way


@pytest.mark.parametrize("name", ["entropy", "ties", "ties_across_rows", "topk", "rows_in_place"])
def test_double_backward(name):
    def derivatives(model):
        params, loss = list(model.parameters()), LOSSES[name](model(x), None).square().sum()
        grads = torch.autograd.grad(loss, params, create_graph=True)
        return grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), params)

    model, x = language_model(), hidden()
    assert_close(derivatives(deferring(model)), derivatives(model))


ACTIVATIONS = [
    "relu", "gelu", "silu", "mish", "elu", "celu", "selu", "softplus", "softsign", "hardtanh", "hardswish",
    "hardsigmoid", "hardshrink", "softshrink", "leaky_relu", "logsigmoid", "tanhshrink",
]  # fmt: skip
METHODS = [
    "abs", "sin", "atan", "erf", "expm1", "sinc", "sign", "frac", "square", "digamma", "nan_to_num",
]  # fmt: skip


@pytest.mark.parametrize(
    "function",
    [getattr(TF, name) for name in ACTIVATIONS] + [getattr(torch, name) for name in METHODS],
    ids=ACTIVATIONS + METHODS,
)
def test_any_elementwise_function(function):
    assert_use_follows(lambda z, _: function(z).mean(-1))


@pytest.mark.parametrize("part", [lambda z: z[..., 5], lambda z: z[:, 1:, 5:9], lambda z: z.mT.select(1, -1)[:, 2:]])
def test_a_few_classes_are_computed_alone_and_so_is_their_gradient(part):
    def loss(z, _):
        return part(z.log_softmax(-1)).sort(0).values.sum() + flat_loss(z)

    assert_use_follows(loss)
    model, x = deferring(language_model()), hidden(batch=(12, 7))
    assert peak_bytes(lambda: loss(model(x), None).backward()) < model.head.weight.nbytes + 0.6 * 8 * 84 * CLASSES


def test_reading_one_logit_after_another_ends_with_computing_them_all():
    _, logits, expected = both_logits()
    with materializes(1):
        assert_close([logits[0, 1, at].exp().item() for at in range(40)], expected[0, 1, :40].exp().tolist())


def test_a_snapshot_leaves_the_loss_in_tiles():
    with materializes(1):
        _, logits, expected = both_logits()
        found, wanted = (each.detach()[:, 1:].mT.clone() for each in (logits, expected))
    assert type(found) is torch.Tensor and found.stride() == wanted.stride() and logits._lazy_storage.data is None
    assert_close(found, wanted)


def test_new_tensors_that_are_like_them_do_not_compute_them():
    _, logits, expected = both_logits()
    with materializes(0):
        for make in (lambda z: z.new_zeros(2, 3), lambda z: z.new_full((2,), 3), lambda z: torch.rand_like(z.mT)):
            found, wanted = ((torch.manual_seed(0), make(each))[1] for each in (logits, expected))
            assert type(found) is torch.Tensor and found.stride() == wanted.stride() and torch.equal(found, wanted)
        assert (torch.full_like(logits, 2, dtype=torch.int32) + torch.ones_like(logits)).sum() == 3 * logits.numel()


def test_a_later_write_to_an_ordinary_teachers_logits_does_not_reach_the_result():
    _, logits, expected = both_logits()
    alias = torch.from_dlpack(teacher := torch.randn_like(expected))
    found, expected = logits + teacher, expected + teacher
    alias.zero_()
    assert_close(found, expected)


def test_a_parameters_gradient_is_never_deferred():
    (_, logits, expected), params = both_logits(), [torch.nn.Parameter(ramp(CLASSES)) for _ in range(2)]
    for z, param in zip((logits, expected), params, strict=True):
        entropy(z[0, -1] + param).backward()
    assert type(params[0].grad) is torch.Tensor
    assert_close(params[0].grad, params[1].grad)


def test_that_of_detached_logits_is():
    def use(z, _):
        entropy(leaf := z.detach().requires_grad_()).sum().backward()
        z.backward(leaf.grad)
        return torch.zeros(())

    assert_use_follows(use)


def test_norms_are_shared_only_where_the_rows_are_the_same():
    _, logits, expected = both_logits(torch.float32)
    parts = [
        lambda z: z,
        lambda z: z[..., 9:],
        lambda z: z.bfloat16(),
        lambda z: torch.autograd.grad(flat_loss(z[:, 1:], reduction="sum"), z)[0],
    ]
    for part in parts:
        assert_close(part(logits).float().logsumexp(-1), part(expected).float().logsumexp(-1), rtol=1e-5, atol=0)


def test_a_softmax_keeps_its_bits_after_a_loss_has_found_the_norms_again(rounding_by_shape):
    _, logits, _ = both_logits()
    best = (log_p := logits.log_softmax(-1)).amax(-1, True)
    flat_loss(logits)
    assert (log_p == best).any(-1).all()


@pytest.mark.emulator
def test_a_loss_in_a_captured_graph_leaves_no_norms_of_ignored_rows(monkeypatch):
    with emulator.emulating() as backend:
        _, logits, expected = both_logits()
        monkeypatch.setattr(backend, "capturing", True)
        flat_loss(logits)
        assert_close(logits.logsumexp(-1), expected.logsumexp(-1))


def test_under_hooks_a_softmax_may_be_edited_after_it_is_saved():
    def use(z, _):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.clone(), lambda x: x):
            probabilities = z.softmax(-1)
        return probabilities.mul_(2).square().sum(-1)

    assert_use_follows(use)


def test_a_random_op_draws_once():
    _, logits, _ = both_logits()
    with torch.inference_mode():
        noisy = TF.rrelu(logits, training=True)
        assert torch.equal(noisy.sum(-1), noisy.sum(-1))


def test_they_may_be_their_own_out():
    _, logits, expected = both_logits()
    assert_close(torch.add(logits := logits.detach(), 1, out=logits), expected + 1)


def test_an_op_that_returns_its_input_gives_an_alias():
    _, logits, _ = both_logits()
    with torch.inference_mode():
        torch.positive(logits.detach()).zero_()
    assert not logits.any()


def test_a_loss_that_torch_reduces_itself_is_no_elementwise_op():
    with pytest.warns(UserWarning, match="size_average"):
        assert_use_follows(lambda z, _: TF.mse_loss(z, z.detach() / 2, size_average=True), whole=2)


def test_rows_of_zeros_give_nan_where_torchs_do():
    _, logits, expected = both_logits()
    joined = [torch.cat([z, torch.zeros(1, 7, CLASSES, dtype=z.dtype)]) for z in (logits, expected)]
    assert_close(*((z / z.sum(-1, True)).sum(-1) for z in joined), equal_nan=True)


def test_a_write_after_a_view_was_reshaped_in_place_is_refused():
    """Autograd would send the gradient to the wrong rows."""
    view = both_logits()[1][:, :3].transpose_(0, 1)
    with pytest.raises(RuntimeError, match="use `squeeze` or `transpose`"):
        view.mul_(ramp(3, 1, 1))


def test_on_a_gpu_an_index_is_checked_without_waiting(gpu, monkeypatch):
    logits, checks = deferring(language_model().to(gpu))(hidden().to(gpu)), []
    monkeypatch.setattr("accel._torch.assert_on_device", lambda fits, _: checks.append(bool(fits)))
    logits.gather(-1, index().to(gpu)), logits.gather(-1, index().to(gpu) + CLASSES)
    assert checks == [True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda z: z.detach().long().div_(2), lambda z: z.detach()[:1].expand(2, -1, -1).mul_(2), lambda z: z.topk(-1),
        lambda z: z.topk(CLASSES + 1), lambda z: z.max(5), lambda z: z + ramp(5), lambda z: z & z,
        lambda z: z.scatter(-1, index() + CLASSES, 0), lambda z: TF.kl_div(z, z, reduction="max"),
        lambda z: z.detach().__setitem__((..., [CLASSES]), 0), lambda z: z.softmax(-1).mul_(2).sum().backward(),
        lambda z: z.index_fill(-1, torch.tensor([[1], [2]]), 0), lambda z: z.index_fill(3, torch.tensor([1]), 0),
        lambda z: z.index_fill(-1, torch.ones(CLASSES, dtype=torch.bool), 0),
    ],
)  # fmt: skip
def test_what_torch_refuses_is_refused(call):
    _, logits, expected = both_logits()
    with pytest.raises((RuntimeError, IndexError, ValueError)) as torchs:
        call(expected)
    with pytest.raises(torchs.type):
        call(logits)


@pytest.fixture
def rounding_by_shape(monkeypatch):
    """Real products round differently in other shapes, but too seldom for a test."""
    linear = TF.linear

    class Functions:
        @staticmethod
        def linear(input, weight, bias):
            return linear(input, weight, bias) * (1 + 2.0**-46 * ((len(input) + len(weight)) % 5 - 2))

    monkeypatch.setattr(lazy, "TF", Functions)


COMPARING = {
    "top_k_filtered": lambda z: top_k_filtered(z[:, 1:]),
    "with_a_loss": lambda z: flat_loss(z.masked_fill(z < z.amax(-1, True), -1)),
    "another_view": lambda z: ((z[1:, 2:] == z.max(-1, True)[0][1:, 2:]) * z[1:, 2:]).sum(-1),
    "gathered": lambda z: ((z == z.gather(-1, index())) * z).sum(-1),
    "kink": lambda z: (z - z.topk(2).values[..., 1:].detach()).abs().sum(-1),
    "whole_afterwards": lambda z: (best := z.amax(-1, True)) * (z.detach().clone() == best).sum(-1, True),
}


@pytest.mark.parametrize("name", COMPARING)
def test_a_logit_equals_itself_in_every_pass(name, rounding_by_shape):
    assert_use_follows(lambda z, _: COMPARING[name](z), whole=int(name == "whole_afterwards"))


def test_amax_keeps_its_gradient_where_the_same_product_rounds_differently(monkeypatch):
    model, logits, _ = both_logits()
    loss, multiplier = logits.amax(-1).sum(), lazy.Product.multiplier
    monkeypatch.setattr(lazy.Product, "multiplier", lambda *args: lambda at: multiplier(*args)(at) * (1 - 1e-15))
    assert_close(torch.autograd.grad(loss, model.head.bias)[0].sum().item(), 21.0)


def test_a_long_loop_of_softmaxes_and_writes_ends():
    def loss(z):
        for _ in range(40):
            z = z.log_softmax(-1).clone()
            z[0].mul_(0.9)
        return flat_loss(z)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("accel._ops.losses.tile_sizes.MANY_TILES", 1)
        _, logits, expected = both_logits()
        assert_close(loss(logits), loss(expected))


# Random losses. Each step maps logits to logits of the same shape, and may read the teacher's.
STEPS = {
    "temperature": lambda z, t: z / 1.7,
    "bias": lambda z, t: z + like(z, CLASSES),
    "row_scale": lambda z, t: z * like(z, *BATCH, 1),
    "cap": lambda z, t: 4 * (z / 4).tanh(),
    "softplus": lambda z, t: TF.softplus(z),
    "sine": lambda z, t: z + z.sin() / 4,
    "softmax": lambda z, t: 50 * z.softmax(-1),
    "log_softmax": lambda z, t: z.log_softmax(-1) + 9,
    "centred": lambda z, t: z - z.mean(-1, keepdim=True),
    "normed": lambda z, t: z - z.logsumexp(-1, keepdim=True) / 2,
    "teacher": lambda z, t: z - t / 2,
    "weighted": lambda z, t: z * t.sigmoid(),
    "mixed": lambda z, t: torch.logaddexp(z, t),
    "in_place": lambda z, t: z.clone().mul_(0.5).sub_(t, alpha=0.1),
    "part_in_place": lambda z, t: ((z := z.clone())[1:, ::2].mul_(0.5), z)[1],
    "rejoined": lambda z, t: torch.cat(z.split([3, 4], 1)[::-1], 1),
    "widened": lambda z, t: z.to(torch.promote_types(z.dtype, torch.float32)),
}
# Rounding would move their jumps in a half type.
JUMPS = {
    "clamped": lambda z, t: z.clamp(-2, 2),
    "below_the_best": lambda z, t: z - z.amax(-1, keepdim=True) / 2,
    "masked": lambda z, t: z.masked_fill(z < t, -1),
}
REDUCTIONS = {
    "cross_entropy": lambda z, t: flat_loss(z),
    "entropy": lambda z, t: entropy(z),
    "kl": lambda z, t: TF.kl_div(z.log_softmax(-1), t.softmax(-1).to(z.dtype), reduction="batchmean"),
    "squares": lambda z, t: z.square().mean(-1),
    "logsumexp": lambda z, t: z[:, :-1].logsumexp(-1),
    "gathered": lambda z, t: z.gather(-1, index()),
    "at_the_teachers_best": lambda z, t: z.log_softmax(-1).gather(-1, t.argmax(-1, keepdim=True)),
}
PICKS = {
    "max": lambda z, t: z.max(-1)[0],
    "amin": lambda z, t: z.amin(-1),
    "topk": lambda z, t: z.softmax(-1).topk(3)[0],
}


def random_losses(steps, reductions):
    terms = st.tuples(st.lists(st.sampled_from(list(steps)), max_size=3), st.sampled_from(list(reductions)))
    return st.lists(terms, min_size=1, max_size=2)


def loss_of(terms):
    def loss(logits, teacher):
        total = 0
        for steps, reduction in terms:
            z = logits
            for step in steps:
                z = (STEPS | JUMPS)[step](z, teacher)
            total = total + (REDUCTIONS | PICKS)[reduction](z, teacher).double().mean()
        return total

    return loss


@settings(max_examples=40)
@given(terms=random_losses(STEPS | JUMPS, REDUCTIONS | PICKS))
def test_a_random_loss(terms):
    torch.manual_seed(0)
    assert_close(*outcomes(loss_of(terms)), rtol=1e-8, atol=1e-10)


@given(terms=random_losses(STEPS, REDUCTIONS))
def test_a_random_loss_in_bfloat16_is_as_precise_as_torchs(terms):
    torch.manual_seed(0)
    assert_as_precise_as_torch(loss_of(terms))
