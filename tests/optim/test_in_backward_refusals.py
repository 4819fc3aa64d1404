"""What would silently go wrong inside `step_in_backward` raises, and leaves torch as it was."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import accel
from accel import _torch
from accel._host import storages
from accel.optim import FusedAdamW, FusedSGD

from ..convert.budget_support import WIDTH, rows
from .support import assert_unchanged, snapshot, stepped_early
from .test_in_backward import chain, follows_ordinary_training, loss_of, model_of, non_reentrant

STEPPED = "inside step_in_backward.* had already stepped"


def flattened(model):
    """As cuDNN's recurrent layers keep their weights."""
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    return model


def sliced(model):
    """As pruning leaves a weight."""
    model.layers[4].weight = nn.Parameter(model.layers[4].weight.detach().repeat(2, 1)[:WIDTH])
    return model


def by_a_tensors_hook(weight, hidden):
    hidden.register_hook(lambda grad: grad * weight.norm())


def by_a_nodes_hook(weight, hidden):
    hidden.grad_fn.register_prehook(lambda grads: (grads[0] @ weight,))


def by_an_alias(weight, hidden):
    alias = weight.detach()[0]
    hidden.register_hook(lambda grad: grad * alias.tolist()[0])


def by_a_write(weight, hidden):
    hidden.register_hook(lambda grad: (weight.data.clamp_(-0.1, 0.1), grad)[1])


@pytest.mark.parametrize(
    ("read", "prepare"),
    [
        *itertools.product([by_a_tensors_hook, by_a_nodes_hook, by_a_write], [copy.copy, sliced]),
        (by_an_alias, copy.copy),
    ],
)
def test_a_hook_that_uses_a_stepped_weight_raises(read, prepare, either_way):
    def forward(m, x):
        read(m.layers[4].weight, hidden := m.layers[0](x))
        return m.layers[4](m.layers[2](hidden))

    model = prepare(model_of(forward))
    addresses = [param.data_ptr() for param in model.parameters()]
    with pytest.raises(RuntimeError, match=STEPPED), FusedSGD(model.parameters(), 0.1).step_in_backward():
        loss_of(model, rows()).backward()
    assert [param.data_ptr() for param in model.parameters()] == addresses
    model.function = chain
    model.zero_grad()
    follows_ordinary_training(model)


@pytest.mark.parametrize(
    ("prepare", "alias_of"),
    [(sliced, torch.detach), (flattened, torch.detach), (copy.copy, lambda weight: weight.detach().numpy())],
    ids=["sliced", "flattened", "numpy"],
)
def test_a_weight_whose_alias_no_lock_would_stop_waits_for_the_end(prepare, alias_of):
    model, seen = prepare(model_of(chain)), []
    alias, before = alias_of(model.layers[4].weight), model.layers[4].weight.tolist()
    (x := rows().requires_grad_()).register_hook(lambda _: seen.append(alias.tolist()))
    with FusedSGD(model.parameters(), 0.1).step_in_backward():
        loss_of(model, x).backward()
    assert seen == [before] and alias.tolist() != before


@pytest.mark.parametrize("budget", [None, 0])
def test_weights_that_lie_in_a_files_memory_do_not_wait(budget):
    model = model_of(chain)
    for param in model.parameters():
        param.data = torch.frombuffer(bytearray(param.detach().numpy()), dtype=param.dtype).view_as(param)
    follows_ordinary_training(model, prepare=lambda model: accel.convert(model, budget=budget))


def test_a_checkpoint_that_reads_a_stepped_weight_out_of_sight_raises():
    model = model_of(chain)
    hidden = itertools.repeat(model.layers[4].weight.detach())
    loss = loss_of(model, non_reentrant(lambda x: (x @ next(hidden)).sin(), rows().requires_grad_()))
    with pytest.raises(RuntimeError, match=STEPPED), FusedSGD(model.parameters()).step_in_backward():
        loss.backward()


@pytest.mark.parametrize("layer", [0, 5])
def test_so_does_the_rest_of_the_block(layer):
    model = model_of(chain)
    with pytest.raises(RuntimeError, match=STEPPED), FusedSGD(model.parameters()).step_in_backward():
        loss_of(model, rows()).backward()
        model.layers[layer].bias.sum()
    assert model.layers[layer].bias.sum().isfinite()


def test_a_hook_may_read_a_weight_that_is_not_yet_stepped():
    def forward(m, x):
        by_a_tensors_hook(m.layers[0].weight, output := chain(m, x))
        return output

    follows_ordinary_training(model_of(forward))
    follows_ordinary_training(sliced(model_of(forward)))


def test_a_step_hook_sees_the_stepped_weights():
    model, seen = model_of(chain), []
    optimizer = FusedSGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: seen.extend(param.detach().clone() for param in model.parameters()))
    with optimizer.step_in_backward():
        loss_of(model, rows()).backward()
    assert_close(seen, list(model.parameters()))


def test_with_a_torch_that_has_no_locks_it_steps_at_the_end(monkeypatch):
    monkeypatch.setattr(storages, "CAN_LOCK", False)
    with pytest.warns(UserWarning, match="already stepped"):
        follows_ordinary_training(model_of(chain), early=0)


