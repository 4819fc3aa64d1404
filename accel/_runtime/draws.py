"""The mask that torch's dropout would draw on the CPU, as packed bits. It leaves the generator as torch would."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._host import generators
from .._kernels import twister
from .._rules.twister import STATE_WORDS
from . import bits, gate

Draw = Callable[[Tensor, float], Tensor]  # (a dense tensor, the chance of a set bit) -> words, in the order of memory


def by_torch(like: Tensor, chance: float) -> Tensor:
    return bits.pack(torch.empty_like(like).bernoulli_(chance)).words


def by_kernel(like: Tensor, chance: float) -> Tensor:
    """torch runs its generator a word at a time, and this in vectors."""
    count, generator = like.numel(), torch.default_generator
    words, used = generators.read(generator)
    window = torch.empty(twister.WINDOW, dtype=torch.int32, device="cpu")
    window.numpy()[:STATE_WORDS] = np.frombuffer(words, np.int32)
    mask = bits.empty_words(count, like.device)
    twister.bernoulli()(1, count, mask, window, used, *divmod(math.ceil(chance * 2**53), 2**32))
    last = used + 2 * ((count - 1) % twister.ROUND) + 1  # the place in the window of the last word that was drawn
    start = last - last % STATE_WORDS
    if generators.advance(generator, words, used, window.numpy()[start : start + STATE_WORDS], last + 1 - start):
        return mask
    return by_torch(like, chance)  # another thread has drawn these numbers meanwhile


def agree(ours: Callable[[], Tensor], theirs: Callable[[], Tensor]) -> bool:
    """Whether two random ops give the same bits and leave the same state. The generator stays as it was."""

    def outcome(run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        with torch.random.fork_rng(devices=[]):
            return run(), torch.get_rng_state()

    return all(map(torch.equal, outcome(ours), outcome(theirs)))


def _is_torchs(draw: Draw, dtype: torch.dtype) -> bool:
    ones, chance = torch.ones(53, 61, dtype=dtype, device="cpu").t(), 0.6
    return agree(lambda: draw(ones, chance), lambda: bits.pack(torch.nn.functional.dropout(ones, 1 - chance)).words)


@functools.cache
def _fastest(dtype: torch.dtype, on_host: bool) -> Draw | None:
    ways = (by_kernel, by_torch) if on_host and generators.knows_layout() else (by_torch,)
    return next((draw for draw in ways if _is_torchs(draw, dtype)), None)


def way_for(tensor: Tensor) -> Draw | None:
    """The fastest way that has been seen to give torch's mask. None is promised: some builds draw through MKL."""
    return _fastest(tensor.dtype, gate.backend_of(tensor).on_host)
