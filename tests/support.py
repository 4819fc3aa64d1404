"""What the tests share."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from accel._host.launch import launch_count
from accel._lanes.kernel import KernelSpec
from accel._runtime import devices, gate

ROOT = Path(__file__).parent.parent
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


@contextlib.contextmanager
def kernels_run(at_least=1, at_most=None):
    """Fails if the block was served by torch's ops."""
    before = launch_count()
    yield
    launched = launch_count() - before
    assert launched >= at_least, f"only {launched} kernels ran"
    assert at_most is None or launched <= at_most, f"{launched} kernels ran"


@contextlib.contextmanager
def cuda_specs(device):
    """A set that gets the spec of each CUDA kernel that the block launches."""
    found, backend = set(), gate.backend_of(torch.empty(0, device=device))
    load = backend.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "variants", {})
        patch.setattr(backend, "load", lambda *call: (found.add(KernelSpec.of(*call, cuda=True)), load(*call))[1])
        yield found


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def with_behaviour(device_type, behaviour):
    before = devices.behaviour_of(torch.device(device_type))
    devices.assign(device_type, behaviour)
    try:
        yield
    finally:
        devices.assign(device_type, before)


def following_small_tensors(device_type):
    """A GPU's behaviour, except that `convert` acts on the small tensors of the tests."""
    return with_behaviour(device_type, devices.CUDA._replace(fewest_bytes=devices.CPU.fewest_bytes))


def saved_bytes(run):
    """The bytes of the distinct storages that autograd keeps during `run`."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


def run_python(code, timeout=240, **environment):
    """Runs code in a fresh process, and returns it once it has succeeded."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=timeout, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def peak_bytes(run, device="cpu"):
    """The most that torch's allocator holds during `run`, beyond what it held before.

    On a GPU each block counts as a multiple of 512 bytes, and a thread's first matrix product adds cuBLAS's workspace.
    """
    if torch.device(device).type == "cuda":
        gc.collect()  # garbage that is freed during `run` would hide as much
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def with_slow(values, *slow, mark=pytest.mark.slow):
    """Parameters, of which `make test` leaves out the slow ones."""
    assert all(each in values for each in slow) and len(slow) < len(values)
    return [pytest.param(each, marks=[mark] * (each in slow)) for each in values]
