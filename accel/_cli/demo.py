"""Train one residual network on handwritten digits, with torch, with accel and with a budget, side by side."""

import copy
import itertools
import statistics
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import accel

EPOCHS, BATCH, WIDTH = 8, 128, 48
BUDGET = 0.25
SETTINGS: dict[str, Any] = {"lr": 0.05, "momentum": 0.9, "weight_decay": 5e-4, "nesterov": True}


def _normed_convolution(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH))


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = _normed_convolution(WIDTH), _normed_convolution(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(torch.relu(self.first(x))))


def network() -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)
    return nn.Sequential(_normed_convolution(1), nn.ReLU(), ResidualBlock(), ResidualBlock(), ResidualBlock(), *head)


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    seconds: list[float] = field(default_factory=list)

    def step(self, images: Tensor, labels: Tensor, lr: float) -> float:
        start = time.perf_counter()
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        value = loss.item()  # on a GPU, this waits for the whole step
        self.seconds.append(time.perf_counter() - start)
        return value

    @torch.no_grad()
    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        return (self.model.eval()(images).argmax(1) == labels).float().mean().item()


def run() -> None:
    try:
        from sklearn.datasets import load_digits
        from tqdm import tqdm
    except ImportError as error:
        sys.exit(f'The demo needs {error.name}. In accel\'s folder, run: pip install ".[demo]"')

    # Once glibc has freed a block this large, it stops returning small ones to the system. Until then, whichever
    # of the runs happens to use the top of the heap pays for thousands of page faults in each step.
    torch.empty(31 << 20, dtype=torch.uint8)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, device=device)
    train, test = torch.randperm(len(labels)).tensor_split([11 * BATCH])
    print(f"Training on {len(train)} of scikit-learn's digits and testing on {len(test)}, on {device}.")

    plain = network().to(device)
    converted = accel.convert(copy.deepcopy(plain))  # the first changed line
    limited = accel.convert(copy.deepcopy(plain), budget=BUDGET)
    runs = {
        "torch": Run(plain, torch.optim.SGD(plain.parameters(), **SETTINGS)),
        "accel": Run(converted, accel.optim.FusedSGD(converted.parameters(), **SETTINGS)),  # and the second
        f"budget={BUDGET}": Run(limited, accel.optim.FusedSGD(limited.parameters(), **SETTINGS)),
    }
    report = accel.memory_report(plain, images[:BATCH], budgets=[BUDGET], advise=False)
    sizes: Any = (
        (report.torch_bytes, report.torch_peak),
        (report.accel_bytes, report.accel_peak),
        report.budgets[0][1:3],
    )

    batches = [batch for _ in range(EPOCHS) for batch in train[torch.randperm(len(train))].split(BATCH)]
    turns = itertools.cycle(itertools.permutations(runs))  # so that none always finds the caches warm
    with tqdm(batches, unit="step") as progress:
        for index, batch in enumerate(progress):
            lr = SETTINGS["lr"] * (1 - index / len(batches))
            losses = {name: runs[name].step(images[batch], labels[batch], lr) for name in next(turns)}
            progress.set_postfix(losses=" ".join(f"{losses[name]:.3f}" for name in runs), refresh=False)

    print(f"\n{'':12}{'test accuracy':>15}{'held after forward':>21}{'peak':>12}{'median step':>14}")
    for (name, each), (held, peak) in zip(runs.items(), sizes, strict=True):
        accuracy, milliseconds = each.accuracy(images[test], labels[test]), 1e3 * statistics.median(each.seconds)
        print(f"{name:12}{accuracy:>15.1%}{held / 2**20:>17.1f} MiB{peak / 2**20:>8.1f} MiB{milliseconds:>11.1f} ms")
