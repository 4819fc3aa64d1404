import copy
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

import accel
from accel.nn._batch_norm import InPlaceABN, InPlaceABNSync, SyncBatchNorm
from tests.support import kernels_run, saved_bytes

ACTIVATIONS = {"identity": lambda z: z, "leaky_relu": lambda z: F.leaky_relu(z, 0.2), "elu": lambda z: F.elu(z, 0.2)}
KINDS = ["sync", *ACTIVATIONS]


class Reference(nn.BatchNorm2d):
    """torch's layers, for any number of dims."""

    activation = "identity"

    def _check_input_dim(self, input):
        pass

    def forward(self, input):
        return ACTIVATIONS[self.activation](super().forward(input))


def pair(kind, channels, weight=None, **options):
    """Our layer, and torch's in float64 with the same state."""
    reference = Reference(channels, **options)
    with torch.no_grad():
        for tensor in (reference.bias, reference.running_mean):
            if tensor is not None:
                tensor.uniform_(-0.5, 0.5)
        if reference.affine:
            signs = (-1) ** torch.arange(channels)
            reference.weight.copy_((torch.rand(channels) + 0.5) * signs if weight is None else torch.tensor(weight))
    if kind == "sync":
        ours = SyncBatchNorm(channels, **options)
    else:
        ours = InPlaceABN(channels, activation=kind, activation_param=0.2, **options)
        reference.activation = kind
    ours.load_state_dict(reference.state_dict())
    return ours, reference.double()


def results(layer, x, grad, run=None):
    x = x.detach().requires_grad_()
    y = (layer if run is None else run)(x.clone() if x.is_contiguous() else x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad), *layer.buffers()]


def compare(ours, reference, x, grad=None, run=None):
    """To a few roundings of each tensor's largest value, since every result is a sum of such terms."""
    grad = torch.randn_like(x) if grad is None else grad
    actual, expected = results(ours, x, grad, run), results(reference, x.cpu().double(), grad.cpu().double())
    roundings = 1 if x.element_size() == 2 else 32
    for one, other in zip(actual, expected, strict=True):
        size = max(other.abs().max().item(), 1) if other.numel() else 0
        tolerance = roundings * torch.finfo(x.dtype).eps * size
        torch.testing.assert_close(one.cpu().to(other.dtype), other, rtol=0, atol=tolerance)
    assert actual[0].dtype == actual[1].dtype == x.dtype
    assert actual[0].stride() == expected[0].stride() or not x.numel()


