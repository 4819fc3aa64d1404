"""The processor that Numba compiles for, found without importing Numba."""

import functools
import os
import platform

from llvmlite import binding


@functools.cache
def name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()


@functools.cache
def features() -> frozenset[str]:
    listed = os.environ.get("NUMBA_CPU_FEATURES")
    if listed is None:
        listed = "" if name() == "generic" else binding.get_host_cpu_features().flatten()
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


def has_half_conversions() -> bool:
    x86 = "f16c" in features() and os.environ.get("NUMBA_ENABLE_AVX") != "0"
    return x86 or platform.machine() in ("aarch64", "arm64")


def has_fast_masks() -> bool:
    return "avx512bw" in features()


def describe() -> str:
    return f"{platform.machine()} {name()} {sorted(features())}"
