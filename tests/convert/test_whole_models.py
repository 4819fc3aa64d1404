"""Whole training steps follow torch's, with what a GPU brings: cuDNN, fused attention, autocast and loss scaling."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel

from ..support import following_small_tensors, kernels_run, with_slow
from .support import shaken

CLASSES = 8192
PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
precisions = pytest.mark.parametrize("precision", with_slow(PRECISIONS, "float16", mark=pytest.mark.slow_if_emulated))
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}  # of a gradient's norm: a few roundings


class Residual(nn.Sequential):
    def forward(self, x):
        return TF.relu(super().forward(x) + x, inplace=True)


class Images(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()

        def layer():
            return nn.Conv2d(32, 32, 3, padding=1, bias=False), norm(32)

        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1, bias=False), norm(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.blocks = nn.Sequential(*(Residual(*layer(), activation(), *layer()) for _ in range(4)))
        self.head = nn.Linear(32, 10)

    def forward(self, images, labels):
        return TF.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(64), nn.LayerNorm(64)])
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(*each) for each in ((64, 192), (64, 64), (64, 256), (128, 64))
        )

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        attended = TF.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        x = x + TF.dropout(self.out(attended.transpose(1, 2).flatten(2)), 0.1)
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(TF.silu(gate) * up)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, 64), nn.Linear(64, CLASSES, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)), nn.RMSNorm(64))

    def forward(self, tokens, labels):
        return TF.cross_entropy(self.head(self.blocks(self.embed(tokens))).float().flatten(0, 1), labels.flatten())


def job(name, device):
    if name == "language":
        return shaken(Language()).to(device), torch.randint(CLASSES, (2, 2, 64), device=device).unbind()
    kind, _, layout = name.partition("-")
    model = Images(nn.BatchNorm2d, nn.ReLU) if kind == "batch_norm" else Images(lambda n: nn.GroupNorm(4, n), nn.SiLU)
    layout = getattr(torch, layout or "contiguous_format")
    images = torch.randn(8, 3, 14, 14, device=device).contiguous(memory_format=layout)
    return shaken(model).to(device, memory_format=layout), (images, torch.randint(10, (8,), device=device))


def autocast(device, precision):
    return torch.autocast(device.type, PRECISIONS[precision], enabled=precision != "float32")


def gradients(model, batch, precision, seed):
    torch.manual_seed(seed)
    with autocast(batch[0].device, precision):
        loss = model(*batch)
    grads = torch.autograd.grad(loss * 256, list(model.parameters()))  # float16 needs a scale
    return [loss.detach(), *grads, torch.rand(8, device=loss.device)]  # a replay must leave the generator as it was


def assert_near(found, expected, tolerance):
    errors = [((one - other).norm() / other.norm()).item() for one, other in zip(found, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def assert_steps_follow(name, device, precision, most, **options):
    """A budget's first step is planned as it runs, and its second follows a plan."""
    model, batch = job(name, device)
    converted = accel.convert(copy.deepcopy(model), **options)
    for seed in range(2):
        with kernels_run(8):
            found = gradients(converted, batch, precision, seed)
        assert_near(found, gradients(model, batch, precision, seed), TOLERANCES[precision])
    with autocast(device, precision):
        report = accel.memory_report(converted, batch, advise=False)
    assert report.accel_bytes < most * report.torch_bytes


@pytest.mark.parametrize("budget", [None, 0.25])
@precisions
@pytest.mark.parametrize(
    "name",
    [
        "batch_norm",
        pytest.param("batch_norm-channels_last", marks=pytest.mark.slow_if_emulated),
        "group_norm-channels_last",
    ],
)
def test_an_image_model(gpu, name, precision, budget):
    assert_steps_follow(name, gpu, precision, 0.35 if budget else 0.65, budget=budget)


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 0.9), ({"defer_logits": True}, 0.35), ({"defer_logits": True, "budget": 0}, 0.2)],
    ids=str,
)
@precisions
def test_a_language_model(gpu, precision, options, most):
    assert_steps_follow("language", gpu, precision, most, **options)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_each_attention_kernel_is_replayed_with_its_dropout(backend):
    with following_small_tensors("cuda"), sdpa_kernel(getattr(SDPBackend, backend)):
        assert_steps_follow("language", torch.device("cuda", 0), "bfloat16", 0.35, budget=0, defer_logits=True)


@pytest.mark.parametrize("way", ["scaled_and_clipped", "in_backward"])
@pytest.mark.parametrize(("kind", "settings"), [("SGD", {"momentum": 0.9}), ("AdamW", {"eps": 1e-3})])
def test_training_follows_torchs_optimizer(gpu, kind, settings, way):
    """Adam's usual eps would turn the rounding of a gradient near zero into a whole step."""
    plain, batch = job("language", gpu)
    converted, start = accel.convert(copy.deepcopy(plain), budget=0.3, defer_logits=True), copy.deepcopy(plain)
    scales = way == "scaled_and_clipped"

    def train(model, optimizer, clips_itself):
        scaler = torch.amp.GradScaler(gpu.type, init_scale=256, enabled=scales)
        for seed in range(3):
            torch.manual_seed(seed)
            in_backward = clips_itself and not scales
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                scaler.scale(model(*batch)).backward()
            if scales and not clips_itself:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if not in_backward:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return [(after - before).detach() for after, before in zip(model.parameters(), start.parameters(), strict=True)]

    clipping = {"max_grad_norm": 0.5} if scales else {}
    ours = getattr(accel.optim, f"Fused{kind}")(converted.parameters(), lr=0.1, **settings, **clipping)
    with kernels_run(24):
        found = train(converted, ours, clips_itself=True)
    assert_near(found, train(plain, getattr(torch.optim, kind)(plain.parameters(), lr=0.1, **settings), False), 2e-3)
