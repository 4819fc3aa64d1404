"""What each budget buys and costs, beside checkpointing and the budget of torch.compile."""

import copy
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import accel

from .models import Model, batch_for, checkpointed, memory, models, step
from .timing import interleaved, ratio

BUDGETS = 0.5, 0.35, 0.25, 0.15, 0
COMPILED_BUDGETS = 1, 0.5, 0.25, 0  # fewer, since each compiles the whole model; 1 is torch's default
SECONDS = 100  # for one model; its rounds take what the two steps that measure memory have left
FEWEST_ROUNDS, MOST_ROUNDS = 3, 24


def chosen_models() -> Iterator[Model]:
    specs = {spec.name: spec for spec in models()}

    def changed(name: str, title: str, **changes: Any) -> Model:
        return specs[name]._replace(name=title, build=functools.partial(specs[name].build, **changes))

    yield specs["ResNet-50"]
    yield specs["MobileNetV2"]
    # The full embedding's new gradient is half of torch's peak until it is added to the old, and no budget covers it.
    yield changed("BERT", "BERT, 2,000 words", vocab_size=2000)
    yield specs["ViT"]
    yield changed("Llama", "Llama, 12 layers", num_hidden_layers=12)


def compiled(model: nn.Module, budget: float) -> Any:
    # A backend of its own, or Dynamo would reuse what it has compiled for another copy, under another budget.
    def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        with torch._functorch.config.patch(activation_memory_budget=budget):
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    return torch.compile(model, backend=backend)


def variants_of(plain: nn.Module, block: str, with_compile: bool) -> dict[str, nn.Module]:
    fresh = functools.partial(copy.deepcopy, plain)
    variants = {"torch": plain, "convert": accel.convert(fresh())}
    variants |= {f"convert, budget {budget}": accel.convert(fresh(), budget=budget) for budget in BUDGETS}
    variants["checkpointing, half"] = checkpointed(fresh(), block, every=2)
    variants["checkpointing, all"] = checkpointed(fresh(), block)
    if with_compile:
        torch.compiler.reset()  # models share some functions, and Dynamo gives up on one after eight compilations
        variants |= {f"compile, budget {budget}": compiled(fresh(), budget) for budget in COMPILED_BUDGETS}
    for model in variants.values():
        for param in model.parameters():
            param.grad = torch.zeros_like(param)  # so that the first step's peak does not count the gradients either
    return variants


def rows_of(spec: Model, device: torch.device, with_compile: bool, rounds: int | None) -> Iterator[list[str]]:
    torch.manual_seed(0)
    plain = spec.build().to(device)
    batch = batch_for(spec, plain, device)
    variants = variants_of(plain, spec.block, with_compile)
    steps = {way: functools.partial(step, model, batch) for way, model in variants.items()}
    for way in (way for way in steps if not way.startswith("convert")):
        steps[way]()
    first_peaks = {way: memory(model, batch)[1] for way, model in variants.items() if way.startswith("convert")}

    start = time.perf_counter()
    sizes = {way: memory(model, batch) for way, model in variants.items()}
    rounds_that_fit = int(SECONDS / (time.perf_counter() - start)) - 2
    times = interleaved(steps, rounds or min(max(rounds_that_fit, FEWEST_ROUNDS), MOST_ROUNDS), warm_ups=0)

    torch_held, torch_peak = sizes["torch"]
    base = f"{torch_held / 2**20:.0f} MiB, {torch_peak / 2**20:.0f} MiB, {1e3 * min(times['torch']):.0f} ms"
    for way, (held, peak) in sizes.items():
        yield [
            spec.name,
            f"torch ({base}; rounds: {len(times[way])})" if way == "torch" else way,
            f"{held / torch_held:.2f}",
            f"{peak / torch_peak:.2f}",
            f"{first_peaks[way] / torch_peak:.2f}" if way in first_peaks else "",
            f"{ratio(times[way], times['torch']):.2f}",
        ]


def run(device: torch.device, only: str, with_compile: bool, rounds: int | None, chart: Path | None) -> None:
    print(f"| budgets, on {device} | way | held | peak | first step's peak | time |")
    print("|---|---|" + "---:|" * 4)
    rows = []
    for spec in chosen_models():
        if any(part in spec.name for part in only.split(",")):
            for row in rows_of(spec, device, with_compile, rounds):
                print(f"| {' | '.join(row)} |", flush=True)
                rows.append(row)
    if chart is not None and rows:
        from .chart import draw_budgets  # only this needs matplotlib

        draw_budgets(rows, chart)
