"""Models that are large enough for a budget's limits to be measured, and how to measure them."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import accel

WIDTH = 32
SLACK = 1.04  # the loss, and gradients of weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(TF.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Conv2d(16, 16, 1),
            nn.BatchNorm2d(16),
        )  # fmt: skip

    def forward(self, x):
        return (x + self.body(x)).relu_()


class Stack(nn.Module):
    def __init__(self, block, depth):
        super().__init__()
        self.blocks, self.skipped = nn.ModuleList(block() for _ in range(depth)), ()

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = x if index in self.skipped else block(x)
        return x


def transformer():
    return Stack(Block, 16), torch.randn(8, 64, WIDTH)


def resnet():
    return Stack(Residual, 24), torch.randn(4, 16, 24, 24)


class Recurrent(nn.Module):
    """Its gates need their very bits, and its cell state is cheap to rebuild through all of time."""

    def __init__(self):
        super().__init__()
        self.of_input, self.of_state = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x):
        state = cell = torch.zeros_like(x[0])
        for each in x:
            enter, forget, new, leave = (self.of_input(each) + self.of_state(state)).chunk(4, 1)
            cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
            state = leave.sigmoid() * cell.tanh()
        return state


def norm_and_convolution(inputs, outputs):
    return nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, 1)


class Dense(nn.Module):
    """Every layer reads all earlier ones, so no cut holds once forward has freed them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*norm_and_convolution(8 * count, 32), *norm_and_convolution(32, 8)) for count in range(1, 13)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]


def chain(depth=200):
    return Stack(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), depth), torch.randn(1024, WIDTH)


every_model = pytest.mark.parametrize("build", [transformer, resnet, chain])


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return model


def limited(model, budget):
    return accel.convert(with_gradients(copy.deepcopy(model)), budget=budget)


def step_bytes(model, x):
    """What one step holds after forward, and its peak."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss = model(x).sum()
        with torch.profiler.record_function("backward"):
            loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
    forward = next(index for index, event in enumerate(events) if event.name() == "backward")
    return sum(changes[:forward]), max(itertools.accumulate(changes))


def replayed_flops(model, x):
    """As a share of those of forward."""

    def flops(subject):
        loss = subject(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    plain = accel.revert(copy.deepcopy(model))
    with FlopCounterMode(display=False) as forward:
        plain(x)
    return (flops(model) - flops(plain)) / forward.get_total_flops()


def assert_within_share(model, x, share):
    plain = accel.revert(with_gradients(copy.deepcopy(model)))
    (held, peak), (torch_held, torch_peak) = step_bytes(model, x), step_bytes(plain, x)
    assert held <= SLACK * share * torch_held and peak <= SLACK * share * torch_peak
