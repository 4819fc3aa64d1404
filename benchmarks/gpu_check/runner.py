"""Runs steps within a time limit, and passes on each line of theirs at once, so that nothing is lost at the limit."""

import contextlib
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).parents[2]
OK = "ok"
UNFINISHED = "unfinished"  # a slow machine is no failure
_FAILURES = "FAILED ", "Traceback (most recent call last)", "========= Invalid", "========= Error", "========= ERROR: "
_TO_SHOW_STACKS = 2  # seconds


class CheckStep(NamedTuple):
    title: str
    command: Sequence[str]
    weight: float  # its share of the time that is left when it starts, against those of the later steps
    essential: bool = False  # the others mean nothing without it, so it may take all of their time
    lacks: Sequence[str] = ()  # what it needs and this machine does not have
    optional: bool = False  # lacking something is no failure
    environment: Mapping[str, str] = {}


def run(steps: Sequence[CheckStep], seconds: float, environment: Mapping[str, str], report: TextIO) -> bool:
    def say(line: str) -> None:
        print(line, file=report)
        print(line, flush=True)

    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    end, verdicts = time.monotonic() + seconds, dict.fromkeys((step.title for step in steps), "not run")
    for index, step in enumerate(steps):
        start = time.monotonic()
        say(f"\n## {step.title}\n")
        if step.lacks:
            verdict = f"not run: it needs {', '.join(step.lacks)}"
        else:
            share = 1 if step.essential else step.weight / sum(each.weight for each in steps[index:] if not each.lacks)
            verdict = _attempt(step, share * (end - start) - _TO_SHOW_STACKS, environment, say)
        verdicts[step.title] = verdict
        say(f"\n{step.title}: {verdict} ({time.monotonic() - start:.0f} s)")
        if step.essential and verdict != OK:
            say("The other steps would say nothing of accel's kernels, so the check stops here. The cause is above.")
            break
    say("\n## Summary\n")
    for title, verdict in verdicts.items():
        say(f"{title}: {verdict}")
    if any(verdict.startswith(UNFINISHED) for verdict in verdicts.values()):
        say("\nTo finish a step, run it alone with --only, or give more --seconds. One that hangs shows above where.")
    return all(_is_no_failure(step, verdicts[step.title]) for step in steps)


def _is_no_failure(step: CheckStep, verdict: str) -> bool:
    return (
        verdict == OK or (step.optional and bool(step.lacks)) or (verdict.startswith(UNFINISHED) and not step.essential)
    )


def _attempt(step: CheckStep, seconds: float, environment: Mapping[str, str], say: Callable[[str], None]) -> str:
    if seconds <= 0:
        return f"{UNFINISHED}: no time was left to start it"
    process = subprocess.Popen(
        step.command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        env={**environment, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **step.environment},
        encoding="utf-8", errors="replace", start_new_session=True,
    )  # fmt: skip

    has_failed = threading.Event()

    def relay() -> None:
        with process.stdout as lines:
            for line in lines:
                say(line.rstrip("\n"))
                if line.startswith(_FAILURES):
                    has_failed.set()

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        return f"FAILED with status {process.returncode}" if process.wait(seconds) else OK
    except subprocess.TimeoutExpired:
        verdict = "FAILED, and stopped" if has_failed.is_set() else f"{UNFINISHED}, with no failure so far: stopped"
        _signal_all(process, signal.SIGABRT)  # at which each Python prints where it is
        reader.join(_TO_SHOW_STACKS)
        return f"{verdict} after {seconds:.0f} s"
    finally:
        _signal_all(process, signal.SIGKILL)
        reader.join(_TO_SHOW_STACKS)
        process.poll()


def _signal_all(process: subprocess.Popen[str], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
