"""What `convert` does otherwise on CUDA, where torch has other nodes, other casts and other threads."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert.ops import attention
from accel._runtime import autocast, devices

from ..support import kernels_run, with_behaviour
from .support import Lambda, assert_follows, image_model, images, shaken, share, train_step

LAYOUTS = [torch.contiguous_format, torch.channels_last]
TO_HALF_ROUNDING = {"rtol": 2**-6, "atol": 2**-12}


def under_autocast(model, device, dtype=torch.bfloat16):
    def forward(m, x):
        with torch.autocast(device.type, dtype):
            return m.inner(x).float()

    return shaken(Lambda(forward, inner=model)).to(device)


def nodes_of(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return {node.name() for node in nodes}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conv_group_norm_and_silu_under_autocast(gpu, dtype, layout):
    layers = [each for _ in range(4) for each in (nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())]
    model = under_autocast(nn.Sequential(*layers, nn.Conv2d(16, 16, 1)), gpu, dtype).to(memory_format=layout)
    x = torch.randn(4, 16, 32, 32, device=gpu).contiguous(memory_format=layout)
    assert_follows(model, x, most=0.45, **TO_HALF_ROUNDING)


def test_a_group_norm_copies_channels_last_in_sight(gpu):
    model = image_model(lambda m, x: m.last(torch.group_norm(m.first(x), 2))).to(gpu, memory_format=LAYOUTS[1])
    assert_follows(model, images(device=gpu).contiguous(memory_format=LAYOUTS[1]), most=0.52)


WIDENED = {
    "layer_norm": lambda h: TF.layer_norm(h, (64,)),
    "group_norm": lambda h: TF.group_norm(h, 2),
    "rms_norm": lambda h: TF.rms_norm(h, (64,)),  # in later releases
    "pow": lambda h: h**3,
    "square": torch.square,
    "softplus": TF.softplus,
    "sinh": torch.sinh,
    "atan": torch.atan,  # in none
}


@pytest.mark.parametrize("budget", [None, 0.6])
@pytest.mark.parametrize("name", WIDENED)
def test_an_op_that_autocast_may_widen_keeps_one_tensor(gpu, name, budget):
    def forward(m, x):
        m.seen.append((wide := WIDENED[name](m.first(x))).dtype)
        return wide.sin()

    inner = Lambda(forward, first=nn.Linear(64, 64), seen=[])
    model, x = under_autocast(inner, gpu), torch.randn(64, 8, 64, dtype=torch.bfloat16, device=gpu)
    converted = accel.convert(copy.deepcopy(model), budget=budget)
    assert_follows(model, x, converted=converted, most=None, rtol=0, atol=0)
    (dtype,) = {*inner.seen, *converted.inner.seen}
    assert accel.memory_report(model, (x,), advise=False).accel_bytes < x.numel() * (dtype.itemsize + 0.5)


def test_a_widening_cast_of_a_kept_tensor_is_rebuilt(gpu):
    inner = Lambda(lambda m, x: m.last((h := m.first(x).tanh()).pow(3) + h), first=nn.Linear(64, 64))
    inner.last = nn.Linear(64, 64)
    model, x = under_autocast(inner, gpu), torch.randn(512, 64, dtype=torch.bfloat16, device=gpu)
    assert_follows(model, x, most=0.6, **TO_HALF_ROUNDING)


@pytest.mark.parametrize("write", [torch.Tensor.sinh_, lambda h: TF.elu(h, inplace=True)])
def test_what_an_op_writes_to_is_never_cast(gpu, write, monkeypatch):
    monkeypatch.setattr(autocast, "widens", lambda *_: True)
    model = under_autocast(Lambda(lambda m, x: [h := m.first(x), write(h)][0], first=nn.Linear(64, 64)), gpu)
    assert_follows(model, torch.randn(512, 64, device=gpu), most=None, rtol=0, atol=0)


def test_max_pool_in_three_dims_stays_narrow(gpu):
    x = torch.randn(2, 4, 8, 8, 16, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    with torch.autocast(gpu.type, x.dtype), kernels_run():
        assert_close(accel.nn.functional.max_pool3d(x, 2), TF.max_pool3d(x, 2), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_keeps_its_node_and_packs_its_mask(gpu, inplace, dtype):
    model = image_model(lambda m, x: m.last(TF.dropout(m.first(x).sin(), 0.3, inplace=inplace)), dtype).to(gpu)
    x = images(dtype, gpu)
    assert ("NativeDropoutBackward0" in nodes_of(accel.convert(copy.deepcopy(model))(x))) != inplace
    assert_follows(model, x, most=None, **({} if dtype == torch.float64 else TO_HALF_ROUNDING))
    assert accel.memory_report(model, (x,), advise=False).accel_bytes == x.nbytes + x.numel() // 8


@pytest.mark.parametrize("inplace", [False, True])
def test_a_budget_is_a_share_of_what_cudas_dropout_keeps(gpu, inplace):
    def forward(m, x):
        for layer in m.layers:
            x = TF.dropout(layer(x), 0.1, inplace=inplace)
        return x

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(24))).to(gpu)
    assert 0.38 < share(accel.convert(model, budget=0.48), torch.randn(1024, 64, device=gpu)) <= 0.48


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(64,), (8, 64)])
def test_the_fused_rms_norm_is_rebuilt_from_its_statistic(gpu, shape, affine):
    model = Lambda(lambda m, x: m.last(m.norm(x)), norm=nn.RMSNorm(shape, elementwise_affine=affine))
    model.last = nn.Linear(64, 64)
    model, x = shaken(model.double()).to(gpu), torch.randn(16, 8, 64, dtype=torch.float64, device=gpu)
    result = accel.convert(copy.deepcopy(model))(x.clone().requires_grad_())
    assert "FusedRmsNormBackward0" in nodes_of(result)
    with kernels_run(2, 2):  # the rebuild, and the fingerprint of the model's input
        result.sum().backward()
    assert_follows(model, x, most=0.07)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_stays_cudnns(gpu, training, layout):
    model = image_model(lambda m, x: m.last(m.bn(m.first(x)).relu()), torch.float32).train(training)
    model, x = model.to(gpu, memory_format=layout), images(torch.float32, gpu).contiguous(memory_format=layout)
    assert "CudnnBatchNormBackward0" in nodes_of(accel.convert(copy.deepcopy(model))(x))
    assert_follows(model, x, most=0.53)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
def test_one_launch_copies_a_norms_weights_and_statistics(gpu, dtype):
    model = image_model(lambda m, x: m.last(m.bn(m.first(x)).relu()), torch.float32).to(gpu)
    model, x = accel.convert(model), images(torch.float32, gpu)
    with torch.autocast(gpu.type, dtype, enabled=dtype is not None):
        model(x)  # the first compares the norm with its formula
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(x)
    outermost = [event.name for event in profile.events() if event.cpu_parent is None]
    assert outermost.count("aten::cat") == 1 and "aten::clone" not in outermost


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", [lambda: nn.LayerNorm(64), lambda: nn.RMSNorm(64), lambda: nn.BatchNorm1d(8)])
def test_a_norm_with_half_type_weights_is_rebuilt_by_its_formula(gpu, norm, training):
    """Unlike the CPU's, its statistics are float32."""
    model = shaken(Lambda(lambda m, x: m.last(m.norm(x)), norm=norm(), last=nn.Linear(64, 64))).train(training)
    model, x = model.to(gpu, torch.bfloat16), torch.randn(64, 8, 64, device=gpu).add(5).bfloat16()
    loss = accel.convert(copy.deepcopy(model))(x.clone().requires_grad_()).sum()
    with kernels_run():
        loss.backward()
    assert_follows(model, x, most=0.1, **TO_HALF_ROUNDING)


