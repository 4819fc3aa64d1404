"""Whole models, converted, beside per-block checkpointing and torch.compile. They are built from configs."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import accel

from .timing import interleaved, ratio


class Model(NamedTuple):
    name: str
    build: Callable[..., nn.Module]  # most take changes to their config
    block: str  # the class that checkpointing wraps
    takes_tokens: bool = False


class Stage(nn.Sequential):
    pass


def vgg16() -> nn.Module:
    def stage(*widths: int) -> Stage:
        pairs = [(nn.Conv2d(*widths[i : i + 2], 3, padding=1), nn.ReLU(inplace=True)) for i in range(len(widths) - 1)]
        return Stage(*(layer for pair in pairs for layer in pair), nn.MaxPool2d(2))

    return nn.Sequential(
        stage(3, 64, 64), stage(64, 128, 128), stage(128, *[256] * 3), stage(256, *[512] * 3), stage(*[512] * 4)
    )


def models() -> Iterator[Model]:
    import transformers as hf

    def built(name: str, **settings: Any) -> Callable[..., nn.Module]:
        model = getattr(hf, name)
        return lambda **changes: model(model.config_class(**settings | changes))

    resnet = built("ResNetModel")
    llama = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    yield Model("ResNet-50", resnet, "ResNetBottleNeckLayer")
    yield Model("VGG-16", vgg16, "Stage")
    yield Model("MobileNetV2", built("MobileNetV2Model", tf_padding=False), "MobileNetV2InvertedResidual")
    yield Model("frozen ResNet-50", lambda: resnet().eval().requires_grad_(False), "ResNetBottleNeckLayer")
    yield Model("BERT", built("BertModel", num_hidden_layers=4, attn_implementation="eager"), "BertLayer", True)
    yield Model("T5", built("T5EncoderModel", num_layers=4), "T5Block", True)
    yield Model("ViT", built("ViTModel", num_hidden_layers=4), "ViTLayer")
    small_llama = built("LlamaModel", num_hidden_layers=4, vocab_size=2000, use_cache=False, **llama)
    yield Model("Llama", small_llama, "LlamaDecoderLayer", True)
    yield Model("CLIP", built("CLIPVisionModel", num_hidden_layers=4, patch_size=16), "CLIPEncoderLayer")


def checkpointed(model: nn.Module, block: str, every: int = 1) -> nn.Module:
    blocks = [module for module in model.modules() if type(module).__name__ == block]
    if not blocks:
        raise LookupError(f"the model has no {block}")
    for module in blocks[::every]:
        module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return model


def batch_for(spec: Model, model: nn.Module, device: torch.device) -> Tensor:
    scale = 8 if device.type == "cuda" else 1
    if spec.takes_tokens:
        return torch.randint(1000, (2 * scale, 256), device=device)
    frozen = not any(param.requires_grad for param in model.parameters())
    return torch.randn(4 * scale, 3, 224, 224, device=device, requires_grad=frozen)


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    output = model(batch)
    output = output if isinstance(output, Tensor) else output[0]
    return (output * torch.linspace(0.5, 1.5, output.shape[-1], device=output.device)).mean()


def step(model: nn.Module, batch: Tensor) -> None:
    loss_of(model, batch).backward()


def memory(model: nn.Module, batch: Tensor) -> tuple[int, int]:
    """The bytes held after forward, and the peak of forward and backward, by torch's own allocator."""
    if batch.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = loss_of(model, batch)
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        return held, torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = loss_of(model, batch)
        with torch.profiler.record_function("turn"):
            loss.backward()
    level = held = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            level += event.nbytes()
            peak = max(peak, level)
        elif event.name() == "turn":
            held = level
    return held, peak


def run(device: torch.device, only: str, with_compile: bool, rounds: int) -> None:
    ways = ["accel", "checkpointing", *["compile"] * with_compile]
    print(
        f"| model, on {device} | torch: held, peak, step | "
        + " | ".join(f"{way}: held | peak | time" for way in ways)
        + " |"
    )
    print("|---|---|" + "---:|" * 3 * len(ways))
    for spec in (spec for spec in models() if only in spec.name):
        torch.manual_seed(0)
        plain = spec.build().to(device)
        batch = batch_for(spec, plain, device)
        variants: dict[str, Any] = {
            "torch": plain,
            "accel": accel.convert(copy.deepcopy(plain)),
            "checkpointing": checkpointed(copy.deepcopy(plain), spec.block),
        }
        if with_compile:
            variants["compile"] = torch.compile(copy.deepcopy(plain))
        times = interleaved({way: functools.partial(step, model, batch) for way, model in variants.items()}, rounds)
        sizes = {way: memory(model, batch) for way, model in variants.items()}
        held, peak = sizes["torch"]
        cells = [
            f"{sizes[way][0] / held:.2f} | {sizes[way][1] / peak:.2f} | {ratio(times[way], times['torch']):.2f}"
            for way in ways
        ]
        base = f"{held / 2**20:.0f} MiB, {peak / 2**20:.0f} MiB, {1e3 * min(times['torch']):.0f} ms"
        print(f"| {spec.name} | {base} | {' | '.join(cells)} |", flush=True)
