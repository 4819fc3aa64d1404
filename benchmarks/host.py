"""What accel costs where the host sets the pace: models whose tensors are just large enough to be followed."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import accel

from .models import memory, step
from .timing import Run, interleaved, ratio

ROUNDS = 60
BUDGET = 0.25


def tiny_models() -> Iterator[tuple[str, nn.Module, Tensor]]:
    import transformers as hf

    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 12, "num_attention_heads": 1}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    tokens = torch.randint(100, (16, 8))
    yield "Llama", hf.LlamaModel(hf.LlamaConfig(vocab_size=100, use_cache=False, **text)), tokens
    yield "BERT", hf.BertModel(hf.BertConfig(vocab_size=100, **no_dropout, **text)), tokens
    resnet = hf.ResNetConfig(layer_type="basic", embedding_size=16, hidden_sizes=[16], depths=[24])
    yield "ResNet", hf.ResNetModel(resnet), torch.randn(4, 3, 32, 32)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def changing_steps(model: nn.Module, batch: Tensor) -> Run:
    """Each has a batch of another shape, a little larger than this one."""
    count, width = len(batch), batch.shape[-1]
    larger = batch.repeat(2, *[1] * (batch.dim() - 2), 2)
    shapes = sorted(itertools.product(range(count, 2 * count), range(width, 2 * width)), key=math.prod)
    batches = itertools.cycle([larger[:rows, ..., :columns].contiguous() for rows, columns in shapes])
    return lambda: step(model, next(batches))


@one_thread()
def run(device: torch.device, only: str, rounds: int = ROUNDS) -> None:
    print(
        f"| tiny model, on {device} | torch's step | accel: held | training step | `no_grad` pass "
        f"| budget {BUDGET}: held | training step | with new shapes |"
    )
    print("|---|" + "---:|" * 7)
    for name, plain, batch in (row for row in tiny_models() if only in row[0]):
        pair = {"torch": plain.to(device), "accel": accel.convert(copy.deepcopy(plain))}
        trio = pair | {"budget": accel.convert(copy.deepcopy(plain), budget=BUDGET)}
        batch = batch.to(device)
        steps = interleaved({way: functools.partial(step, model, batch) for way, model in trio.items()}, rounds)
        held = {way: memory(model, batch)[0] for way, model in trio.items()}
        changing = interleaved({way: changing_steps(trio[way], batch) for way in ("torch", "budget")}, rounds)
        with torch.no_grad():
            passes = interleaved({way: functools.partial(model.eval(), batch) for way, model in pair.items()}, rounds)
        shares = (
            held["accel"] / held["torch"],
            ratio(steps["accel"], steps["torch"]),
            ratio(passes["accel"], passes["torch"]),
            held["budget"] / held["torch"],
            ratio(steps["budget"], steps["torch"]),
            ratio(changing["budget"], changing["torch"]),
        )
        cells = " | ".join(f"{share:.2f}" for share in shares)
        print(f"| {name} | {1e3 * min(steps['torch']):.0f} ms | {cells} |", flush=True)


def training_step(model: nn.Module, batch: Tensor, in_backward: bool) -> Run:
    optimizer = accel.optim.FusedAdamW(model.parameters())

    def run() -> None:
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            model(batch)[0].square().mean().backward()
        if not in_backward:
            optimizer.step()
            optimizer.zero_grad()

    return run


@one_thread()
def run_optimizers(device: torch.device, only: str, rounds: int = ROUNDS) -> None:
    print(f"| tiny model, on {device} | step with FusedAdamW | `step_in_backward` |\n|---|---:|---:|")
    for name, model, batch in (row for row in tiny_models() if only in row[0]):
        ways = {"usual": False, "early": True}
        steps = {way: training_step(copy.deepcopy(model).to(device), batch.to(device), ways[way]) for way in ways}
        times = interleaved(steps, rounds)
        print(
            f"| {name} | {1e3 * min(times['usual']):.0f} ms | {ratio(times['early'], times['usual']):.2f} |", flush=True
        )
