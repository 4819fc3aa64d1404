"""`step_in_backward` against ordinary training, with models that use a weight in every awkward way."""

import contextlib
import copy
import functools
import gc
import itertools
import threading
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as TF
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import accel
from accel._convert.logits.product import HeadProduct
from accel.optim import FusedAdamW, FusedSGD
from accel.optim._early import EarlySteps
from accel.optim._reachable import reachable_tensors

from ..convert.budget_support import WIDTH, count_of, heavy_calls, rows, through
from ..convert.support import Lambda
from ..support import kernels_run, needs_torchscript, peak_bytes
from .support import USUAL, assert_same, assert_unchanged, each_optimizer, params_of, snapshot, stepped_early, torchs

pytestmark = pytest.mark.filterwarnings("error:step_in_backward")
reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)
both_checkpoints = pytest.mark.parametrize("run", [reentrant, non_reentrant], ids=["reentrant", "non_reentrant"])


def model_of(function, depth=6, width=WIDTH):
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
    return Lambda(function, layers=layers).double()


def chain(m, x):
    return through(m.layers, x)


def loss_of(model, x):
    return (model(x) - 0.5).square().sum(1).mean()


def frozen(layer, x):
    return TF.linear(x, layer.weight.detach(), layer.bias.detach()).tanh()


def follows_ordinary_training(model, kind=FusedAdamW, early=None, prepare=lambda model: model, **settings):
    """`early` is how many matrices are stepped during backward; by default, all."""
    reference = copy.deepcopy(model)
    ours, theirs = kind(model.parameters(), **USUAL[kind] | settings), torchs(kind, reference.parameters())
    trained = prepare(model)
    for _ in range(3):
        x, twin = (each.clone().requires_grad_() for each in [rows()] * 2)
        loss_of(reference, twin).backward()
        if "max_grad_norm" in settings:
            nn.utils.clip_grad_norm_(reference.parameters(), settings["max_grad_norm"])
        theirs.step()
        theirs.zero_grad()
        loss = loss_of(trained, x)
        with kernels_run(), stepped_early(ours) as stepped, ours.step_in_backward():
            loss.backward()
        assert_close(x.grad, twin.grad)
        assert all(param.grad is None for param in model.parameters())
        matrices = sum(param.dim() == 2 for param in model.parameters())
        assert sum(param.dim() == 2 for param in stepped) == (matrices if early is None else early)
    assert_same(ours, theirs)


@each_optimizer
def test_it_follows_ordinary_training(device, kind):
    model = model_of(lambda m, x: chain(m, x.to(device))).to(device)
    follows_ordinary_training(model, kind)


def test_the_gradients_never_all_exist(either_way):
    model = model_of(chain, depth=32, width=256)
    optimizer, x = FusedAdamW(model.parameters()), torch.randn(2, 256, dtype=torch.float64)

    def step():
        with optimizer.step_in_backward():
            model(x).sum().backward()

    step()
    assert peak_bytes(step) < 4 * model.layers[0].weight.nbytes


def test_small_gradients_share_a_launch():
    model = model_of(chain, depth=320, width=4)
    optimizer = FusedSGD(model.parameters())
    with kernels_run(16, 33), optimizer.step_in_backward():
        model(torch.ones(4, dtype=torch.float64)).sum().backward()


def test_tied_weights_and_a_layer_used_twice():
    model = model_of(lambda m, x: through([*m.layers, m.layers[2]], x))
    model.layers[5].weight = model.layers[0].weight
    follows_ordinary_training(model)


def test_unused_and_frozen_parameters_are_left_alone():
    model = model_of(lambda m, x: through(m.layers[:4], x))
    model.layers[1].requires_grad_(False)
    follows_ordinary_training(model, early=3)


def test_a_weight_that_was_saved_detached():
    follows_ordinary_training(model_of(lambda m, x: chain(m, frozen(m.layers[4], x))))


def test_a_weight_that_was_saved_with_no_version_to_guard_it():
    follows_ordinary_training(model_of(lambda m, x: chain(m, x @ m.layers[4].weight.data)))


