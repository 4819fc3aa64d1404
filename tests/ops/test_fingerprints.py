"""Fingerprints, which notice a write that bumps no version."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel._runtime import fingerprints, gate
from accel._runtime.fingerprints import take, verify

from .. import emulator
from ..support import FLOATS, kernels_run, peak_bytes, using_threads

DTYPES = [*FLOATS, torch.bool, torch.int8, torch.int16, torch.int64, torch.float8_e4m3fn, torch.complex128]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
VIEWS = {
    "permuted": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x[1:],
    "short rows": lambda x: x[:, 1:, 1:-1],
    "stepped": lambda x: x[..., ::2],
    "column": lambda x: x[..., 3],
    "expanded": lambda x: x[:, :1].expand(2, -1, 4, -1),
    "expanded element": lambda x: x[1, 1, 1].expand(5, 3),
    "overlapping": lambda x: x.flatten()[:20].unfold(0, 4, 2),
    "no dims": lambda x: x[1, 1, 1],
}


@pytest.fixture(autouse=True)
def always_by_kernel(monkeypatch):
    monkeypatch.setattr(fingerprints.hashes, "of_small", lambda tensor: None)


def number(tensor):
    with kernels_run(1, 1):
        return int(take(tensor))


def noise(count, dtype, device):
    """Any bits, NaNs among them."""
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).to(device).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_counts(device, dtype):
    x = noise(288 // dtype.itemsize + 1, dtype, device)[1:]  # a tile and a part, off a 16-byte boundary
    raw, before = x.view(torch.uint8), take(x)
    seen = {int(before)}
    for byte, bit in itertools.product(range(len(raw)), range(8)):
        if dtype == torch.float32 or bit == byte % 8:
            raw[byte] ^= 1 << bit
            found = number(x)
            assert found not in seen
            seen.add(found)
            raw[byte] ^= 1 << bit
    verify(raw.clone().view(dtype), before, "changed")


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_the_elements_count_and_the_gaps_do_not(device, view, dtype):
    base = torch.zeros(3, 3, 7, dtype=dtype, device=device)
    own = set(view(torch.arange(base.numel()).view(base.shape)).flatten().tolist())
    before = number(view(base))
    for index, element in enumerate(base.view(-1)):
        element.fill_(1)
        assert (number(view(base)) != before) == (index in own)
        element.zero_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fill", [torch.randn, torch.ones, torch.zeros])
def test_signs_do_not_cancel(device, dtype, fill):
    x = fill(2304).to(device, dtype)
    places = [0, 1, 2, 3, 64, 128, 1024, 2048]
    found = [number(x), number(-x)]
    for chosen in [*itertools.combinations(places, 2), *itertools.combinations(places, 4)]:
        changed = x.clone()
        changed[list(chosen)] *= -1
        found.append(number(changed))
    assert len(set(found)) == len(found)


@pytest.mark.parametrize("length", [4, 64, 1024])
@pytest.mark.parametrize("gap", [0, 3])
def test_every_order_of_rows_differs(device, length, gap):
    """Permutation matrices defeat a hash whose weights are linear in the position."""
    rows = torch.eye(4, length + gap, device=device)
    assert len({number(rows[list(order)][:, :length]) for order in itertools.permutations(range(4))}) == 24


def test_random_changes_show(device):
    @given(st.sampled_from(list(INTEGERS)), st.integers(1, 5), st.integers(2, 2500), st.integers(0, 3), st.data())
    def check(itemsize, rows, length, gap, data):
        base = noise(rows * (length + gap), INTEGERS[itemsize], device).view(rows, -1)
        x = base[:, gap:]
        x = x.T if data.draw(st.booleans()) else x
        one, other = (tuple(data.draw(st.integers(0, size - 1)) for size in x.shape) for _ in range(2))
        before = number(x)
        base[:, :gap] += 1
        assert number(x) == before
        x[one], x[other] = x[other].clone(), x[one].clone()
        assert ((swapped := number(x)) == before) == bool(x[one] == x[other])
        x[one] ^= 1 << data.draw(st.integers(0, 8 * itemsize - 2))
        assert number(x) != swapped

    check()


def test_verify_notices_a_write_through_data(device):
    if device.type == "cuda":
        pytest.skip("a failed assertion ends the use of a GPU")
    weight = torch.nn.Parameter(torch.tensor([1.0, torch.nan, 3]))
    before = take(weight)
    verify(weight, before, "changed")
    weight.data[2] = 4
    with pytest.raises(RuntimeError, match=r"^changed$"):
        verify(weight, before, "changed")
    weight.data = torch.empty(0)
    with pytest.raises(RuntimeError, match=r"^emptied$"):
        verify(weight, before, "emptied")


@pytest.mark.emulator
def test_a_gpu_compares_without_being_read(monkeypatch):
    x, asserted = torch.randn(5000), []
    monkeypatch.setattr(torch, "_assert_async", lambda *args: asserted.append(args))
    with emulator.emulating(), torch.profiler.profile() as profile, kernels_run(2, 2):
        before = take(x)
        verify(x, before, "é" * 200)
    assert not {"aten::item", "aten::is_nonzero", "aten::equal"} & {event.name for event in profile.events()}
    ((condition, message),) = asserted
    assert before.shape == () and condition.item() is True and message == "é" * 127


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:], lambda x: x[:, ::2]])
def test_the_number_of_teams_does_not_matter(device, view, monkeypatch):
    x, found = view(torch.randn(67, 1501, device=device)), set()
    for count in (1, 2, 3, 7):
        monkeypatch.setattr(fingerprints, "_MOST_WARPS", count)
        with using_threads(count):
            found.add(number(x))
    assert len(found) == 1


def test_threads_do_not_share_a_total():
    tensors = [torch.randn(30000) for _ in range(4)] * 200
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(take, tensors)) == list(map(number, tensors))


def test_modes_make_no_difference(device):
    weight = torch.randn(9, 9, device=device, requires_grad=True)
    before = take(weight)
    assert isinstance(before, int) or before.grad_fn is None
    for mode in (torch.inference_mode(), torch.no_grad(), torch.autocast(device.type), torch.device("meta")):
        fingerprints._idle.clear()
        with mode, kernels_run(1, 1):
            verify(weight, before, "changed")
        verify(weight, before, "changed")
    for transform in (torch.func.vmap, torch.func.grad):
        fingerprints._idle.clear()
        with kernels_run(1, 1):
            transform(lambda x: verify(weight, before, "changed") or x.sum())(torch.ones(2))


def test_empty_tensors_and_lazy_bits(device):
    empty, z = torch.empty(3, 0, device=device), torch.randn(5, dtype=torch.complex64, device=device)
    verify(empty, take(empty), "changed")
    assert number(z.conj()) == number(z.conj_physical()) != number(z)
    assert number(z.conj().imag) == number(-z.imag)


def test_what_has_no_memory_is_refused(monkeypatch):
    monkeypatch.undo()
    freed = torch.ones(9)
    view = freed[2:]
    freed.untyped_storage().resize_(0)
    for tensor in (freed, view, torch.ones(9, device="meta"), torch.ones(9).to_sparse()):
        with pytest.raises(RuntimeError, match="ordinary strided tensor"):
            take(tensor)


def test_nothing_is_copied(device):
    x = torch.randn(200, 300, device=device)
    views = x, x.T, x[:, 1:], x[:, ::2]
    peak = peak_bytes(lambda: [verify(each, take(each), "changed") for each in views], device)
    assert peak < (8 * 512 if x.is_cuda else 256)  # a few scalars


@pytest.fixture(params=["small", "no_kernels"])
def without_a_launch(request, monkeypatch):
    monkeypatch.undo()
    if request.param == "no_kernels":
        monkeypatch.setattr(fingerprints.hashes, "of_small", lambda tensor: None)
        monkeypatch.setitem(gate._usable, gate.CPU, False)
    with kernels_run(0, 0):
        yield


@pytest.mark.parametrize("count", [1, 37, 3 * 8168 + 5])
def test_without_a_launch_every_place_counts(without_a_launch, count):
    x = noise(count + 1, torch.uint8, "cpu")[1:]
    before, seen = take(x), set()
    for place in range(0, count, 1 + count // 200):
        x[place] ^= 1 << place % 8
        seen.add(take(x))
        x[place] ^= 1 << place % 8
    assert len(seen - {before}) == len(range(0, count, 1 + count // 200)) and take(x.clone()) == before


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_without_a_launch_signs_and_order_count(without_a_launch, dtype):
    x = torch.randn(64, 64, dtype=dtype)
    others = x, -x, x.flip(0), x.flip(1), x.roll(1, 0), torch.zeros_like(x), -torch.zeros_like(x)
    assert len({take(each) for each in others}) == len(others)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_without_kernels_the_elements_count_and_the_gaps_do_not(view, monkeypatch):
    monkeypatch.setitem(gate._usable, gate.CPU, False)
    base = torch.zeros(3, 3, 7)
    before, inside = take(view(base)), set(view(torch.arange(63).view(3, 3, 7)).flatten().tolist())
    for place in range(63):
        base.view(-1)[place] = 1
        assert (take(view(base)) != before) == (place in inside)
        base.zero_()
