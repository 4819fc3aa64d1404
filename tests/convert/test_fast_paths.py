"""torch's transformer layers take their inference path in a converted model wherever they do in a plain one."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel import _torch

from ..support import kernels_run, needs_torchscript
from .support import Lambda, assert_follows, shaken, share

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*torch.jit", "ignore:Converting mask")
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}
PADDING = torch.arange(16) >= torch.tensor([[16], [5], [9], [1]] * 2)


def layer(**options):
    return shaken(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True, **options))


def encoder():
    return nn.TransformerEncoder(layer(), 2)


def tokens():
    return torch.randn(8, 16, 64)


CASES = {
    "encoder": lambda: Lambda(lambda m, x: m.part(x, src_key_padding_mask=PADDING), part=encoder()),
    "by_position": lambda: Lambda(lambda m, x: m.part(x, None, PADDING), part=encoder()),
    "by_name": lambda: Lambda(lambda m, x: m.part(src_key_padding_mask=PADDING, src=x), part=encoder()),
    "forward": lambda: Lambda(lambda m, x: m.part.forward(x, src_key_padding_mask=PADDING), part=encoder()),
    "a_layers_forward": lambda: Lambda(lambda m, x: m.part.forward(x), part=layer(activation=nn.GELU("tanh"))),
    "no_padding": lambda: Lambda(lambda m, x: m.part(x), part=encoder()),
    "transformer": lambda: Lambda(
        lambda m, x: m.part(x, x, src_key_padding_mask=PADDING), part=nn.Transformer(64, 4, 1, 1, 96, batch_first=True)
    ),
    "another_gelu": lambda: layer(activation=nn.GELU("tanh")),  # which the fast path replaces by the exact one
    "additive_mask": lambda: Lambda(lambda m, x: m.part(x, -torch.ones(16, 16).triu(1)), part=layer()),
    "attention": lambda: Lambda(
        lambda m, x: m.part(x, x, x, PADDING, False)[0], part=nn.MultiheadAttention(64, 4, batch_first=True)
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("options", [{}, {"budget": 0}, {"defer_logits": True}], ids=str)
@pytest.mark.parametrize("gradients", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_frozen_layer_gives_the_plain_ones_output(case, options, gradients):
    model, x = CASES[case]().eval().requires_grad_(gradients is not torch.enable_grad), tokens()
    with gradients():
        assert_close(accel.convert(copy.deepcopy(model), **options)(x), model(x), **EXACTLY)
    assert not _torch.function_modes()


def test_so_does_one_under_set_replace_torch():
    model, x = CASES["encoder"]().eval().requires_grad_(False), tokens()
    expected = model(x)
    assert not expected[PADDING].any()
    with accel.nn.functional.set_replace_torch():
        assert_close(model(x), expected, **EXACTLY)
        with kernels_run():
            x.requires_grad_().relu()


def test_and_one_that_was_unpickled():
    model, x = encoder().eval().requires_grad_(False), tokens()
    converted = pickle.loads(pickle.dumps(accel.convert(copy.deepcopy(model))))
    assert_close(converted(x, None, PADDING), model(x, None, PADDING), **EXACTLY)


def test_the_layers_around_it_still_save():
    def forward(m, x):
        early = m.head(x)
        return m.head(early + m.frozen(x.detach(), src_key_padding_mask=PADDING))

    head = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    model = Lambda(forward, frozen=encoder().eval().requires_grad_(False), head=head)
    assert_follows(model, tokens(), most=0.7)


@pytest.mark.parametrize("trained", ["norm1.weight", "linear2.bias"])
def test_an_encoder_that_is_trained_in_eval_mode_still_saves(trained):
    model = CASES["encoder"]().eval().requires_grad_(False)
    model.part.layers[0].get_parameter(trained).requires_grad_()
    assert share(model, tokens()) < 0.9


def test_a_users_hook_still_keeps_a_layer_on_its_ordinary_path():
    model, seen = accel.convert(layer().eval().requires_grad_(False)), []
    model.dropout.register_forward_hook(lambda module, *_: seen.append(module))
    model(tokens())
    assert seen == [model.dropout] and len(list(model.modules())) == 10


def test_an_error_inside_leaves_the_mode_as_it_was():
    def forward(m, x):
        with contextlib.suppress(RuntimeError, AssertionError):
            m.frozen(x.detach()[..., 1:])
        return m.rest(x)

    model = Lambda(forward, frozen=layer().eval().requires_grad_(False), rest=layer())
    assert_follows(model, tokens(), most=0.8, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.export.export(model, (tokens(),), strict=True).module(),
        lambda model: torch.fx.symbolic_trace(nn.Sequential(model)),
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript),
    ],
    ids=["compile", "export", "fx", "script"],
)
def test_torchs_tools_still_take_its_plain_layers(transform):
    model, x = encoder().eval(), tokens()
    assert_close(transform(model)(x), model(x))