LAYOUTS = {
    "planes": lambda: torch.randn(3, 5, 7, 11),
    "long planes": lambda: torch.randn(2, 2, 4200),
    "many planes": lambda: torch.randn(130, 2, 33),
    "channels_last": lambda: torch.randn(3, 65, 7, 7).contiguous(memory_format=torch.channels_last),
    "matrix": lambda: torch.randn(9, 1030),
    "one channel": lambda: torch.randn(6, 1, 3),
    "transposed": lambda: torch.randn(4, 6, 5).transpose(1, 2),
    "sliced": lambda: torch.randn(3, 5, 7, 8)[..., 1:6],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sync_batch_norm_alone_is_batch_norm(device, layout):
    x = LAYOUTS[layout]().to(device).mul_(2).add_(1)
    ours, reference = pair("sync", x.shape[1])
    with kernels_run(5, 5):
        compare(ours.to(device), reference, x, torch.randn(x.shape, device=device))


@pytest.mark.parametrize(
    ("kind", "layout"), [("identity", "planes"), ("leaky_relu", "planes"), ("elu", "planes"), ("elu", "channels_last")]
)
def test_in_place_abn_equals_batch_norm_and_activation(device, kind, layout):
    x = LAYOUTS[layout]().to(device)
    ours, reference = pair(kind, x.shape[1])
    with kernels_run(5):
        compare(ours.to(device), reference, x)


@pytest.mark.parametrize(
    ("dtype", "state"),
    [(torch.float64, torch.float64), (torch.bfloat16, torch.float32), (torch.float16, torch.float16)],
)
def test_other_dtypes(device, dtype, state):
    ours, reference = pair("sync", 5)
    reference.load_state_dict(ours.to(device, state).state_dict())
    with kernels_run(5):
        compare(ours, reference, LAYOUTS["planes"]().to(device, dtype))


@given(st.lists(st.integers(2, 9), min_size=2, max_size=5), st.randoms(use_true_random=False))
def test_any_dense_layout(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    x = torch.arange(torch.Size(shape).numel()).mul(2.4).sin().view(shape).permute(order)
    with kernels_run(5):
        compare(*pair("sync", x.shape[1], eps=0.1), x, torch.randn(x.shape))


@pytest.mark.parametrize("kind", ["sync", "leaky_relu"])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_options_in_training_and_eval(kind, options):
    ours, reference = pair(kind, 5, **options)
    for training in (True, True, False):
        compare(ours.train(training), reference.train(training), LAYOUTS["planes"]() + 1)


def test_no_bias():
    ours = SyncBatchNorm(5, bias=False)
    assert [name for name, _ in ours.named_parameters()] == ["weight"]
    reference = Reference(5).double()
    reference.bias = None
    compare(ours, reference, LAYOUTS["planes"]())


def test_a_large_mean_costs_no_digits(device):
    layer = SyncBatchNorm(1, momentum=1.0, device=device)
    y = layer(torch.tensor([[9999.0], [10000.0], [10001.0]], device=device))
    assert layer.running_mean.item() == 10000 and layer.running_var.item() == 1
    torch.testing.assert_close(y.flatten().cpu(), torch.tensor([-1.0, 0, 1]) / (2 / 3 + 1e-5) ** 0.5)


@pytest.mark.parametrize("kind", ["sync", "elu"])
def test_an_empty_batch_and_an_expanded_gradient(kind):
    compare(*pair(kind, 5), torch.randn(0, 5, 3))
    compare(*pair(kind, 5), LAYOUTS["planes"](), torch.randn(11).expand(3, 5, 7, 11))


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("weight", [[0.0, 1e-6, 1.0, -1e-3, 20.0], [0.0] * 5], ids=["some", "all"])
@pytest.mark.parametrize("training", [True, False])
def test_what_cannot_be_undone_is_kept(kind, weight, training):
    ours, reference = pair(kind, 5, weight)
    compare(ours.train(training), reference.train(training), LAYOUTS["planes"]())


def test_a_zero_bias_does_not_hide_underflow():
    ours, reference = pair("leaky_relu", 2, [1e-6, 1.0])
    for layer in (ours, reference):
        nn.init.zeros_(layer.bias)
    compare(ours, reference, torch.randn(4, 2, 9).half())


def saved_before_a_convolution(layer, x):
    conv = nn.Conv2d(16, 1, 1).to(x.device)
    return saved_bytes(lambda: conv(layer.to(x.device)(x * 2))) / x.nbytes


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_one_tensor_is_kept_where_torch_keeps_two(device, activation):
    x = torch.randn(4, 16, 16, 16, device=device, requires_grad=True)
    assert saved_before_a_convolution(nn.Sequential(nn.BatchNorm2d(16), nn.LeakyReLU(inplace=True)), x) >= 2
    layer = InPlaceABN(16, activation=activation)
    assert 1 <= saved_before_a_convolution(layer, x) < 1.01
    with torch.no_grad():
        layer.weight[3] = 0
    assert 17 / 16 <= saved_before_a_convolution(layer, x) < 17 / 16 + 0.01


@pytest.mark.emulator
def test_a_graph_capture_keeps_the_input():
    from tests import emulator

    with emulator.emulating() as backend, pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "capturing", True)
        patch.setattr(torch.Tensor, "nonzero", None)
        compare(*pair("identity", 5, [0.0, 1, 1, 1, 1]), LAYOUTS["planes"]())


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_the_input_may_be_used_again(device, kind, training):
    x, found = torch.randn(4, 5, 6, 6, dtype=torch.float64, device=device, requires_grad=True), []
    with kernels_run(2):
        for layer in pair(kind, 5):
            hidden = x.exp()  # its node needs it too
            y = hidden + layer.to(x).train(training)(hidden) * hidden
            found.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*found)


def test_the_input_is_freed():
    hidden = LAYOUTS["planes"]().requires_grad_() * 2
    storage, y = weakref.ref(hidden.untyped_storage()), InPlaceABN(5)(hidden)
    del hidden
    assert y.requires_grad and storage() is None


