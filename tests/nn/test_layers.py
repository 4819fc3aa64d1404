import pickle

import pytest
import torch
from torch.testing import assert_close

import accel

from ..support import kernels_run

ARGUMENTS = {
    "ReLU": (), "ReLU6": (), "LeakyReLU": (0.3,), "RReLU": (), "Hardtanh": (-2, 1), "Threshold": (1, 2),
    "Hardsigmoid": (), "Hardshrink": (1,), "Softshrink": (1,), "Softplus": (2,), "Softmax": (-1,), "Softmin": (-1,),
    "LogSoftmax": (-1,), "MaxPool1d": (2,), "MaxPool2d": (3, 2, 1), "MaxPool3d": (2,), "Linear": (64, 3), "Dropout": (),
}  # fmt: skip


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_layer_stands_in_for_torchs(name):
    ours, theirs = (getattr(owner, name)(*ARGUMENTS[name]).eval() for owner in (accel.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs)) and b"accel.nn._" not in pickle.dumps(ours)
    x = torch.randn((4, 8, 32, 64) if name == "MaxPool3d" else (32, 32, 64), requires_grad=True)
    with kernels_run(0 if name in ("Linear", "Dropout") else 1):
        outputs = pickle.loads(pickle.dumps(ours))(x), theirs(x)
    assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in outputs), rtol=1e-4, atol=1e-4)


def test_layers_of_our_own_making():
    x = torch.randn(4, 6)
    assert torch.equal(accel.nn.SwiGLU(0)(x), accel.nn.functional.swiglu(x, 0))
    with kernels_run():
        assert set(accel.nn.Dropout(0.5)(torch.ones(99)).tolist()) == {0, 2}


def test_functional_is_a_drop_in():
    names = {}
    exec("from accel.nn.functional import *", names)
    assert names["conv2d"] is torch.nn.functional.conv2d and names["relu"] is accel.nn.functional.relu
    assert not {"max", "min", "abs"} & set(names)
    assert all(hasattr(accel.nn.functional, name) for name in dir(torch.nn.functional) if not name.startswith("__"))
