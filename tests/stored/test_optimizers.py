"""Optimizers of formats 4 and 6, as distributed checkpoints, state dicts and pickles. Each had taken three steps."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

from accel.optim import FusedAdam, FusedAdamW, FusedSGD

from ..optim.support import in_floats, params_of, train
from ..support import kernels_run

FOLDER = Path(__file__).parent / "distributed_4"
WAYS = {
    "adamw": (torch.float32, lambda params: FusedAdamW(params, amsgrad=True, max_grad_norm=1.0)),
    "adam_float16": (torch.float16, FusedAdam),
    "adamw_masters": (torch.bfloat16, lambda params: FusedAdamW(params, master_weights=True)),
    "sgd": (torch.float32, lambda params: FusedSGD(params, momentum=0.5)),
}


def from_checkpoint(name, stored):
    dtype, make = WAYS[name]
    model = torch.nn.Linear(3, 2).to(dtype)
    optimizer = make(model.parameters())
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load({name: state}, checkpoint_id=FOLDER)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    return optimizer


def from_state_dict(name, stored):
    optimizer = WAYS[name][1](params_of(stored["optimizer"]))
    optimizer.load_state_dict(stored["state"])
    return optimizer


def from_pickle(name, stored):
    return stored["optimizer"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("opened", [from_checkpoint, from_state_dict, from_pickle])
@pytest.mark.parametrize("name", WAYS)
def test_it_goes_on_where_it_stopped(name, opened):
    stored = torch.load(FOLDER / "optimizers.pt", weights_only=False)[name]
    optimizer = opened(name, stored)
    assert_close(optimizer.state_dict()["state"], stored["state"]["state"], rtol=0, atol=0, check_dtype=False)
    with kernels_run():
        train(optimizer, steps=1, make_grad=torch.ones_like)
    assert_close(params_of(optimizer), stored["next"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("opened", [from_checkpoint, from_state_dict, from_pickle])
def test_float16_moments_are_widened(opened):
    stored = torch.load(FOLDER / "optimizers.pt", weights_only=False)["adam_float16"]
    assert stored["state"]["state"][0]["exp_avg_sq"].dtype == torch.float16
    optimizer = opened("adam_float16", stored)
    assert {each.dtype for state in optimizer.state.values() for each in state.values()} == {torch.float32}
    assert "master_weights" not in optimizer.param_groups[0] | optimizer.defaults
    assert not hasattr(optimizer, "_was_given_limit")


@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize("is_pickled", [True, False])
def test_state_in_8_bits_still_means_the_same_numbers(name, is_pickled):
    stored = torch.load(FOLDER.parent / "version_6.pt", weights_only=False)["packed"][name]
    optimizer = stored["optimizer"]
    if not is_pickled:
        (optimizer := type(optimizer)(params_of(optimizer), state_bits=8)).load_state_dict(stored["state"])
    assert_close(in_floats(optimizer).state_dict()["state"], stored["in_floats"], rtol=0, atol=0)
    with kernels_run():
        train(optimizer, steps=1)
    state = optimizer.state[params_of(optimizer)[0]]
    assert state["step"] == 4 and state["master_correction"].dtype == torch.int8
