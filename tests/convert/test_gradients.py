"""A converted model follows the plain one, whatever is done with it."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accel
from accel._runtime import draws

from ..conftest import EMULATOR, running_on
from ..support import kernels_run
from .support import (
    Lambda,
    assert_edit_is_followed,
    assert_follows,
    image_model,
    images,
    loss_of,
    residual,
    shaken,
    share,
    train_step,
)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
def test_residual_block_with_in_place_ops(device, layout, training):
    model = image_model(residual).to(device, memory_format=layout).train(training)
    with kernels_run(4):
        assert_follows(model, images(device=device).contiguous(memory_format=layout))


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}])
def test_the_cpus_batch_norm_kernel_gives_torchs_output(options):
    plain, x = shaken(nn.BatchNorm2d(70, **options)), torch.randn(3, 70, 9, 11) * 3 + torch.randn(70, 1, 1) * 5
    with kernels_run(2):
        assert_follows(plain, x, most=None, rtol=2e-6, atol=1e-7)
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):  # where torch uses fused multiply-adds too
        assert torch.equal(accel.convert(copy.deepcopy(plain))(x), plain(x))


BETWEEN_LAYERS = {
    "layer_norm": lambda m, h: TF.layer_norm(h, (12,), m.weight, m.bias),
    "layer_norm_of_planes": lambda m, h: TF.layer_norm(h, (13, 12)),
    "group_norm": lambda m, h: TF.group_norm(h, 2, m.bn.weight, m.bn.bias),
    "rms_norm": lambda m, h: TF.rms_norm(h, (12,), m.weight),
    "gelu": lambda m, h: TF.gelu(h, approximate="tanh"),
    "silu": lambda m, h: TF.silu(h),
    "silu_in_place": lambda m, h: TF.silu(h, inplace=True),
    "norm_and_silu_in_place": lambda m, h: TF.silu(m.bn(h), inplace=True),
    "instance_norm": lambda m, h: TF.instance_norm(h),
    "instance_norm_and_leaky_relu": lambda m, h: TF.leaky_relu_(
        TF.instance_norm(h, None, None, m.bn.weight, m.bn.bias)
    ),
    "norm_and_hardswish": lambda m, h: TF.hardswish(m.bn(h)),
    "group_norm_and_hardswish_in_place": lambda m, h: TF.hardswish(TF.group_norm(h, 2), inplace=True),
    "norm_and_threshold": lambda m, h: TF.threshold(m.bn(h), 0.2, -1),
    "sigmoid_gate": lambda m, h: h * torch.sigmoid(1.702 * h),
    "gelu_written_out": lambda m, h: 0.5 * h * (1 + torch.tanh(0.79788 * (h + 0.044715 * torch.pow(h, 3.0)))),
    "norm_and_exp": lambda m, h: m.bn(h).exp(),
    "norm_and_sigmoid_in_place": lambda m, h: m.bn(h).sigmoid_(),
    "norm_and_cat": lambda m, h: torch.cat([m.bn(h), h], 2),
    "norm_and_roll": lambda m, h: m.bn(h).roll(2, -1),
    "norm_and_softmax": lambda m, h: m.bn(h).softmax(1),
    "norm_and_relu6": lambda m, h: TF.relu6(m.bn(h) * 4),
    "norm_and_dropout_in_place": lambda m, h: TF.dropout(m.bn(h), 0.3, inplace=True),
    "selu": lambda m, h: TF.selu(h),
    "celu": lambda m, h: TF.celu(h, 0.7),
    "softplus": lambda m, h: TF.softplus(h, 2, threshold=1),
    "prelu": lambda m, h: TF.prelu(h, m.bn.bias),
    "prelu_with_one_slope": lambda m, h: h.prelu(m.weight[0]),
    "norm_and_channel_dropout": lambda m, h: TF.dropout2d(m.bn(h), 0.4),
    "norm_and_channel_dropout_in_place": lambda m, h: TF.dropout2d(m.bn(h), 0.4, inplace=True),
    "norm_and_padding": lambda m, h: TF.pad(TF.relu6(m.bn(h)), (0, 1, -1, 2), value=0.5),
    "norm_and_reflection": lambda m, h: TF.pad(m.bn(h), [2, 1, 1, 1], "reflect"),
    "norm_and_circular_padding": lambda m, h: TF.pad(m.bn(h), [2, 1, 1, 1], "circular"),
    "norm_and_upsampling": lambda m, h: TF.interpolate(m.bn(h).relu(), scale_factor=2),
    "norm_and_bilinear_upsampling": lambda m, h: TF.interpolate(m.bn(h), [20, 19], mode="bilinear"),
    "padding_and_glu": lambda m, h: TF.glu(TF.pad(m.bn(h), (6, 6)), -1),
    "norm_and_views": lambda m, h: m.bn(h).flatten(2).relu_().view(h.shape),
    "gated_product": lambda m, h: TF.silu(h) * h,
    "squeeze_and_excite": lambda m, h: h * h.mean((2, 3), keepdim=True).sigmoid(),
    "casts": lambda m, h: m.bn(h).float().double(),
    "accels_own_relu": lambda m, h: accel.nn.functional.relu_(m.bn(h)),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_rebuilt_ops_are_right_and_are_not_kept(name, device):
    model = image_model(lambda m, x: m.last(BETWEEN_LAYERS[name](m, m.first(x))))
    model.weight, model.bias = (nn.Parameter(torch.randn(12, dtype=torch.float64)) for _ in range(2))
    x = images(device=device)
    assert_follows(model.to(device), x)
    assert accel.memory_report(model, (x,), advise=False).accel_bytes < 1.25 * x.nbytes
    assert share(model, x) < 0.62


@pytest.mark.parametrize("kind", [list, lambda values: [torch.tensor(each) for each in values]])
def test_options_that_change_after_the_call(kind):
    def forward(m, x):
        widths = kind([2, 0])
        y = m.last(TF.pad(m.bn(m.first(x)), widths))
        widths[0] -= 2
        widths[1] += 2
        return y

    assert_follows(image_model(forward), images())


def edit_through_data(m, h):
    h.data = h.data.sign()


def edit_behind_the_version_counter(m, h):
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(h):
        h.sign_()


def edit_through_numpy(m, h):
    h.detach().numpy()[:2] *= 3


def edit_without_grad(m, h):
    with torch.no_grad():
        h[1].clamp_(-0.1, 0.1)


def edit_by_index(m, h):
    h[:, 0] = 5


def edit_with_out(m, h):
    torch.mul(h.detach(), 2, out=h.detach())


EDITS = [
    edit_through_data, edit_through_numpy, edit_without_grad, edit_by_index, edit_with_out,
    lambda m, h: h.data.mul_(2),
    lambda m, h: h[:, :4].relu_(),
    lambda m, h: h.view(-1).mul_(h.new_tensor(3)),
    lambda m, h: h.detach().unsafe_chunk(2)[0].zero_(),
    lambda m, h: torch.from_dlpack(h.detach()).add_(1),
    lambda m, h: h.detach().untyped_storage().fill_(0),
    edit_behind_the_version_counter,
    lambda m, h: torch.ops.aten.mul_(h.detach(), 2),
    lambda m, h: torch._foreach_mul_([h.detach()], 2),
    lambda m, h: accel.nn.functional.masked_fill_(h, h > 1, 0.0),
    lambda m, h: TF.dropout(h.flatten(1), 0.5, inplace=True),
]  # fmt: skip


@pytest.mark.parametrize("edit", EDITS, ids=range(len(EDITS)))
def test_edits_of_a_rebuildable_tensor(edit, either_way):
    def forward(m, x, edit):
        h = m.bn(m.first(x))
        edit(m, h)
        return m.last(h)

    assert_edit_is_followed(forward, edit)


@pytest.mark.parametrize("activation", [TF.relu, TF.relu_, TF.leaky_relu, TF.leaky_relu_, TF.hardtanh, torch.abs])
@pytest.mark.parametrize("side", [0, 1])
def test_straight_through_edits_around_a_mask(activation, side):
    def forward(m, x, edit):
        before = m.bn(m.first(x))
        after = activation(before)
        edit((before, after)[side])
        return m.last(after)

    assert_edit_is_followed(forward, lambda h: h.data.sub_(0.3).round_())


@pytest.mark.parametrize("target", ["source", "saved"])
@pytest.mark.parametrize("edit", [edit_through_data, edit_through_numpy])
def test_unversioned_edits_after_a_layer_dropped_its_tensor(target, edit):
    def forward(m, x, edit):
        source = m.first(x)
        saved = m.bn(source)
        out = m.last(saved)
        edit(m, {"source": source, "saved": saved}[target])
        return out

    assert_edit_is_followed(forward, edit)


def test_an_alias_taken_early_may_be_written_late():
    def forward(m, x, take_alias):
        h = m.bn(m.first(x))
        array = take_alias(h)
        h.relu_()
        if array is not None:
            array += 1
        return m.last(h)

    assert_edit_is_followed(forward, lambda h: h.detach().numpy())


def test_overwriting_what_a_layer_saved_raises_as_in_torch():
    def forward(m, x):
        h = m.bn(m.first(x))
        return m.last(h) + h.add_(1)

    with pytest.raises(RuntimeError, match="inplace operation"):
        train_step(accel.convert(image_model(forward)), images())


def test_overwriting_what_a_replay_reads_raises():
    model, x = accel.convert(image_model(lambda m, x: m.last(m.bn(x)))), images()
    loss = loss_of(model(x))
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        torch.autograd.grad(loss, model.last.weight)


@pytest.mark.parametrize("training", [True, False])
def test_weights_and_statistics_changed_before_backward(training, either_way):
    def use(model, x):
        loss = loss_of(model(x))
        for tensor in (model.bn.weight, model.bn.bias, model.bn.running_mean, model.bn.running_var):
            tensor.data.mul_(1.5)
        loss.backward()

    assert_follows(image_model(residual).train(training), images(), use)


@pytest.mark.parametrize("edit", [edit_with_out, edit_without_grad], ids=["out", "in_place"])
def test_a_write_to_what_a_layer_saved_raises_as_in_torch(edit):
    def forward(m, x):
        y = m.last(h := m.bn(m.first(x)))
        edit(m, h)
        return y

    with pytest.raises(RuntimeError, match="inplace operation"):
        train_step(accel.convert(image_model(forward)), images())


@pytest.mark.parametrize("edit", [edit_with_out, edit_without_grad], ids=["out", "in_place"])
def test_an_overwritten_tensor_no_longer_counts_as_kept(edit):
    """torch allows the write, because the node that saved the tensor never runs."""

    def forward(m, x, edit):
        h = m.first(x)
        unused = h.sin()
        early, late = m.conv(h * 2), h * 3
        edit(m, h)
        return early + m.last(late) + m.last(h * 4), unused

    plain = image_model(lambda m, x: forward(m, x, edit))
    assert share(image_model(lambda m, x: forward(m, x, lambda *_: None)), images()) < 0.3
    assert_follows(plain, images(), lambda model, x: loss_of(model(x)[0]).backward(), most=None)


def test_a_write_that_only_the_version_shows():
    scripted = torch.jit.CompilationUnit("def double(h):\n    h.detach().mul_(2)\n    return h\n").double

    def forward(m, x, edit):
        edit(h := m.bn(m.first(x)))
        return m.last(h)

    assert_edit_is_followed(forward, scripted)


def test_a_small_operand_may_be_refilled_before_backward():
    def use(model, x):
        loss = loss_of(model(x))
        model.offsets.data.add_(1)
        loss.backward()

    model = image_model(lambda m, x: m.last(m.first(x).tanh() + m.offsets[:, :, ::2]))
    model.register_buffer("offsets", torch.randn(8, 1, 24, dtype=torch.float64))
    assert_follows(model, images(), use, most=0.6)


def test_a_large_weight_is_never_read_again():
    def use(model, x):
        loss = loss_of(model(x))
        model.scale.data.add_(1)
        loss.backward()

    model = image_model(lambda m, x: m.last(m.conv(m.scale.view(x.shape)).sum() + m.scale.view(x.shape) * 2))
    model.scale = nn.Parameter(images())
    assert_follows(model, images(), use, most=None)


def test_nor_is_a_large_buffer():
    def use(model, x):
        loss = loss_of(model(x))
        model.codes.data.mul_(0.5)  # as in a moving average
        loss.backward()

    model = image_model(lambda m, x: m.last(m.first(x).tanh() * m.codes) + m.conv(m.codes * 2))
    model.register_buffer("codes", images())
    assert_follows(model, images(), use, most=None)


@pytest.mark.parametrize(
    "update",
    [
        lambda n: TF.batch_norm(torch.randn(2, len(n), dtype=n.dtype), n, n.square(), training=True),
        lambda n: torch.native_batch_norm(n.expand(2, -1) + 1, None, None, n, n.square(), True, 0.5, 1e-5),
        lambda n: torch._C._nn.rrelu_with_noise(-n.abs(), n, 0.1, 0.3, True),
    ],
)
def test_an_op_that_updates_a_later_argument(update):
    def forward(m, x, update):
        h = m.first(x).tanh()
        update((statistic := h.detach() * 2).view(-1))
        return m.last(statistic) + h

    assert_edit_is_followed(forward, update)


def test_a_kept_tensor_that_is_read_as_another_dtype():
    def forward(m, x):
        h = m.first(x).tanh() * 2
        return m.last(h.detach().view(torch.float16).mul(0.5).bfloat16())

    assert_follows(image_model(forward, torch.bfloat16), images(torch.bfloat16), most=None, rtol=0, atol=0)


def test_a_write_by_a_hook_during_a_backward_inside_forward():
    def forward(m, x):
        h = m.bn(m.first(x))
        (probe := x.sum()).register_hook(lambda _: edit_through_numpy(m, h))
        torch.autograd.grad(probe * 2, x)
        return m.last(h)

    assert_follows(image_model(forward), images(), most=None)


def test_an_option_of_another_type_that_changes_after_the_call():
    def forward(m, x):
        y = m.last(m.bn(m.first(x)).roll([shift := np.array(2)], [-1]))
        shift += 1
        return y

    assert_follows(image_model(forward), images(), most=None)


def test_a_node_that_is_discarded_after_others_relied_on_it():
    def forward(m, x):
        h = m.first(x) * 2
        size = h.square().mean()
        y = m.last(h + 1)
        m.logged = size.item()
        return m.conv(TF.silu(y))

    assert_follows(image_model(forward), images())


def test_inference_mode_with_gradients_switched_on():
    model, x = image_model(lambda m, x: m.last(x * 2)), images()
    with torch.inference_mode(), torch.enable_grad():
        assert_close(accel.convert(copy.deepcopy(model))(x), model(x))


def test_a_replay_under_autocast_runs_under_it_again():
    def forward(m, x):
        with torch.autocast("cpu"):
            padded = TF.pad(m.first(x).tanh(), (1, 1, 1, 1), "reflect")
        return m.last(padded.float()).float()

    assert_follows(image_model(forward, torch.float32), images(torch.float32), most=0.7, rtol=0, atol=0)


def test_a_replay_that_comes_out_differently_raises():
    model = accel.convert(image_model(lambda m, x, counts: x * counts + m.last(counts.sin()), torch.float32))
    loss = model(images(torch.float32).requires_grad_(), torch.randint(9, (12,)).expand_as(images())).sum()
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(RuntimeError, match="was a global setting of torch changed"):
            loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["module", "function"])
def test_checkpointing_with_dropout_inside(reentrant, part, either_way):
    def forward(m, x):
        h = m.bn(m.first(x)).relu()
        inner = m.inner if part == "module" else lambda h: m.conv(TF.dropout(m.bn2(h).relu(), 0.4))
        return m.last(checkpoint(inner, h, use_reentrant=reentrant))

    model = image_model(forward)
    model.inner = image_model(residual)
    with kernels_run(4 if either_way == "cpu" else 2):  # on CUDA, batch norm is torch's
        assert_follows(model, images(), most=None)


def test_autocast_follows_and_still_saves(device):
    def forward(m, x):
        with torch.autocast(device.type, torch.bfloat16):
            return (x + m.down(TF.gelu(m.up(m.norm(x))))).float()

    model = shaken(Lambda(forward, norm=nn.LayerNorm(64), up=nn.Linear(64, 128), down=nn.Linear(128, 64))).to(device)
    model = nn.Sequential(nn.Linear(64, 64, device=device), model)
    x = torch.randn(16, 64, 64, device=device)
    assert_follows(model, x, rtol=2**-7, atol=1e-5)
    assert share(model, x) < 0.65


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_models(dtype, device):
    model = image_model(residual, dtype).to(device)
    assert_follows(model, images(dtype, device), rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps / 8)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Conv2d(8, 2, 1).double(), nn.Conv2d(2, 8, 1).double()

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("added", ["before", "after"])
def test_lora(added):
    model = image_model(residual)
    converted = copy.deepcopy(model)
    model.conv = LoRA(model.conv)
    if added == "after":
        accel.convert(converted)
    converted.conv = copy.deepcopy(model.conv)
    with kernels_run():
        assert_follows(model, images(), converted=converted if added == "after" else accel.convert(converted))


def gradient_penalty(model, x):
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    grad.square().sum().backward()


def retained_graph(model, x):
    loss = loss_of(model(x))
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()


def two_forwards(model, x):
    (loss_of(model(x)) + loss_of(model(x * 2))).backward()


def saved_on_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model(x))
    loss.backward()


def batched_gradients(model, x):
    y = model(x)
    return torch.autograd.grad(y, [x, model.last.bias], torch.randn(2, *y.shape, dtype=y.dtype), is_grads_batched=True)


@pytest.mark.parametrize("use", [gradient_penalty, retained_graph, two_forwards, saved_on_cpu, batched_gradients])
@pytest.mark.parametrize("frozen", [False, True])
def test_ways_of_calling_backward(use, frozen, either_way):
    model = image_model(residual).train(not frozen)
    for layer in (model.conv, model.bn, model.bn2):
        layer.weight.requires_grad_(not frozen)
    assert_follows(model, images(), use)


def test_double_backward_reaches_the_parameters_that_it_does_in_torch():
    with kernels_run(3):
        assert_follows(image_model(lambda m, x: m.last(m.first(x).relu())), images(), gradient_penalty, most=None)


def test_torch_func():
    def use(model, x):
        def loss(parameters):
            return loss_of(torch.func.functional_call(model, parameters, (x.detach(),)))

        return torch.func.grad(loss)(dict(model.named_parameters())), torch.func.jvp(model, (x,), (x,))

    assert_follows(image_model(residual).eval(), images(), use)


@pytest.mark.parametrize("whole", [True, False])
def test_torch_compile(whole):
    def use(model, x):
        torch.compiler.reset()
        (model if whole else model.inner).compile(fullgraph=True, backend="aot_eager")
        return train_step(model, x)

    model = image_model(lambda m, x: m.last(m.bn2(m.inner(m.bn(m.first(x)).relu()))))
    model.inner = image_model(residual)
    assert_follows(model, images(), use)


PYTHON_METHODS = {
    "unflatten": lambda h: h.unflatten(1, (2, -1)).softmax(1).flatten(1, 2),
    "dim_order": lambda h: h * len(h.dim_order()),
    "others": lambda h: torch.cat(h.split(4, 1)[::-1], 1) / h.norm() + 2 ** (1 - h) + len(h) + 1 / (2 + h.sin()),
}


@pytest.mark.parametrize("name", PYTHON_METHODS)
def test_a_part_with_methods_that_torch_writes_in_python_compiles_once_as_one_graph(name):
    graphs = []

    def use(model, x):
        torch.compiler.reset()
        model.inner.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        return [train_step(model, x) for _ in range(3)]

    model = image_model(lambda m, x: m.last(m.bn2(m.inner(m.bn(m.first(x)).relu()))))
    model.inner = Lambda(lambda m, h: PYTHON_METHODS[name](h))
    assert_follows(model, images(), use)
    assert len(graphs) == 2  # the converted model's, and the plain one's


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, x = image_model(residual).eval(), images()
    program = torch.export.export(accel.convert(copy.deepcopy(model)), (x,), strict=strict)
    assert_close(program.module()(x * 2), model(x * 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[None, :, None]])
@pytest.mark.parametrize("slower_way", [False, draws.by_torch, None])
def test_dropout_is_torchs_bit_for_bit(dtype, view, slower_way, monkeypatch):
    if slower_way is not False:
        monkeypatch.setattr(draws, "way_for", lambda _: slower_way)
    model, x = Lambda(lambda m, x: TF.dropout(view(x), 0.3)), torch.randn(131, 77, dtype=dtype)
    x[3] = torch.inf

    def use(model, x):
        y = model(x)
        y.backward(torch.randn_like(y))
        return y.nan_to_num(5), y.stride()

    with kernels_run(2):
        assert_follows(model, x, use, rtol=0, atol=0)


def test_a_quantiser_after_an_in_place_relu_on_a_view():
    def forward(m, x):
        h = m.up(x).relu_()  # for three dims, a linear layer returns a view
        h.data.round_()
        return h

    with kernels_run(3, 3):  # forward, the mask read anew, and backward
        assert_follows(Lambda(forward, up=nn.Linear(64, 64).double()), torch.randn(8, 9, 64).double(), most=None)


def test_the_input_of_a_masked_op_may_be_given_other_data():
    def forward(m, x):
        y = TF.hardtanh(h := m.first(x))
        h.data = h.data.sign() * h.data.square() * 2
        return y

    with kernels_run(3, 3):
        assert_follows(image_model(forward), images(), most=None)


def test_logging_in_inference_mode():
    def forward(m, x, log):
        y = m.last(TF.silu(h := m.first(x)))
        with torch.inference_mode():
            log(h)
        return y

    assert_edit_is_followed(forward, lambda h: h.data.abs().max())


@pytest.mark.parametrize("target", ["cpu", EMULATOR])  # both compose attention with dropout, as CUDA does not
def test_attention_layers(target):
    layer = nn.TransformerEncoderLayer(32, 4, 128, dropout=0.2, batch_first=True, activation="gelu")
    model, x = shaken(layer.double()), torch.randn(4, 40, 32, dtype=torch.float64)
    with running_on(target):
        assert_follows(model, x)
        assert share(model, x) < 0.75


def test_tensor_methods_with_their_own_argument_order():
    def forward(m, x):
        h = m.first(x)
        parts = h.where(h > 0, x), h.softmax(0, torch.float64), torch.max(h, x), h.max(1, True)[0], abs(h)
        return sum(parts) + torch.clamp(input=h, max=1) + torch.max_pool2d(h, 3, 1, 1) + h.masked_fill(x > 1, 2)

    assert_follows(image_model(forward), images())


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_stay_converted(duplicate):
    model = image_model(residual)
    with kernels_run():
        assert_follows(model, images(), converted=duplicate(accel.convert(copy.deepcopy(model))))
