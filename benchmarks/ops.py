"""Each op, forward and backward, beside its fastest peer and beside a plain copy of the bytes that it must move."""

import importlib.util
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

import accel

from .timing import Run, interleaved, ratio

F = accel.nn.functional
K, M = 2**10, 2**20
SQUARE = 2 * K, 2 * K


class Row(NamedTuple):
    name: str
    ours: Run
    peers: dict[str, Run]
    traffic: int  # bytes read and written, at the least


def differentiated(
    name: str, ours: Callable[..., Tensor], peer: Callable[..., Tensor], *shapes: tuple[int, ...],
    passes: float = 4, label: str = "torch", prepare: Callable[[Tensor], Tensor] = lambda x: x,
) -> Row:  # fmt: skip
    """`passes` is the traffic, in sizes of the first input."""
    inputs = [prepare(torch.randn(shape)).requires_grad_() for shape in shapes]
    grad = torch.randn_like(peer(*inputs))
    first, second = (lambda f=f: torch.autograd.grad(f(*inputs), inputs, grad) for f in (ours, peer))
    return Row(name, first, {label: second}, int(passes * inputs[0].nbytes))


def twin(label: str, name: str, args: tuple[Any, ...], *shapes: tuple[int, ...], **options: Any) -> Row:
    ours, theirs = getattr(F, name), getattr(TF, name, None) or getattr(torch, name)
    return differentiated(
        f"{name} {label}", lambda *xs: ours(*xs, *args), lambda *xs: theirs(*xs, *args), *shapes, **options
    )


def activations() -> Iterator[Row]:
    for label, count in (("1K", K), ("4M", 4 * M), ("32M", 32 * M)):
        yield twin(label, "relu", (), (count,))
    yield twin("4M bfloat16", "relu", (), SQUARE, prepare=Tensor.bfloat16)
    yield differentiated(
        "relu_ 4M, after a clone", lambda x: F.relu_(x.clone()), lambda x: x.clone().relu_(), SQUARE, passes=6
    )
    for name, args in (("leaky_relu", ()), ("relu6", ()), ("hardsigmoid", ()), ("softshrink", ()), ("abs", ())):
        yield twin("4M", name, args, SQUARE)
    yield twin("4M", "clamp", (-1, 1), SQUARE)
    yield twin("4M", "dropout", (0.1,), SQUARE)
    converted = accel.convert(torch.nn.Dropout(0.1))
    yield differentiated("dropout 4M, converted", converted, torch.nn.Dropout(0.1), SQUARE)
    yield twin("4M", "rrelu", (0.1, 0.3, True), SQUARE)


