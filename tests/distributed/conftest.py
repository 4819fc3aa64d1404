import pytest

from .ranks import Ranks


def _group_of(size):
    group = Ranks(size)
    yield group
    group.stop()


@pytest.fixture(scope="package")
def two():
    yield from _group_of(2)


@pytest.fixture(scope="package")
def three():
    yield from _group_of(3)


@pytest.fixture(params=["two", "three"])
def ranks(request):
    return request.getfixturevalue(request.param)
