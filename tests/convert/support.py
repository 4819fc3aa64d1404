import copy

import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel._report.op_profile import profile_ops
from accel._report.totals import bytes_of
from accel._report.workload import RunConfig, Workload


class Lambda(nn.Module):
    """A model from a function, which gets the named layers as attributes of its first argument."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args):
        return self.function(self, *args)


def image_model(function, dtype=torch.float64):
    layers = {name: nn.Conv2d(8, 8, 3, padding=1) for name in ("first", "conv", "last")}
    return shaken(Lambda(function, bn=nn.BatchNorm2d(8), bn2=nn.BatchNorm2d(8), **layers).to(dtype))


def residual(m, x):
    skip = m.bn(m.first(x)).relu_()
    out = m.bn2(m.conv(nn.functional.dropout(skip, 0.2, m.training)))
    out += skip
    return m.last(nn.functional.relu(out, inplace=True))


def images(dtype=torch.float64, device="cpu"):
    return torch.randn(4, 8, 13, 12, dtype=dtype, device=device)


def shaken(model):
    """Initial ones and zeros would hide wrong gradients."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.detach().add_(torch.rand_like(tensor) * 0.5)
    return model


def loss_of(output):
    return (output * torch.linspace(-1, 2, output.shape[-1], dtype=output.dtype, device=output.device)).square().mean()


def train_step(model, x):
    loss = loss_of(model(x))
    loss.backward()
    return loss


def assert_follows(model, x, use=train_step, converted=None, most=0.99, **tolerance):
    """From one seed, `use` gives the same result, gradients and buffers with the model converted.

    And `convert` has acted: it holds at `most` that share of torch's bytes. With None, the test must show that.
    """
    if most is not None:
        assert share(model, x.clone().requires_grad_()) <= most

    def outcome(subject):
        torch.manual_seed(7)
        given = x.clone().requires_grad_()
        result = use(subject, given)
        later_draws = torch.rand(3, device=x.device)
        return result, given.grad, [p.grad for p in subject.parameters()], subject.state_dict(), later_draws

    if x.dtype == torch.float64 and not tolerance:
        tolerance = {"rtol": 1e-9, "atol": 1e-11}
    assert_close(outcome(converted or accel.convert(copy.deepcopy(model))), outcome(model), **tolerance)


def assert_edit_is_followed(forward, edit):
    """`forward(m, x, edit)` follows torch; and without the edit, `convert` would have dropped a tensor."""
    assert share(image_model(lambda m, x: forward(m, x, lambda *_: None)), images()) < 0.8
    assert_follows(image_model(lambda m, x: forward(m, x, edit)), images(), most=None)


def share(model, x, beside=0):
    """The report's share of held bytes, from two forward passes alone, and `beside` so many of accel's."""
    subject = Workload(model, (x,), None, None)
    plain, converted = (profile_ops(subject, RunConfig(is_plain), with_backward=False) for is_plain in (True, False))
    return (bytes_of(converted.held) - beside) / bytes_of(plain.held)
