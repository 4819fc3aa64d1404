import torch
import torch.nn.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st

from .support import assert_follows, image_model, images


def edit_data(m, a, b):
    a.data.mul_(0.5)
    return a


# Each takes the model and two earlier values. Those that write do so to the newest value, which is `a`.
OPS = {
    "conv": lambda m, a, b: m.conv(a),
    "linear": lambda m, a, b: TF.linear(b, m.matrix),
    "batch_norm": lambda m, a, b: m.bn(a),
    "layer_norm": lambda m, a, b: TF.layer_norm(a, (12,)),
    "group_norm": lambda m, a, b: TF.group_norm(b, 4, m.bn2.weight),
    "relu": lambda m, a, b: a.relu(),
    "relu_": lambda m, a, b: a.relu_(),
    "leaky_on_view": lambda m, a, b: (TF.leaky_relu_(a[:, 2:], 0.3), a)[1],
    "gelu": lambda m, a, b: TF.gelu(a),
    "silu_": lambda m, a, b: TF.silu(a, inplace=True),
    "hardswish": lambda m, a, b: TF.hardswish(b),
    "dropout": lambda m, a, b: TF.dropout(a, 0.25),
    "channel_dropout": lambda m, a, b: TF.dropout2d(a, 0.25),
    "prelu": lambda m, a, b: TF.prelu(b, m.bn.bias),
    "shift": lambda m, a, b: TF.pad(a, (1, -1)),
    "zoom": lambda m, a, b: TF.interpolate(a[..., 2:], a.shape[2:], mode="bilinear"),
    "attention": lambda m, a, b: TF.scaled_dot_product_attention(a, b, a, dropout_p=0.25),
    "product": lambda m, a, b: a * b,
    "sum": lambda m, a, b: a + b,
    "sum_": lambda m, a, b: a.add_(b, alpha=0.5),
    "scale": lambda m, a, b: a / 3 - 1,
    "cast": lambda m, a, b: a.float().double(),
    "channels_last": lambda m, a, b: a.contiguous(memory_format=torch.channels_last),
    "pool": lambda m, a, b: TF.max_pool2d(a, 3, 1, 1),
    "edit_data": edit_data,
}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 8)), min_size=4, max_size=9))
def test_random_graphs_follow_torch(program):
    def forward(m, x):
        values = [m.bn2(m.first(x))]
        for name, other in program:
            values.append(OPS[name](m, values[-1], values[other % len(values)]))
        return m.last(values[-1])

    torch.manual_seed(0)
    model, x = image_model(forward), images()
    model.matrix = torch.nn.Parameter(torch.randn(12, 12, dtype=torch.float64) / 3)
    try:
        model(x).sum().backward()
    except RuntimeError:  # it overwrites something that torch saved: there is no gradient to compare with
        return
    model.zero_grad()
    assert_follows(model, x)