def test_saved_tensor_hooks():
    def forward(m, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], lambda held: held[0]):
            return chain(m, frozen(m.layers[4], x))

    follows_ordinary_training(model_of(forward))


def test_a_function_that_keeps_a_weight_on_its_context():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x @ layer.weight

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.layer.weight.T, None

    follows_ordinary_training(model_of(lambda m, x: chain(m, Product.apply(m.layers[0](x), m.layers[4]))))


def test_a_backward_hook_that_reads_its_modules_weight():
    model = model_of(chain)
    model.layers[3].register_full_backward_hook(lambda layer, _, grads: (grads[0] @ layer.weight,))
    follows_ordinary_training(model)


@both_checkpoints
def test_checkpointed_layers(run, either_way):
    follows_ordinary_training(model_of(lambda m, x: through([functools.partial(run, each) for each in m.layers], x)))


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x).tanh()

    def after(self, module, x):
        return self(x)


class WithModule(Holder):
    def __call__(self, module, x):
        return super().__call__(x)


LAYER = None


class UsesGlobal(nn.Module):
    def forward(self, x):
        return LAYER(x).tanh()


def by_global(layer):
    global LAYER
    LAYER = layer
    return lambda x: next(LAYER(x).tanh() for _ in "1")


def beside_a_dead_proxy(layer):
    dead = weakref.proxy(Holder(None))
    return lambda x, other=dead: layer(x).tanh()


def by_result(layer):
    doubled = layer.weight + layer.weight
    return lambda x: (x @ doubled).tanh()


WAYS_TO_A_LAYER = {
    "module": lambda layer: nn.Sequential(layer, nn.Tanh()),
    "closure": lambda layer: lambda x: layer(x).tanh(),
    "default": lambda layer: lambda x, layers=(layer,): layers[0](x).tanh(),
    "partial": lambda layer: functools.partial(through, [layer]),
    "object": Holder,
    "method": lambda layer: Holder(layer).__call__,
    "global": by_global,
    "global in a module": lambda layer: (by_global(layer), UsesGlobal())[1],
    "object in a module": lambda layer: Lambda(Holder(layer).after),
    "callable in a module": lambda layer: Lambda(WithModule(layer)),
    "beside a dead proxy": beside_a_dead_proxy,
    "result": by_result,
    "frozen": lambda layer: functools.partial(frozen, layer),
}


@both_checkpoints
@pytest.mark.parametrize("way", WAYS_TO_A_LAYER)
def test_a_weight_inside_and_outside_a_checkpoint(run, way):
    """The checkpoint comes first, so it runs again after the weight's other gradient has arrived."""
    follows_ordinary_training(model_of(lambda m, x: chain(m, run(WAYS_TO_A_LAYER[way](m.layers[4]), m.layers[0](x)))))


@both_checkpoints
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_frozen_argument_of_a_checkpoint(run, as_tensor):
    def forward(m, x):
        if as_tensor:
            return chain(m, run(lambda y, weight: (y @ (weight + 1)).tanh(), x, m.layers[4].weight.data))
        return chain(m, run(frozen, m.layers[4], x))

    follows_ordinary_training(model_of(forward))


def test_parameters_in_one_storage():
    model = model_of(lambda m, x: chain(m, frozen(m.layers[4], x)))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    follows_ordinary_training(model, early=0)  # the last node that runs has saved a view of it


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_in_a_checkpoint():
    follows_ordinary_training(model_of(lambda m, x: chain(m, reentrant(torch.jit.script(m.layers[4]), x))))


USES = {
    "plain": lambda layer, x: layer(x).tanh(),
    "frozen": frozen,
    "reentrant": lambda layer, x: reentrant(Holder(layer), x),
    "non_reentrant": lambda layer, x: non_reentrant(Holder(layer), x),
    "frozen, in a checkpoint": lambda layer, x: non_reentrant(functools.partial(frozen, layer), x),
    "nested": lambda layer, x: reentrant(lambda y: reentrant(layer, y) + non_reentrant(layer, y).tanh(), x),
    "residual": lambda layer, x: x + layer(x).tanh(),
}


