"""The steps, the most important first, and their environment."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from .runner import ROOT, CheckStep

PYTHON = sys.executable
_KERNELS = "tests/backends", "tests/ops", "tests/nn", "tests/comm"
_WALKS = "tests/backends/test_cuda_walks.py"
_BUDGETS = "tests/convert/test_budget_on_a_gpu.py", "tests/convert/test_streams_and_graphs.py"
_MOST_WORKERS = 12  # each has a context on the GPU, of about half a gigabyte


def _toolkits(variables: Mapping[str, str]) -> Iterator[Path]:
    if nvcc := shutil.which("nvcc", path=variables.get("PATH")):
        yield Path(nvcc).resolve().parents[1]
    yield from sorted(Path("/usr/local").glob("cuda*"))


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Without its wheel, numba-cuda finds NVVM only where CUDA_HOME points. All steps share their compiled kernels."""
    chosen = {"ACCEL_CACHE_DIR": str(ROOT / "build/kernel-cache"), "HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "passive"}
    with_nvvm = [folder for folder in _toolkits(variables) if any(folder.glob("nvvm/lib64/libnvvm.so*"))]
    if with_nvvm and "CUDA_PATH" not in variables:
        chosen["CUDA_HOME"] = str(with_nvvm[0])
    return chosen | dict(variables)


def _missing(*modules: str) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def _workers(most: int) -> list[str]:
    return [] if _missing("xdist") else ["-n", str(min(most, os.cpu_count() or 1)), "--dist", "worksteal"]


def _sanitizer() -> str | None:
    folders = [os.environ.get("PATH", ""), *(str(each / "bin") for each in _toolkits(os.environ))]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def steps(rehearse: bool) -> list[CheckStep]:
    pytest = [
        PYTHON, "-m", "pytest", "-m", "emulator and not slow" if rehearse else "gpu and not slow", "-q", "--tb=short",
        "-p", "benchmarks.gpu_check.at_once", "--continue-on-collection-errors", "--disable-warnings",
    ]  # fmt: skip

    def tests(title: str, weight: float, *paths: str) -> CheckStep:
        return CheckStep(
            title, [*pytest, *_workers(_MOST_WORKERS), *paths], weight, lacks=_missing("pytest", "hypothesis")
        )

    def sanitized(tool: str, weight: float, *selection: str) -> CheckStep:
        """Only accel's kernels are watched. Without torch's cache, each tensor's bounds are those of an allocation."""
        found = "env" if rehearse else _sanitizer()
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", "--kernel-name", "kns=do_grid"]
        command = [found or "", *([] if rehearse else options), *pytest, *_workers(4), *selection]
        return CheckStep(
            f"compute-sanitizer, {tool}", command, weight,
            lacks=_missing("pytest", "hypothesis") + ["compute-sanitizer"] * (not found), optional=True,
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )  # fmt: skip

    def card(part: str) -> list[str]:
        return [PYTHON, "-m", "benchmarks.gpu_check.card", part, *["--rehearse"] * rehearse]

    build = [PYTHON, "setup.py", "-q", "build_ext", "--inplace", "-j", "8"]
    return [
        CheckStep("build", build, 0, essential=True, lacks=_missing("Cython", "setuptools")),
        CheckStep("known answers", card("admit"), 0, essential=True),
        tests("kernels", 70, *_KERNELS),
        tests("gradients of whole models", 50, "tests/convert", "tests/report", *(f"--ignore={x}" for x in _BUDGETS)),
        tests("budgets, streams and graphs", 25, *_BUDGETS),
        tests("losses and optimizers", 55, "tests/losses", "tests/optim"),
        tests("the report under cudaMallocAsync", 15, "tests/report/test_advice.py")._replace(
            environment={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
        ),
        sanitized("memcheck", 30, _WALKS, "tests/ops/test_masked.py", "tests/ops/test_pooling.py"),
        sanitized("racecheck", 15, _WALKS, "-k", "a_block"),
        CheckStep("speed of ops", card("ops"), 40),
        CheckStep("speed of models", card("models"), 100, lacks=_missing("transformers")),
    ]
