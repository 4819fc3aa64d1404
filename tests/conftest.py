import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite(
    "tests.support", "tests.convert.support", "tests.convert.budget_support", "tests.losses.support",
    "tests.optim.support",
)  # fmt: skip
os.environ.setdefault("ACCEL_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernel-cache"))
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # or one ulp in an input would move a product by many
with contextlib.suppress(ImportError):  # `make gpu-check` runs whatever tests it can
    import hypothesis

    hypothesis.settings.register_profile(
        "accel", deadline=None, derandomize=True, max_examples=25, database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    hypothesis.settings.load_profile("accel")

GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()
EMULATOR = pytest.param("emulator", marks=pytest.mark.emulator)
AS_CUDA = pytest.param("as_cuda", marks=[pytest.mark.emulator, pytest.mark.as_cuda])


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_if_emulated") and item.get_closest_marker("emulator"):
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def lasting_objects_frozen():
    """Imports and compiled kernels leave millions of objects, which each full collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def running_on(target):
    from accel._runtime import gate

    if target == "cpu":
        assert gate.has_kernels(gate.CPU)  # a test that launches a kernel itself may be the first to run
        yield torch.device("cpu")
    elif target == "cuda":
        from .support import following_small_tensors

        assert gate.is_open(0), gate.refusals.get(0)  # or a test would count the launches of the known answers
        with following_small_tensors("cuda"):
            yield torch.device("cuda", 0)
    else:
        from . import as_cuda, emulator

        with as_cuda.pretending() if target == "as_cuda" else emulator.emulating():
            yield torch.device("cpu")


@pytest.fixture(params=["cpu", EMULATOR, *GPU])
def device(request):
    """Runs a test on the CPU kernels, on the CUDA kernels in the emulator (with CPU tensors), and on a GPU."""
    with running_on(request.param) as chosen:
        yield chosen


@pytest.fixture(params=["cpu", AS_CUDA])
def either_way(request):
    """For a test that makes CPU tensors: runs it as it is, and with CUDA's choices."""
    with running_on(request.param):
        yield request.param


@pytest.fixture(params=[AS_CUDA, *GPU])
def gpu(request):
    """Runs a test with CUDA's choices on CPU tensors, and on a GPU."""
    with running_on(request.param) as chosen:
        yield chosen


@pytest.fixture
def real_gpu():
    """For what has no stand-in, such as streams. Mark the test `gpu` too."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with running_on("cuda") as chosen:
        yield chosen