@given(uses=st.lists(st.tuples(st.sampled_from(sorted(USES)), st.integers(0, 2)), max_size=7), budget=st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_any_mix_of_uses(uses, budget):
    def forward(m, x):
        for use, index in uses:
            x = USES[use](m.layers[index], x)
        return chain(m, x)

    prepare = functools.partial(accel.convert, budget=0) if budget else lambda model: model
    follows_ordinary_training(model_of(forward, depth=3), FusedSGD, prepare=prepare)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_sequential_frees_each_segment_in_turn(use_reentrant):
    model = model_of(lambda m, x: checkpoint_sequential(list(m.layers), 3, x, use_reentrant=use_reentrant))
    follows_ordinary_training(model)
    optimizer, left = FusedSGD(model.parameters()), []
    model.layers[1].weight.register_hook(lambda _: left.append(model.layers[3].weight.grad))
    with optimizer.step_in_backward():
        loss_of(model, rows().requires_grad_()).backward()
    assert left == [None]


def test_an_attribute_does_not_lead_to_a_global_of_its_name():
    by_global(nn.Linear(2, 2))
    assert list(reachable_tensors(lambda x: x.LAYER)) == [] and len(list(reachable_tensors(lambda x: LAYER(x)))) == 2


def test_checkpoints_that_reach_the_whole_model_warn_once():
    def forward(m, x):
        return through([functools.partial(non_reentrant, lambda y, i=i: m.layers[i](y)) for i in range(8)], x)

    model = model_of(forward, depth=8, width=512)
    optimizer = FusedSGD(model.parameters())
    with pytest.warns(UserWarning, match="the layer itself") as caught:
        for _ in range(2):
            with optimizer.step_in_backward():
                model(torch.ones(512, dtype=torch.float64)).sum().backward()
    assert len(caught) == 1


def test_a_gradient_from_where_accel_cannot_see_raises():
    class ReadsNothing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, bias: x + 0)
        backward = staticmethod(lambda ctx, grad: (grad, grad.sum(0)))

    model = model_of(chain)
    hidden = itertools.repeat(model.layers[4].bias)
    loss = loss_of(model, reentrant(lambda x: ReadsNothing.apply(x, next(hidden)), rows().requires_grad_()))
    with pytest.raises(RuntimeError, match="got a gradient after"), FusedSGD(model.parameters()).step_in_backward():
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"budget": 0}, {"budget": 0.5}], ids=str)
def test_a_converted_model(options, either_way):
    model = model_of(chain, depth=10)
    follows_ordinary_training(model, prepare=functools.partial(accel.convert, **options))
    with heavy_calls() as calls:
        loss_of(model, rows().requires_grad_()).backward()
    assert (count_of(calls) > 30) == bool(options)


def test_a_replay_that_reads_a_weight_from_afar():
    """The first calls send no gradient to their weights, and their results are rebuilt for later nodes."""

    def forward(m, x):
        target = through(m.layers[4:], x).detach()
        return through(m.layers[4:], through(m.layers[:4], m.layers[0](x) * target))

    model = model_of(forward, depth=8)
    follows_ordinary_training(model, prepare=functools.partial(accel.convert, budget=0))


@pytest.mark.parametrize("tied", [False, True])
def test_deferred_logits_are_those_of_the_forward_pass(tied, either_way):
    reference = nn.Sequential(nn.Embedding(8192, 16), nn.Linear(16, 16), nn.Linear(16, 8192, bias=False)).double()
    if tied:
        reference[2].weight = reference[0].weight
    model = accel.convert(copy.deepcopy(reference), defer_logits=True)
    ours, theirs = FusedAdamW(model.parameters(), **USUAL[FusedAdamW]), torchs(FusedAdamW, reference.parameters())
    tokens, unshare_weight, unshared_in = torch.randint(8192, (64,)), HeadProduct.unshare_weight, []

    def note_unsharing(product, copies):
        unshared_in.append("backward" if torch._C._current_graph_task_id() >= 0 else "step")
        unshare_weight(product, copies)

    for _ in range(2):
        logits, expected = model(tokens), reference(tokens)
        TF.cross_entropy(expected, tokens).backward()
        theirs.step()
        theirs.zero_grad()
        with mock.patch.object(HeadProduct, "unshare_weight", note_unsharing), ours.step_in_backward():
            TF.cross_entropy(logits, tokens).backward()
        assert_close(logits.detach().clone(), expected.detach())
    assert unshared_in == ["backward"] * 2
    assert_same(ours, theirs)


