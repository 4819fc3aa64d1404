"""Whole training steps, with their loss and their optimizer: all the memory that they need, and their time."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import accel

from .losses import llama, peak_of
from .models import checkpointed
from .timing import interleaved, ratio, seconds

ROUNDS = 6
SGD, ADAMW = {"lr": 1e-3, "momentum": 0.9}, {"lr": 1e-4}


class Way(NamedTuple):
    name: str
    options: dict[str, Any] | None = None  # of `convert`
    checkpoints: bool = False
    steps_in_backward: bool = False
    state_bits: int | None = None


class Job(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    batch: Callable[[], dict[str, Tensor]]
    block: str  # the class that checkpointing wraps
    optimizer: str
    settings: dict[str, float]
    ways: list[Way]


class Training:
    def __init__(self, job: Job, way: Way, device: torch.device) -> None:
        torch.manual_seed(0)
        self.way, self.model = way, job.build().to(device).train()
        self.losses: list[float] = []
        self.batch = {name: tensor.to(device) for name, tensor in job.batch().items()}
        if way.checkpoints:
            checkpointed(self.model, job.block)
        params = [param for param in self.model.parameters() if param.requires_grad]
        if way.options is not None:
            accel.convert(self.model, **way.options)
        if way.steps_in_backward or way.state_bits:
            kind = getattr(accel.optim, f"Fused{job.optimizer}")
            self.optimizer = kind(params, **job.settings, state_bits=way.state_bits)
        else:
            self.optimizer = getattr(torch.optim, job.optimizer)(params, **job.settings, fused=True)

    def step(self) -> None:
        torch.manual_seed(len(self.losses))  # the ways take turns, and should draw the same numbers
        loss = self.model(**self.batch).loss
        if self.way.steps_in_backward:
            with self.optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def lasting_bytes(self) -> int:
        state = [each for entry in self.optimizer.state.values() for each in entry.values()]
        tensors = *self.model.parameters(), *self.model.buffers(), *state, *self.batch.values()
        tensors += tuple(each for name, each in self.model.state_dict().items() if ".weight." in name)  # 4-bit scales
        return sum(each.nbytes for each in tensors if isinstance(each, Tensor))


def resnet() -> nn.Module:
    import transformers as hf

    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))


def smol_lm() -> nn.Module:
    return llama(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3,
        vocab_size=49152, tie_word_embeddings=True,
    )  # fmt: skip


def smol_lm_with_lora() -> nn.Module:
    import peft

    return peft.get_peft_model(smol_lm(), peft.LoraConfig(r=16, target_modules="all-linear"))


def smol_lm_with_qlora() -> nn.Module:
    """As `load_in_4bit` makes it. A layer is quantised when it is first moved to a device."""
    import bitsandbytes as bnb
    import peft

    model = smol_lm()
    for parent in list(model.get_submodule("model.layers").modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear):
                small = bnb.nn.Linear4bit(layer.in_features, layer.out_features, False, torch.float32, quant_type="nf4")
                small.load_state_dict(layer.state_dict())
                setattr(parent, name, small.to("cpu"))
    vars(model)["is_loaded_in_4bit"] = True
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


class Denoiser(nn.Module):
    """DiT-B/2 with LoRA on its attention, and the loss on the noise that it predicts."""

    def __init__(self) -> None:
        import diffusers
        import peft

        super().__init__()
        dit = diffusers.DiTTransformer2DModel(num_layers=12, num_attention_heads=12, attention_head_dim=64)
        adapters = peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
        self.dit = peft.get_peft_model(dit, adapters)

    def forward(self, noise: Tensor, **inputs: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=nn.functional.mse_loss(self.dit(**inputs).sample, noise))


def latents() -> dict[str, Tensor]:
    noisy, noise = torch.randn(2, 4, 4, 32, 32)
    timestep, class_labels = torch.randint(1000, (2, 4))
    return {"hidden_states": noisy, "noise": noise, "timestep": timestep, "class_labels": class_labels}


def images() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.randint(1000, (16,))}


def tokens() -> dict[str, Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.randint(49152, (2, 512)))


def jobs() -> Iterator[Job]:
    usual = [Way("torch"), Way("checkpointing", checkpoints=True), Way("convert", {})]
    limited = Way("+ budget=0.25", {"budget": 0.25})
    yield Job("ResNet-50, SGD", resnet, images, "ResNetBottleNeckLayer", "SGD", SGD, [*usual, limited])
    tight = {"defer_logits": True, "budget": 0.1}
    ways = [*usual, Way("+ defer_logits", {"defer_logits": True}), Way("+ budget=0.1", tight)]
    language = functools.partial(Job, batch=tokens, block="LlamaDecoderLayer", optimizer="AdamW", settings=ADAMW)
    lean = Way("+ step_in_backward", tight, steps_in_backward=True)
    packed = lean._replace(name="+ state_bits=8", state_bits=8)
    yield language("SmolLM2-135M, AdamW", smol_lm, ways=[*ways, lean, packed])
    yield language("SmolLM2-135M, LoRA", smol_lm_with_lora, ways=ways)
    yield language("SmolLM2-135M, QLoRA", smol_lm_with_qlora, ways=ways)
    limited = Way("+ budget=0.15", {"budget": 0.15})
    yield Job("DiT-B/2, LoRA", Denoiser, latents, "BasicTransformerBlock", "AdamW", ADAMW, [*usual, limited])


def run(device: torch.device, only: str, rounds: int) -> None:
    print(f"| training step, on {device} | way | peak, MiB | share | time | first step | last loss |")
    print("|---|---|" + "---:|" * 5)
    for job in (job for job in jobs() if only in job.name):
        trainings = {way.name: Training(job, way, device) for way in job.ways}
        first = {name: seconds(each.step) for name, each in trainings.items()}
        peaks = {name: peak_of(each.step, device) + each.lasting_bytes() for name, each in trainings.items()}
        times = interleaved({name: each.step for name, each in trainings.items()}, rounds, warm_ups=0)
        for name, each in trainings.items():
            label = f"torch ({min(times[name]):.1f} s)" if name == "torch" else name
            memory = f"{peaks[name] / 2**20:.0f} | {peaks[name] / peaks['torch']:.2f}"
            speed = f"{ratio(times[name], times['torch']):.2f} | {first[name]:.1f} s"
            print(f"| {job.name} | {label} | {memory} | {speed} | {each.losses[rounds + 1]:.4f} |", flush=True)
