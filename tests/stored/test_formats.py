"""What earlier releases stored still opens. Each file was saved by the release that brought its format."""

import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import accel
from accel._convert.options import Limit, defers_logits, limit_of

from ..support import kernels_run

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(FOLDER.glob("version_*.pt")), ids=lambda path: path.stem)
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


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_model_stored_without_a_budget_has_none(version):
    model = torch.load(FOLDER / f"version_{version}.pt", weights_only=False)["model"]
    assert {limit_of(module) for module in model.modules()} == {None}


@pytest.mark.parametrize(("kind", "limit"), [("share", Limit(0.25, None)), ("size", Limit(None, 6 * 2**30))])
def test_a_budget_comes_back(kind, limit):
    stored = torch.load(FOLDER / "version_2.pt", weights_only=False)
    model = stored[f"model_with_{kind}"]
    assert [limit_of(module) for module in model.modules()] == [limit, None, limit, None]
    assert_close(model(stored["input"]), stored[f"output_with_{kind}"])
    model(stored["input"].repeat(512, 1)).sum().backward()
    assert all(param.grad is not None for param in model.parameters())
    assert {limit_of(module) for module in accel.revert(model).modules()} == {None}


def test_deferred_logits_come_back_only_where_they_were_asked_for():
    stored = torch.load(FOLDER / "version_3.pt", weights_only=False)
    model = stored["model_with_deferred_logits"]
    assert defers_logits(model) and limit_of(model) == Limit(0.5, None)
    assert_close(model(stored["input"]), stored["output_with_deferred_logits"])
    head = torch.nn.Linear(stored["output_with_deferred_logits"].shape[-1], 8192, dtype=stored["input"].dtype)
    assert type(model.append(head)(stored["input"].repeat(16, 1))) is not torch.Tensor
    earlier = torch.load(FOLDER / "version_2.pt", weights_only=False)["model_with_share"]
    assert type(earlier.append(head)(stored["input"].repeat(16, 1))) is torch.Tensor


def test_the_loss_layer_comes_back():
    loss = torch.load(FOLDER / "version_3.pt", weights_only=False)["loss"]
    logits, target = torch.randn(4, 8), torch.arange(4)
    with kernels_run():
        assert_close(
            loss(logits, target), torch.nn.CrossEntropyLoss(loss.weight, None, 2, None, "sum", 0.1)(logits, target)
        )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_optimizer_stored_without_the_later_options_has_their_defaults(version):
    optimizer = torch.load(FOLDER / f"version_{version}.pt", weights_only=False)["optimizer"]
    assert (optimizer.max_grad_norm, optimizer.unscale_in_step, optimizer.grad_norm) == (None, None, None)
    param = optimizer.param_groups[0]["params"][0]
    with kernels_run(), optimizer.step_in_backward():
        param.sum().backward()


@pytest.mark.parametrize(
    ("name", "kind", "options"), [("adamw", "FusedAdamW", (0.5, True)), ("adam", "FusedAdam", (None, None))]
)
@pytest.mark.parametrize("version", [4, 5])
def test_adam_goes_on_where_it_stopped(name, kind, options, version):
    stored = torch.load(FOLDER / f"version_{version}.pt", weights_only=False)
    unpickled = stored[name]
    assert type(unpickled) is getattr(accel.optim, kind)
    assert (unpickled.max_grad_norm, unpickled.unscale_in_step) == options
    loaded = type(unpickled)(copy.deepcopy(unpickled.param_groups[0]["params"]), max_grad_norm=options[0])
    loaded.load_state_dict(stored[f"{name}_state"])
    for optimizer in (unpickled, loaded):
        assert_close(optimizer.state_dict()["state"], stored[f"{name}_state"]["state"], rtol=0, atol=0)
    for optimizer in (unpickled, loaded):
        params = optimizer.param_groups[0]["params"]
        for param in params:
            param.grad = torch.ones_like(param)
        with kernels_run():
            optimizer.step()
        assert_close(params, stored[f"{name}_next"])
        assert [optimizer.state[param]["step"] for param in params] == [4, 3]
