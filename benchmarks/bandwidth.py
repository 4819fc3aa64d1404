"""Ops on tensors far larger than any cache, as a share of the bandwidth of a plain copy. It is meant for a GPU.

At the sizes of `ops.py`, a GPU would wait for the host.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor, nn

import accel
from accel._runtime import fingerprints

from .ops import F, Row, differentiated, stepper, twin
from .timing import each_in_turn, interleaved, ratio

ELEMENTS = 1 << 27  # 256 MiB in bfloat16, and five times an H100's cache
CHANNELS = 256
half = Tensor.bfloat16


def channels_last(x: Tensor) -> Tensor:
    return x.bfloat16().contiguous(memory_format=torch.channels_last)


def rebuilt(name: str, layers: Callable[[], list[nn.Module]], shape: tuple[int, ...], prepare: Any = half) -> Row:
    """What the next layer's backward waits for, beside running the layers again as checkpointing does."""
    x, plain = prepare(torch.randn(shape)).requires_grad_(), nn.Sequential(*layers())
    reader = nn.Linear(shape[-1], 1) if len(shape) == 2 else nn.Conv2d(shape[1], 1, 1)
    converted = accel.convert(nn.Sequential(*layers(), reader.to(x.dtype)))
    torch.autograd.grad(converted(x).sum(), reader.weight)  # the chains of a first backward are fused at once
    node = converted(x).grad_fn
    saved = "_saved_mat1" if len(shape) == 2 else "_saved_input"
    return Row(name, lambda: getattr(node, saved), {"torch": torch.no_grad()(lambda: plain(x))}, 2 * x.nbytes)


def stepped(name: str, ours: Any, theirs: Any, count: int, passes: int, **options: Any) -> Row:
    shapes: list[tuple[int, ...]] = [(count // 128,)] * 64
    peers = {"fused": stepper(theirs, shapes, fused=True, **options)}
    return Row(name, stepper(ours, shapes, **options), peers, passes * 4 * count // 2)


def cross_entropy(count: int, classes: int) -> Row:
    target = torch.randint(classes, (max(count // classes, 1),))
    ours, theirs = (functools.partial(each.cross_entropy, target=target) for each in (F, TF))
    return differentiated(
        f"cross_entropy {classes:,} classes", ours, theirs, (len(target), classes), passes=3, prepare=half
    )


def fingerprint(count: int) -> Row:
    x = torch.randn(count)
    return Row("a weight's fingerprint, float32", lambda: fingerprints.take(x), {"sum": x.sum}, x.nbytes)


def rows(count: int) -> Iterator[Callable[[], Row]]:
    """In bfloat16 unless they say otherwise; those that `convert` uses most come first."""
    later = functools.partial

    def images(side: int) -> tuple[int, ...]:
        return max(count // (CHANNELS * side**2), 1), CHANNELS, side, side

    def matrix(width: int) -> tuple[int, ...]:
        return max(count // width, 1), width

    def norm_and_relu() -> list[nn.Module]:
        return [nn.BatchNorm2d(CHANNELS), nn.ReLU()]

    yield later(twin, "", "relu", (), (count,), prepare=half)
    yield later(twin, "float32", "relu", (), (count,))
    yield later(rebuilt, "rebuilt batch norm and relu, 28x28", norm_and_relu, images(28))
    yield later(rebuilt, "the same, 7x7", norm_and_relu, images(7))
    yield later(rebuilt, "the same, channels_last", norm_and_relu, images(28), channels_last)
    yield later(rebuilt, "rebuilt layer norm, float32", lambda: [nn.LayerNorm(1024)], matrix(1024), Tensor.float)
    yield later(rebuilt, "rebuilt silu", lambda: [nn.SiLU()], matrix(1024))
    yield later(stepped, "AdamW, float32", accel.optim.FusedAdamW, torch.optim.AdamW, count, 7)
    packed = functools.partial(accel.optim.FusedAdamW, state_bits=8)
    yield later(stepped, "AdamW, float32, state in 8 bits", packed, torch.optim.AdamW, count, 4)
    yield later(stepped, "SGD, float32", accel.optim.FusedSGD, torch.optim.SGD, count, 5, momentum=0.9)
    yield from (later(cross_entropy, count, classes) for classes in (32000, 50257))
    yield later(fingerprint, count)
    yield later(twin, "", "dropout", (0.1,), (count,), prepare=half)
    yield lambda: differentiated(
        "dropout, converted", accel.convert(nn.Dropout()), nn.Dropout(), (count,), prepare=half
    )
    for label, prepare in (("", half), (" channels_last", channels_last)):
        yield later(twin, f"3x3 stride 2{label}", "max_pool2d", (3, 2, 1), images(28), passes=2.5, prepare=prepare)
    for width in (1024, 8192, 32768):
        yield later(twin, f"{width:,} wide", "softmax", (-1,), matrix(width), passes=5, prepare=half)
    for label, side, prepare in (("28x28", 28, half), ("7x7", 7, half), ("channels_last", 28, channels_last)):
        yield lambda label=label, side=side, prepare=prepare: differentiated(
            f"SyncBatchNorm, one rank, {label}", accel.nn.SyncBatchNorm(CHANNELS), nn.BatchNorm2d(CHANNELS),
            images(side), passes=8, prepare=prepare,
        )  # fmt: skip


def run(device: torch.device, only: str, tiny: bool = False) -> bool:
    """Returns whether all rows ran."""

    def measure(make: Callable[[], Row]) -> None:
        with device:  # only while making tensors: it slows every call
            row = make()
        if only not in row.name:
            return
        source, target = (torch.ones(row.traffic // 16, dtype=torch.int64, device=device) for _ in range(2))
        times = interleaved({"accel": row.ours, **row.peers, "copy": lambda: target.copy_(source)}, 1 if tiny else 12)
        (peer,), seconds = row.peers, statistics.median(times["accel"])
        print(
            f"| {row.name.strip()} | {1e3 * seconds:.2f} | {row.traffic / seconds / 1e9:.0f} "
            f"| {ratio(times['copy'], times['accel']):.2f} | {peer} | {ratio(times['accel'], times[peer]):.2f} |",
            flush=True,
        )

    print(f"| op, on {device} | accel, ms | GB/s | share of a copy's bandwidth | peer | accel / peer |")
    print("|---|---:|---:|---:|---|---:|")
    return each_in_turn(measure, rows(1 << 16 if tiny else ELEMENTS))
