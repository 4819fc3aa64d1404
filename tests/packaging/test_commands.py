import re
import subprocess
import sys

import pytest

from ..support import ROOT


def accel_command(name, python=sys.executable, **options):
    result = subprocess.run([python, "-m", "accel", name], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_demo_succeeded(output):
    (plain_accuracy, plain_held), (accuracy, held), (limited_accuracy, limited_held) = (
        map(
            float, re.search(rf"^{name} +([\d.]+)% +([\d.]+) MiB +[\d.]+ MiB +[\d.]+ ms", output, re.MULTILINE).groups()
        )
        for name in ("torch", "accel", r"budget=0\.25")
    )
    assert min(plain_accuracy, accuracy, limited_accuracy) > 95
    assert held < 0.6 * plain_held and limited_held < 0.26 * plain_held


def test_doctor():
    output = accel_command("doctor", cwd=ROOT)
    assert re.search(r"^cpu +kernels: they gave the known answers", output, re.MULTILINE)
    assert all(f"\n{row}" in output for row in ("torch", "threads", "vectors", "cuda", "cache"))


@pytest.mark.slow
def test_demo():
    assert_demo_succeeded(accel_command("demo", cwd=ROOT))
