import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from accel import comm
from accel._host.coalesce import Survey
from accel._runtime import gate
from tests.support import kernels_run, using_threads

DTYPES = [
    torch.bool, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.float64,
    torch.complex128, torch.float8_e4m3fn,
]  # fmt: skip


def noise(shape, dtype, device="cpu"):
    """Any bit pattern, signalling NaNs included."""
    raw = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), dtype=torch.uint8, device=device)
    return raw.view(dtype).view(shape)


def bytes_of(tensors):
    return [tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for tensor in tensors]


def assert_same_bits(tensors, expected):
    assert torch.equal(torch.cat(bytes_of(tensors)), torch.cat(bytes_of(expected)))


@contextlib.contextmanager
def own_copies(device):
    """Fails unless the host's threads, or one kernel, did the copying."""
    probe = torch.ones(1, device=device)
    assert gate.serves(probe)
    launches = int(not gate.backend_of(probe).on_host)
    with kernels_run(launches, launches), torch.profiler.profile() as profile:
        yield
    assert not {"aten::cat", "aten::copy_"} & {event.name for event in profile.events() if not launches}


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip_is_bit_for_bit(device, dtype):
    def make():
        shapes = [(3,), (), (0, 2), (5, 7), (4099,), (1, 1)]
        return [noise(shape, dtype, device) for shape in shapes] + [
            noise((4, 6), dtype, device).t(),
            noise((20,), dtype, device)[1::3],
            noise((2, 3, 4, 5), dtype, device).permute(0, 3, 1, 2),
        ]

    tensors, others = make(), make()
    flat = comm.flatten(tensors)
    assert flat.dim() == 1 and flat.dtype == dtype
    assert_same_bits([flat], tensors)
    comm.unflatten_into(flat, others)
    assert_same_bits(others, tensors)


def test_contiguous_tensors_need_no_torch_op(device):
    tensors = [torch.randn(size, device=device) for size in (5, 40_000, 1, 2048)]
    with own_copies(device):
        flat = comm.flatten(tensors)
    assert torch.equal(flat, torch.cat(tensors))
    flat.neg_()
    with own_copies(device):
        comm.unflatten_into(flat, tensors)
    assert torch.equal(flat, torch.cat(tensors))


@given(st.lists(st.integers(0, 30_000), min_size=1, max_size=8), st.integers(1, 5))
def test_threads_copy_each_byte_and_no_other(sizes, threads):
    with using_threads(threads):
        arenas = [torch.zeros(size + 2) for size in sizes]
        flat = torch.randn(sum(sizes))
        comm.unflatten_into(flat, [arena[1:-1] for arena in arenas])
        out = torch.zeros(sum(sizes) + 2)
        comm.flatten([arena[1:-1] for arena in arenas], out=out[1:-1])
    assert torch.equal(out[1:-1], flat)
    assert all(arena[0] == arena[-1] == 0 for arena in [*arenas, out])


def test_a_copy_larger_than_the_caches():
    tensors = [noise((size,), torch.uint8) for size in (3, 4097, 5, 32 * 2**20 + 1, 4160)]
    flat = comm.flatten(tensors)
    assert torch.equal(flat, torch.cat(tensors))
    comm.unflatten_into(flat.add_(1), tensors)
    assert torch.equal(flat, torch.cat(tensors))


@pytest.mark.emulator
def test_a_graph_capture_gets_torchs_copies():
    from tests import emulator

    tensors = [torch.randn(2, 3), torch.randn(4)]
    with emulator.emulating() as backend, pytest.MonkeyPatch.context() as patch, kernels_run(0, 0):
        patch.setattr(backend, "capturing", True)
        assert_same_bits([comm.flatten(tensors)], tensors)


def test_unusual_tensors_give_their_values():
    class Subclass(torch.Tensor):
        pass

    numbers = torch.randn(3, dtype=torch.complex64)
    for odd in (numbers.conj(), numbers.conj().imag, torch.eye(2).to_sparse(), torch.ones(2).as_subclass(Subclass)):
        assert torch.equal(comm.flatten([odd, odd]), odd.to_dense().reshape(-1).repeat(2))
        target = odd.to_dense().reshape(-1) * 2
        comm.unflatten_into(target, [odd])
        assert torch.equal(odd.to_dense().reshape(-1), target)
    assert comm.flatten([torch.ones(1).expand(3)]).tolist() == [1, 1, 1]
    assert comm.flatten([torch.empty(2, 3, device="meta")]).shape == (6,)
    assert comm.flatten(iter([torch.empty(0), torch.empty(2, 0)])).shape == (0,)


