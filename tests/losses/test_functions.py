"""`cross_entropy` and `linear_cross_entropy`, beyond what they share."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel._ops.losses import linear_cross_entropy, rows
from accel._ops.losses.labels import Labels

from .. import emulator
from ..support import kernels_run, peak_bytes, saved_bytes

F = accel.nn.functional


def with_gradient(function, logits, *args, **kwargs):
    loss = function(logits, *args, **kwargs)
    return loss, torch.autograd.grad(loss.square().sum(), logits)


@pytest.mark.parametrize("classes", [1, 2, 31, 1024, 1025, 40_000])
def test_any_width(device, classes):
    logits, target = torch.randn(3, classes, device=device, requires_grad=True), torch.randint(classes, (3,))
    with kernels_run(3, 3):
        found = with_gradient(F.cross_entropy, logits, target.to(device), label_smoothing=0.1)
    assert_close(found, with_gradient(TF.cross_entropy, logits, target.to(device), label_smoothing=0.1))


@pytest.mark.parametrize(
    ("layout", "launches"),
    [
        (lambda x: x[0, 0], 3), (lambda x: x[0, :, 3:40], 3), (lambda x: x[0].t(), 3), (lambda x: x.mT, 3),
        (lambda x: x[:, :-1].mT, 3), (lambda x: x[0, :1].expand(4, -1), 3), (lambda x: x, 2), (lambda x: x[0, :0], 0),
        (lambda x: x[..., :5], 0),
    ],
    ids=["one_row", "columns", "transposed", "sequences", "shifted", "expanded", "channels", "empty", "few_pixels"],
)  # fmt: skip
def test_any_layout(device, layout, launches):
    logits = layout(torch.randn(2, 6, 50, device=device, requires_grad=True))
    shape = logits.shape[:1] + logits.shape[2:] if logits.dim() > 1 else ()
    target = torch.randint(6, (*shape, 2), device=device)[..., 0]
    with kernels_run(launches, launches):
        found = with_gradient(F.cross_entropy, logits, target, reduction="none")
    assert_close(found, with_gradient(TF.cross_entropy, logits, target, reduction="none"))


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_special_value_spoils_only_what_it_spoils_in_torch(device, special):
    logits, target = torch.randn(4, 1500, device=device), torch.tensor([3, 1400, 5, 6], device=device)
    logits[0, 1400] = logits[1, 1400] = logits[2] = special
    found, expected = (
        f(logits.requires_grad_(), target, reduction="none") for f in (F.cross_entropy, TF.cross_entropy)
    )
    grads = [torch.autograd.grad(each.sum(), logits) for each in (found, expected)]
    assert_close((found, grads[0]), (expected, grads[1]), equal_nan=True)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize(
    "change",
    [
        {"target": torch.rand(4, 9)}, {"target": torch.ones(4, dtype=torch.uint8)}, {"size_average": False},
        {"reduce": False}, {"target": torch.ones(4, dtype=torch.int32)}, {"target": torch.ones(5, dtype=torch.int64)},
        {"weight": torch.ones(8)}, {"weight": torch.ones(9).double()}, {"weight": torch.ones(9, requires_grad=True)},
        {"reduction": "max"}, {"label_smoothing": 1.5}, {"label_smoothing": -0.5}, {"ignore_index": 1.0},
        {"ignore_index": 2**64}, {"target": [1, 1, 1, 1]}, {"label_smoothing": "0.1"},
    ],
    ids=lambda change: next(iter(change)),
)  # fmt: skip
def test_other_arguments_are_served_or_refused_by_torch(change):
    logits, arguments = torch.randn(4, 9, requires_grad=True), {"target": torch.arange(4)} | change
    try:
        expected = with_gradient(TF.cross_entropy, logits, **arguments)
    except (RuntimeError, ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            F.cross_entropy(logits, **arguments)
    else:
        assert_close(with_gradient(F.cross_entropy, logits, **arguments), expected)


def test_numpy_numbers():
    logits, settings = torch.randn(4, 9), {"ignore_index": np.int32(2), "label_smoothing": np.float32(0.25)}
    with kernels_run():
        found = F.cross_entropy(logits, torch.arange(4), **settings)
    assert_close(found, TF.cross_entropy(logits, torch.arange(4), ignore_index=2, label_smoothing=0.25))


def test_the_layer_stands_in_for_torchs():
    settings = {"weight": torch.rand(9), "ignore_index": 2, "reduction": "sum", "label_smoothing": 0.1}
    ours, theirs = accel.nn.CrossEntropyLoss(**settings), torch.nn.CrossEntropyLoss(**settings)
    assert isinstance(ours, type(theirs)) and ours.state_dict().keys() == theirs.state_dict().keys()
    logits = torch.randn(4, 9, requires_grad=True)
    with kernels_run(3):
        found = with_gradient(pickle.loads(pickle.dumps(ours)), logits, torch.arange(4))
    assert_close(found, with_gradient(theirs, logits, torch.arange(4)))


def test_a_kernel_reads_nothing_by_a_label_out_of_range(device):
    """A GPU launches it before the failed assertion is seen."""
    target = torch.tensor([2**40, -5, 1], device=device)
    labels = Labels(target, torch.ones(9, device=device), -100, 0.0, "none")
    summary = rows.summarise([slice(0, 9)], [torch.zeros(3, 9, device=device)], labels)
    assert_close(summary.losses.tolist(), [0, 0, np.log(9).item()], rtol=1e-6, atol=0, check_dtype=False)


def test_it_keeps_the_logits_and_little_else():
    logits, target = torch.randn(64, 1000, requires_grad=True), torch.randint(1000, (64,))
    assert saved_bytes(lambda: F.cross_entropy(logits, target)) <= logits.nbytes + target.nbytes + 8 * 64 + 4


def test_the_gradient_takes_the_place_of_logits_that_nobody_else_has():
    row, target = torch.randn(4000, requires_grad=True), torch.randint(4000, (256,))
    assert peak_bytes(lambda: F.cross_entropy(row.expand(256, -1) + 1, target).backward()) < 1.1 * 256 * row.nbytes


@pytest.mark.parametrize(
    "hold",
    [lambda z: z, lambda z: z.detach()[2:], lambda z: z.detach().numpy(), lambda z: np.from_dlpack(z.detach())],
    ids=["tensor", "alias", "numpy", "dlpack"],
)
def test_logits_that_someone_holds_are_not_overwritten(hold):
    leaf = torch.randn(8, 50, requires_grad=True)
    logits = leaf * 2
    held, loss = hold(logits), F.cross_entropy(logits, torch.arange(8))
    del logits
    loss.backward()
    assert_close(held, hold(leaf * 2))


def test_the_gradient_of_a_slice_does_not_keep_the_rest_alive():
    sizes, leaf = [], torch.randn(8, 50, requires_grad=True)
    part = (leaf * 2)[:2]
    part.register_hook(lambda grad: sizes.append(grad.untyped_storage().nbytes() / grad.nbytes))
    loss = F.cross_entropy(part, torch.arange(2))
    del part
    loss.backward()
    assert sizes == [1]


def test_memory_that_was_lent_is_not_overwritten():
    array = np.random.default_rng(0).normal(size=(8, 50))
    before, leaf = array.copy(), torch.zeros(8, 50, dtype=torch.float64, requires_grad=True)
    F.cross_entropy(torch.from_numpy(array).add_(leaf), torch.arange(8)).backward()
    assert np.array_equal(array, before) and leaf.grad.any()


def test_logits_that_a_node_still_needs_are_not_overwritten():
    leaf = torch.randn(8, 50, requires_grad=True)
    losses = [f(leaf.tanh(), torch.arange(8)) for f in (F.cross_entropy, TF.cross_entropy)]
    assert_close(*(torch.autograd.grad(loss, leaf) for loss in losses))
    loss = F.cross_entropy(leaf * 2, torch.arange(8))
    assert_close(torch.autograd.grad(loss, leaf, retain_graph=True), torch.autograd.grad(loss, leaf))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def head(count=256, features=16, classes=8000):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((count, features), (classes, features))]
    return *leaves, torch.randint(classes, (count,))


@pytest.mark.parametrize(("count", "classes", "softcap"), [(256, 8000, None), (256, 8000, 5.0), (4000, 1000, None)])
def test_the_logits_are_never_whole(count, classes, softcap):
    hidden, weight, target = head(count, classes=classes)
    peak = peak_bytes(lambda: F.linear_cross_entropy(hidden, weight, target, softcap=softcap).backward())
    assert peak < (0.25 if softcap is None else 0.5) * 4 * count * classes


@pytest.mark.parametrize("changed", range(3))
def test_an_argument_that_changes_with_no_new_version_is_an_error(changed):
    hidden, weight, target = head(8, 4, 100)
    bias = torch.randn(100)
    loss = F.linear_cross_entropy(hidden, weight, target, linear_bias=bias)
    (hidden, weight, bias)[changed].data.view(-1)[3] += 0.5
    with pytest.raises(RuntimeError, match="only after backward"):
        loss.backward()


def test_arguments_that_hooks_have_compressed_are_not_taken_for_changed():
    hidden, weight, target = head(8, 4, 100)
    rounding = lambda x: x.half().float() if x.is_floating_point() else x  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(rounding, lambda x: x):
        loss = F.linear_cross_entropy(hidden, weight, target)
    expected = TF.cross_entropy(hidden @ weight.t(), target)
    assert_close(*(torch.autograd.grad(each, hidden) for each in (loss, expected)), rtol=0, atol=0.01)


def test_a_logit_that_comes_out_larger_in_backward_does_not_blow_up(device):
    logits = torch.tensor([[1e9, 0.0]], device=device)
    norms = rows.summarise([slice(0, 2)], [logits], None).norms
    assert rows.Gradient(norms, logits.new_ones(()), 2, None).of(logits + 128).tolist() == [[1, 0]]


def test_ignored_rows_are_not_computed():
    hidden, weight, target = head()

    def flops():
        with FlopCounterMode(display=False) as counter:
            F.linear_cross_entropy(hidden, weight, target).backward()
        return counter.get_total_flops()

    everything = flops()
    target[torch.arange(256) % 4 > 0] = -100
    assert flops() == everything / 4 > 0


@pytest.mark.emulator
def test_while_a_graph_is_captured_nothing_is_read_on_the_host(monkeypatch):
    hidden, weight, target = head(12, 4, 100)
    target[::2] = -100
    with emulator.emulating() as backend, kernels_run(), monkeypatch.context() as patch:
        patch.setattr(backend, "capturing", True)
        patch.delattr(Labels, "counted")
        found = with_gradient(F.linear_cross_entropy, hidden, weight, target)
    assert_close(found, with_gradient(lambda x: TF.cross_entropy(x @ weight.t(), target), hidden))


@pytest.mark.parametrize("softcap", [None, 2, np.float32(0.5)])
@pytest.mark.parametrize("torch_has_one", [True, False])
@pytest.mark.parametrize("kind", ["labels", "one_row", "probabilities", "positions"])
def test_every_form_of_torchs(kind, torch_has_one, softcap, monkeypatch):
    if not torch_has_one:
        monkeypatch.setattr(linear_cross_entropy, "_TORCHS_OWN", None)
    rows, classes = () if kind == "one_row" else (6,), (70, 3) if kind == "positions" else (70,)
    leaves = [
        torch.randn(each, dtype=torch.float64, requires_grad=True) for each in ((*rows, 5), (*classes, 5), classes)
    ]
    hidden, weight, bias = leaves
    logits = torch.tensordot(hidden, weight, ([-1], [-1])) + bias
    logits = logits if softcap is None else float(softcap) * torch.tanh(logits / float(softcap))
    target = torch.rand_like(logits) if kind == "probabilities" else torch.randint(70, (*rows, *classes[1:]))
    with kernels_run(int(kind in ("labels", "one_row"))):
        found = F.linear_cross_entropy(hidden, weight, target, linear_bias=bias, reduction="none", softcap=softcap)
    expected = TF.cross_entropy(logits, target, reduction="none")
    assert_close(*((each, torch.autograd.grad(each.square().sum(), leaves)) for each in (found, expected)))


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no options")
def test_torchs_options_are_accepted():
    hidden, weight, target = head(8, 4, 100)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    with kernels_run():
        found = F.linear_cross_entropy(hidden, weight, target, options=options)
    assert_close(found, TF.linear_cross_entropy(hidden, weight, target, options=options))


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"input": torch.ones(2, 4, 4)}, RuntimeError, "dimensionality"),
        ({"linear_weight": torch.ones(9, 5)}, RuntimeError, "in_features"),
        ({"linear_weight": torch.ones(9, 4).double()}, RuntimeError, "dtype"),
        ({"linear_bias": torch.ones(1)}, RuntimeError, "linear_bias"),
        ({"target": torch.ones(4, 9), "ignore_index": 0}, RuntimeError, "probabilities"),
        ({"target": torch.arange(3)}, ValueError, "batch_size"),
        ({"softcap": 0}, ValueError, "positive"), ({"softcap": float("inf")}, ValueError, "finite"),
        ({"softcap": "30"}, TypeError, "number"), ({"softcap": True}, TypeError, "number"),
    ],
)  # fmt: skip
def test_a_bad_argument_is_named(change, error, cause, softcap):
    usual = {
        "input": torch.ones(4, 4),
        "linear_weight": torch.ones(9, 4),
        "target": torch.arange(4),
        "softcap": softcap,
    }
    with pytest.raises(error, match=cause):
        F.linear_cross_entropy(**usual | change)
