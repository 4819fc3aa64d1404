"""Builds accel, tests and times it on the GPU, and writes gpu-report.txt. It ends within ten minutes."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
REPORT = ROOT / "gpu-report.txt"
HAS_GPU = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
WORKERS = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
# A test file that needs a missing package is reported, and the others still run.
PYTEST_OPTIONS = "-q", "--tb=short", "-m", "gpu", "--continue-on-collection-errors"

# Title, the seconds that it may take, the modules that it needs, and Python's arguments.
STEPS = [
    ("build", 50, ["Cython", "setuptools"], ["setup.py", "-q", "build_ext", "--inplace", "-j", "4"]),
    ("doctor", 35, [], ["-m", "accel", "doctor"]),
    ("GPU", 15, [], ["-c", HAS_GPU]),
    ("tests", 290, ["pytest"], ["-m", "pytest", *PYTEST_OPTIONS, *WORKERS]),
    ("ops", 100, [], ["-m", "benchmarks", "ops"]),
    ("models", 100, ["transformers"], ["-m", "benchmarks", "models", "--rounds", "4"]),
]
ESSENTIAL = "build", "GPU"


def attempt(seconds: int, needs: list[str], arguments: list[str]) -> tuple[str, str]:
    """A verdict, and what the step printed."""
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        return f"not run: it needs {', '.join(missing)}", ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, text=True, start_new_session=True, **pipes) as step:
        try:
            output = step.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(step.pid, signal.SIGKILL)
            return f"stopped after {seconds} s", step.communicate()[0]
    return "FAILED" if step.returncode else "ok", output


def main() -> int:
    verdicts = []
    with REPORT.open("w") as report:
        for title, *step in STEPS:
            verdict, output = attempt(*step)
            verdicts.append(verdict)
            print(f"{title}: {verdict}", flush=True)
            print(f"## {title}: {verdict}\n\n{output}", file=report, flush=True)
            if verdict != "ok" and title in ESSENTIAL:
                print(output)
                break
    print(f"The report is in {REPORT}")
    return any(verdict != "ok" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
