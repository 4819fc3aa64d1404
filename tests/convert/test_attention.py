"""`scaled_dot_product_attention` with dropout, which the CPU runs as separate ops."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert.ops import attention

from ..support import FLOATS, kernels_run
from .support import Lambda, assert_follows, loss_of, share, train_step


def attend(q, k, v, mask=None, p=0.2, **options):
    return TF.scaled_dot_product_attention(q, k, v, mask, p, **options)


def mask_with_an_empty_row():
    return (torch.rand(2, 1, 64, 64) > 0.3).index_fill(2, torch.tensor(5), False)


FORMS = {
    "plain": attend,
    "causal": lambda q, k, v: attend(q[:, :, :50], k, v, is_causal=True),
    "scaled": lambda q, k, v: attend(q, k, v[..., :3], scale=1.0),
    "bool_mask": lambda q, k, v: attend(q, k, v, mask_with_an_empty_row()),
    "float32_mask": lambda q, k, v: attend(q, k, v, mask_with_an_empty_row().float().log()),
    "learnt_bias": lambda q, k, v: attend(q, k, v, q[0, ..., :1] * k[0, :, None, :, 0]),
    "grouped": lambda q, k, v: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    "broadcast": lambda q, k, v: attend(q, k[:1, :1], v[:1, :1]),
    "three_dims": lambda q, k, v: attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)),
    "frozen_query": lambda q, k, v: attend(q.detach(), k, v),
    "by_keyword": lambda q, k, v: TF.scaled_dot_product_attention(q, value=v, key=k, dropout_p=0.5),
}


def model_of(form):
    return Lambda(lambda m, x: form(*x.transpose(2, 3)))


def inputs(dtype=torch.float32):
    return torch.randn(3, 2, 64, 4, 8, dtype=dtype)


def step_with_strides(model, x):
    y = model(x)
    y.backward(torch.randn_like(y))
    return y, y.stride()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_it_is_torchs_bit_for_bit_and_keeps_the_weights_once(name, dtype):
    model, x = model_of(FORMS[name]), inputs(dtype)
    with kernels_run(3):
        assert_follows(model, x, step_with_strides, rtol=0, atol=0)
    assert share(model, x.requires_grad_()) < 0.45


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["plain", "float32_mask", "learnt_bias"])
def test_under_autocast(name, dtype):
    model = model_of(torch.autocast("cpu")(FORMS[name]))
    if (name, dtype) == ("float32_mask", torch.float64):  # the mask is narrowed, and the rest is not
        with pytest.raises(RuntimeError, match="attn_mask dtype"):
            accel.convert(model)(inputs(dtype).requires_grad_())
        return
    with kernels_run(3):
        assert_follows(model, inputs(dtype), step_with_strides, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"p": 0.0}, {"p": 1.0}, {"scale": -0.5}])
def test_other_forms_go_to_torch(options):
    with kernels_run(0, 0):
        assert_follows(model_of(lambda *qkv: attend(*qkv, **options)), inputs(), most=None, rtol=0, atol=0)


def test_a_torch_that_attends_in_another_way_keeps_the_call(monkeypatch):
    monkeypatch.setattr(attention, "_attend", lambda *args, **_: attend(*args[:3], p=0.4))
    monkeypatch.setattr(attention, "_attends_as_torch", attention._attends_as_torch.__wrapped__)
    with kernels_run(0, 0):
        assert_follows(model_of(attend), inputs(), most=None, rtol=0, atol=0)


def test_double_backward():
    def penalise(model, x):
        (grad,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
        return train_step(lambda grad: grad, grad)

    assert_follows(model_of(FORMS["bool_mask"]), inputs(torch.float64), penalise)


def test_reentrant_checkpointing_draws_one_mask_twice():
    with kernels_run(3):
        assert_follows(
            model_of(attend), inputs(), lambda m, x: train_step(lambda x: checkpoint(m, x, use_reentrant=True), x)
        )


def without_the_math_back_end(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(q, k, v)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "form",
    [
        lambda q, k, v: attend(q, k.double(), v),
        lambda q, k, v: attend(q, k[..., :5], v),
        lambda q, k, v: attend(q, k, v[:, :, :9]),
        lambda q, k, v: attend(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: attend(q, k, v, torch.ones(64, 64, dtype=torch.int64)),
        lambda q, k, v: attend(q, k, v, torch.ones(3, 2, 4, 64, 64)),
        lambda q, k, v: attend(q, k, v, torch.ones(64, 64), is_causal=True),
        without_the_math_back_end,
    ],
)
def test_bad_calls_raise_torchs_error(form):
    model, x, messages = model_of(form), inputs().requires_grad_(), []
    for subject in (model, accel.convert(copy.deepcopy(model))):
        with pytest.raises(RuntimeError) as error:
            subject(x)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
