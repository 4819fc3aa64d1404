"""The steps that run on the card itself: the known answers, and the timings."""

import argparse
import contextlib
import sys
import warnings

import torch

from accel._cli import doctor
from accel._runtime import gate

from .. import bandwidth, mixed_precision


def admit(device: torch.device) -> None:
    """Raises with the cause, where accel would only warn and go on with torch's ops."""
    try:
        if device.type == "cuda" and not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} finds no GPU. `--rehearse` runs the steps without one.")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "accel uses torch's ops")
            if not gate.serves(torch.ones(1, device=device)):
                sys.exit(f"accel has no kernels for {device}: is this torch built for ROCm?")
    finally:
        doctor.run()


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=("admit", "ops", "models"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    device = torch.device("cpu" if args.rehearse else "cuda")
    with contextlib.ExitStack() as stack:
        if args.rehearse:
            from tests import as_cuda

            stack.enter_context(as_cuda.pretending())
        if args.part == "admit":
            admit(device)
            return 0
        benchmark = bandwidth if args.part == "ops" else mixed_precision
        return not benchmark.run(device, only="", tiny=args.rehearse)


if __name__ == "__main__":
    sys.exit(main())
