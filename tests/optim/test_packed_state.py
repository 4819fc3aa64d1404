"""Saving and loading state in 8 bits, and changing its width."""

import copy
import io
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

from accel.optim import FusedAdamW, FusedSGD

from ..support import kernels_run, peak_bytes
from .support import (
    USUAL,
    assert_moved_alike,
    assert_same,
    assert_unchanged,
    each_rule,
    in_floats,
    leaves,
    packed_pair,
    params_of,
    snapshot,
    torchs,
    train,
)
from .test_state_bits import LARGE, each_way, sixteenths

SHAPES = [*LARGE, (7,)]


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_way
def test_a_resumed_run_gives_the_same_bits(kind, dtype, settings):
    train(ours := kind(leaves("cpu", dtype, SHAPES), state_bits=8, **USUAL[kind] | settings))
    resumed, unpickled = kind(copy.deepcopy(params_of(ours)), state_bits=8), copy.deepcopy(ours)
    resumed.load_state_dict(state := saved(ours))
    untouched = copy.deepcopy(state["state"][0])
    with kernels_run():
        train(ours, resumed, unpickled)
    assert_same(resumed, ours, rtol=0, atol=0)
    assert_same(unpickled, ours, rtol=0, atol=0)
    assert_close(state["state"][0], untouched, rtol=0, atol=0)


@each_way
@pytest.mark.parametrize("bits", [8, None])
@pytest.mark.parametrize("by_loading", [True, False])
def test_a_run_goes_on_in_the_other_width(kind, dtype, settings, bits, by_loading):
    ours, theirs, start = packed_pair(kind, leaves("cpu", dtype, SHAPES), **settings)
    ours.param_groups[0]["state_bits"] = None if bits else 8
    train(ours, theirs, make_grad=sixteenths)
    if by_loading:
        state, ours = saved(ours), kind(params_of(ours), state_bits=bits)
        ours.load_state_dict(state)
    else:
        ours.param_groups[0]["state_bits"] = bits
    with kernels_run():
        train(ours, theirs, make_grad=sixteenths)
    assert_moved_alike(ours, theirs, start)
    train(fresh := kind(copy.deepcopy(params_of(ours)), state_bits=bits, **USUAL[kind] | settings))
    forms = [[{key: each.dtype for key, each in state.items()} for state in it.state.values()] for it in (ours, fresh)]
    assert forms[0] == forms[1] and ours.param_groups[0].get("state_bits") == bits


@each_rule
def test_torchs_state_loads_and_comes_back_to_8_bits(kind):
    train(theirs := torchs(kind, leaves(shapes=SHAPES)))
    (ours := kind(params_of(theirs), state_bits=8)).load_state_dict(theirs.state_dict())
    assert any(key.endswith("_codes") for key in ours.state[params_of(ours)[0]])
    for found, expected in zip(in_floats(ours).state.values(), theirs.state.values(), strict=True):
        assert found.keys() == expected.keys()
        assert all((found[key] - each).norm() <= 0.02 * each.norm() for key, each in expected.items())


def test_a_square_of_minus_zero_is_zero():
    train(theirs := torch.optim.AdamW(params := leaves(shapes=LARGE[:1])))
    theirs.state[params[0]]["exp_avg_sq"][::2] = -0.0
    (ours := FusedAdamW(params, state_bits=8)).load_state_dict(theirs.state_dict())
    assert_close(*(each.state[params[0]]["exp_avg_sq"] for each in (in_floats(ours), theirs)), rtol=0.1, atol=0)


