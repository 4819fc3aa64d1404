"""`make gpu-check` may get only one try on a GPU, so it must lose nothing."""

import io
import os
import subprocess
import sys
import textwrap
import time

import pytest
import torch

from accel._runtime import gate
from benchmarks.gpu_check import card, plan, runner
from benchmarks.gpu_check.runner import CheckStep

from ..support import ROOT

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.gpu_check.at_once"]
NO_OTHER_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def python(title, code, **traits):
    return CheckStep(title, [sys.executable, "-c", code], 1, **traits)


def outcome(*steps, seconds=60):
    report = io.StringIO()
    return runner.run(steps, seconds, os.environ, report), report.getvalue()


@pytest.mark.slow
def test_a_step_that_hangs_keeps_its_tracebacks_and_leaves_time_for_the_next(tmp_path, capsys):
    (tmp_path / "test_two.py").write_text(
        "import time\ndef test_wrong(): assert 1 + 1 == 3\ndef test_endless(): time.sleep(600)\n"
    )
    command = [*PYTEST, str(tmp_path)]
    start = time.monotonic()
    succeeded, report = outcome(
        CheckStep("tests", command, 1, environment=NO_OTHER_PLUGINS), python("next", "print('ran')"), seconds=16
    )
    assert not succeeded and time.monotonic() - start < 16 and capsys.readouterr().out == report
    assert "assert (1 + 1) == 3" in report and "line 3 in test_endless" in report
    assert "tests: FAILED, and stopped" in report and "\nran\n" in report and "next: ok" in report


@pytest.mark.parametrize("essential", [False, True])
def test_a_step_that_only_runs_out_of_time_is_no_failure_unless_the_others_need_it(essential):
    succeeded, report = outcome(python("slow", "import time; time.sleep(600)", essential=essential), seconds=2.3)
    assert succeeded != essential and "slow: unfinished, with no failure so far" in report and "FAILED" not in report


@pytest.mark.slow
def test_a_test_that_breaks_the_gpu_does_not_fail_the_others(tmp_path):
    (tmp_path / "test_two.py").write_text(
        textwrap.dedent("""
            import sys
            from unittest import mock

            def test_illegal_access():
                sys.modules["torch"] = mock.Mock(**{"cuda.synchronize.side_effect": RuntimeError("illegal access")})

            def test_later():
                assert "torch" not in sys.modules
        """)
    )
    command = [*PYTEST, "-p", "xdist.plugin", "-n", "1", "-v", str(tmp_path)]
    succeeded, report = outcome(CheckStep("tests", command, 1, environment=NO_OTHER_PLUGINS))
    assert not succeeded and "test_illegal_access has left the GPU unusable: illegal access" in report
    assert "1 failed, 2 passed" in report  # its call passed, and its worker is replaced


def test_lines_are_passed_on_as_they_come(tmp_path):
    path = tmp_path / "report"
    waits = f"print('early')\nwhile 'early' not in open({str(path)!r}).read(): pass"
    with path.open("w", buffering=1) as report:
        assert runner.run([python("waits", waits)], 20, os.environ, report)


def test_it_stops_after_an_essential_step_fails():
    succeeded, report = outcome(python("first", "raise OSError('the cause')", essential=True), python("later", ""))
    assert not succeeded and "OSError: the cause" in report and "later: not run" in report


@pytest.mark.parametrize("optional", [False, True])
def test_only_an_optional_step_may_lack_its_tool(optional):
    succeeded, report = outcome(python("step", "", lacks=["a tool"], optional=optional))
    assert succeeded == optional and "step: not run: it needs a tool" in report


def test_refused_kernels_are_an_error_with_its_cause(monkeypatch, capsys):
    def broken():
        raise OSError("no driver")

    monkeypatch.setattr(gate, "_usable", {})
    monkeypatch.setattr(gate, "refusals", {})
    monkeypatch.setattr(gate, "serves", lambda x: gate.admit(7, x.device, broken))
    monkeypatch.setattr(card.doctor, "run", lambda: print("versions"))
    with pytest.raises(UserWarning, match="no driver") as caught:
        card.admit(torch.device("cpu"))
    assert isinstance(caught.value.__context__, OSError) and capsys.readouterr().out == "versions\n"


def test_nvvm_is_found_beside_nvcc(tmp_path):
    for name in ("bin/nvcc", "nvvm/lib64/libnvvm.so.4"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    variables = {"PATH": str(tmp_path / "bin")}
    assert plan.environment(variables)["CUDA_HOME"] == str(tmp_path)
    assert plan.environment(variables | {"CUDA_HOME": "mine"})["CUDA_HOME"] == "mine"


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_a_rehearsal_of_the_whole_check(tmp_path):
    path = tmp_path / "new folder" / "report.txt"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"REPORT={path}", "CHECK=--rehearse --seconds 2900"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    report = path.read_text()
    assert report.partition("## Summary")[2].split("\n")[2:-1] == [f"{step.title}: ok" for step in plan.steps(True)]
    assert report.count(" passed") == 7 and "| the same, 7x7 |" in report and "| BERT-base | accel, budget" in report
