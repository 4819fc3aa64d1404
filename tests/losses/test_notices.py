"""Large logits that are made whole warn once, with the op and the user's line."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import accel

from .support import CLASSES, deferring, flat_loss, hidden, language_model, materializes

pytestmark = pytest.mark.filterwarnings("error")


def large():
    return hidden(batch=(4, 32))


def spread(z):
    return z.float().std(-1)


def assert_names(caught, op, function):
    line = inspect.getsourcelines(function)[1] + 1
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert f"`{op}` at {__file__}:{line} needs the logits whole, so accel computed all 4.0 MiB" in str(warning.message)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("gradients", [torch.enable_grad, torch.no_grad])
def test_once_for_each_model(inside, gradients):
    for _ in range(2):
        model = deferring(language_model(lambda _, z: spread(z) if inside else z))
        with pytest.warns(UserWarning, match="defer_logits") as caught, gradients(), materializes(3):
            [model(large()) if inside else spread(model(large())) for _ in range(3)]
        assert_names(caught, "std", spread)


def as_array(z):
    return z.detach().float().numpy()


def normalised(z):
    return nn.LayerNorm(CLASSES)(z.float())


@pytest.mark.parametrize(("function", "op"), [(as_array, "numpy"), (normalised, "layer_norm")])
def test_it_names_the_call_as_the_user_knows_it(function, op):
    with pytest.warns(UserWarning, match="defer_logits") as caught:
        function(deferring(language_model())(large()))
    assert_names(caught, op, function)


def test_a_gradient_that_is_made_whole_names_the_node():
    class Sorting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: z * 1)
        backward = staticmethod(lambda ctx, grad: grad.sort().values)

    loss = flat_loss(Sorting.apply(deferring(language_model())(large())))
    with pytest.warns(UserWarning, match="`sort`, in SortingBackward, at"):
        loss.backward()


def test_small_logits_and_small_parts_do_not_warn():
    model = deferring(language_model())
    with materializes(2):
        spread(model(hidden()))
        spread(model(hidden(batch=(128, 8)))[:, -1] / 2)


def test_a_wide_inner_layer_does_not_warn():
    model = deferring(language_model(lambda m, z: m.down(z.relu()), down=nn.Linear(CLASSES, 4)))
    with materializes(1):
        model(large())


def test_a_report_neither_warns_nor_uses_the_warning_up():
    model = deferring(language_model(lambda _, z: spread(z)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accel.memory_report(model, (large(),))
    assert not [each for each in caught if "defer_logits" in str(each.message)]
    with pytest.warns(UserWarning, match="defer_logits"):
        model(large())
