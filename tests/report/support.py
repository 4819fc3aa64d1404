import functools

import torch
import torch.nn.functional as TF
from torch import nn

import accel

from ..convert.support import Lambda
from ..support import peak_bytes

CLASSES = 8192
report_of = functools.partial(accel.memory_report, advise=False)  # in a fifth of the steps


def mlp(blocks=6):
    def block():
        return Lambda(
            lambda m, x: x + m.down(TF.gelu(m.up(m.norm(x)))),
            norm=nn.LayerNorm(32), up=nn.Linear(32, 128), down=nn.Linear(128, 32),
        )  # fmt: skip

    return nn.Sequential(*(block() for _ in range(blocks)))


def rows():
    return torch.randn(512, 32)


def squares(output):
    return output.square().mean()


def labels():
    return torch.arange(512)


def language_model(loss_inside=True):
    def forward(m, x):
        logits = m.head(m.body(x))
        return {"loss": TF.cross_entropy(logits, labels()), "logits": logits} if loss_inside else logits

    return Lambda(forward, body=mlp(2), head=nn.Linear(32, CLASSES))


def real_peak(model, x, loss=squares):
    """Of a step like those before, whose gradients exist."""
    for _ in range(2):
        loss(model(x)).backward()
    return peak_bytes(lambda: loss(model(x)).backward(), x.device)


def line_of(page, start):
    return next(line for line in str(page).splitlines() if line.startswith(start))
