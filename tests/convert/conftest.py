import pytest
import torch

from accel._host import tripwires

from ..conftest import AS_CUDA, GPU, running_on


@pytest.fixture(params=["cpu", AS_CUDA, *GPU])
def device(request):
    """For `convert`, the emulator comes with the rest of CUDA's choices."""
    with running_on(request.param) as chosen:
        yield chosen


@pytest.fixture(params=["hooks", "clones"])
def either_detector(request):
    """Unseen writes are noticed by torch's storage hook, or in a torch that has none by copy-on-write clones."""
    wanted = request.param == "hooks"
    if tripwires.use_hooks(wanted) != wanted:
        assert torch.__version__ < "2.13", "this torch has the hook, and accel did not find it"
        pytest.skip("this torch has no storage hook")
    yield request.param
    tripwires.use_hooks(True)
