"""Writes that bump no version and pass through no Python of torch's, with each of the two ways to notice them."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close
from torch.utils.dlpack import to_dlpack

import accel
import accel.nn.functional as F

from ..support import kernels_run, using_threads
from .budget_support import around, assert_replays_and_follows, backward_from, rows
from .support import assert_edit_is_followed, assert_follows, image_model, images, loss_of, share
from .unseen import WRITES, by_a_worker, by_address, by_capsule, scripts

pytestmark = pytest.mark.usefixtures("either_detector")
any_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
OVERWRITTEN = "accel rebuilds others in backward was modified"


@any_write
@pytest.mark.parametrize("when", ["before_it_is_saved", "after_it_is_dropped", "to_its_source", "to_a_part"])
def test_a_write_in_forward_gives_torchs_gradient(write, when):
    def forward(m, x, write):
        h = TF.gelu(source := m.first(x))
        if when == "before_it_is_saved":
            write(h)
        out = m.last(h)
        if when != "before_it_is_saved":
            write({"after_it_is_dropped": h, "to_its_source": source, "to_a_part": h[1]}[when])
        return out

    assert_edit_is_followed(forward, write)


@any_write
def test_a_write_to_a_step_of_a_chain(write):
    def forward(m, x, write):
        middle = m.first(x).tanh() * 2
        write(middle)
        return m.last(middle + 1)

    assert_edit_is_followed(forward, write)


@pytest.mark.parametrize("target", [0, 1, 2], ids=["source", "result", "other_source"])
@pytest.mark.parametrize(
    "masked",
    [lambda a, b: a.relu(), lambda a, b: TF.hardtanh(a), torch.maximum, lambda a, b: a.clamp(min=b)],
    ids=["relu", "hardtanh", "maximum", "clamp"],
)
@pytest.mark.parametrize("write", [by_capsule, lambda h: h.data.mul_(-0.5)], ids=["capsule", "data"])
def test_a_mask_follows_what_torch_would_have_saved(masked, target, write):
    def forward(m, x):
        m.operands = a, b = m.first(x), m.conv(x)
        result = masked(a, b)
        write((a, result, b)[target])
        return result

    with kernels_run():
        assert_follows(image_model(forward), images(), most=None)


@pytest.mark.parametrize(
    "select",
    [
        lambda h, mask: torch.where(mask, h, h * 3), lambda h, mask: h.masked_fill(mask, 2),
        lambda h, mask: h.clone().masked_fill_(mask, 2),
    ],
    ids=["where", "masked_fill", "in_place"],
)  # fmt: skip
def test_a_packed_condition_follows_a_write_to_it(select):
    def forward(m, x):
        result = select(m.first(x), mask := x > 0)
        torch.from_dlpack(to_dlpack(mask)).logical_not_()
        return result

    with kernels_run():
        assert_follows(image_model(forward), images(), most=None)


def test_a_mask_whose_other_operand_is_gone_raises():
    def forward(m, x):
        result = torch.maximum(a := m.first(x), m.conv(x))
        by_capsule(a)
        return result

    with pytest.raises(RuntimeError, match="had not kept the other one"):
        accel.convert(image_model(forward))(images()).sum().backward()


def test_a_pointer_that_was_taken_earlier_writes_later():
    def forward(m, x, take):
        h = m.bn(m.first(x))
        alias = take(h)
        out = m.last(TF.silu(h))
        if alias is not None:
            alias.mul_(-0.5)
        return out

    assert_edit_is_followed(forward, lambda h: torch.from_dlpack(to_dlpack(h)))


def test_a_pointer_that_is_older_than_the_forward_raises():
    model, x = accel.convert(image_model(lambda m, x: m.last(TF.gelu(x)))), images().requires_grad_()
    alias = torch.from_dlpack(to_dlpack(x))
    loss = loss_of(model(x))
    alias.mul_(2)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        loss.backward()


@any_write
@pytest.mark.parametrize("target", ["dropped", "source", "unsaved"])
def test_a_write_that_first_happens_in_a_late_step_under_a_budget(write, target):
    def middle(m, h):
        source = m.layer(h)
        dropped = TF.gelu(source)
        unsaved = m.layer(dropped)
        out = m.layer(unsaved + 1)
        if m.step == 3:
            write({"dropped": dropped, "source": source, "unsaved": unsaved}[target])
        return out

    def use(model, step):
        model.step = step
        return backward_from(model(rows()))

    assert_replays_and_follows(around(middle, layer=nn.Linear(64, 64)), use, steps=5)


def test_a_hook_that_is_added_after_convert_writes():
    plain = image_model(lambda m, x: (m.last(h := TF.silu(m.first(x))), h))
    converted = accel.convert(copy.deepcopy(plain))
    converted(images())
    for model in (plain, converted):
        model.register_forward_hook(lambda _, __, output: (output[1].data.clamp_(max=0.1), output[0])[1])
    assert_follows(plain, images(), converted=converted, most=None)


def with_its_tensors(m, x):
    m.dropped = TF.gelu(source := m.first(x))
    m.source = source
    return m.last(m.dropped)


AFTER_FORWARD = WRITES | {"data": lambda h: h.data.mul_(-0.5), "numpy": lambda h: h.detach().numpy().__imul__(-0.5)}
BY_A_KERNEL = {
    "dropout": lambda h: F.dropout(h.data, inplace=True),
    "clamp_": lambda h: F.clamp_(h.data, min=h.new_zeros(h.shape, requires_grad=True)),
    "addcmul_": lambda h: accel.addcmul_(h.data, *[h.new_ones(h.shape, requires_grad=True)] * 2),
    "unflatten_into": lambda h: accel.comm.unflatten_into(h.new_zeros(h.numel()), [h.data]),
    "fused_sgd_": lambda h: accel.optim.fused_sgd_(
        [h.data], [torch.ones_like(h)], [], weight_decay=0, momentum=0, lr=1, dampening=0, nesterov=False,
        maximize=False, is_first_step=True,
    ),
}  # fmt: skip


@pytest.mark.parametrize("write", AFTER_FORWARD.values(), ids=AFTER_FORWARD)
@pytest.mark.parametrize("earlier_backwards", [0, 1])
def test_a_write_after_forward_to_a_dropped_tensor_gives_torchs_gradient(write, earlier_backwards):
    def use(model, x):
        loss = loss_of(model(x))
        for _ in range(earlier_backwards):
            loss.backward(retain_graph=True)
        write(model.dropped)
        del model.source
        loss.backward()
        del model.dropped

    with kernels_run(0, 0):
        assert_follows(image_model(with_its_tensors), images(), use, most=None)


@pytest.mark.parametrize("write", (AFTER_FORWARD | BY_A_KERNEL).values(), ids=AFTER_FORWARD | BY_A_KERNEL)
@pytest.mark.parametrize("earlier_backwards", [0, 1])
def test_a_write_after_forward_to_what_a_rebuild_reads_raises(write, earlier_backwards):
    model = accel.convert(image_model(with_its_tensors))
    loss = loss_of(model(images()))
    del model.dropped
    for _ in range(earlier_backwards):
        loss.backward(retain_graph=True)
    write(model.source)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        loss.backward()


@pytest.mark.parametrize("read", [lambda h: h.detach().numpy().sum(), torch.Tensor.data_ptr, scripts.total, to_dlpack])
def test_a_pointer_that_only_reads_does_no_harm(read):
    def forward(m, x):
        out = with_its_tensors(m, x)
        read(m.source), read(m.dropped)
        return with_its_tensors(m, out)

    def use(model, x):
        loss = loss_of(model(x))
        read(model.source), read(model.dropped)
        del model.source, model.dropped
        loss.backward()

    assert_follows(image_model(forward), images(), use, most=None)


def test_a_script_that_only_reads_costs_no_memory():
    def forward(m, x):
        scripts.total(h := TF.gelu(m.first(x)))
        return m.last(h)

    assert share(image_model(forward), images()) < 0.6


def test_accels_own_layers_cost_no_memory():
    layers = accel.nn.SyncBatchNorm(8), accel.nn.LeakyReLU(), nn.Conv2d(8, 8, 1), accel.nn.Softplus()
    model = nn.Sequential(nn.Conv2d(8, 8, 1), *layers, nn.GELU(), nn.Conv2d(8, 8, 1)).double()
    assert_follows(model, images(), most=0.8)


def test_a_write_from_another_thread():
    def write(h):
        thread = threading.Thread(target=lambda: h.data.mul_(-0.5))
        thread.start()
        thread.join()

    assert_edit_is_followed(lambda m, x, write: (m.last(h := TF.gelu(m.first(x))), write(h))[0], write)


def test_a_write_from_one_of_torchs_own_threads():
    with using_threads(2):
        assert_edit_is_followed(lambda m, x, write: (m.last(h := TF.gelu(m.first(x))), write(h))[0], scripts.forked)


def test_a_write_from_a_worker_whose_caller_holds_the_gil_raises(either_detector):
    if either_detector == "clones":
        pytest.skip("a clone needs no GIL")

    def forward(m, x):
        out = m.last(TF.gelu(source := m.first(x)))
        by_a_worker(source)
        return out

    with pytest.raises(RuntimeError, match="could not keep its values"):
        accel.convert(image_model(forward))(images()).sum().backward()


def test_a_script_may_resize_an_activation(either_detector):
    if either_detector == "clones" and torch.__version__ >= "2.13":
        pytest.skip("this torch cannot resize a copy-on-write storage, and does not need one")

    def forward(m, x):
        out = m.last(h := m.first(x).detach().exp())
        scripts.grow(h)
        return out

    assert_follows(image_model(forward), images(), most=None)


def test_a_write_by_a_hook_in_backward():
    def forward(m, x, write):
        out = m.last(h := TF.gelu(m.first(x)))
        out.register_hook(lambda _: write(h))
        return out

    plain = image_model(lambda m, x: forward(m, x, by_address))
    assert_follows(plain, images(), most=None)


def test_nothing_is_held_or_watched_once_the_graph_is_gone():
    model = accel.convert(image_model(with_its_tensors))
    loss_of(model(images())).backward()
    source, storage = model.source.detach(), weakref.ref(model.dropped.untyped_storage())
    del model.source, model.dropped
    gc.collect()
    assert storage() is None
    expected = source * 2
    assert_close(source.resize_(2, *source.shape)[0].mul_(2), expected)


@pytest.mark.parametrize("bound", [torch.maximum, torch.minimum, torch.clamp])
def test_a_bound_that_has_already_escaped(bound):
    def forward(m, x):
        h = m.first(x)
        limit = m.conv(x)
        limit.detach().numpy()
        return m.last(bound(h.tanh(), limit))

    with kernels_run(2):
        assert_follows(image_model(forward), images(), most=None)