def test_a_compiled_model():
    follows_ordinary_training(model_of(chain, depth=2), prepare=functools.partial(torch.compile, backend="aot_eager"))


def test_layers_that_are_compiled_one_by_one_free_their_gradients_in_turn():
    model = model_of(chain, depth=3)
    for layer in model.layers:
        layer.forward = torch.compile(functools.partial(TF.linear, weight=layer.weight), backend="aot_eager")
    optimizer, left = FusedSGD(model.parameters()), []
    model.layers[0].weight.register_hook(lambda _: left.append(model.layers[2].weight.grad))
    with optimizer.step_in_backward():
        loss_of(model, rows().requires_grad_()).backward()
    assert left == [None]


def twins(function=chain, kind=FusedAdamW):
    model = model_of(function)
    reference = copy.deepcopy(model)
    return model, reference, kind(model.parameters(), **USUAL[kind]), torchs(kind, reference.parameters())


@pytest.mark.filterwarnings("error")
def test_accumulation_a_scheduler_and_hooks():
    """The last layer gets its gradient from the first backward alone."""
    model, reference, ours, theirs = twins(lambda m, x: through(m.layers[: len(x)], x))
    schedulers, events = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 4) for each in (ours, theirs)], []
    ours.register_step_pre_hook(lambda *_: events.append(model.layers[3].weight.clone()))
    ours.register_step_post_hook(lambda *_: events.append(model.layers[3].weight.clone()))
    for _ in range(3):
        first, last, before = rows(6), rows(5), reference.layers[3].weight.clone()
        for x in (first, last):
            loss_of(reference, x).backward()
        theirs.step()
        theirs.zero_grad()
        loss_of(model, first).backward()
        events.clear()
        with stepped_early(ours) as stepped, ours.step_in_backward():
            loss_of(model, last).backward()
        [scheduler.step() for scheduler in schedulers]
        assert_close(events, [before, reference.layers[3].weight])
        assert len(stepped) >= 9
    assert_same(ours, theirs)


def test_two_optimizers_in_one_block(either_way):
    model, reference, _, theirs = twins()
    parts = [FusedAdamW(layers.parameters(), **USUAL[FusedAdamW]) for layers in (model.layers[::2], model.layers[1::2])]
    loss_of(reference, x := rows()).backward()
    theirs.step()
    with contextlib.ExitStack() as stack:
        stepped = [stack.enter_context(stepped_early(part)) for part in parts]
        with parts[0].step_in_backward(), parts[1].step_in_backward():
            loss_of(model, x).backward()
    assert all(stepped)
    assert_close(list(model.parameters()), list(reference.parameters()))


def penalised(model, x):
    loss = loss_of(model, x := x.clone().requires_grad_())
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + 100 * slope.square().sum()).backward()


def retained_then_freed(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def beside_another_graph(model, x):
    torch.ones(1, requires_grad=True).backward()
    loss_of(model, x).backward()
    torch.ones(1, requires_grad=True).backward()


def on_another_thread(model, x):
    thread = threading.Thread(target=loss_of(model, x).backward)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "backward",
    [
        penalised, retained_then_freed, beside_another_graph, on_another_thread,
        lambda model, x: torch.autograd.backward([loss_of(model, x), model.layers[5](x)], [None, x]),
        lambda model, x: loss_of(model, x).backward(inputs=list(model.layers[2].parameters())),
        lambda model, x: model.layers[0].weight.backward(x[:WIDTH]),
    ],
)  # fmt: skip
def test_other_ways_to_run_backward(backward):
    model, reference, ours, theirs = twins()
    backward(reference, x := rows())
    theirs.step()
    with ours.step_in_backward():
        backward(model, x)
    assert_same(ours, theirs)
    assert ours.state and all(param.grad is None for param in model.parameters())