def test_unflatten_gives_views():
    like = [torch.empty(2, 3).t(), torch.empty(()), torch.empty(0, 4), torch.empty(2)]
    for flat in (torch.arange(12.0)[3:], torch.arange(18.0)[::2]):
        pieces = comm.unflatten(flat, like)
        assert [piece.shape for piece in pieces] == [tensor.shape for tensor in like]
        flat.neg_()
        assert torch.equal(comm.flatten(pieces), flat)


def test_tensors_that_lie_in_the_buffer(device):
    flat = torch.arange(6.0, device=device)
    assert comm.flatten([flat[:2], flat[2:]], out=flat).tolist() == [0, 1, 2, 3, 4, 5]
    assert comm.flatten([flat[2:], flat[:2]], out=flat).tolist() == [2, 3, 4, 5, 0, 1]
    comm.unflatten_into(flat, [flat[2:], flat[:2]])
    assert flat.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("size", [4, 100_000])
def test_the_last_of_two_overlapping_targets_wins(device, size):
    target, flat = torch.empty(size, device=device), torch.arange(2.0, device=device).repeat_interleave(size)
    comm.unflatten_into(flat, [target, target])
    assert target.eq(1).all()
    comm.unflatten_into(flat, [target.view(2, -1).t(), target])
    assert target.eq(1).all()


def test_writes_bump_versions(device):
    for write in (lambda kept, other: comm.flatten([other], out=kept), lambda kept, x: comm.unflatten_into(x, [kept])):
        kept = torch.ones(3, device=device)
        loss = (torch.ones(3, device=device, requires_grad=True) * kept).sum()
        write(kept, torch.zeros(3, device=device))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def round_trip(first, second):
    flat = comm.flatten([first.t(), second]).square()
    targets = [first * 1, second * 1]
    comm.unflatten_into(flat, targets)
    return comm.unflatten(flat, [second, first])[1].sum() * targets[0]


def test_gradients_of_every_kind():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (4,)]]
    assert torch.autograd.gradcheck(round_trip, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(round_trip, inputs)
    expected = torch.autograd.grad(round_trip(*inputs).sum(), inputs[0])[0]
    torch.testing.assert_close(torch.func.grad(lambda *xs: round_trip(*xs).sum())(*inputs), expected)
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs).sum(), inputs[0])[0], expected)


def test_a_dual_keeps_its_tangent():
    with forward_ad.dual_level():
        flat = comm.flatten([forward_ad.make_dual(torch.zeros(2), torch.ones(2)), torch.zeros(1)])
        assert forward_ad.unpack_dual(flat).tangent.tolist() == [1, 1, 0]


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2)


@pytest.mark.parametrize(
    ("second", "flat", "error", "message"),
    [
        (torch.zeros(2).int(), torch.ones(4), ValueError, r"tensors\[1\] is torch.int32"),
        (torch.zeros(0).int(), torch.ones(2), ValueError, r"tensors\[1\] is torch.int32"),
        (torch.zeros(2, device="meta"), torch.ones(4), ValueError, r"tensors\[1\] .* on meta"),
        (None, torch.ones(4), TypeError, r"tensors\[1\] must be a tensor"),
        (torch.zeros(2), torch.ones(5), ValueError, r"shape \(5,\).*\(4,\)"),
        (torch.zeros(2), torch.ones(2, 2), ValueError, r"shape \(2, 2\)"),
        (torch.zeros(2), torch.ones(4).int(), ValueError, "(flat|out) is torch.int32"),
        (torch.zeros(2, requires_grad=True), torch.ones(4), RuntimeError, "requires grad"),
    ],
)
def test_bad_input_raises_before_any_write(second, flat, error, message):
    first = torch.zeros(2)
    with pytest.raises(error, match=message):
        comm.unflatten_into(flat, [first, second])
    with pytest.raises(error, match=message):
        comm.flatten([first, second], out=flat)
    assert first.eq(0).all() and flat.eq(1).all()


