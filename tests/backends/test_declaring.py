"""How a kernel's compile-time parameters are given."""

import pytest

from accel._kernels.elementwise import flat, strided
from accel._rules.arithmetic import copy


def test_every_spelling_gives_one_launcher():
    assert flat(copy) is flat(copy, outputs=1) is flat(copy, 1, False, ())
    assert flat(copy, random=True, cuda_lanes=8) is flat(copy, 1, True, (), cuda_lanes=8) is not flat(copy, random=True)
    assert strided(copy, steps=(1, 0), dims=2, outputs=1) is strided(copy, 1, 2, (1, 0))


def test_an_unknown_name_is_refused():
    with pytest.raises(TypeError, match="ouputs"):
        flat(copy, ouputs=2)
