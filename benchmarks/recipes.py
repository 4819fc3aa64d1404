"""The recipes of examples/recipes.py, each beside its library's own checkpointing."""

import functools
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

from examples import recipes

from .losses import peak_of

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 3


class Size(NamedTuple):
    language_model: str  # on the Hub, or a folder
    tokens: int  # in a sequence, at most
    channels: tuple[int, ...]  # of the U-Net


FULL = Size(SMOL_LM, 512, (160, 320, 640))


class Outcome(NamedTuple):
    peak: int  # of all tensors
    seconds: list[float]  # of each step
    losses: list[float]
    adapters: list[torch.Tensor]  # after training


def _passages(count: int, tokens: int) -> list[str]:
    """From Python's language reference. They differ in length, as real ones do."""
    words = " ".join(topics.values()).split()
    lengths = itertools.cycle(round(tokens * share) for share in (0.5, 0.3, 0.4, 0.7, 0.35))
    return [" ".join(words[start : start + next(lengths)]) for start in range(0, count * tokens, tokens)]


def _measured(model: torch.nn.Module, train: Callable[[list[float]], list[float]], device: torch.device) -> Outcome:
    """`train` notes the time at the start and after each step, and returns the losses."""
    times: list[float] = []
    losses: list[float] = []
    gc.collect()
    weights = {each.data_ptr(): each.nbytes for each in model.state_dict().values()}
    peak = peak_of(lambda: losses.extend(train(times)), device) + sum(weights.values())
    adapters = [each.detach().cpu() for each in model.parameters() if each.requires_grad]
    return Outcome(peak, [end - start for start, end in itertools.pairwise(times)], losses, adapters)


def _with_a_trainer(name: str, size: Size, device: torch.device, with_accel: bool) -> Outcome:
    import datasets
    import transformers as hf

    class Clock(hf.TrainerCallback):
        def __init__(self, times: list[float]) -> None:
            self.times = times

        def on_step_end(self, *_: object, **__: object) -> None:
            self.times.append(time.perf_counter())

        on_train_begin = on_step_end

    def train(times: list[float]) -> list[float]:
        trainer.add_callback(Clock(times))
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    datasets.disable_progress_bars()
    hf.logging.disable_progress_bar()
    hf.set_seed(0)
    tokenizer, texts = hf.AutoTokenizer.from_pretrained(size.language_model), _passages(2 * STEPS, size.tokens)
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "output_dir": folder, "max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 1e-4,
            "bf16": device.type == "cuda", "use_cpu": device.type == "cpu", "logging_steps": 1, "report_to": [],
            "save_strategy": "no", "disable_tqdm": True,
        }  # fmt: skip
        if name == "qlora":
            rows = [tokenizer(text, truncation=True, max_length=size.tokens) for text in texts]
            trainer = recipes.qlora(size.language_model, tokenizer, rows, with_accel, **settings)
        else:
            model = hf.AutoModelForCausalLM.from_pretrained(size.language_model, dtype=torch.float32)
            columns = {"text": texts}
            if name == "dpo":  # a pair is two sequences
                columns = {"prompt": ["Explain Python:\n"] * STEPS, "chosen": texts[:STEPS], "rejected": texts[STEPS:]}
                settings["per_device_train_batch_size"] = 1
            dataset = datasets.Dataset.from_dict(columns)
            trainer = getattr(recipes, name)(model, tokenizer, dataset, with_accel, max_length=size.tokens, **settings)
        return _measured(trainer.model, train, device)


def _with_diffusers(size: Size, device: torch.device, with_accel: bool) -> Outcome:
    import diffusers

    def train(times: list[float]) -> list[float]:
        times.append(time.perf_counter())
        losses = []
        for loss in recipes.diffusers_lora(unet, diffusers.DDPMScheduler(), batches, with_accel):
            times.append(time.perf_counter())
            losses.append(loss)
        return losses

    torch.manual_seed(0)
    attending = len(size.channels) - 1
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=size.channels, cross_attention_dim=size.channels[-1],
        down_block_types=("CrossAttnDownBlock2D",) * attending + ("DownBlock2D",),
        up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D",) * attending,
    ).to(device)  # fmt: skip
    shapes = (4, 4, 32, 32), (4, 77, size.channels[-1])
    batches = [tuple(torch.randn(shape, device=device) for shape in shapes) for _ in range(STEPS)]
    return _measured(unet, train, device)  # type: ignore[arg-type]


RECIPES: dict[str, Callable[[Size, torch.device, bool], Outcome]] = {
    "SFTTrainer": functools.partial(_with_a_trainer, "sft"),
    "DPOTrainer": functools.partial(_with_a_trainer, "dpo"),
    "QLoRA": functools.partial(_with_a_trainer, "qlora"),
    "diffusers": _with_diffusers,
}


def run(device: torch.device, only: str) -> None:
    """A trainer owns its loop, so whole runs take turns: the library's, accel's twice, and the library's."""
    print(f"| recipe, on {device} | way | peak, MiB | step | time | first step | last loss |")
    print("|---|---|" + "---:|" * 5)
    for name, recipe in ((name, recipe) for name, recipe in RECIPES.items() if only in name):
        first, *ours, last = (recipe(FULL, device, with_accel) for with_accel in (False, True, True, False))
        later = {
            way: [each for outcome in runs for each in outcome.seconds[1:]]
            for way, runs in (("checkpointing", (first, last)), ("accel", ours))
        }
        for way, outcome in (("checkpointing", first), ("accel", ours[0])):
            ratio = statistics.median(own / peer for own, peer in zip(later[way], later["checkpointing"], strict=True))
            times = f"{statistics.median(later[way]):.1f} s | {ratio:.2f} | {outcome.seconds[0]:.1f} s"
            print(f"| {name} | {way} | {outcome.peak / 2**20:.0f} | {times} | {outcome.losses[-1]:.4f} |", flush=True)
