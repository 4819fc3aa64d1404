"""When the conversion is on, and what it leaves behind."""

import copy
import gc
import pickle
import pickletools
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import accel
from accel import _torch
from accel.nn.functional import set_replace_torch

from ..support import kernels_run
from .support import Lambda, assert_follows, image_model, images, loss_of, residual, share, train_step


def is_replaced():
    return "Relu" not in type(torch.randn(100, 100, requires_grad=True).relu().grad_fn).__name__


def test_convert_changes_no_class_or_state_and_revert_undoes_it():
    model = image_model(residual)
    before = pickle.dumps(model)
    classes, keys = [type(module) for module in model.modules()], list(model.state_dict())
    assert accel.convert(accel.convert(model)) is model
    assert ([type(module) for module in model.modules()], list(model.state_dict())) == (classes, keys)
    assert accel.revert(model) is model
    assert len(pickle.dumps(model)) == len(before)
    with kernels_run(0, 0):
        train_step(model, images())


def test_a_pickle_names_one_entry_point():
    names = {arg for _, arg, _ in pickletools.genops(pickle.dumps(accel.convert(nn.ReLU()), 2)) if "accel" in str(arg)}
    assert names == {"accel._entry forward_hook"}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_other_models_run_as_plain_torch_after_an_error(error):
    def fail(m, x):
        assert is_replaced()
        raise error

    with pytest.raises(error) as caught:
        accel.convert(nn.Sequential(Lambda(fail)))(images())
    assert not is_replaced()  # while the traceback is still held, as a notebook holds it
    del caught
    gc.collect()
    assert not _torch.function_modes()
    with kernels_run():
        assert_follows(image_model(residual), images())
    assert not _torch.function_modes()


def test_a_converted_model_runs_while_an_interrupt_is_still_held():
    def fail(m, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        accel.convert(Lambda(fail))(images())
    with kernels_run():
        assert_follows(image_model(residual), images())
    assert caught.traceback and not _torch.function_modes()


@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize("replacing", [True, False])
def test_no_memory_waits_for_the_collector(backward, replacing):
    model, storages = accel.convert(image_model(residual)), []
    for layer in model.children():
        layer.register_forward_hook(lambda _, __, out: storages.append(weakref.ref(out.untyped_storage())))
    train_step(model, images())  # compiling may leave cycles, once
    gc.collect()
    gc.disable()
    try:
        with set_replace_torch(replacing):
            loss = loss_of(model(images()))
            if backward:
                loss.backward()
            else:
                del loss
            assert not any(storage() for storage in storages)
    finally:
        gc.enable()


def test_frozen_layers_keep_only_masks():
    model = image_model(residual).eval().requires_grad_(False)
    assert share(model, images().requires_grad_()) < 0.02


def test_long_residual_chains_are_cut():
    def forward(m, x):
        h = m.bn(x)
        for _ in range(20):
            h = (m.bn2(m.conv(h)) + h).relu()
        return m.last(h)

    model, x = image_model(forward), images()
    assert_follows(model, x)
    assert 0.5 < share(model, x) < 0.6


def test_four_threads_train_converted_models():
    model, x, gradients = image_model(residual).eval(), images(), []

    def train():
        own = accel.convert(copy.deepcopy(model))
        for _ in range(5):
            own.zero_grad()
            train_step(own, x)
        gradients.append(own.conv.weight.grad)

    threads = [threading.Thread(target=train) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    train_step(model, x)
    torch.testing.assert_close(gradients, [model.conv.weight.grad] * 4)


def test_set_replace_torch_nests_and_restores():
    with set_replace_torch():
        with set_replace_torch(False):
            assert not is_replaced()
        accel.convert(nn.ReLU())(images())
        assert is_replaced()
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(is_replaced()))
        thread.start()
        thread.join()
        assert elsewhere == [False]
    assert not is_replaced() and not _torch.function_modes()


class PassThrough(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("enclosing", [lambda: torch.device("cpu"), PassThrough])
def test_a_plain_call_outlives_an_enclosing_mode(enclosing):
    try:
        with enclosing():
            set_replace_torch()
        assert is_replaced()
    finally:
        set_replace_torch(False)
    assert not _torch.function_modes()


def test_a_default_device_may_be_set_and_unset_meanwhile():
    torch.set_default_device("cpu")
    with set_replace_torch():
        torch.set_default_device(None)
        assert is_replaced()
    assert not _torch.function_modes()


def test_set_replace_torch_follows_torch():
    model, x = image_model(residual), images()

    def use(subject, given):
        with set_replace_torch(subject is not model):
            return train_step(subject, given)

    with kernels_run():
        assert_follows(model, x, use, converted=copy.deepcopy(model))


@pytest.mark.parametrize("as_in_older_torch", [False, True])
def test_the_dropout_in_multihead_attention_is_packed(as_in_older_torch, monkeypatch):
    if as_in_older_torch:
        monkeypatch.setattr(_torch, "_redispatch", None)
    model = Lambda(lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(8, 2, dropout=0.5))
    x = torch.randn(128, 2, 8)
    assert_follows(model, x)
    assert share(model, x) < 0.45


def test_a_model_may_override_parameters():
    class OnlyItsHead(nn.Sequential):
        def parameters(self):
            return [self[-1].weight]

    model, x = OnlyItsHead(nn.Linear(4, 4)), torch.ones(4)
    assert torch.equal(accel.convert(copy.deepcopy(model))(x), model(x))


def test_revert_removes_hooks_that_were_registered_anew():
    model = accel.convert(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU()))
    fused = accel.revert(torch.ao.quantization.fuse_modules(model, [["0", "1"]]))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in fused.modules())