@pytest.mark.parametrize("kind", ["sync", "elu"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("first_weight", [0.7, 0.0])
def test_gradients_of_higher_order(kind, training, first_weight):
    layer, reference = (each.double().train(training) for each in pair(kind, 3, [first_weight, -1.0, 0.5]))
    x, directions = torch.randn(4, 3, 5).double(), torch.randn(2, 4, 3, 5).double()

    def derivatives(module):
        inputs = [x.clone().requires_grad_(), module.weight, module.bias]
        y = module(inputs[0] * 1)
        found = list(torch.autograd.grad(y, inputs, directions, is_grads_batched=True, retain_graph=True))
        loss = (y.sin() * directions[0]).sum()
        for _ in range(3):
            grads = torch.autograd.grad(loss, inputs, create_graph=True)
            loss = sum(grad.sin().sum() for grad in grads)
            found += grads
        return found

    def composed(x):
        mean, var = (x.mean((0, 2)), x.var((0, 2), correction=0)) if training else list(reference.buffers())[:2]
        z = (x - mean[:, None]) * (var[:, None] + 1e-5).rsqrt() * reference.weight[:, None] + reference.bias[:, None]
        return ACTIVATIONS[reference.activation](z)

    reference.forward = composed  # torch's own batch norm is right to the second order only
    torch.testing.assert_close(derivatives(layer), derivatives(reference))


@pytest.mark.parametrize("kind", ["sync", "leaky_relu"])
def test_transforms_get_torchs_ops(kind):
    ours, reference = (layer.double() for layer in pair(kind, 5, track_running_stats=False))
    x, tangent = torch.randn(2, 3, 5, 4).double()

    def transformed(layer):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
        return dual, torch.func.vmap(torch.func.grad(lambda x: layer(x).sin().sum()))(torch.stack([x, tangent]))

    torch.testing.assert_close(transformed(ours), transformed(reference))
    ours, reference = pair(kind, 5)
    compare(ours, reference, x.float(), run=torch.compile(ours, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("kind", ["sync", "leaky_relu"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(kind, reentrant):
    x, grads = LAYOUTS["planes"]().double().requires_grad_(), []
    for layer in pair(kind, 5, [0.0, 1, 1, -1, 1]):
        checkpoint(lambda x, layer=layer: layer.double()(x).sin(), x * 2, use_reentrant=reentrant).sum().backward()
        grads.append([x.grad, layer.weight.grad, layer.bias.grad])
        x.grad = None
    torch.testing.assert_close(*grads)


def test_autocast():
    ours, reference = pair("sync", 5)
    with torch.autocast("cpu"), kernels_run(5):
        compare(ours, reference, LAYOUTS["planes"]().bfloat16())


@pytest.mark.parametrize("kind", ["sync", "leaky_relu"])
@pytest.mark.parametrize("training", [True, False])
def test_in_a_converted_model(kind, training):
    x, found = torch.randn(4, 5, 16, 16).double(), []
    ours, reference = pair(kind, 5, [0.0, 1, 1, -1, 1])
    first, last = nn.Conv2d(5, 5, 1), nn.Conv2d(5, 1, 1)
    for layer, convert in ((ours, accel.convert), (reference, lambda model: model)):
        model = copy.deepcopy(nn.Sequential(first, nn.GELU(), layer, nn.SiLU(), last)).double().train(training)
        found.append(results(convert(model), x, x[:, :1]))
    torch.testing.assert_close(*found)


def test_the_converter_keeps_everything():
    shared, abn = nn.BatchNorm1d(3, momentum=None).eval(), InPlaceABN(3, activation="elu")
    shared.weight.requires_grad_(False)
    shared.register_buffer("extra", torch.ones(1), persistent=False)
    model = nn.Sequential(shared, nn.Sequential(nn.SyncBatchNorm(3, affine=False), abn), shared)
    before, tensors, group = copy.deepcopy(model), [*model.parameters(), *model.buffers()], object()

    assert SyncBatchNorm.convert_sync_batchnorm(model, group) is model
    assert [type(layer) for layer in (model[0], *model[1])] == [SyncBatchNorm, SyncBatchNorm, InPlaceABNSync]
    assert model[0] is model[2] and not isinstance(model[0], nn.SyncBatchNorm)
    assert all(layer.process_group is group for layer in (model[0], *model[1]))
    assert not model[0].training and model[1][0].training and not model[0].weight.requires_grad
    assert all(new is old for new, old in zip([*model.parameters(), *model.buffers()], tensors, strict=True))
    assert list(model.state_dict()) == list(before.state_dict())
    x = torch.randn(8, 3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), before(x))
    assert type(SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm3d(1))) is SyncBatchNorm
    assert nn.SyncBatchNorm.convert_sync_batchnorm(abn) is abn


class AlwaysFrozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class Doubled(InPlaceABN):
    def forward(self, input):
        return 2 * super().forward(input)


def patched(layer):
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Reference, "Reference with its own forward"),
        (Doubled, "Doubled with its own forward"),
        (AlwaysFrozen, "AlwaysFrozen with its own train"),
        (lambda size: patched(nn.BatchNorm1d(size)), "BatchNorm1d with its own forward"),
        (lambda size: register_parametrization(nn.BatchNorm1d(size), "weight", nn.ReLU()), ".* with its own weight"),
    ],
)
def test_the_converter_refuses_a_layer_that_does_more(make, message):
    model = nn.Sequential(nn.BatchNorm1d(1), make(1))
    with pytest.raises(TypeError, match=f"1 is a {message}"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d


def test_the_converter_takes_a_subclass_that_only_sets_defaults():
    class Slow(nn.BatchNorm2d):
        def __init__(self):
            super().__init__(3, momentum=0.01)

    synced = SyncBatchNorm.convert_sync_batchnorm(Slow())
    assert type(synced) is SyncBatchNorm and synced.momentum == 0.01


def test_the_converter_refuses_a_lazy_layer():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.LazyBatchNorm1d())
    with pytest.raises(ValueError, match="1 is a LazyBatchNorm1d"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d


@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABNSync])
def test_a_data_parallel_replica_refuses_to_train(kind):
    replica = kind(3)._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.ones(3), torch.zeros(3)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        replica(torch.randn(4, 3))
    assert replica.eval()(torch.randn(4, 3)).shape == (4, 3)