def test_a_block_without_a_backward_steps_what_there_is():
    model, reference, ours, theirs = twins()
    for each in (model, reference):
        loss_of(each, torch.ones(1, WIDTH, dtype=torch.float64)).backward()
    theirs.step()
    with ours.step_in_backward():
        pass
    assert_same(ours, theirs)


def test_with_clipping_it_steps_at_the_end_and_warns_once():
    with pytest.warns(UserWarning, match="max_grad_norm needs all") as caught:
        follows_ordinary_training(model_of(chain), early=0, max_grad_norm=0.1)
    assert [each.filename for each in caught] == [__file__]


def test_an_overridden_step_gets_all_the_gradients():
    class Halving(FusedSGD):
        def step(self):
            for param in params_of(self):
                param.grad /= 2
            super().step()

    optimizer = Halving([weight := torch.zeros(3, requires_grad=True)], lr=1)
    with pytest.warns(UserWarning, match="overridden"), optimizer.step_in_backward():
        weight.sum().backward()
    assert weight.tolist() == [-0.5] * 3


def test_so_does_a_step_that_was_wrapped():
    optimizer = FusedSGD([weight := torch.zeros(3, requires_grad=True)], lr=1)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda *args: (weight.grad.div_(2), step(*args)))
    with pytest.warns(UserWarning, match="overridden"), optimizer.step_in_backward():
        weight.sum().backward()
    assert weight.tolist() == [-0.5] * 3


def test_an_overridden_zero_grad_runs_once():
    model, _, optimizer, _ = twins(lambda m, x: through(m.layers[: len(x)], x))
    optimizer.zero_grad = mock.Mock(wraps=functools.partial(optimizer.zero_grad, set_to_none=False))
    loss_of(model, rows(6)).backward()
    with optimizer.step_in_backward():
        loss_of(model, rows(5)).backward()
    assert optimizer.zero_grad.call_count == 1 and len(optimizer.state) == 12


def test_a_block_leaves_nothing_to_the_garbage_collector():
    model, _, optimizer, _ = twins(lambda m, x: chain(m, reentrant(m.layers[4], x)))

    def input_of_a_step():
        with optimizer.step_in_backward():
            loss_of(model, x := rows().requires_grad_()).backward()
        return weakref.ref(x)

    input_of_a_step()  # compiling leaves cycles
    gc.disable()
    try:
        assert input_of_a_step()() is None
    finally:
        gc.enable()


def test_a_retained_graph_keeps_its_weights_until_the_end():
    model, reference, ours, theirs = twins()
    loss_of(reference, x := rows()).backward()
    theirs.step()
    with pytest.warns(UserWarning, match="retained graph"), ours.step_in_backward():
        loss_of(model, x).backward(retain_graph=True)
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_a_repeated_parameter_is_stepped_twice_as_usual():
    optimizer = FusedSGD([weight := torch.zeros(3, requires_grad=True), weight], lr=1)
    with pytest.warns(UserWarning, match="twice"), optimizer.step_in_backward():
        weight.sum().backward()
    assert weight.tolist() == [-2] * 3


def test_once_a_second_stream_is_seen_the_rest_waits():
    streams = itertools.chain(["one"] * 4, ["other"], itertools.repeat("one"))
    model, _, optimizer, _ = twins()
    with (
        mock.patch.object(EarlySteps, "_current_streams", lambda _: next(streams)),
        stepped_early(optimizer) as stepped,
        optimizer.step_in_backward(),
    ):
        loss_of(model, rows()).backward()
    assert sum(param.dim() == 2 for param in stepped) == 2 and len(optimizer.state) == 12


