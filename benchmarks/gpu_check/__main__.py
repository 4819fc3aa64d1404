import argparse
import os
import sys
from pathlib import Path

from . import plan, runner

SECONDS = 450


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check", description="Builds accel, and tests and times it on a GPU, offline."
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="gets all that is printed")
    parser.add_argument("--seconds", type=float, default=SECONDS, help=f"for all steps together; {SECONDS} by default")
    parser.add_argument("--only", default="", help="the steps whose title has this in it, and those that they need")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: on CPU tensors and in the emulator")
    args = parser.parse_args()
    every_step = plan.steps(args.rehearse)
    if not any(args.only in step.title for step in every_step):
        parser.error(f"no step has {args.only!r} in its title: {', '.join(step.title for step in every_step)}")
    try:
        args.report.parent.mkdir(parents=True, exist_ok=True)
        report = args.report.open("w", encoding="utf-8", buffering=1)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    with report:
        steps = [step for step in every_step if step.essential or args.only in step.title]
        succeeded = runner.run(steps, args.seconds, plan.environment(os.environ), report)
    print(f"The report is in {args.report}")
    return not succeeded


if __name__ == "__main__":
    sys.exit(main())
