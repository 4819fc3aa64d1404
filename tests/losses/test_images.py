"""Cross entropy over the channels of images, in both memory formats."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import accel
from accel._ops.losses import images
from accel._ops.losses.labels import Labels

from ..convert.support import Lambda
from ..support import kernels_run, peak_bytes, saved_bytes
from .test_functions import with_gradient

F = accel.nn.functional
LAYOUTS = {"planes": lambda x: x, "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def batch(shape, layout, device="cpu", dtype=torch.float32):
    """Some pixels have the label 255."""
    logits, target = (
        3 * torch.randn(shape, device=device),
        torch.randint(shape[1], shape[:1] + shape[2:], device=device),
    )
    return layout(logits.to(dtype)).requires_grad_(), target.masked_fill(torch.rand_like(logits[:, 0]) < 0.2, 255)


@layouts
@pytest.mark.parametrize(
    ("reduction", "smoothing", "is_weighted"), [("mean", 0, False), ("none", 0.1, True), ("mean", 0.1, True)]
)
def test_it_follows_torch(device, layout, reduction, smoothing, is_weighted):
    arguments = *batch((2, 3, 13, 81), layout, device), torch.rand(3, device=device) if is_weighted else None
    settings = {"ignore_index": 255, "reduction": reduction, "label_smoothing": smoothing}
    with kernels_run(2, 2):
        found = with_gradient(F.cross_entropy, *arguments, **settings)
    assert_close(found, with_gradient(TF.cross_entropy, *arguments, **settings))
    assert found[1][0].stride() == arguments[0].stride()


VIEWS = [
    lambda x: x,
    lambda x: x[..., 1:],
    lambda x: x[::2],
    lambda x: x.transpose(-1, 2),
    lambda x: x[:1].expand_as(x),
]


@given(
    classes=st.integers(1, 40), pixels=st.sampled_from([(17,), (4, 9), (3, 3, 5), (33, 32)]),
    view=st.sampled_from(VIEWS), layout=st.sampled_from(list(LAYOUTS.values())),
    reduction=st.sampled_from(["none", "mean", "sum"]),
)  # fmt: skip
def test_any_shape_and_view(classes, pixels, view, layout, reduction):
    logits, _ = batch((3, classes, *pixels), layout, dtype=torch.float64)
    target = torch.randint(classes, view(logits)[:, 0].shape)
    with kernels_run(2):
        found = with_gradient(lambda x: F.cross_entropy(view(x * 1), target, reduction=reduction), logits)
    assert_close(found, with_gradient(lambda x: TF.cross_entropy(view(x * 1), target, reduction=reduction), logits))


@layouts
def test_a_half_type_is_rounded_once(device, layout):
    logits, target = batch((1, 5, 6, 7), layout, device, torch.bfloat16)
    with kernels_run(2, 2):
        loss = F.cross_entropy(logits, target, ignore_index=255)
        loss.backward()
    expected = TF.cross_entropy(logits.float(), target, ignore_index=255)
    assert_close((loss, logits.grad), (expected.bfloat16(), *torch.autograd.grad(expected, logits)))


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_special_value_spoils_only_what_it_spoils_in_torch(device, special):
    logits, target = torch.randn(1, 3, 20, device=device), torch.zeros(1, 20, dtype=torch.int64, device=device)
    logits[0, 0, 0] = logits[0, 1, 1] = logits[0, :, 2] = special
    losses = [f(logits.requires_grad_(), target, reduction="none") for f in (F.cross_entropy, TF.cross_entropy)]
    assert_close(*((each, torch.autograd.grad(each.sum(), logits)) for each in losses), equal_nan=True)


def test_a_label_out_of_range_is_an_error_and_the_kernel_skips_it(device):
    target = torch.tensor([2**32, -5, *[1] * 14], device=device)
    losses, _ = images.losses_of(torch.zeros(1, 3, 16, device=device), Labels(target, None, -100, 0.0, "none"))
    assert (losses > 0).tolist() == [False, False, *[True] * 14]
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        F.cross_entropy(torch.zeros(1, 3, 16), target.cpu().view(1, 16))


def test_double_backward():
    logits, target = batch((1, 3, 4, 4), LAYOUTS["planes"], dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: F.cross_entropy(x, target, ignore_index=255), logits)


@layouts
def test_it_keeps_only_the_logits(layout):
    logits, target = batch((2, 3, 32, 32), layout)
    assert saved_bytes(lambda: F.cross_entropy(logits, target, ignore_index=255)) == logits.nbytes + target.nbytes + 4


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("classes", [4, 21])
def test_a_converted_model_holds_them_once(memory_format, classes):
    def forward(m, x):
        return TF.cross_entropy(TF.interpolate(m.classify(x), scale_factor=8, mode="bilinear"), target)

    plain = Lambda(forward, classify=nn.Conv2d(3, classes, 1)).to(memory_format=memory_format)
    x, target = torch.randn(2, 3, 16, 16).contiguous(memory_format=memory_format), torch.randint(classes, (2, 128, 128))
    ours = accel.convert(copy.deepcopy(plain))
    assert_close(*(torch.autograd.grad(model(x), model.classify.weight) for model in (ours, plain)))
    assert peak_bytes(lambda: ours(x).backward()) < 1.2 * 4 * classes * target.numel()


def test_a_converted_model_may_edit_them_after_the_loss():
    def forward(_, x):
        loss = TF.cross_entropy(logits := x * 2, target, ignore_index=255)
        logits.data.zero_()
        return loss

    x, target = batch((2, 8, 64, 64), LAYOUTS["planes"])
    with kernels_run(2):
        found = with_gradient(accel.convert(Lambda(forward)), x)
    assert_close(found, with_gradient(Lambda(forward), x))