def test_a_second_backward_raises_before_it_runs():
    model, _, optimizer, _ = twins()
    with pytest.raises(RuntimeError, match="only the last backward"), optimizer.step_in_backward():
        for loss in [loss_of(model, rows()) for _ in range(2)]:
            loss.backward()
    assert all(param.grad is None for param in model.parameters())


def test_gradients_that_come_after_the_step_are_not_dropped_in_silence():
    model, _, optimizer, _ = twins()
    with pytest.raises(RuntimeError, match="got a gradient after"), optimizer.step_in_backward():
        loss_of(model, rows()).backward()
        model.layers[0].bias.grad = torch.ones(WIDTH, dtype=torch.float64)


def test_a_loss_without_a_graph_gets_torchs_error():
    with pytest.raises(RuntimeError, match="does not require grad and does not have"), twins()[2].step_in_backward():
        torch.ones(()).backward()


def test_a_bad_group_raises_before_backward():
    model = model_of(chain)
    optimizer = FusedSGD(
        [{"params": model.layers[0].parameters(), "lr": None}, {"params": model.layers[1:].parameters()}]
    )
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match="lr"), optimizer.step_in_backward():
        loss_of(model, rows()).backward()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("when", ["before", "during"])
def test_an_exception_leaves_no_hook_behind(when, either_way):
    def fail(_):
        raise ZeroDivisionError

    model, _, optimizer, _ = twins(lambda m, x: chain(m, frozen(m.layers[4], x)))
    engine_call, x = torch.autograd._engine_run_backward, rows().requires_grad_()
    kept = loss_of(model, rows())  # a graph that shares the leaves' nodes, and so keeps them alive
    x.register_hook(fail)
    with pytest.raises(ZeroDivisionError), optimizer.step_in_backward():
        (fail if when == "before" else torch.Tensor.backward)(loss_of(model, x))
    assert bool(optimizer.state) == (when == "during")
    gc.collect()
    assert torch.autograd._engine_run_backward is engine_call
    assert not any(type(each) is EarlySteps for each in gc.get_objects())
    before = snapshot(optimizer)
    loss_of(model, rows()).backward()
    assert_unchanged(optimizer, before)
    assert kept.grad_fn is not None and all(param.grad is not None for param in model.parameters())


@each_optimizer
def test_an_infinite_limit_gives_the_norm_and_still_frees_each_gradient(kind):
    reference = copy.deepcopy(model := model_of(chain))
    ours = kind(model.parameters(), max_grad_norm=torch.inf, **USUAL[kind])
    theirs = torchs(kind, reference.parameters())
    for in_backward in (True, True, False):
        loss_of(reference, x := rows()).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), torch.inf)
        theirs.step(), theirs.zero_grad()
        with stepped_early(ours) as stepped, ours.step_in_backward() if in_backward else contextlib.nullcontext():
            loss_of(model, x).backward()
        if not in_backward:
            ours.step()
        assert (len(stepped) >= 6) == in_backward
        assert_close(ours.grad_norm, norm)
    assert_same(ours, theirs)


def test_a_backward_that_fails_leaves_nothing_in_the_next_norm():
    optimizer = FusedSGD((model := model_of(chain)).parameters(), max_grad_norm=torch.inf)
    (x := rows().requires_grad_()).register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError), stepped_early(optimizer) as stepped, optimizer.step_in_backward():
        loss_of(model, x).backward()
    loss_of(model, rows()).backward()
    optimizer.step()
    assert stepped
    assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(model.parameters(), torch.inf))


def test_a_limit_that_a_step_pre_hook_sets_clips_all_gradients():
    reference = copy.deepcopy(model := model_of(chain))
    ours, theirs = FusedSGD(model.parameters(), **USUAL[FusedSGD]), torchs(FusedSGD, reference.parameters())
    ours.register_step_pre_hook(lambda optimizer, *_: setattr(optimizer, "max_grad_norm", 0.01))
    loss_of(reference, x := rows()).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    theirs.step()
    with ours.step_in_backward():
        loss_of(model, x).backward()
    assert_same(ours, theirs)
