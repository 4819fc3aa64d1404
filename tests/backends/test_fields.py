"""What accel reads straight from torch's C++ tensor is what torch says."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from accel._host import fields

from ..convert.support import Lambda, assert_follows


def test_all_three_are_found():
    offset, sign, version = fields.found()
    assert offset and version and (sign or torch.__version__ < "2.13")  # there it may lie past the probed words


@given(st.integers(0, 63), st.booleans())
def test_a_view_is_rebuilt_with_its_offset_and_its_sign(start, negative):
    def forward(m, x):
        h = m.first(x).flatten()
        view = h.sin()[start * 64 : (start + 64) * 64].view(64, 64)
        return m.last(torch._neg_view(view) if negative else view) + m.last(h.cos().view(-1, 64)).sum()

    model = Lambda(forward, first=torch.nn.Linear(64, 64), last=torch.nn.Linear(64, 64)).double()
    assert_follows(model, torch.randn(128, 64, dtype=torch.float64))
