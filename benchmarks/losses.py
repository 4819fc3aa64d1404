"""Losses over many classes: alone, with their head, and in a language model that is mostly head."""

import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as TF
from torch import Tensor, nn

import accel

from .models import checkpointed
from .timing import Run, interleaved, ratio

F = accel.nn.functional
TOKENS, FEATURES, CLASSES = 1024, 576, 32000
VOCABULARY = 49152  # SmolLM2's
CHUNKS = 64, 128, 256, 512  # rows, for torch's own `linear_cross_entropy`; 1,024 would be all of them
Ways = dict[str, Run]  # the first is the one that the others are compared with


def peak_of(run: Run, device: torch.device) -> int:
    """The most that torch's allocator hands out during `run`, gradients included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def differentiated(loss: Callable[..., Tensor], *leaves: Tensor) -> Run:
    return lambda: torch.autograd.grad(loss(*leaves), leaves)


def cross_entropy(device: torch.device) -> Ways:
    logits = torch.randn(TOKENS, CLASSES, device=device, requires_grad=True)
    target = torch.randint(CLASSES, (TOKENS,), device=device)
    functions = {"torch": TF.cross_entropy, "accel": F.cross_entropy}
    return {way: differentiated(functools.partial(f, target=target), logits) for way, f in functions.items()}


def linear_cross_entropy(device: torch.device, ignored: float = 0) -> Ways:
    hidden = torch.randn(TOKENS, FEATURES, device=device, requires_grad=True)
    weight = (0.05 * torch.randn(CLASSES, FEATURES, device=device)).requires_grad_()
    target = torch.randint(CLASSES, (TOKENS,), device=device)
    target[torch.rand(TOKENS, device=device) < ignored] = -100
    losses: dict[str, Callable[..., Tensor]] = {
        "torch, unfused": lambda h, w: TF.cross_entropy(TF.linear(h, w), target)
    }
    if hasattr(nn, "LinearCrossEntropyOptions"):
        for rows in CHUNKS:
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
            losses[f"torch, chunks of {rows}"] = functools.partial(
                TF.linear_cross_entropy, target=target, options=options
            )
    losses["accel"] = functools.partial(F.linear_cross_entropy, target=target)
    ways = {way: differentiated(loss, hidden, weight) for way, loss in losses.items()}
    if chunked := {way: run for way, run in ways.items() if "chunks" in way}:
        times = interleaved(chunked, rounds=3, warm_ups=1)
        fastest = min(times, key=lambda way: statistics.median(times[way]))
        ways = {way: run for way, run in ways.items() if way == fastest or way not in chunked}
    return ways


def entropy(logits: Tensor, teacher: Callable[[], Tensor]) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1).mean()


def distillation(logits: Tensor, teacher: Callable[[], Tensor]) -> Tensor:
    with torch.no_grad():
        target = TF.softmax(teacher() / 2, dim=-1)
    return TF.kl_div(TF.log_softmax(logits / 2, dim=-1), target, reduction="batchmean")


def with_its_head(loss: Callable[[Tensor, Callable[[], Tensor]], Tensor], device: torch.device) -> Ways:
    hidden = torch.randn(TOKENS, FEATURES, device=device, requires_grad=True)
    plain = [nn.Linear(FEATURES, VOCABULARY, bias=False, device=device) for _ in range(2)]
    converted = [accel.convert(copy.deepcopy(head), defer_logits=True) for head in plain]

    def run_of(student: nn.Module, teacher: nn.Module) -> Run:
        return differentiated(lambda x, _: loss(student(x), lambda: teacher(x)), hidden, *student.parameters())

    return {"torch": run_of(*plain), "convert, defer_logits": run_of(*converted)}


def segmentation(device: torch.device, memory_format: torch.memory_format) -> Ways:
    logits = torch.randn(2, 150, 256, 256, device=device).contiguous(memory_format=memory_format).requires_grad_()
    target = torch.randint(150, (2, 256, 256), device=device)
    functions = {"torch": TF.cross_entropy, "accel": F.cross_entropy}
    return {way: differentiated(functools.partial(f, target=target), logits) for way, f in functions.items()}


def generation(device: torch.device) -> Ways:
    plain, prompt = small_llama().to(device).eval(), torch.randint(CLASSES, (1, 16), device=device)
    models = {"convert": False, "convert, defer_logits": True}
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    return {
        way: functools.partial(accel.convert(copy.deepcopy(plain), defer_logits=defers).generate, prompt, **settings)
        for way, defers in models.items()
    }


def training(build: Callable[[], nn.Module], device: torch.device, **ways: Callable[[nn.Module], Any]) -> Ways:
    def stepper(prepare: Callable[[nn.Module], Any]) -> Run:
        torch.manual_seed(0)
        model = prepare(build().to(device).train())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        tokens = torch.randint(model.config.vocab_size, (2, TOKENS // 2), device=device)

        def step() -> None:
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    usual = {"torch": lambda model: model, "checkpointing": lambda model: checkpointed(model, "LlamaDecoderLayer")}
    return {way: stepper(prepare) for way, prepare in (usual | ways).items()}


def llama(**settings: Any) -> nn.Module:
    import transformers as hf

    return hf.LlamaForCausalLM(hf.LlamaConfig(use_cache=False, **settings))


def small_llama() -> nn.Module:
    return llama(hidden_size=256, intermediate_size=704, num_hidden_layers=2, num_attention_heads=4, vocab_size=CLASSES)


def jobs(device: torch.device) -> Iterator[tuple[str, Callable[[], Ways]]]:
    deferring = {"convert": accel.convert, "convert, defer_logits": functools.partial(accel.convert, defer_logits=True)}
    yield "cross_entropy", lambda: cross_entropy(device)
    yield "linear_cross_entropy", lambda: linear_cross_entropy(device)
    yield "the same, half of the labels ignored", lambda: linear_cross_entropy(device, 0.5)
    yield "entropy", lambda: with_its_head(entropy, device)
    yield "distillation", lambda: with_its_head(distillation, device)
    yield "segmentation", lambda: segmentation(device, torch.contiguous_format)
    yield "segmentation, channels last", lambda: segmentation(device, torch.channels_last)
    yield "small Llama", lambda: training(small_llama, device, **deferring)
    yield "generating 32 tokens with it", lambda: generation(device)


def run(device: torch.device, only: str, rounds: int | None) -> None:
    print(f"| losses, on {device} | way | peak | time |\n|---|---|---:|---:|")
    for name, make_ways in (job for job in jobs(device) if only in job[0]):
        ways = make_ways()
        times = interleaved(ways, rounds or 12)
        peaks = {way: peak_of(each, device) for way, each in ways.items()}
        first = next(iter(ways))
        base = f"{first} ({peaks[first] / 2**20:.0f} MiB, {1e3 * min(times[first]):.0f} ms)"
        for way in ways:
            cells = f"{peaks[way] / peaks[first]:.2f} | {ratio(times[way], times[first]):.2f}"
            print(f"| {name} | {base if way == first else way} | {cells} |", flush=True)
