"""Which products are deferred, and the option itself."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert.logits.tensor import DeferredLogits

from .. import emulator
from ..convert.budget_support import count_of, heavy_calls
from ..convert.support import Lambda
from ..support import peak_bytes
from .support import (
    CLASSES,
    assert_use_follows,
    deferring,
    flat_loss,
    gradients_of,
    hidden,
    language_model,
    materializes,
)


def defers(model, x=None):
    return type(model(hidden() if x is None else x)) is DeferredLogits


def test_copies_and_pickles_keep_the_option_and_converting_again_replaces_it():
    model = deferring(nn.Linear(8, CLASSES).double())
    assert defers(model) and defers(copy.deepcopy(model)) and defers(pickle.loads(pickle.dumps(model)))
    assert not defers(accel.convert(model))
    assert not defers(accel.revert(accel.convert(model, defer_logits=True)))


def test_the_outermost_models_option_counts():
    outer = accel.convert(nn.Sequential(language_model()))
    accel.convert(outer[0], defer_logits=True)
    assert defers(outer[0]) and not defers(outer)
    accel.convert(accel.convert(outer, defer_logits=True)[0])
    assert defers(outer) and not defers(outer[0])


@pytest.mark.parametrize("value", [1, "yes", None])
def test_a_bad_value_changes_nothing(value):
    model = deferring(language_model())
    with pytest.raises(TypeError, match="defer_logits must be True or False"):
        accel.convert(model, defer_logits=value)
    assert defers(model)


def test_where_nothing_is_deferred():
    model = deferring(language_model())
    assert not defers(model, hidden(batch=(2, 3)))
    with torch.no_grad():
        wide = deferring(nn.Linear(300, CLASSES))
        assert [defers(wide, torch.ones(rows, 300)) for rows in (255, 256)] == [False, True]
    with torch.autograd.graph.save_on_cpu():
        assert not defers(model)
    with accel.nn.functional.set_replace_torch():
        assert defers(model) and not defers(model.head)


@pytest.mark.emulator
def test_nothing_is_deferred_while_a_graph_is_captured():
    model = deferring(language_model())
    with emulator.emulating() as backend, pytest.MonkeyPatch.context() as patch:
        assert defers(model)
        patch.setattr(backend, "capturing", True)
        assert not defers(model)


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("budget", [None, "1 kB"])
def test_an_evaluation_is_deferred_too(without_gradients, budget, recwarn):
    model, x = language_model(lambda _, z: (flat_loss(z.float()[:, 1:]), z.argmax(-1), z)), hidden()
    with without_gradients(), materializes(0):
        found = deferring(model, budget=budget)(x)
    assert_close(found, model(x))
    assert not found[2].requires_grad and not recwarn


def test_what_an_evaluation_reads_teaches_nothing():
    down = torch.ones(CLASSES, 2, dtype=torch.float64)
    model = deferring(language_model(lambda _, z: z if torch.is_grad_enabled() else z @ down))
    with torch.no_grad(), materializes(1):
        model(hidden())
    assert defers(model)


def test_torchs_errors_stay():
    model = deferring(nn.Linear(8, CLASSES))
    for x in (hidden(), torch.ones(32, 9)):
        with pytest.raises(RuntimeError, match=r"dtype|cannot be multiplied"):
            model(x)
    with pytest.raises(RuntimeError, match="must be a matrix"):
        deferring(Lambda(lambda _, x: torch.mm(x, model.weight.t())))(hidden(torch.float32))


def test_a_bias_that_broadcasts_is_left_to_torch():
    model, x = nn.Linear(8, CLASSES).double(), hidden()
    model.bias = nn.Parameter(torch.ones(1).double())
    logits = deferring(model)(x)
    assert type(logits) is torch.Tensor
    assert_close(logits, model(x))


def deferred_steps(model, count):
    """For each step, whether the result of `model.head` was deferred."""
    seen = []
    with model.head.register_forward_hook(lambda _, __, z: seen.append(type(z) is DeferredLogits)):
        for _ in range(count):
            model(hidden()).sum().backward()
    return seen


def test_a_wide_layer_that_is_no_head_is_right_and_then_saves_as_much_as_without_the_option():
    model = language_model(lambda m, z: m.down(z.relu()), down=nn.Linear(CLASSES, 4))
    ours, without = deferring(model), accel.convert(copy.deepcopy(model))
    assert_use_follows(lambda y, _: y, model, whole=1, converted=ours)
    assert deferred_steps(ours, 6) == [False] * 6
    without(hidden()).sum().backward()
    peaks = [peak_bytes(lambda each=each: each(hidden()).sum().backward()) for each in (ours, without)]
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize("ending", [flat_loss, lambda z: z], ids=["loss", "returned"])
def test_a_head_that_was_taken_for_none_is_deferred_again(ending):
    endings = [lambda z: z @ torch.ones(CLASSES, 4, dtype=z.dtype)]
    model = deferring(language_model(lambda _, z: endings[-1](z)))
    assert deferred_steps(model, 3) == [True, False, False]
    endings.append(ending)
    assert deferred_steps(model, 3) == [False, True, True]


@pytest.mark.parametrize(
    "ending", [flat_loss, lambda z: z, lambda z: z.square().mean()], ids=["loss", "returned", "own"]
)
def test_a_statistic_now_and_then_does_not_stop_deferring(ending):
    """As when logging takes each of several small batches, or comes first."""
    is_logged = iter([True] * 4 + [False] * 2 + [True, False])
    model = deferring(language_model(lambda _, z: (next(is_logged) and z.detach().std(), ending(z))[1]))
    with materializes(5):
        assert deferred_steps(model, 8) == [True] * 8


def test_nor_does_one_that_another_product_follows():
    is_logged = iter([False, True, True, False])
    model = language_model(
        lambda m, z: (next(is_logged) and z.std(), m.value(z.amax(-1, True)))[1], value=nn.Linear(1, 1)
    )
    assert deferred_steps(deferring(model), 4) == [True] * 4


def test_a_narrower_head_is_deferred_once_it_has_fed_a_loss():
    def forward(m, x):
        return flat_loss(m.head(m.down(m.up(x.expand(8, -1, -1, -1)).relu())))

    model = Lambda(forward, up=nn.Linear(8, 2000), down=nn.Linear(2000, 8), head=nn.Linear(8, 2000)).double()
    converted = deferring(model)
    assert deferred_steps(converted, 2) == [False, True]
    assert_use_follows(lambda loss, _: loss, model, converted=converted)


def deep(wrap=lambda layer, x: layer(x), last=lambda head, x: flat_loss(head(x))):
    def forward(m, x):
        x = m.first(x).repeat(4, 1, 1)
        for layer in m.layers:
            x = wrap(layer, x)
        return last(m.head, x)

    layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6))
    return Lambda(forward, first=nn.Linear(8, 64), layers=layers, head=nn.Linear(64, CLASSES)).double()


def test_it_combines_with_a_budget():
    model = deep()
    converted, counts = deferring(model, budget=0), []
    for each in (converted, converted, deferring(model)):
        with heavy_calls() as calls:
            assert_use_follows(lambda loss, _: loss, model, converted=each)
        counts.append(count_of(calls))
    assert min(counts[:2]) > counts[2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_combines_with_checkpointing(reentrant):
    assert_use_follows(lambda loss, _: loss, deep(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)))
    model, x = deep(last=lambda head, x: flat_loss(checkpoint(head, x, use_reentrant=reentrant))), hidden()
    converted = deferring(model)
    for each in (model, converted):
        each(x).backward()
    assert_close(gradients_of(converted), gradients_of(model))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_tensors_without_a_shape_pass_by():
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])
    model = deferring(language_model(lambda _, z: (z, nested.clone(), nn.functional.linear(nested, torch.ones(2, 3)))))
    assert type(model(hidden())[0]) is DeferredLogits


def with_an_adapter(outputs, ending):
    """LoRA, as PEFT computes it, on a layer of 2,048 features."""

    def forward(m, x):
        h = m.first(x)
        return ending(m.base(h) + m.head(m.down(h)) * 2)

    sizes = {"first": (8, 2048), "base": (2048, outputs), "down": (2048, 4), "head": (4, outputs)}
    return Lambda(forward, **{name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def test_a_head_behind_a_narrowing_product_is_deferred_once_it_has_been_returned():
    layers = {"up": nn.Linear(8, 2048), "down": nn.Linear(2048, 8), "head": nn.Linear(8, CLASSES)}
    model = Lambda(lambda m, x: m.head(m.down(m.up(x).relu())), **layers).double()
    assert deferred_steps(deferring(model), 2) == [False, True]
    normed = Lambda(lambda m, x: m.head(m.down(m.up(x).relu()).tanh()), **layers).double()  # no adapter is like that
    assert deferred_steps(deferring(normed), 1) == [True]


def test_the_second_factor_of_an_adapter_is_a_head_only_beside_one():
    seen = []
    for model in (with_an_adapter(8192, lambda h: h.sin()[..., :4].sum()), with_an_adapter(6 * 2048, flat_loss)):
        model = accel.convert(model.requires_grad_(False), defer_logits=True)
        model.head.register_forward_hook(lambda _, __, z: seen.append(type(z) is DeferredLogits))
        model(hidden(torch.float32).requires_grad_())
    assert seen == [False, True]
