"""What planning costs the host for each layer, and whether that grows with the depth."""

import copy
import gc
import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import accel

from .host import BUDGET, one_thread
from .timing import orders, seconds

DEPTHS = 100, 1000
ROUNDS = 5
ROWS, WIDTH = 256, 16  # the fewest elements that `convert` follows
WAYS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "torch": lambda model: model,
    "convert": accel.convert,
    f"convert, budget {BUDGET}": lambda model: accel.convert(model, budget=BUDGET),
}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(nn.functional.gelu(self.first(self.norm(x))))


def forward_and_backward(model: nn.Module, batch: Tensor) -> tuple[float, float]:
    """The seconds of each."""
    losses: list[Tensor] = []
    model.zero_grad()
    gc.collect()  # of the copies, which the step should not pay for
    return seconds(lambda: losses.append(model(batch).mean())), seconds(lambda: losses.pop().backward())


@one_thread()
def run(device: torch.device, only: str, rounds: int = ROUNDS) -> None:
    print(
        f"| µs for each layer, on {device} | way | forward: first step | repeated | backward: first step | repeated |"
    )
    print("|---|---|" + "---:|" * 4)
    for depth in DEPTHS:
        name = f"{depth:,} layers"
        if only not in name:
            continue
        torch.manual_seed(0)
        plain = nn.Sequential(*(Layer() for _ in range(depth))).to(device)
        batch = torch.randn(ROWS, WIDTH, device=device)
        times: dict[str, list[tuple[float, ...]]] = {way: [] for way in WAYS}
        for order in itertools.islice(orders(list(WAYS)), 1 + rounds):
            for way in order:
                model = WAYS[way](copy.deepcopy(plain))
                forwards, backwards = zip(*(forward_and_backward(model, batch) for _ in range(3)), strict=True)
                times[way].append((forwards[0], forwards[-1], backwards[0], backwards[-1]))
        for way, (_, *counted) in times.items():  # the first round compiles kernels
            medians = map(statistics.median, zip(*counted, strict=True))
            print(f"| {name} | {way} | {' | '.join(f'{1e6 * each / depth:.0f}' for each in medians)} |", flush=True)