CLIPS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "by_name": lambda model: clip_grad_norm_(max_norm=0.1, parameters=model.layers[2].weight),
    "value": lambda model: clip_grad_value_(parameters=model.parameters(), clip_value=1e-3),
    "with_norm": lambda model: clip_grads_with_norm_(model.parameters(), 0.1, torch.tensor(2.0)),
}


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
@pytest.mark.parametrize("place", ["block", "step_hook", "backward"])
def test_torchs_clipping_raises(clip, place):
    model, x = model_of(chain), rows().requires_grad_()
    optimizer = FusedSGD(model.parameters())
    if place == "step_hook":
        optimizer.register_step_pre_hook(lambda *_: (clip(model), None)[1])
    if place == "backward":
        x.register_hook(lambda _: (clip(model), None)[1])
    with pytest.raises(RuntimeError, match="max_grad_norm"), optimizer.step_in_backward():
        loss_of(model, x).backward()
        if place == "block":
            clip(model)
    loss_of(model, rows()).backward()
    before = model.layers[2].weight.grad.clone()
    clip(model)
    assert model.layers[2].weight.grad.norm() < before.norm()


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_so_does_clipping_those_that_have_a_gradient(clip):
    model = model_of(chain)
    with pytest.raises(RuntimeError, match="max_grad_norm"), FusedSGD(model.parameters()).step_in_backward():
        loss_of(model, rows()).backward()
        clip([param for param in model.parameters() if param.grad is not None], 0.1)


def test_a_hook_may_clip_its_own_parameter():
    def clipping(model):
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda param: (clip_grad_norm_(param, 0.01), None)[1])
        return model

    model, x = model_of(chain), rows()
    reference = clipping(copy.deepcopy(model))
    loss_of(reference, x).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    with stepped_early(optimizer := FusedSGD(model.parameters(), 0.1)) as stepped, optimizer.step_in_backward():
        loss_of(clipping(model), x).backward()
    assert stepped
    assert_close(list(model.parameters()), list(reference.parameters()))


def test_another_optimizers_parameters_may_be_clipped():
    model = model_of(chain)
    with FusedSGD(model.layers[1:].parameters()).step_in_backward():
        loss_of(model, rows()).backward()
        clip_grad_norm_(model.layers[0].parameters(), 1e-3)
    assert model.layers[0].weight.grad.norm() <= 1e-3


SCALED = {
    "loss": lambda scale, loss: scale(loss).backward(),
    "and_divided": lambda scale, loss: (scale(loss) / 4 + 1).mean().backward(),
    "list": lambda scale, loss: torch.autograd.backward(scale([loss, loss.square()])),
    "gradient": lambda scale, loss: loss.backward(scale(torch.ones_like(loss))),
}


@pytest.mark.parametrize("backward", SCALED.values(), ids=SCALED)
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_scaled_loss_raises_before_backward(backward, limit):
    model, scaler = model_of(chain), torch.amp.GradScaler("cpu")
    optimizer = FusedSGD(model.parameters(), max_grad_norm=limit)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        backward(scaler.scale, loss_of(model, rows()))
    assert_unchanged(optimizer, before)


def test_a_loss_may_be_weighted_beside_a_scaler():
    model, scalers = model_of(chain), [torch.amp.GradScaler("cpu", enabled=each) for each in (True, False)]
    scalers[0].scale(torch.ones(()))
    with stepped_early(optimizer := FusedSGD(model.parameters())) as stepped, optimizer.step_in_backward():
        scalers[1].scale(loss_of(model, rows()) * torch.tensor(2.0**15)).backward()
    assert stepped


def test_someone_elses_replacement_of_backward_may_outlive_a_block(monkeypatch):
    model = model_of(chain)
    with contextlib.ExitStack() as block:
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
        block.enter_context(FusedSGD(model.parameters()).step_in_backward())
        below = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = lambda *args, **kwargs: below(*args, **kwargs)
    follows_ordinary_training(model)


def test_weights_in_one_storage_that_has_no_other_tensor_do_not_wait():
    follows_ordinary_training(flattened(model_of(lambda m, x: x @ sum(each.weight + each.bias for each in m.layers))))


def clamp_all(params):
    for param in params:
        if param.grad is not None:
            param.grad.clamp_(-0.01, 0.01)


@pytest.mark.parametrize("edit", [clamp_all, lambda params: setattr(params[2], "grad", None)], ids=["clamp", "drop"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_step_pre_hook_that_uses_the_gradients_gets_them(edit, is_global):
    reference, x = copy.deepcopy(model := model_of(chain)), rows()
    loss_of(reference, x).backward()
    edit(list(reference.parameters()))
    torch.optim.SGD(reference.parameters(), 0.1).step()
    optimizer = FusedSGD(params := list(model.parameters()), 0.1)
    register = register_optimizer_step_pre_hook if is_global else optimizer.register_step_pre_hook
    with register(lambda *_: edit(params)), pytest.warns(UserWarning, match="pre-hook"), optimizer.step_in_backward():
        loss_of(model, x).backward()
    assert_close(params, list(reference.parameters()))
    assert not _torch.function_modes() and all(param.grad is None for param in params)


@pytest.mark.parametrize("setting", [{"amsgrad": True}, {"max_grad_norm": 1.0}], ids=str)
def test_a_bad_group_raises_before_any_other_is_stepped(setting):
    model = model_of(chain)
    optimizer = FusedAdamW([{"params": layer.parameters()} for layer in model.layers])
    with optimizer.step_in_backward():
        loss_of(model, rows()).backward()
    optimizer.param_groups[0] |= setting
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"max_exp_avg_sq|max_grad_norm"), optimizer.step_in_backward():
        loss_of(model, rows()).backward()
    assert_unchanged(optimizer, before)
