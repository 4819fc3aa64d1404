import pytest

from ..conftest import AS_CUDA, GPU, running_on


@pytest.fixture(params=["cpu", AS_CUDA, *GPU])
def device(request):
    """For `convert`, the emulator comes with the rest of CUDA's choices."""
    with running_on(request.param) as chosen:
        yield chosen
