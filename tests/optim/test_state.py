"""What an optimizer stores, and what it accepts."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

from accel.optim import FusedAdam, FusedAdamW, FusedSGD

from ..support import kernels_run
from .support import (
    USUAL,
    assert_same,
    assert_unchanged,
    each_optimizer,
    give_gradients,
    leaves,
    pair_of,
    params_of,
    snapshot,
    torchs,
    train,
)


@each_optimizer
@pytest.mark.parametrize("keywords", [{"fused": True, "capturable": True}, {"foreach": True, "fused": None}], ids=str)
def test_torchs_choices_of_implementation_change_nothing(kind, keywords):
    params = leaves()
    ours = kind([{"params": params, **keywords}], **USUAL[kind], **keywords)
    theirs = torchs(kind, copy.deepcopy(params))
    with kernels_run(3):
        train(ours, theirs)
    assert_same(ours, theirs)
    assert ours.state_dict()["param_groups"] == kind(params, **USUAL[kind]).state_dict()["param_groups"]
    assert ours.defaults.keys().isdisjoint(keywords)


@each_optimizer
def test_by_default_a_group_has_only_keys_of_torchs(kind):
    ours, theirs = pair_of(kind, leaves())
    keys = set(ours.param_groups[0])
    assert keys < set(theirs.param_groups[0])
    ours.load_state_dict(theirs.state_dict())
    assert set(ours.param_groups[0]) - keys == {"differentiable"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each_optimizer
def test_a_distributed_checkpoint_of_torchs_loads(kind, tmp_path):
    def groups_of(model):
        return [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]

    theirs = torchs(kind, groups_of(model := torch.nn.Linear(5, 7)))
    train(theirs)
    theirs.zero_grad()
    dcp.save(get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path)
    ours = kind(groups_of(resumed := copy.deepcopy(model)), **USUAL[kind] | {"lr": 5})
    dcp.load(state := get_optimizer_state_dict(resumed, ours), checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, ours, state)
    with kernels_run(3):
        train(ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_so_it_does_into_master_weights_as_a_partial_load(tmp_path):
    theirs = torch.optim.AdamW((model := torch.nn.Linear(5, 7).bfloat16()).parameters())
    train(theirs)
    theirs.zero_grad()
    dcp.save(get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path)
    ours = FusedAdamW((resumed := torch.nn.Linear(5, 7).bfloat16()).parameters(), master_weights=True)
    state, planner = get_optimizer_state_dict(resumed, ours), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    resumed.load_state_dict(model.state_dict())
    set_optimizer_state_dict(resumed, ours, state)
    train(ours, theirs, steps=1)
    assert_close(ours.state[resumed.weight]["master_weight"], model.weight.float(), rtol=2**-7, atol=0)
    assert ours.state[resumed.weight]["step"] == theirs.state[model.weight]["step"]


@pytest.mark.parametrize(
    ("kind", "other", "lacking"),
    [
        (FusedAdamW, torch.optim.Adamax, "exp_avg_sq"),
        (FusedAdamW, torch.optim.Adafactor, "exp_avg and exp_avg_sq"),
        (FusedAdam, torch.optim.Adagrad, "exp_avg and exp_avg_sq"),
        (FusedAdam, lambda params: torch.optim.SGD(params, momentum=0.9), "exp_avg and exp_avg_sq and step"),
        (FusedAdam, torch.optim.SGD, "eps"),
        (FusedSGD, torch.optim.Adam, "momentum_buffer"),
        (FusedSGD, lambda params: torch.optim.RMSprop(params, momentum=0.9), "dampening"),
    ],
)
def test_the_state_of_another_algorithm_is_refused_and_nothing_changes(kind, other, lacking):
    own, others = ([leaf for leaf in leaves() if leaf.numel()] for _ in range(2))  # Adafactor takes no empty one
    ours, theirs = kind(own, **USUAL[kind]), other(others)
    train(ours, theirs)
    before, groups = snapshot(ours), ours.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=f"lacks (the setting )?{lacking}"):
        ours.load_state_dict(theirs.state_dict())
    assert_unchanged(ours, before)
    assert ours.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("lost", [["exp_avg"], ["exp_avg_sq"], ["step"], ["exp_avg", "exp_avg_sq"], []], ids=str)
def test_a_step_refuses_state_that_has_lost_a_tensor(lost):
    optimizer = FusedAdamW(leaves())
    train(optimizer)
    for name in lost:
        del optimizer.state[params_of(optimizer)[-1]][name]
    optimizer.param_groups[0]["amsgrad"] = not lost
    give_gradients(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"lacks {' and '.join(lost) or 'max_exp_avg_sq'},"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_state_of_a_wrappers_may_lie_beside_that_of_sgd():
    ours, theirs = pair_of(FusedSGD, leaves())
    for optimizer in (ours, theirs):
        for param in params_of(optimizer):
            optimizer.state[param]["slow_weight"] = param.detach().clone()
        optimizer.load_state_dict(optimizer.state_dict())
    train(ours, theirs)
    assert_same(ours, theirs)
