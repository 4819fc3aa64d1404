"""The same PyTorch gradients in about half the activation memory."""

from . import comm, cuda, distributed, nn, optim
from ._convert.models import convert, revert
from ._convert.report import memory_report
from ._ops.bits import pack_bits, unpack_bits
from ._ops.sums import add_n, addcmul, addcmul_

__all__ = [
    "add_n", "addcmul", "addcmul_", "comm", "convert", "cuda", "distributed", "memory_report", "nn", "optim",
    "pack_bits", "revert", "unpack_bits",
]  # fmt: skip

for _function in (add_n, addcmul, addcmul_, convert, memory_report, pack_bits, revert, unpack_bits):
    _function.__module__ = __name__  # what pickles name
