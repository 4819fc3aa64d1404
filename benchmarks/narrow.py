"""Where a budget has the least room: stacks of narrow blocks, whose calls no table of ops knows.

At checkpointing's own peak it must repeat nearly all that checkpointing does, and its host time shows.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import accel

from .models import checkpointed, memory, step
from .timing import interleaved, ratio

FEATURES, BLOCKS, ROUNDS = 128, 12, 30


class _Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x / x.abs().add_(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad / ctx.saved_tensors[0].abs().add_(1).square_()  # type: ignore[no-any-return]


def _in_halves(x: Tensor) -> Tensor:
    result, half = torch.empty_like(x), x.shape[-1] // 2
    result[..., :half] = x[..., :half] * x[..., half:].sigmoid()
    result[..., half:] = x[..., half:].tanh()
    return result


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(FEATURES), *layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)  # type: ignore[no-any-return]


class _Calling(nn.Module):
    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: object) -> Tensor:
        return self.function(x)


def _mlp(activation: Callable[[Tensor], Tensor]) -> Residual:
    return Residual(nn.Linear(FEATURES, 4 * FEATURES), _Calling(activation), nn.Linear(4 * FEATURES, FEATURES))


KINDS: dict[str, Callable[[], Residual]] = {
    "a custom Function": lambda: _mlp(_Softsign.apply),
    "assignment to slices": lambda: _mlp(_in_halves),
    "an LSTM": lambda: Residual(nn.LSTM(FEATURES, FEATURES, batch_first=True), _Calling(lambda pair: pair[0])),
}


def _first_and_later_peak(model: nn.Module, batch: Tensor) -> tuple[int, int]:
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    peaks = [memory(model, batch)[1] for _ in range(3)]
    return peaks[0], peaks[-1]


def run(device: torch.device, only: str, rounds: int) -> None:
    print(f"| blocks with, on {device} | checkpointing's peak | that budget: peak | time | budget 0: peak | at first |")
    print("|---|" + "---:|" * 5)
    for name in (name for name in KINDS if only in name):
        torch.manual_seed(0)
        plain = nn.Sequential(*(KINDS[name]() for _ in range(BLOCKS))).to(device)
        batch = torch.randn(16, 64, FEATURES, device=device, requires_grad=True)
        peer = checkpointed(copy.deepcopy(plain), Residual.__name__)
        limit = _first_and_later_peak(peer, batch)[1]
        ours, lowest = (accel.convert(copy.deepcopy(plain), budget=budget) for budget in (f"{limit} B", 0))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "accel .*not meet")  # the table shows what was reached
            reached = _first_and_later_peak(ours, batch)[1]
        first, floor = _first_and_later_peak(lowest, batch)
        steps = {way: functools.partial(step, model, batch) for way, model in (("ours", ours), ("peer", peer))}
        times = interleaved(steps, rounds)
        figures = reached / limit, ratio(times["ours"], times["peer"]), floor / limit, first / limit
        print(f"| {name} | {limit / 2**20:.1f} MiB | {' | '.join(f'{each:.2f}' for each in figures)} |", flush=True)
