"""Each pass over the tiles costs a product with the head. Plain torch takes three, and one more for a teacher."""

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._convert.logits.tensor import DeferredLogits
from accel._runtime import fingerprints

from ..support import peak_bytes
from .support import CLASSES, FEATURES, deferring, flat_loss, labels, low_blocks
from .test_any_loss import entropy, jensen_shannon

BATCH = 4, 64
ONE_PRODUCT = 2 * 256 * FEATURES * CLASSES
TARGET = labels(BATCH).clamp(min=0)


def picked(z):
    return z.gather(-1, TARGET.unsqueeze(-1)).squeeze(-1)


def distillation(z, teacher):
    return TF.kl_div((z / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")


# With the products that forward takes, and those that backward takes besides its two for the gradients.
LOSSES = {
    "cross_entropy": (lambda z, _: TF.cross_entropy(z.mT, TARGET), 1, 1),
    "z_loss": (lambda z, _: TF.cross_entropy(z.float().mT, TARGET) + z.logsumexp(-1).square(), 1, 1),
    "log_probabilities": (lambda z, _: picked(z.log_softmax(-1)), 1, 1),
    "picked_minus_norms": (lambda z, _: picked(z) - torch.stack([each.logsumexp(-1) for each in z]), 1, 1),
    "entropy": (lambda z, _: entropy(z), 1, 1),
    "entropy_bonus": (lambda z, _: picked(z.log_softmax(-1)) + entropy(z), 2, 1),
    "softmax_of_a_softmax": (lambda z, _: entropy(z.softmax(-1) * 9), 1, 1),
    "confidence": (lambda z, _: z.softmax(-1).max(-1).values, 1, 1),
    "distillation": (distillation, 2, 2),
    "jensen_shannon": (jensen_shannon, 4, 2),
}


class Products(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DeferredLogits in types:
            return NotImplemented  # so that the passes inside this op come by here
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        if op is torch.ops.aten.linear.default:
            self.flops += 2 * args[0].numel() * len(args[1])
        return op(*args, **kwargs or {})


def products_in(run):
    with Products() as products:
        return run(), products.flops / ONE_PRODUCT


def logits_of_two_heads(dtype=torch.float32):
    student, teacher = (deferring(nn.Linear(FEATURES, CLASSES).to(dtype)) for _ in range(2))
    x = torch.randn(*BATCH, FEATURES, dtype=dtype, requires_grad=True)
    return student(x), teacher(x).detach()


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_takes_one_pass_for_each_result_and_one_in_backward(name):
    (loss, forward, backward), logits = LOSSES[name], logits_of_two_heads()
    total, found = products_in(lambda: loss(*logits).sum())
    assert (found, products_in(total.backward)[1]) == (forward, backward + 2)


@pytest.mark.parametrize(("name", "products"), [("log_probabilities", 1), ("entropy", 2), ("softmax_of_a_softmax", 2)])
def test_a_weights_gradient_in_a_half_type_takes_one_more_at_most(name, products):
    total = LOSSES[name][0](*logits_of_two_heads(torch.bfloat16)).sum()
    assert products_in(total.backward)[1] == products + 2


def test_that_gradient_is_rounded_once():
    plain, x = nn.Linear(FEATURES, CLASSES, bias=False).bfloat16(), torch.randn(256, FEATURES).bfloat16()
    model = deferring(plain)
    with low_blocks():
        (of_logits,) = torch.autograd.grad(entropy(logits := model(x)).sum(), logits)
        entropy(model(x)).sum().backward()
    expected = (of_logits.detach().clone().double().t() @ x.double()).bfloat16()
    assert (model.weight.grad != expected).float().mean() < 0.01


def test_losses_on_other_rows_share_their_pass_in_backward():
    logits, _ = logits_of_two_heads()
    assert products_in((flat_loss(logits[:, 1:]) + entropy(logits[:, :-1]).sum()).backward)[1] <= 3


def test_an_exact_pass_over_a_view_computes_each_block_once():
    logits, _ = logits_of_two_heads()
    assert products_in(lambda: logits.transpose(0, 1)[1:].argmax(-1))[1] == 1


def test_ignored_rows_stay_out_of_backward_through_elementwise_ops():
    logits, _ = logits_of_two_heads()
    loss = TF.cross_entropy((logits.tanh() * 3 - 1).mT, torch.where(torch.arange(64) < 16, TARGET, -100))
    assert products_in(loss.backward)[1] == 3 / 4


def test_a_pass_checks_the_weight_once(monkeypatch):
    """On a GPU that waits for the device."""
    (logits, _), taken, take = logits_of_two_heads(), [], fingerprints.take
    monkeypatch.setattr(fingerprints, "take", lambda tensor: taken.append(tensor) or take(tensor))
    entropy(logits)
    assert len(taken) == 1


@pytest.mark.parametrize("name", ["entropy_bonus", "confidence", "jensen_shannon"])
def test_the_peak_is_a_small_part_of_the_logits(name):
    assert peak_bytes(lambda: LOSSES[name][0](*logits_of_two_heads()).sum().backward()) < 0.6 * 4 * 256 * CLASSES


def test_so_it_is_for_an_exact_pass_in_a_half_type():
    def step():
        x, heads = torch.randn(1024, FEATURES).bfloat16(), [nn.Linear(FEATURES, CLASSES).bfloat16() for _ in range(2)]
        student, teacher = (deferring(head)(x).softmax(-1) for head in heads)
        (student - teacher.detach()).abs().sum().backward()

    assert peak_bytes(step) < 0.6 * 2 * 1024 * CLASSES


def test_many_teachers_take_more_passes_and_no_more_memory():
    def loss():
        logits = [each for _ in range(3) for each in logits_of_two_heads()]
        return (sum(each.softmax(-1) for each in logits[1:]) * logits[0]).sum()

    assert peak_bytes(loss) < 0.6 * 4 * 256 * CLASSES


# `linear_cross_entropy`, whose forward may make the gradients.


def operands(rows=1024, dtype=torch.float32):
    shapes = (rows, FEATURES), (CLASSES // 4, FEATURES), (CLASSES // 4,)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def fused(input, weight, bias, /, **settings):
    target = torch.arange(len(input)) % len(weight)
    return accel.nn.functional.linear_cross_entropy(input, weight, target, linear_bias=bias, **settings)


def test_with_many_rows_the_fused_loss_takes_three_products():
    leaves, settings = operands(dtype=torch.float64), {"weight": torch.rand(CLASSES // 4).double(), "ignore_index": 5}
    loss, forward = products_in(lambda: fused(*leaves, label_smoothing=0.1, **settings))
    grads, backward = products_in(lambda: torch.autograd.grad(3 * loss, leaves, retain_graph=True))
    assert (round(forward), backward) == (3, 0)
    expected = TF.cross_entropy(TF.linear(*leaves), torch.arange(1024), label_smoothing=0.1, **settings)
    wanted = torch.autograd.grad(3 * expected, leaves)
    assert_close((loss, grads, torch.autograd.grad(3 * loss, leaves)), (expected, wanted, wanted))


@pytest.mark.parametrize(
    "forward",
    [
        lambda: fused(*operands(), reduction="none"), lambda: fused(*operands(), softcap=3),
        lambda: fused(*operands(dtype=torch.bfloat16)), lambda: torch.no_grad()(fused)(*operands()),
        lambda: fused(torch.randn(1024, FEATURES).half().requires_grad_(), torch.randn(2050, FEATURES).half(), None),
        lambda: torch.utils.checkpoint.checkpoint(fused, *operands(), use_reentrant=False),
        lambda: accel.convert(fused, budget=0)(*operands()),
    ],
    ids=["each_row", "cap", "half_type_weight", "no_grad", "float16", "checkpointed", "budget"],
)  # fmt: skip
def test_where_its_forward_makes_no_gradients(forward):
    assert products_in(forward)[1] == 1


def test_only_one_loss_at_a_time_holds_its_gradients():
    leaves = operands()
    assert products_in(lambda: [fused(*leaves) for _ in range(3)])[1] == 3 + 1 + 1
    assert products_in(lambda: [fused(*leaves).backward() for _ in range(2)])[1] == 3 + 3


def test_gradients_that_would_outweigh_the_logits_are_not_held():
    input, weight = (torch.randn(count, 1100, requires_grad=True) for count in (1024, 40))
    assert products_in(lambda: fused(input, weight, None))[1] == 2 * 1024 * 1100 * 40 / ONE_PRODUCT


def test_with_every_label_ignored_its_gradients_are_zero():
    input, weight, _ = operands()
    accel.nn.functional.linear_cross_entropy(input, weight, torch.full((1024,), -100)).backward()
    assert not weight.grad.any() and not input.grad.any()