@pytest.mark.parametrize("kind", [SyncBatchNorm, InPlaceABN])
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(3), ValueError, "at least 2D"),
        (torch.ones(1, 3), ValueError, "more than 1 value per channel"),
        (torch.ones(2, 4), RuntimeError, r"4 channels, but running_mean has shape \(3,\)"),
        (torch.ones(2, 3).double(), RuntimeError, "torch.float64 on cpu, but running_mean is torch.float32"),
        (torch.ones(2, 3).long(), NotImplementedError, "torch.int64"),
    ],
)
def test_bad_input_changes_nothing(kind, x, error, message):
    layer = kind(3)
    with pytest.raises(error, match=message):
        layer(x)
    torch.testing.assert_close(layer.state_dict(), kind(3).state_dict())


@pytest.mark.parametrize(
    ("activation", "param", "message"),
    [("relu", 0.01, "accel.convert"), ("leaky_relu", 0, "accel.convert"), ("gelu", 1, "'gelu'"), ("elu", -1, "is -1")],
)
def test_an_activation_that_cannot_be_undone_is_refused(activation, param, message):
    with pytest.raises(ValueError, match=message):
        InPlaceABN(3, activation=activation, activation_param=param)


def test_a_training_pass_leaves_the_backward_of_an_earlier_eval_pass_alone():
    layer, x = accel.nn.SyncBatchNorm(4, eps=1e-12), torch.randn(8, 4, requires_grad=True)
    y = layer.eval()(x)
    layer.train()(x * 9)
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.ones(8, 4))


@pytest.mark.parametrize("training", [True, False])
def test_a_node_has_one_output(device, training):
    x = torch.randn(4, 3, 5, device=device, requires_grad=True)
    with kernels_run():
        y = accel.nn.InPlaceABN(3).to(device).train(training)(x * 1)
    (expected,) = torch.autograd.grad(2 * y.square().sum(), x, retain_graph=True)
    y.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0], expected)


@pytest.mark.parametrize(
    "make", [accel.nn.SyncBatchNorm, lambda size: accel.nn.InPlaceABN(size, activation="identity")]
)
def test_batched_gradients_can_be_differentiated_again(make):
    x, grads = torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True), torch.randn(2, 4, 3, 5).double()

    def third_order(layer):
        y = layer(x * 1)
        (first,) = torch.vmap(lambda grad: torch.autograd.grad(y, x, grad, create_graph=True))(grads)
        (second,) = torch.autograd.grad(first.sin().sum(), x, create_graph=True)
        return first, second, *torch.autograd.grad(second.sin().sum(), x)

    def by_formula(x):  # the third derivative of torch's own op takes the statistics for constants
        return (x - x.mean((0, 2), keepdim=True)) * (x.var((0, 2), correction=0, keepdim=True) + 1e-5).rsqrt()

    with kernels_run():
        torch.testing.assert_close(third_order(make(3).double()), third_order(by_formula))
