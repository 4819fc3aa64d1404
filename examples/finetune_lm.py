"""Fine-tunes a language model on a text file, in little memory: python examples/finetune_lm.py notes.txt

It needs `transformers` and `tqdm`, and downloads the model on first use. The three lines that differ from plain PyTorch
are marked; `--plain` leaves them out, for comparison.
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

import accel


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def share_or_size(text: str) -> float | str:
    try:
        budget: float | str = float(text)
    except ValueError:
        budget = text
    try:
        accel.convert(torch.nn.Identity(), budget=budget)  # a bad one should not wait for the download
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from error
    return budget


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder")
    parser.add_argument("--output", type=Path, default="finetuned", help="a new folder, for the model and its losses")
    parser.add_argument("--steps", type=positive, default=100, help="of the optimizer")
    parser.add_argument("--batch", type=positive, default=2, help="passages in a step")
    parser.add_argument("--length", type=positive, default=512, help="tokens that are predicted in a passage")
    parser.add_argument("--lr", type=float, default=5e-5, help="the first learning rate, which falls to zero")
    parser.add_argument("--budget", type=share_or_size, default=0.1, help="a share of torch's activations, or a size")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--state-bits", type=int, choices=[8], help="shrink the optimizer's state, for less precision")
    either.add_argument("--plain", action="store_true", help="train without accel")
    return parser.parse_args()


def read(path: Path, encoding: str) -> str:
    hint = "Save it as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16."
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"Cannot read {path}: {error}. {hint}")
    if "\0" in text:
        sys.exit(f"{path} has zero bytes, so it is not text in {encoding}. {hint}")
    if not text.strip():
        sys.exit(f"{path} has no text.")
    return text


def train(model: torch.nn.Module, tokens: torch.Tensor, args: argparse.Namespace) -> list[float]:
    if args.plain:
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    else:
        accel.convert(model, budget=args.budget, defer_logits=True)  # 1
        optimizer = accel.optim.FusedAdamW(model.parameters(), lr=args.lr, state_bits=args.state_bits)  # 2
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    passages = tokens.unfold(0, min(args.length + 1, len(tokens)), 1)  # a view, with a row for each place in the text
    has_bfloat16 = tokens.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    losses = []
    with tqdm(range(args.steps), unit="step") as progress:
        for _ in progress:
            batch = passages[torch.randint(len(passages), (args.batch,))]
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=has_bfloat16):
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            with contextlib.nullcontext() if args.plain else optimizer.step_in_backward():  # 3
                loss.backward()
            if args.plain:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", peak=f"{peak_mib(tokens.device):.0f} MiB")
    return losses


def peak_mib(device: torch.device) -> float:
    """Of torch's tensors on a GPU, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    status = Path("/proc/self/status").read_text()  # getrusage would count the peak of the parent process too
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**10


def main() -> None:
    args = arguments()
    text = read(args.text, args.encoding)
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        sys.exit(f"{args.output} exists already. Name a new folder with --output.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    if len(tokens) < 2:
        sys.exit(f"{args.text} is one token long, so there is nothing to predict.")
    args.output.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    print(f"Training {args.model} on {len(tokens)} tokens, on {device}.")

    torch.manual_seed(0)
    start = time.perf_counter()
    losses = train(model, tokens, args)
    seconds = (time.perf_counter() - start) / args.steps
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}, {seconds:.2f} s a step, peak: {peak_mib(device):.0f} MiB")

    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    (args.output / "losses.txt").write_text("".join(f"{loss}\n" for loss in losses))
    print(f"Saved in {args.output}. It loads without accel.")


if __name__ == "__main__":
    main()