def functions() -> Iterator[Row]:
    def swiglu(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return TF.silu(gate) * up

    def channels_last(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)

    mask, images = torch.rand(SQUARE) > 0.5, (4, 64, 128, 128)
    yield twin("4M", "maximum", (), SQUARE, SQUARE, passes=6)
    yield twin("4M", "masked_fill", (mask, 0.0), SQUARE, passes=4.25)
    yield twin("2x2", "max_pool2d", (2,), images, passes=2.5)
    yield twin("3x3 stride 2", "max_pool2d", (3, 2, 1), images, passes=2.5)
    yield twin("2x2 channels_last", "max_pool2d", (2,), images, passes=2.5, prepare=channels_last)
    yield twin("2048 wide", "softmax", (-1,), SQUARE, passes=5)
    yield twin("128 wide", "softmax", (-1,), (32 * K, 128), passes=5)
    yield twin("8 wide (torch's)", "softmax", (-1,), (M // 2, 8), passes=5)
    yield twin("dim 0 (torch's)", "softmax", (0,), SQUARE, passes=5)
    yield twin("2048 wide", "log_softmax", (-1,), SQUARE, passes=5)
    yield twin("4M", "softplus", (), SQUARE, passes=5)
    yield differentiated("swiglu 4M", F.swiglu, swiglu, SQUARE)
    yield differentiated(
        "add_n 8 x 4M", lambda *xs: accel.add_n(xs), lambda *xs: sum(xs[1:], xs[0]), *[SQUARE] * 8, passes=9
    )
    yield differentiated(
        "add_n 20 losses", lambda *xs: accel.add_n(xs), lambda *xs: torch.stack(xs).sum(), *[()] * 20, label="stack"
    )
    yield differentiated("addcmul 4M", accel.addcmul, torch.addcmul, *[SQUARE] * 3, passes=9)
    yield differentiated(
        "SyncBatchNorm, one rank", accel.nn.SyncBatchNorm(64), torch.nn.BatchNorm2d(64), images, passes=8
    )
    try:
        import torchsort
    except ImportError:
        print("soft_rank is shown beside a hard sort; `pip install --no-build-isolation torchsort` adds its peer")
        yield differentiated("soft_rank 128 x 1K", F.soft_rank, lambda x: x.sort().values, (128, K), label="sort")
    else:
        yield differentiated("soft_rank 128 x 1K", F.soft_rank, torchsort.soft_rank, (128, K), label="torchsort")


def resnet50_shapes() -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            shapes += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [each for shape in shapes for each in (shape, shape[:1], shape[:1])]


def stepper(kind: Any, shapes: list[tuple[int, ...]], clips: bool = False, **options: Any) -> Run:
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    step = kind(params, lr=1e-3, weight_decay=1e-4, **options).step
    return (lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), step())) if clips else step


def many_tensors() -> Iterator[Row]:
    def torchs(kind: Any, shapes: list[tuple[int, ...]], **options: Any) -> dict[str, Run]:
        return {way: stepper(kind, shapes, **options, **{way: True}) for way in ("fused", "foreach")}

    # With small tensors, most of accel's time goes into reading each one's address and bumping its version.
    for name, shapes in (("ResNet-50", resnet50_shapes()), ("1,000 small", [(256,)] * 1000)):
        tensors = [torch.randn(shape) for shape in shapes]
        flat = accel.comm.flatten(tensors)
        parts = accel.comm.unflatten(flat, tensors)
        ours, peers = stepper(accel.optim.FusedSGD, shapes, momentum=0.9), torchs(torch.optim.SGD, shapes, momentum=0.9)
        yield Row(f"SGD {name}", ours, peers, 5 * flat.nbytes)
        ours, peers = stepper(accel.optim.FusedAdamW, shapes), torchs(torch.optim.AdamW, shapes)
        yield Row(f"AdamW {name}", ours, peers, 7 * flat.nbytes)
        ours = stepper(accel.optim.FusedAdamW, shapes, max_grad_norm=1.0)
        yield Row(f"AdamW {name}, clipped", ours, torchs(torch.optim.AdamW, shapes, clips=True), 8 * flat.nbytes)
        yield Row(
            f"flatten and back {name}",
            lambda t=tensors, flat=flat: accel.comm.unflatten_into(accel.comm.flatten(t, out=flat), t),
            {"foreach": lambda t=tensors, p=parts: (torch._foreach_copy_(p, t), torch._foreach_copy_(t, p))},
            4 * flat.nbytes,
        )


def small_state() -> Iterator[Row]:
    for name, shapes in (("ResNet-50", resnet50_shapes()), ("1,000 of 4K", [(4 * K,)] * 1000)):
        ours, traffic = stepper(accel.optim.FusedAdamW, shapes, state_bits=8), 16 * sum(map(math.prod, shapes))
        yield Row(f"AdamW, 8 bits, {name}", ours, {"fused": stepper(torch.optim.AdamW, shapes, fused=True)}, traffic)
        if importlib.util.find_spec("bitsandbytes"):
            import bitsandbytes

            peers = {"bitsandbytes": stepper(bitsandbytes.optim.AdamW8bit, shapes)}
            yield Row(f"AdamW, 8 bits, {name}", ours, peers, traffic)


def run(device: torch.device, only: str) -> None:
    print(f"| op, on {device} | accel, ms | fastest peer | accel / peer | accel / copy |\n|---|---:|---|---:|---:|")
    for group in (activations, functions, many_tensors, small_state):
        rows = group()
        while True:
            with device:  # only while making tensors: it slows every call
                row = next(rows, None)
            if row is None:
                break
            if only not in row.name:
                continue
            source, target = (torch.ones(row.traffic // 2, dtype=torch.uint8, device=device) for _ in range(2))
            times = interleaved({"accel": row.ours, **row.peers}, rounds=30)
            floor = interleaved({"accel": row.ours, "copy": lambda s=source, t=target: t.copy_(s)}, rounds=10)
            peer = min(row.peers, key=lambda name: statistics.median(times[name]))
            print(
                f"| {row.name} | {1e3 * statistics.median(times['accel']):.2f} | {peer} "
                f"| {ratio(times['accel'], times[peer]):.2f} | {ratio(floor['accel'], floor['copy']):.1f} |",
                flush=True,
            )
