"""Deferred logits are never computed from a weight that has changed."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert.logits import product

from ..convert.budget_support import one_element, through_data, through_numpy, with_a_version
from ..convert.support import Lambda
from ..support import peak_bytes, run_python
from .support import CLASSES, both_logits, deferring, flat_loss, hidden, language_model, materializes

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, lr=1),
    "fused_AdamW": lambda params: torch.optim.AdamW(params, lr=1, fused=True),
    "FusedSGD": lambda params: accel.optim.FusedSGD(params, lr=1),
}


def freed(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("read", [lambda z: z.max(), lambda z: z.argmax(-1), flat_loss, lambda z: repr(z * 2)])
@pytest.mark.parametrize("change", [with_a_version, through_data, through_numpy, one_element, freed])
def test_a_changed_weight_is_an_error_that_says_what_to_do(change, read, either_way):
    model, logits, _ = both_logits()
    change(model.head.weight)
    with pytest.raises(RuntimeError, match=r"changed or freed .* `logits.detach\(\).clone\(\)`"):
        read(logits)


def test_the_advice_works():
    model, logits, expected = both_logits()
    kept = logits.detach().clone()
    through_data(model.head.weight)
    assert_close(kept, expected)


def test_backward_checks_the_weight_too(either_way):
    model, logits, _ = both_logits()
    loss = flat_loss(logits)
    through_data(model.head.weight)
    with pytest.raises(RuntimeError, match="changed or freed"):
        loss.backward()


def test_a_weight_that_is_replaced_leaves_them_as_they_were():
    model, logits, expected = both_logits()
    model.float()
    assert_close(logits, expected)


def test_a_step_does_not_hide_an_earlier_change(either_way):
    model, logits, _ = both_logits()
    through_data(model.head.weight)
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="changed or freed"):
        logits.max()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("closure", [None, "by_place", "by_name"])
def test_after_an_optimizers_step_they_are_those_of_forward(name, closure):
    plain, x, seen = language_model(), hidden(), []
    model = deferring(plain)
    optimizer = OPTIMIZERS[name](model.parameters())

    def forward_and_backward():
        seen.append(model(x).float())
        (loss := flat_loss(seen[0])).backward()
        return loss

    with materializes(0):
        if closure is None:
            forward_and_backward()
            optimizer.step()
        else:
            loss = (
                optimizer.step(forward_and_backward)
                if closure == "by_place"
                else optimizer.step(closure=forward_and_backward)
            )
            assert loss.requires_grad
    assert not torch.equal(model.head.weight, plain.head.weight)
    assert_close(seen[0], plain(x).float())


@pytest.mark.slow
def test_the_first_forward_of_a_process_may_run_in_a_closure():
    run_python(
        """
        import torch, accel
        model, x, seen = accel.convert(torch.nn.Linear(8, 8192), defer_logits=True), torch.randn(16, 8), []
        expected = torch.addmm(model.bias, x, model.weight.t())
        torch.optim.SGD(model.parameters()).step(lambda: seen.append(model(x)) or seen[0].logsumexp(1).sum().backward())
        assert type(seen[0]) is not torch.Tensor
        torch.testing.assert_close(seen[0], expected)
        """
    )


def test_after_a_compiled_step_too():
    model, logits, expected = both_logits()
    flat_loss(logits).backward()
    before = model.head.weight.detach().clone()
    torch.compile(torch.optim.SGD(model.parameters(), lr=1).step, backend="eager")()
    assert not torch.equal(model.head.weight, before)
    assert_close(logits, expected)


def test_an_optimizer_whose_step_takes_something_else_gets_that():
    class Echo(torch.optim.Optimizer):
        def step(self, model):
            return model

    model, *_ = both_logits()
    assert Echo(model.parameters(), {}).step(model) is model


def test_a_step_copies_the_weight_once_and_only_if_logits_are_alive(either_way):
    model = deferring(language_model())
    optimizer, size = torch.optim.SGD(model.parameters()), model.head.weight.nbytes
    loss = flat_loss(model(hidden()))
    loss.backward()
    assert peak_bytes(optimizer.step) < size / 10  # though the loss still has its graph
    held = [model(hidden()) for _ in range(3)]
    assert peak_bytes(torch.optim.SGD(model.body.parameters()).step) < size / 10
    assert size <= peak_bytes(optimizer.step) < 1.1 * size
    assert peak_bytes(optimizer.step) < size / 10
    assert all(each.isfinite().all() for each in held)


def test_logits_that_are_smaller_than_the_weight_are_kept_instead():
    plain, x = nn.Linear(256, CLASSES), torch.randn(16, 256)
    model = deferring(plain)
    logits = model(x)
    flat_loss(logits).backward()
    assert peak_bytes(torch.optim.SGD(model.parameters(), lr=1).step) < model.weight.nbytes / 10
    assert_close(logits[3:], plain(x)[3:])


def test_a_weight_that_is_no_parameter_is_copied_at_once():
    queue, x = torch.randn(CLASSES, 8), torch.randn(32, 8)
    expected = x @ queue.t()
    with materializes(0):
        logits = accel.convert(Lambda(lambda _, x: TF.linear(x, queue)), defer_logits=True)(x)
    queue.zero_()
    assert type(logits) is not torch.Tensor
    assert_close(logits, expected)


def test_under_autocast_they_keep_its_copy_of_the_weight(either_way):
    plain, x = language_model(dtype=torch.float32), hidden(torch.float32)
    model = deferring(plain)
    with torch.autocast("cpu"):
        logits, expected = model(x), plain(x)
    through_data(model.head.weight)
    assert type(logits) is not torch.Tensor
    assert_close(logits, expected)


@pytest.mark.parametrize("use", [lambda z: flat_loss(z).backward(), lambda z: z.std()], ids=["loss", "read"])
def test_a_product_goes_with_its_last_user_and_needs_no_garbage_collector(use):
    gc.collect()
    gc.disable()
    try:
        before = set(product._sharing_a_weight)
        logits = deferring(copy.deepcopy(language_model()))(hidden())
        (alive,) = map(weakref.ref, set(product._sharing_a_weight) - before)
        use(logits)
        if logits._lazy_storage.data is None:
            del logits
        assert alive() is None
    finally:
        gc.enable()
