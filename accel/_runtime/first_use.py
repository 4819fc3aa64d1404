"""The known answers that a GPU must give before its kernels are trusted.

They cover each primitive that differs between devices: wide and partial access, half types, bit packing, shuffles,
shared memory, square roots, the generator, and a table in device memory.
"""

import torch

from .._host import tables
from .._host.launch import backends
from .._kernels import softmax, sums
from .._kernels.elementwise import flat
from .._lanes.kernel import BLOCK
from .._lanes.values import Number, sqrt
from .._rules import arithmetic
from .._rules import masked as rules
from .bits import empty_words

# Philox4x32-10 of a zero counter and key, from the test vectors of the Random123 library.
_PHILOX_OF_ZEROS = 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8


def _draws(uniform: Number) -> Number:
    return uniform * 65536 - 0.5


def _expect(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float = 0) -> None:
    if not torch.allclose(found.cpu().double(), expected.double(), rtol=tolerance, atol=0):
        raise RuntimeError(f"the {name} kernel gave a wrong answer")


def check(device: torch.device) -> None:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        known = (torch.arange(3 * 443, dtype=torch.float32, device="cpu") * 37 % 101 - 50) / 8
        count, words = len(known), empty_words(len(known), device)
        x, y = known.to(device), known.to(device, copy=True)

        flat(rules.relu.forward, outputs=2)(1, count, y, words, x)
        _expect("relu", y, known.relu())
        half = known.to(device, torch.float16)
        flat(rules.gated)(1, count, half, half, words)
        _expect("mask", half, known.relu())
        brain = known.to(device, torch.bfloat16)
        flat(arithmetic.product)(1, count, brain, brain, 0.3)
        _expect("bfloat16", brain, (known * 0.3).bfloat16())

        flat(sqrt)(1, count, y, x * x)
        _expect("square root", y, known.abs())

        flat(_draws, random=True, cuda_lanes=8)(1, count, y, 0, 0)
        draws = [word >> shift & 0xFFFF for word in _PHILOX_OF_ZEROS for shift in (0, 16)]
        _expect("random", y[:8], torch.tensor(draws, device="cpu"))

        softmax.softmax(False, False, cuda_team=BLOCK)(3, count // 3, y, x)
        _expect("softmax", y, known.view(3, -1).softmax(1).flatten(), 1e-5)

        sums.add_n()(1, count, y, backends[x.get_device()].upload(tables.addresses([y, x, x])), 2)
        _expect("sum", y, 2 * known)