def test_loading_makes_no_float_copy():
    train(theirs := torch.optim.AdamW(params := leaves(shapes=[(2048, 2048)])), steps=1)
    ours = FusedAdamW(params, state_bits=8)
    assert peak_bytes(lambda: ours.load_state_dict(theirs.state_dict())) <= 3.5 * params[0].numel()
    assert peak_bytes(lambda: ours.load_state_dict(ours.state_dict())) <= 3.5 * params[0].numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_master_survives_both_ways_even_if_the_weights_are_loaded_later(dtype):
    train(wide := FusedAdamW(leaves("cpu", dtype, [(2**16,)]), master_weights=True))
    (weight,), (master,) = params_of(wide), (state["master_weight"] for state in wide.state.values())
    (ours := FusedAdamW(leaves("cpu", dtype, [(2**16,)]), state_bits=8)).load_state_dict(wide.state_dict())
    params_of(ours)[0].data.copy_(weight)
    (found,) = (state["master_weight"] for state in in_floats(ours).state.values())
    assert_close(found, master, rtol=torch.finfo(dtype).eps / 255, atol=2.0**-32)
    assert torch.equal(found.to(dtype), weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("formats", [(torch.channels_last, torch.contiguous_format), (torch.channels_last,) * 2][::-1])
def test_blocks_keep_their_scales_where_a_checkpoint_changes_the_layout(formats, tmp_path):
    model = torch.nn.Conv2d(24, 24, 3).to(memory_format=formats[0])
    train(ours := FusedAdamW(model.parameters(), state_bits=8), make_grad=lambda param: torch.randn_like(param) ** 5)
    ours.zero_grad()
    dcp.save(get_optimizer_state_dict(model, ours), checkpoint_id=tmp_path)
    other = copy.deepcopy(model).to(memory_format=formats[1])
    resumed = FusedAdamW(other.parameters(), state_bits=8)
    dcp.load(state := get_optimizer_state_dict(other, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, state)
    with kernels_run():
        train(ours, resumed)
    assert_same(resumed, ours, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [8, None])
def test_of_both_widths_in_one_state_the_other_is_the_one_that_was_loaded(bits):
    """As when a partial load fills some keys of an optimizer's own state dict."""
    params = leaves(shapes=LARGE[:1])
    own, other = FusedAdamW(params, state_bits=bits), FusedAdamW(params, state_bits=None if bits else 8)
    train(own), train(other)
    both, expected = saved(own), FusedAdamW(params, state_bits=bits)
    both["state"][0] |= other.state[params[0]]
    own.load_state_dict(both), expected.load_state_dict(other.state_dict())
    assert_same(own, expected, rtol=0, atol=0)


def filled(value):
    return lambda each: each.flatten().index_fill(0, torch.tensor(len(each.flatten()) - 1), value).view(each.shape)


DAMAGE = [
    (8, "exp_avg_codes", lambda each: each[:-1]), (8, "exp_avg_codes", torch.Tensor.float),
    (8, "exp_avg_codes", None), (8, "exp_avg_sq_codes", torch.Tensor.tolist), (8, "step", None),
    (8, "exp_avg_scales_by_rank", None), (8, "exp_avg_scales_by_rank", lambda each: each[1:]),
    (8, "exp_avg_scales_by_rank", filled(math.nan)), (8, "exp_avg_scales_by_rank", filled(-1)),
    (8, "exp_avg_sq_scales_by_rank", filled(math.inf)), (8, "exp_avg_sq_scales_by_rank", filled(1e36)),
    (8, "master_correction", torch.Tensor.bfloat16), (8, "master_correction", torch.Tensor.flatten),
    (8, "step", filled(math.nan)), (8, "step", torch.neg), (8, "step", lambda each: each.repeat(2)),
    (8, "dim_order", torch.zeros_like), (8, "exp_avg", None),
    (None, "exp_avg", torch.Tensor.flatten), (None, "exp_avg", torch.Tensor.long), (None, "exp_avg_sq", filled(-1)),
    (None, "master_weight", lambda each: each[1:]),
]  # fmt: skip


@pytest.mark.parametrize(("bits", "key", "damage"), DAMAGE)
def test_damaged_state_raises_and_changes_nothing(bits, key, damage):
    params = leaves("cpu", torch.bfloat16, LARGE)
    train(source := FusedAdamW(params, state_bits=bits, master_weights=True))
    entry = (state := saved(source))["state"][2]
    entry[key] = damage(entry[key]) if damage else None
    for own_bits in {8, None if bits else 8}:
        train(ours := FusedAdamW(params, lr=0.5, state_bits=own_bits))
        before = snapshot(ours)
        with pytest.raises(ValueError, match="of parameter 2"):
            ours.load_state_dict(state)
        assert_unchanged(ours, before)
        assert ours.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("by_loading", [True, False])
def test_weights_that_become_float32_lose_their_correction(by_loading):
    train(ours := FusedAdamW(params := leaves("cpu", torch.bfloat16, LARGE), state_bits=8, master_weights=True))
    for param in params:
        param.data, param.grad = param.data.float(), None
    if by_loading:
        ours.load_state_dict(saved(ours))
    with kernels_run():
        train(ours)
    assert all("master_correction" not in state and state["step"] == 6 for state in ours.state.values())


@pytest.mark.parametrize(
    ("kind", "names", "value"),
    [
        (FusedAdamW, ["exp_avg", "exp_avg_sq"], 0.5), (FusedAdamW, ["exp_avg"], 0.0), (FusedAdamW, ["exp_avg_sq"], 2.0),
        (FusedSGD, ["momentum_buffer"], 0.0), (FusedSGD, ["momentum_buffer"], None),
    ],
)  # fmt: skip
def test_state_that_a_user_assigns_in_floats_counts(kind, names, value):
    ours, theirs, start = packed_pair(kind, leaves(shapes=LARGE))
    train(ours, theirs)
    for optimizer in (ours, theirs):
        for param, state in optimizer.state.items():
            state.update({name: None if value is None else torch.full_like(param, value) for name in names})
    train(ours, theirs)
    assert_moved_alike(ours, theirs, start)
    assert not any(name in state for name in names for state in ours.state.values())
    ours.state[params_of(ours)[1]][names[0]] = torch.zeros(67 * 67)
    with pytest.raises(ValueError, match="has shape"):
        ours.step()


def test_other_refusals():
    train(source := FusedAdamW(params := leaves(shapes=LARGE)))
    (state := saved(source))["state"][0]["exp_avg"] = {}
    with pytest.raises(ValueError, match="lacks exp_avg"):
        source.load_state_dict(state)
    train(source := FusedSGD(params := leaves(shapes=LARGE), momentum=0.9, state_bits=8))
    with pytest.raises(ValueError, match="another algorithm"):
        FusedAdamW(params, state_bits=8).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="doesn't match the size"):
        FusedSGD(params[1:], state_bits=8).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="has shape"):
        FusedSGD(params[::-1]).load_state_dict(source.state_dict())
    del (state := saved(source))["state"][0]["step"]
    with pytest.raises(ValueError, match="lacks step"):
        source.load_state_dict(state)
    (state := saved(source))["param_groups"][0]["state_bits"] = 4
    with pytest.raises(ValueError, match="state_bits must be 8"):
        source.load_state_dict(state)
