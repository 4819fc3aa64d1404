import contextlib
import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite(
    "tests.support", "tests.convert.support", "tests.convert.budget_support", "tests.losses.support",
    "tests.optim.support",
)  # fmt: skip
os.environ.setdefault("ACCEL_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernel-cache"))
with contextlib.suppress(ImportError):  # `make gpu-check` runs whatever tests it can
    import hypothesis

    hypothesis.settings.register_profile(
        "accel", deadline=None, derandomize=True, max_examples=25, database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    hypothesis.settings.load_profile("accel")

TARGETS = ["cpu", pytest.param("emulator", marks=pytest.mark.emulator)]
if torch.cuda.is_available():
    TARGETS.append(pytest.param("cuda", marks=pytest.mark.gpu))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def device(request):
    """Runs a test on the CPU kernels, on the CUDA kernels in the emulator (with CPU tensors), and on a GPU."""
    if request.param == "emulator":
        from . import emulator

        with emulator.emulating():
            yield torch.device("cpu")
    else:
        yield torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
