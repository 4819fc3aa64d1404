"""What earlier releases stored still opens. Each file was saved by the release that brought its format."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import accel

from ..support import kernels_run


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("version_*.pt")), ids=lambda path: path.stem)
def test_it_opens_whole(path):
    stored = torch.load(path, weights_only=False)
    model, optimizer = stored["model"], stored["optimizer"]
    model.load_state_dict(stored["model_state"])
    assert_close(model(stored["input"]), stored["output"])
    assert torch.equal(accel.unpack_bits(stored["bits"], stored["input"].shape), stored["input"] > 0)

    fresh = accel.optim.FusedSGD(model.parameters())
    fresh.load_state_dict(stored["optimizer_state"])
    assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    model(stored["input"]).sum().backward()
    with kernels_run():
        optimizer.step()

    model.append(torch.nn.ReLU())  # torch's own, so it runs a kernel only if the model is still converted
    assert "Masked" in model(stored["input"].repeat(512, 1)).grad_fn.name()
    assert "Relu" in accel.revert(model)(stored["input"].repeat(512, 1)).grad_fn.name()
