"""Never much worse than torch: in bytes alive, in work, and in kernels compiled."""

import collections
import copy
import random

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._core import fusion, operands

from ..support import kernels_run, peak_bytes
from .support import Lambda, assert_follows, image_model, images, residual, shaken, share, train_step


def branching(function, width=6):
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(width))
    return Lambda(function, layers=layers, out=nn.Linear(16, 16))


def logs_at_once(m, x):
    branches = [layer(x) for layer in m.layers]
    m.sizes = [branch.square().sum().item() for branch in branches]
    return m.out(sum(branches))


def logs_afterwards(m, x):
    branches = [layer(x) for layer in m.layers]
    sizes = [branch.square().sum() for branch in branches]
    y = m.out(sum(branches))
    m.sizes = [size.item() for size in sizes]
    del branches, sizes
    for _ in range(6):
        y = m.out(y)
    return y


def reads_through(escape):
    def forward(m, x):
        branches = [layer(x).sigmoid() for layer in m.layers]
        y = m.out(sum(branches))
        m.sizes = [escape(branch).max() for branch in branches]
        return y

    return forward


def returns_every_layer(m, x):
    states = [TF.silu(layer(x)) for layer in m.layers]
    total = sum(m.out(state).sum() for state in states).view(1)
    total.states = states
    return total


PEAKS = {
    "logs_at_once": logs_at_once,
    "logs_afterwards": logs_afterwards,
    "data": reads_through(lambda h: h.data),
    "numpy": reads_through(lambda h: h.detach().numpy()),
    "mish_branches": lambda m, x: m.out(sum(TF.mish(layer(x)) for layer in m.layers)),
    "stacked_branches": lambda m, x: m.out(torch.stack([layer(x).sin() for layer in m.layers]).sum(0)),
    "cropped_zoom": lambda m, x: m.out(m.layers[0](x).tanh().repeat(4, 1)[::4] * 2),
    "returns_every_layer": returns_every_layer,
}


@pytest.mark.parametrize("name", PEAKS)
def test_the_peak_is_not_above_torchs(name):
    def step(model):
        def run():
            y = model(x)
            y.sum().backward()

        return peak_bytes(run)

    model, x = branching(PEAKS[name]), torch.randn(4096, 16)
    assert step(accel.convert(copy.deepcopy(model))) <= 1.01 * step(model)
    assert_follows(branching(PEAKS[name]).double(), x.double(), most=1.0)


def test_a_node_that_reads_only_a_shape_gets_no_second_copy_of_a_live_tensor():
    x = torch.randn(8, 16, 32, 32, requires_grad=True)
    model = accel.convert(nn.AvgPool2d(4))
    assert peak_bytes(lambda: model(x).sum().backward()) < 1.1 * x.nbytes
    assert share(Lambda(lambda m, x: model(x + 1)), x) == 0


def test_the_first_step_peaks_no_higher_than_the_second():
    model = accel.convert(nn.Sequential(nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 1)))
    x = torch.randn(8, 8, 128, 128)
    operands.trusted_formulas.clear()
    first, second = (peak_bytes(lambda: model(x).sum().backward()) for _ in range(2))
    assert operands.trusted_formulas and first < 1.01 * second


@pytest.mark.parametrize("when", ["before", "after"])
def test_what_only_a_discarded_node_kept_may_be_overwritten(when):
    def forward(m, x):
        h = m.first(x)
        side = h.sin()
        if when == "before":
            del side
        return h, m.last(h * 2)

    def use(model, x):
        h, y = model(x)
        h.detach().zero_()
        y.square().sum().backward()

    assert_follows(image_model(forward), images(), use, most=None)


class Work(TorchDispatchMode):
    """Counts the calls of each ATen op, and the bytes that are allocated for replays."""

    def __init__(self):
        super().__init__()
        self.calls, self.fresh = collections.Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func.overloadpacket.__name__] += 1
        self.fresh += result.nbytes if func is torch.ops.aten.empty_strided.default else 0
        return result


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize("between", [lambda row: row, lambda row: row * 2, lambda row: TF.dropout(row, 0.2)])
def test_slices_do_not_each_rebuild_their_tensor(between, retain):
    def forward(m, x):
        return sum(m.cell(between(row)) for row in TF.layer_norm(m.embed(x), (64,)))

    model = accel.convert(Lambda(forward, embed=nn.Linear(64, 64), cell=nn.Linear(64, 64)))
    x = torch.randn(40, 64, 64)
    loss = model(x).sum()
    with Work() as work:
        loss.backward(retain_graph=retain)
    assert work.fresh <= 2 * x.nbytes


def test_a_retained_graph_holds_no_rebuilt_tensor():
    model, x = accel.convert(image_model(residual)), images()
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    with Work() as work:
        loss.backward()
    assert work.fresh == 2 * x.nbytes  # the inputs of two convolutions


def test_no_matrix_product_or_convolution_runs_twice():
    def forward(m, x):
        h = torch.einsum("bchw,bcvw->bchv", m.first(x).tanh(), x.tanh())
        return m.last(m.conv(h.sigmoid() @ h.exp()).sin())

    counts = []
    for model in (image_model(forward), accel.convert(image_model(forward))):
        with Work() as work:
            train_step(model, images())
        counts.append([work.calls[name] for name in ("convolution", "bmm", "sin")])
    assert counts == [[3, counts[0][1], 1], [3, counts[0][1], 2]]


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(fusion.Fuser, "compiled", set())
    monkeypatch.setattr(fusion.Fuser, "_wasted", collections.Counter())
    return lambda: sum(fusion._inner_rules(chain) > 0 for chain in fusion.Fuser.compiled)


def test_paths_that_never_repeat_stop_compiling(compiled):
    def forward(m, x):
        h = m.first(x).tanh()
        for step in random.choices([TF.relu, TF.leaky_relu, torch.abs, lambda h: h * 3, lambda h: h - 1], k=6):
            h = step(h)
        return m.last(h)

    random.seed(0)
    model, counts = accel.convert(image_model(forward)), []
    for _ in range(12):
        train_step(model, images())
        counts.append(compiled())
    assert counts == [1] * 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_late_chain_gives_the_same_bits_step_by_step_and_is_fused_in_the_end(dtype, compiled, monkeypatch):
    def forward(m, x):
        h = m.first(x)
        return m.last(TF.leaky_relu(m.norm(h.float()) * 0.3 + 0.1).to(dtype) if m.late else TF.silu(h))

    layers = {"first": nn.Linear(64, 64).to(dtype), "norm": nn.LayerNorm(64), "last": nn.Linear(64, 64).to(dtype)}
    model, x = accel.convert(shaken(Lambda(forward, late=False, **layers))), torch.randn(128, 64, dtype=dtype)
    train_step(model, x)
    model.late = True
    with kernels_run(5):
        by_steps = torch.autograd.grad(model(x).sum(), model.last.weight)
    monkeypatch.setattr(fusion, "_COMPILING_BYTES", 1)
    with kernels_run(2, 2):
        fused = torch.autograd.grad(model(x).sum(), model.last.weight)
    assert torch.equal(*by_steps, *fused) and compiled() == 1
