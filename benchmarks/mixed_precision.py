"""Whole training steps under bfloat16 autocast, beside checkpointing, with batches that keep a GPU busy."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import accel

from .losses import llama, peak_of
from .models import checkpointed, loss_of, models
from .timing import Run, each_in_turn, interleaved, ratio, seconds

BUDGET = 0.25
_LARGEST_SCALE, _BYTES_FOR_EACH = 16, 2 << 30  # of the batch, and of the card's memory


class Job(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    block: str  # the class that checkpointing wraps
    batch: Callable[[], Tensor]
    loss: Callable[[nn.Module, Tensor], Tensor] = loss_of


def jobs(scale: int, tiny: bool) -> Iterator[Job]:
    specs, side, length = {spec.name: spec for spec in models()}, 32 if tiny else 224, 32 if tiny else 1024
    samples = 2 if tiny else 8 * scale

    def images(layout: torch.memory_format = torch.contiguous_format) -> Tensor:
        return torch.randn(samples, 3, side, side).contiguous(memory_format=layout)

    def language_model() -> nn.Module:
        width, depth, classes = (128, 2, 8192) if tiny else (1024, 8, 32000)
        sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 64}
        return llama(num_hidden_layers=depth, vocab_size=classes, **sizes)

    def changed(name: str, **changes: object) -> tuple[Callable[[], nn.Module], str]:
        return functools.partial(specs[name].build, **changes), specs[name].block

    resnet, block = changed("ResNet-50", **{"hidden_sizes": [32] * 4, "embedding_size": 16} if tiny else {})
    yield Job(
        "ResNet-50, channels_last", lambda: resnet().to(memory_format=torch.channels_last), block,
        lambda: images(torch.channels_last),
    )  # fmt: skip
    yield Job(
        "Llama with its head", language_model, "LlamaDecoderLayer", lambda: torch.randint(8192, (scale, length)),
        lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
    )  # fmt: skip
    lengths: dict[int, Iterator[int]] = {}  # for each model, so that all see the same ones

    def entropy_of_a_prefix(model: nn.Module, tokens: Tensor) -> Tensor:
        count = next(lengths.setdefault(id(model), itertools.cycle(range(length, length // 2, -8))))
        logs = model(input_ids=tokens[:, :count]).logits.float().log_softmax(-1)
        return -(logs.exp() * logs).sum(-1).mean()

    yield Job(
        "Llama, entropy, new lengths", language_model, "LlamaDecoderLayer",
        lambda: torch.randint(8192, (scale // 2 or 1, length)), entropy_of_a_prefix,
    )  # fmt: skip
    yield Job("ResNet-50", resnet, block, images)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2} if tiny else {"num_hidden_layers": 12}
    yield Job("ViT-B", *changed("ViT", image_size=side, **sizes), images)
    bert = changed("BERT", attn_implementation="sdpa", **sizes)
    yield Job("BERT-base", *bert, lambda: torch.randint(1000, (2 * scale, length // 2)))


def ways_of(job: Job, device: torch.device) -> dict[str, Run]:
    torch.manual_seed(0)
    with device:
        plain, batch = job.build().train(), job.batch()

    def stepper(prepare: Callable[[nn.Module], nn.Module], optimize: Callable[..., torch.optim.Optimizer]) -> Run:
        model = prepare(copy.deepcopy(plain))
        optimizer = optimize(model.parameters(), lr=1e-5)

        def step() -> None:
            with torch.autocast(device.type, torch.bfloat16):
                loss = job.loss(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    torchs, convert = (
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(accel.convert, defer_logits=True),
    )
    return {
        "torch": stepper(lambda model: model, torchs),
        "checkpointing": stepper(lambda model: checkpointed(model, job.block), torchs),
        "accel": stepper(convert, accel.optim.FusedAdamW),
        f"accel, budget {BUDGET}": stepper(functools.partial(convert, budget=BUDGET), accel.optim.FusedAdamW),
    }


def run(device: torch.device, only: str, tiny: bool = False) -> bool:
    """Returns whether all jobs ran."""

    def measure(job: Job) -> None:
        ways = ways_of(job, device)
        first = {way: seconds(step) for way, step in ways.items()}
        times = interleaved(ways, rounds=1 if tiny else 8, warm_ups=1)
        peaks = {way: peak_of(step, device) for way, step in ways.items()}
        base = f"torch ({peaks['torch'] / 2**20:.0f} MiB, {1e3 * min(times['torch']):.0f} ms)"
        for way in ways:
            cells = f"{peaks[way] / peaks['torch']:.2f} | {ratio(times[way], times['torch']):.2f} | {first[way]:.1f}"
            print(f"| {job.name} | {base if way == 'torch' else way} | {cells} |", flush=True)

    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    scale = min(max(memory // _BYTES_FOR_EACH, 1), _LARGEST_SCALE)
    print(f"| autocast, on {device}, at scale {scale} | way | peak | time | first step, s |\n|---|---|---:|---:|---:|")
    return each_in_turn(measure, (job for job in jobs(scale, tiny) if only in job.name))
