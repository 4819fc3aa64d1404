"""The objects that Accelerate and Lightning hand out in place of the optimizer."""

from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from accel.optim import FusedSGD

pytestmark = pytest.mark.slow


def by_accelerate(optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optimizer)


def by_lightning(optimizer):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    wrapper = LightningOptimizer(optimizer)
    wrapper._strategy = Mock(optimizer_step=lambda optimizer, closure: optimizer.step(closure))
    return wrapper


@pytest.mark.parametrize("wrap", [by_accelerate, by_lightning])
def test_a_limit_that_is_set_on_a_wrapper_raises(wrap):
    weight = torch.nn.Parameter(torch.zeros(100))
    wrapper = wrap(optimizer := FusedSGD([weight], lr=1))
    wrapper.max_grad_norm, weight.grad = 2.0, torch.ones(100)
    with pytest.raises(RuntimeError, match="set it on the optimizer inside"):
        wrapper.step()
    assert not weight.any()
    optimizer.max_grad_norm = 2.0
    wrapper.step()
    assert_close(weight.norm(), torch.tensor(2.0))
