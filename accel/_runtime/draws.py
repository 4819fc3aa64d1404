"""The mask that torch's dropout would draw on the CPU, as packed bits. It leaves the generator as torch would."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _torch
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
    before = generator.get_state()
    state = before.clone()
    words, used = _torch.twister_in(state)
    window = torch.empty(twister.WINDOW, dtype=torch.int32, device="cpu")
    window.numpy()[:STATE_WORDS] = words
    mask = bits.empty_words(count, like.device)
    twister.bernoulli()(1, count, mask, window, used, *divmod(math.ceil(chance * 2**53), 2**32))
    last = used + 2 * ((count - 1) % twister.ROUND) + 1  # the place in the window of the last word that was drawn
    start = last - last % STATE_WORDS
    _torch.set_twister(state, window.numpy()[start : start + STATE_WORDS], last + 1 - start)
    # Another thread may have drawn these numbers meanwhile.
    return mask if generators.replace_state(generator, before, state) else by_torch(like, chance)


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
    ways = (by_kernel, by_torch) if on_host and _torch.knows_generator_state() else (by_torch,)
    return next((draw for draw in ways if _is_torchs(draw, dtype)), None)


def way_for(tensor: Tensor) -> Draw | None:
    """The fastest way that has been seen to give torch's mask. None is promised: some builds draw through MKL."""
    return _fastest(tensor.dtype, gate.backend_of(tensor).on_host)
