"""What `convert` costs where the host sets the pace: models whose tensors are just large enough to be followed."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import accel

from .models import loss_of, memory
from .timing import interleaved, ratio

ROUNDS = 60


def tiny_models() -> Iterator[tuple[str, nn.Module, Tensor]]:
    import transformers as hf

    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 12, "num_attention_heads": 1}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    tokens = torch.randint(100, (16, 8))
    yield "Llama", hf.LlamaModel(hf.LlamaConfig(vocab_size=100, use_cache=False, **text)), tokens
    yield "BERT", hf.BertModel(hf.BertConfig(vocab_size=100, **no_dropout, **text)), tokens
    resnet = hf.ResNetConfig(layer_type="basic", embedding_size=16, hidden_sizes=[16], depths=[24])
    yield "ResNet", hf.ResNetModel(resnet), torch.randn(4, 3, 32, 32)


def step(model: nn.Module, batch: Tensor) -> None:
    loss_of(model, batch).backward()


def run(device: torch.device, only: str) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    print(f"| tiny model, on {device} | torch's step | accel: held | training step | `no_grad` pass |")
    print("|---|---:|---:|---:|---:|")
    for name, plain, batch in (row for row in tiny_models() if only in row[0]):
        pair = {"torch": plain.to(device), "accel": accel.convert(copy.deepcopy(plain))}
        batch = batch.to(device)
        steps = interleaved({way: functools.partial(step, model, batch) for way, model in pair.items()}, ROUNDS)
        held = memory(pair["accel"], batch)[0] / memory(plain, batch)[0]
        with torch.no_grad():
            passes = interleaved({way: functools.partial(model.eval(), batch) for way, model in pair.items()}, ROUNDS)
        ratios = " | ".join(f"{ratio(times['accel'], times['torch']):.2f}" for times in (steps, passes))
        print(f"| {name} | {1e3 * min(steps['torch']):.0f} ms | {held:.2f} | {ratios} |", flush=True)
    torch.set_num_threads(threads)
