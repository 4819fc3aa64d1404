"""Layers that keep less for backward."""

from . import functional
from ._batch_norm import InPlaceABN, InPlaceABNSync, SyncBatchNorm
from ._layers import (
    CrossEntropyLoss,
    Dropout,
    Hardshrink,
    Hardsigmoid,
    Hardtanh,
    LeakyReLU,
    Linear,
    LogSoftmax,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    ReLU,
    ReLU6,
    RReLU,
    Softmax,
    Softmin,
    Softplus,
    Softshrink,
    SwiGLU,
    Threshold,
)

__all__ = [
    "CrossEntropyLoss",
    "Dropout",
    "Hardshrink",
    "Hardsigmoid",
    "Hardtanh",
    "InPlaceABN",
    "InPlaceABNSync",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "RReLU",
    "ReLU",
    "ReLU6",
    "Softmax",
    "Softmin",
    "Softplus",
    "Softshrink",
    "SwiGLU",
    "SyncBatchNorm",
    "Threshold",
    "functional",
]

for _name in __all__:
    if _name != "functional":
        globals()[_name].__module__ = __name__  # what pickles name
