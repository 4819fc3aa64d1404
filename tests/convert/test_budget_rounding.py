"""A heavy op's replay need not give the bits of forward."""

import copy

import pytest
import torch
import torch.nn.functional as TF
from torch import nn

import accel

from .budget_support import WIDTH, OtherAlgorithms, assert_replays_and_follows, count_of, heavy_calls, layered, rows
from .support import Lambda, loss_of, share

HEAVY = {
    "linear": lambda layer, x: layer(x),
    "convolution": lambda layer, x: TF.conv1d(x.T, layer.weight[..., None]).T,
    "attention": lambda layer, x: TF.scaled_dot_product_attention(*[layer(x)[None, None]] * 3)[0, 0],
    "cumsum": lambda layer, x: layer(x).cumsum(1) / 8,
}
# Each compares what it saved with its result, or would magnify an ulp.
FRAGILE = {
    "amax": lambda h: h.amax(1, keepdim=True),
    "amin_after_a_chain": lambda h: (TF.gelu(h) * 2 + h).amin(0),
    "max": lambda h: h.max(),
    "median": lambda h: h.median(),
    "largest_norm": lambda h: torch.linalg.vector_norm(h, ord=torch.inf, dim=1, keepdim=True),
    "largest_norm_by_position": lambda h: h.norm(torch.inf, 1, True),
    "normalize": lambda h: TF.normalize(h, torch.inf),
    "scatter_reduce": lambda h: h.new_zeros(1, WIDTH).scatter_reduce(0, torch.zeros_like(h).long(), h, "amax"),
    "root_of_a_gap": lambda h: (h.amax(1, keepdim=True).detach() - h + 1e-300).sqrt().detach() * h,
    "fraction": lambda h: (h * 2.0**50).frac().detach() * h,
    "integers": lambda h: (h * 2.0**50).to(torch.int64).double().sin() * h,
    "amax_after_a_smooth_use": lambda h: h.sin().mean() + h.tanh().square().mean() + h.amax(0),
}


def with_other_algorithms(model, step):
    output = model(rows())
    loss = loss_of(output) * len(output)
    with OtherAlgorithms():
        loss.backward()
    return output.detach()


def model_with(heavy, then):
    def forward(m, x):
        for first, second in zip(m.before, m.after, strict=True):
            x = second(x + then(heavy(first, x)) / 4).tanh()
        return x

    return layered(forward)


@pytest.mark.parametrize("fragile", FRAGILE)
def test_a_node_that_compares_gets_the_bits_of_forward(fragile):
    assert_replays_and_follows(model_with(HEAVY["linear"], FRAGILE[fragile]), with_other_algorithms)


@pytest.mark.parametrize("heavy", HEAVY)
@pytest.mark.parametrize("budget", [0, 0.5])
def test_no_heavy_op_is_trusted_for_that(heavy, budget):
    assert_replays_and_follows(model_with(HEAVY[heavy], FRAGILE["amax"]), with_other_algorithms, budget)


CONTINUOUS = {
    "hardswish": TF.hardswish, "elu": TF.elu, "softplus": TF.softplus, "sigmoid": torch.sigmoid, "sin": torch.sin,
    "softmax": lambda h: h.softmax(1), "normalize": TF.normalize, "over_its_norm": lambda h: h / h.norm(dim=1)[:, None],
    "std": lambda h: h * h.std(1, keepdim=True), "logsumexp": lambda h: h - h.logsumexp(1, True),
}  # fmt: skip


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_node_that_does_not_compare_takes_a_replay(name):
    def forward(m, x):
        for layer in m.layers:
            x = CONTINUOUS[name](layer(x)).tanh()
        return x

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(16))).double()
    converted = accel.convert(copy.deepcopy(model), budget=0)
    assert_replays_and_follows(model, with_other_algorithms, converted=converted, steps=1)
    loss = converted(rows()).sum()
    with heavy_calls() as calls:
        loss.backward()
    assert count_of(calls, "aten::addmm") >= 8 and share(converted, rows()) < 0.4