@pytest.mark.parametrize("budget", [None, 0])
def test_attention_with_dropout_stays_fused(gpu, budget, monkeypatch):
    monkeypatch.setattr(attention, "_attends_as_torch", lambda _: True)  # as it does on the CPU beside a real GPU
    layers = [nn.TransformerEncoderLayer(32, 4, 128, 0.2, "gelu", batch_first=True) for _ in range(3)]
    model, x = shaken(nn.Sequential(*layers)).to(gpu), torch.randn(8, 160, 32, device=gpu)
    converted = accel.convert(copy.deepcopy(model), budget=budget)
    assert "ScaledDotProductEfficientAttentionBackward0" in nodes_of(converted(x))
    assert_follows(model, x, converted=converted, most=None)
    copy_of_input = 0 if budget is None else x.nbytes  # which replays read
    assert share(converted, x, beside=copy_of_input) < (0.65 if budget is None else 0.2)


def test_a_label_out_of_range_is_asserted_on_the_device(either_way):
    logits, labels = torch.randn(1024, 32, requires_grad=True), torch.full((1024,), 32)
    error = RuntimeError if devices.behaviour_of(logits.device).runs_ahead else IndexError
    with pytest.raises(error, match="out of bounds"):
        accel.convert(nn.CrossEntropyLoss())(logits, labels)


def test_backward_rebuilds_on_a_thread_of_its_own(gpu):
    def forward(m, x):
        (y := m.last(m.bn(m.first(x)))).register_hook(lambda _: threads.append(threading.get_ident()))
        return y

    threads, model = [], accel.convert(image_model(forward)).to(gpu)
    with accel.nn.functional.set_replace_torch(), kernels_run():  # autograd takes the mode along
        train_step(model, images(device=gpu))
    assert len(threads) == 1 and threads != [threading.get_ident()]
    assert_follows(accel.revert(copy.deepcopy(model)), images(device=gpu))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpu_leaves_more_small_tensors_to_torch(gpu, dtype):
    model = nn.Sequential(nn.SiLU(), nn.Linear(64, 64)).to(gpu, dtype)
    x = torch.randn(devices.CUDA.fewest_bytes // dtype.itemsize // 64, 64, dtype=dtype, device=gpu, requires_grad=True)
    with with_behaviour(gpu.type, devices.CUDA):
        assert share(model, x) * x.nbytes <= 8  # the input's fingerprint
        report = accel.memory_report(model, (x[1:],))
    assert report.accel_bytes == report.torch_bytes and "too small" in str(report)


@pytest.mark.parametrize(("name", "hip", "said"), [("mps", None, "mps"), ("cuda", "7.1", "ROCm"), ("cuda", None, None)])
def test_a_device_without_kernels_warns_once(name, hip, said, monkeypatch):
    class Elsewhere(nn.Parameter):
        device = torch.device(name)

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(devices, "_warned_of", set())
    model = accel.convert(Lambda(lambda m, x: x * m.weight, weight=Elsewhere(torch.ones(5000))))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            model(2)
    assert [f"saves no memory on {said} without a budget:" in str(each.message) for each in caught] == [True] * bool(
        said
    )
