"""What an optimizer stores, and what it accepts."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from ..support import kernels_run
from .support import USUAL, assert_same, each_optimizer, leaves, pair_of, torchs, train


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
