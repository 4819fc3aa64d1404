"""The masks of a converted model's dropout on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import accel
from accel._kernels import twister
from accel._runtime import draws, gate

from ..support import kernels_run


def drawn(count, chance):
    like = torch.empty(count)
    assert gate.serves(like)
    with kernels_run(1, 1):
        words = draws.by_kernel(like, chance)
    return accel.unpack_bits(words.view(torch.uint8)[: (count + 7) // 8], count).numpy()


def reference_fractions(seed, skipped, count):
    """numpy seeds its legacy twister as torch does."""
    outputs = np.random.RandomState(seed).randint(2**32, size=skipped + 2 * count, dtype=np.uint32)[skipped:]
    first, second = outputs.astype(np.uint64).reshape(-1, 2).T
    return ((first << 32 | second) % 2**53) / 2**53


@settings(max_examples=60)
@given(st.integers(0, 2**32 - 1), st.integers(0, 1300), st.integers(1, 4000), st.floats(0, 1))
@example(1, 0, twister.ROUND, 0.5)
@example(1, 624, 312, 0.5)
@example(1, 623, 2 * twister.ROUND + 1, 0.5)
def test_the_draws_and_the_state_after_them(seed, skipped, count, chance):
    torch.manual_seed(seed)
    torch.rand(skipped + 2 * count)  # one word each
    state = torch.get_rng_state()
    torch.manual_seed(seed)
    torch.rand(skipped)
    assert np.array_equal(drawn(count, chance), reference_fractions(seed, skipped, count) < chance)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("seed", range(8))
def test_the_last_bit_of_the_chance_counts(seed):
    fraction = reference_fractions(seed, 0, 1)[0]
    for chance, expected in ((fraction, False), (np.nextafter(fraction, 1), True)):
        torch.manual_seed(seed)
        assert drawn(1, float(chance))[0] == expected


def test_a_waiting_normal_sample_is_left_in_the_state():
    def normal_after(draw):
        torch.manual_seed(0)
        torch.randn(1)
        draw()
        return torch.randn(3)

    assert torch.equal(normal_after(lambda: drawn(700, 0.5)), normal_after(lambda: torch.rand(1400)))


def test_the_kernel_is_chosen_where_torch_draws_from_its_twister():
    like = torch.empty(5000)
    assert gate.serves(like)
    uses_twister = np.array_equal(like.bernoulli_(0.5).bool().numpy(), reference_fractions(0, 0, 5000) < 0.5)
    assert draws.way_for(like) is (draws.by_kernel if uses_twister else draws.by_torch)


def test_numbers_that_another_thread_took_meanwhile_are_not_used_again(monkeypatch):
    like = torch.empty(5000)
    assert gate.serves(like)
    torch.rand(5)
    expected = draws.by_torch(like, 0.5)
    launch = twister.bernoulli()
    monkeypatch.setattr(twister, "bernoulli", lambda: lambda *args: (launch(*args), torch.rand(5)))
    torch.manual_seed(0)
    assert torch.equal(draws.by_kernel(like, 0.5), expected)


def test_threads_share_out_the_masks_that_one_would_draw(monkeypatch):
    like = torch.empty(50_000)
    assert gate.serves(like)
    monkeypatch.setattr(draws, "by_torch", draws.by_kernel)  # so that every mask is the kernel's

    def masks(threads):
        torch.manual_seed(0)
        with ThreadPoolExecutor(threads) as pool:
            return sorted(pool.map(lambda _: draws.by_kernel(like, 0.5).numpy().tobytes(), range(400)))

    assert masks(4) == masks(1)


def test_no_number_is_drawn_twice_beside_torchs_own_ops(monkeypatch):
    """Each draw moves the generator on, so it ends where it would if one thread had made them all."""
    like, done = torch.empty(64), threading.Event()
    assert gate.serves(like)
    monkeypatch.setattr(draws, "by_torch", lambda *_: torch.rand(2 * len(like)))

    def draw_with_torch():
        count = 0
        while not done.is_set():
            count += len(torch.rand(1))
        return count

    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool, kernels_run(20_000):
        others = [pool.submit(draw_with_torch) for _ in range(2)]
        try:
            for _ in range(20_000):
                draws.by_kernel(like, 0.5)
        finally:
            done.set()
    state = torch.get_rng_state()
    torch.manual_seed(0)
    torch.rand(20_000 * 2 * len(like) + sum(each.result() for each in others))
    assert torch.equal(torch.get_rng_state(), state)
