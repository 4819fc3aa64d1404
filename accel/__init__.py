"""The same PyTorch gradients in far less memory."""

from . import _torch, comm, cuda, distributed, nn, optim
from ._models import convert, revert
from ._ops.masked.packing import pack_bits, unpack_bits
from ._ops.smooth.sums import add_n, addcmul, addcmul_
from ._report.report import memory_report
from ._report.verification import verify

__all__ = [
    "add_n", "addcmul", "addcmul_", "comm", "convert", "cuda", "distributed", "memory_report", "nn", "optim",
    "pack_bits", "revert", "unpack_bits", "verify",
]  # fmt: skip

for _function in (add_n, addcmul, addcmul_, convert, memory_report, pack_bits, revert, unpack_bits, verify):
    _function.__module__ = __name__  # what pickles name

_torch.never_compile_backwards_alone(__name__)
