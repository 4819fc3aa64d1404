"""Say what runs on this machine, and why."""

import importlib.metadata
import os
import platform
import warnings

import torch

from .. import _cache
from .._cpu import target
from .._host.launch import thread_count
from .._runtime import first_use, gate

_PACKAGES = "accel-torch", "torch", "numba", "llvmlite", "numpy", "numba-cuda"
_VECTOR_FEATURES = "sse4.2", "avx2", "fma", "f16c", "avx512f", "avx512bw", "neon", "sve"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _threads() -> str:
    ours, torchs = thread_count(), torch.get_num_threads()
    return f"{ours}, shared with torch" if ours == torchs else f"1 of torch's {torchs}: accel was built without OpenMP"


def _cache_state() -> str:
    folder = _cache.folder()
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        return f"{folder} cannot be written, so each process compiles afresh; ACCEL_CACHE_DIR names another folder"
    sizes = [path.stat().st_size for path in folder.glob("*.kernel")]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"


def _cpu() -> str:
    try:
        gate.is_open(gate.CPU)
        first_use.check(torch.device("cpu"))
    except Exception as error:  # saying what is wrong is this command's job
        return f"kernels FAIL, so accel's ops will raise: {type(error).__name__}: {error}"
    return "kernels: they gave the known answers"


def _gpu(index: int) -> str:
    with warnings.catch_warnings(action="ignore"):
        verdict = (
            "kernels: they gave the known answers" if gate.is_open(index) else f"torch's ops: {gate.refusals[index]}"
        )
    return f"{verdict} ({torch.cuda.get_device_name(index)})"


def run() -> None:
    rows = {"python": platform.python_version(), **{package: _version(package) for package in _PACKAGES}}
    rows["threads"] = _threads()
    features = " ".join(name for name in _VECTOR_FEATURES if name in target.features())
    rows["vectors"] = f"{features or 'the baseline only'} ({target.name()})"
    rows["cpu"] = _cpu()
    rows |= {f"cuda:{index}": _gpu(index) for index in range(torch.cuda.device_count())}
    if not torch.cuda.device_count():
        rows["cuda"] = "none: " + ("torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA")
    rows["other devices"] = "torch's ops: accel has no kernels for them"
    rows["cache"] = _cache_state()
    for name, value in rows.items():
        print(f"{name:15}{value}")
