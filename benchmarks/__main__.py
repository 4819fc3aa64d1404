import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from . import bandwidth, budgets, host, losses, mixed_precision, models, narrow, ops, planning, recipes, steps

GROUPS = "steps", "recipes", "ops", "models", "budgets", "narrow", "losses", "host", "planning", "collectives"
FOR_A_GPU = {"bandwidth": bandwidth.run, "autocast": mixed_precision.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
    parser.add_argument("group", nargs="?", choices=(*GROUPS, *FOR_A_GPU), help="by default all that suit the device")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--only", default="", help="the rows whose name has this in it; budgets takes several: BERT,ViT"
    )
    parser.add_argument("--compile", action="store_true", help="show torch.compile beside the models")
    parser.add_argument("--rounds", type=int, help="of each model; budgets takes what fits in two minutes by default")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where budgets draws peak memory against time")
    args = parser.parse_args()
    if args.group in (None, "steps"):
        steps.run(args.device, args.only, args.rounds or steps.ROUNDS)
    if args.group in (None, "recipes"):
        recipes.run(args.device, args.only)
    if args.group in (None, "ops"):
        ops.run(args.device, args.only)
        if args.device.type == "cpu" and not args.only:
            print(
                "\naccel asks for huge pages under large outputs. With THP_MEM_ALLOC_ENABLE=1, torch does too:",
                flush=True,
            )
            command = [sys.executable, "-m", "benchmarks", "ops", "--device", "cpu", "--only", "relu 32M"]
            subprocess.run(command, env=os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}, check=True)
    if args.group in (None, "models"):
        models.run(args.device, args.only, args.compile, args.rounds or 12)
    if args.group in (None, "budgets"):
        budgets.run(args.device, args.only, args.compile, args.rounds, args.chart)
    if args.group in (None, "narrow"):
        narrow.run(args.device, args.only, args.rounds or narrow.ROUNDS)
    if args.group in (None, "losses"):
        losses.run(args.device, args.only, args.rounds)
    if args.group in (None, "host"):
        host.run(args.device, args.only, args.rounds or host.ROUNDS)
        host.run_optimizers(args.device, args.only, args.rounds or host.ROUNDS)
    if args.group in (None, "planning"):
        planning.run(args.device, args.only, args.rounds or planning.ROUNDS)
    for group, run in FOR_A_GPU.items():
        is_wanted = args.group == group or (args.group is None and args.device.type == "cuda")
        if is_wanted and not run(args.device, args.only):
            sys.exit(1)
    if args.group in (None, "collectives"):
        subprocess.run([sys.executable, Path(__file__).with_name("collectives.py")], check=True)


if __name__ == "__main__":
    main()