@pytest.mark.parametrize(("target", "message"), [(torch.zeros(1).expand(2), "expanded"), (inference_tensor(), "infer")])
def test_what_torch_would_not_overwrite_is_refused(target, message):
    first = torch.zeros(2)
    with pytest.raises(RuntimeError, match=rf"tensors\[1\] is an {message}"):
        comm.unflatten_into(torch.ones(4), [first, target])
    with pytest.raises(RuntimeError, match=f"out is an {message}"):
        comm.flatten([torch.ones(2)], out=target)
    assert first.eq(0).all() and target.eq(0).all()


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="tensors is empty"):
        comm.flatten([])
    with pytest.raises(TypeError, match="tensors must be a sequence"):
        comm.flatten(torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"flat has shape \(3,\)"):
        comm.unflatten(torch.ones(3), [torch.ones(2)])
    with pytest.raises(ValueError, match=r"buffer_size .* -1"):
        comm.buckets([], -1)
    with pytest.raises(TypeError, match=r"tensors\[0\] must be a tensor, not 3"):
        comm.buckets([3])
    with pytest.raises(ValueError, match="must have 8 bytes"):
        Survey([torch.ones(2)]).copy(torch.ones(1), True)


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from(DTYPES[3:7]), st.sampled_from(["cpu", "meta"]))),
    st.integers(0, 200),
)
def test_buckets_are_of_one_kind_in_order_and_full(specs, limit):
    tensors = [torch.empty(size, dtype=dtype, device=device) for size, dtype, device in specs]
    found = comm.buckets(tensors, limit)
    assert sorted(index for bucket in found for index in bucket) == list(range(len(tensors)))
    latest = {}
    for bucket in found:
        (kind,) = {specs[index][1:] for index in bucket}
        size = sum(tensors[index].nbytes for index in bucket)
        assert bucket == sorted(bucket) and (size <= limit or len(bucket) == 1)
        assert kind not in latest or latest[kind] + tensors[bucket[0]].nbytes > limit
        latest[kind] = size


def test_a_sparse_tensor_has_its_own_bucket():
    assert comm.buckets([torch.ones(1), torch.ones(1).to_sparse(), torch.ones(1)]) == [[0, 2], [1]]


def huge(count, dtype=torch.uint8, device="cpu"):
    return torch.ones(1, dtype=dtype, device=device).expand(count)


@pytest.mark.parametrize(
    "tensors",
    [
        [huge(2**62)] * 4,  # the elements wrap around to 0
        [huge(2**62, torch.float32)],  # only the bytes do
        [huge(2**60, torch.float32)] * 4,  # only their sum does
        [huge(2**62, device="meta")] * 4,
        [huge(2**62).as_subclass(type("Subclass", (torch.Tensor,), {}))] * 4,
    ],
    ids=["elements", "bytes", "sum of bytes", "meta", "subclass"],
)
def test_sizes_past_int64_are_refused(tensors):
    for join in (comm.flatten, comm.gather):
        with pytest.raises(RuntimeError, match="more than int64"):
            join(tensors)


def test_no_other_size_wraps_around():
    like = [huge(2**62)] * 4 + [huge(3)]
    for call in (
        lambda: comm.unflatten(torch.ones(3), like),
        lambda: comm.unflatten_into(torch.ones(3, dtype=torch.uint8), like),
        lambda: comm.flatten(like, out=torch.ones(3, dtype=torch.uint8)),
        lambda: comm.buckets([huge(2**62, torch.float32)]),
        lambda: comm.buckets([huge(2**62, torch.float32, "meta")]),
    ):
        with pytest.raises(RuntimeError, match="more than int64"):
            call()
    assert comm.buckets(like, math.inf) == [[0], [1], [2], [3, 4]]


def gradients_of_flatten(like):
    inputs = [tensor.clone().requires_grad_() for tensor in like]
    return torch.autograd.grad(comm.flatten(inputs), inputs, torch.ones(3))


@pytest.mark.parametrize(
    "make",
    [
        lambda like: comm.unflatten(torch.ones(3), like),
        lambda like: comm.unflatten(torch.ones(6)[::2], like),
        lambda like: comm.unflatten(torch.ones(3, requires_grad=True) * 1, like),
        gradients_of_flatten,
        lambda like: comm.broadcast_coalesced(like, ["cpu", "cpu"])[1],
        lambda like: comm.reduce_add_coalesced([like]),
        lambda like: comm.all_reduce_coalesced([like, like])[1],
    ],
    ids=["unflatten", "strided", "differentiable", "gradients", "broadcast", "reduce", "all_reduce"],
)
def test_an_empty_piece_has_memory_of_its_own(make):
    like = [torch.ones(0), torch.ones(1), torch.ones(2, 0), torch.ones(0), torch.ones(2)]
    pieces = make(like)
    assert [piece.shape for piece in pieces] == [tensor.shape for tensor in like]
    assert len({piece.requires_grad for piece in pieces}) == 1
    for empty in (0, 2, 3):
        assert sum(each.untyped_storage() is pieces[empty].untyped_storage() for each in [*pieces, *like]) == 1
