import pytest
import torch

from accel import comm

CPUS = ["cpu", torch.device("cpu"), -1]


def assortment(device="cpu"):
    tensors = [
        torch.randn(3, 4).t(), torch.tensor([16777217]), torch.randn(()), torch.empty(0, 2), torch.randn(9)[::2],
        torch.randn(5).double(), torch.randn(2, dtype=torch.complex64).conj(), torch.eye(3).to_sparse(),
    ]  # fmt: skip
    return [tensor.to(device) for tensor in tensors]


def assert_equal(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("buffer_size", [0, 30, 2**20])
def test_broadcast_copies_any_tensor(buffer_size):
    tensors = assortment()
    first, *copies = comm.broadcast_coalesced(tensors, CPUS, buffer_size)
    assert all(own is tensor for own, tensor in zip(first, tensors, strict=True))
    before = [tensor.clone() for tensor in tensors]
    assert_equal(copies[0], before)
    for tensor in copies[0]:
        tensor.zero_()
    assert_equal(copies[1], before)
    assert_equal(tensors, before)


def test_results_land_on_the_devices_asked_for():
    tensors = [torch.ones(2, requires_grad=True), torch.ones(0)]
    for row, kind in zip(comm.broadcast_coalesced(tensors, ["cpu", "meta"]), ["cpu", "meta"], strict=True):
        assert [tensor.device.type for tensor in row] == [kind, kind]
    assert all(total.is_meta for total in comm.reduce_add_coalesced([tensors, tensors], "meta"))
    assert comm.reduce_add([tensors[0]] * 2, "meta").is_meta
    assert comm.gather(tensors, destination="meta").is_meta


@pytest.mark.parametrize("count", [1, 3])
def test_sums_equal_torchs_and_leave_the_inputs(device, count):
    rows = [assortment(device) for _ in range(count)]
    before = [[tensor.clone() for tensor in row] for row in rows]
    expected = [sum(column[1:], column[0]) for column in zip(*before, strict=True)]
    results = [
        comm.reduce_add_coalesced(rows, buffer_size=50),
        [comm.reduce_add(column) for column in zip(*rows, strict=True)],
        *comm.all_reduce_coalesced(rows),
    ]
    assert len(results) == 2 + count
    for result in results:
        assert_equal(result, expected)
        for tensor in result:
            tensor.zero_()
    assert_equal(rows, before)


def test_half_types_add_up_in_float32():
    terms = [torch.tensor([value], dtype=torch.float16) for value in [1] + [2**-11] * 8]
    assert comm.reduce_add(terms).item() == 1 + 2**-8
    assert comm.reduce_add_coalesced([[term] for term in terms])[0].item() == 1 + 2**-8


def test_sparse_and_dense_add_up():
    assert_equal(comm.reduce_add_coalesced([[torch.eye(2).to_sparse()], [torch.eye(2)]]), [2 * torch.eye(2)])


CALLS = {
    "broadcast": lambda *xs: comm.broadcast_coalesced(xs, CPUS, 64),
    "reduce_add": lambda a, b, c, d: [[comm.reduce_add([a, c, a])]],
    "reduce_add_coalesced": lambda a, b, c, d: [comm.reduce_add_coalesced([[a, b], [c, d], [a, d]])],
    "all_reduce": lambda a, b, c, d: comm.all_reduce_coalesced([[a, b], [c, d]]),
    "gather": lambda a, b, c, d: [[comm.gather([a, c[:, 1:]], -1)]],
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_of_every_kind(name):
    def run(*xs):
        return tuple(tensor.sin() for row in CALLS[name](*xs) for tensor in row)

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 2), (3,)] * 2]
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    expected = torch.autograd.functional.jacobian(lambda x: run(x, *inputs[1:]), inputs[0])
    torch.testing.assert_close(torch.func.jacrev(run)(*inputs), expected)
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="eager")(*inputs), run(*inputs))


def test_only_what_needs_and_gets_a_gradient_has_one():
    used, frozen, unused = torch.ones(2, requires_grad=True), torch.ones(2), torch.ones(2, requires_grad=True)
    _, second, third = comm.broadcast_coalesced([used, frozen, unused], CPUS)
    assert [tensor.requires_grad for tensor in third] == [True, False, True]
    (second[0] * third[1]).sum().backward()
    assert used.grad.tolist() == [1, 1] and unused.grad is None


@pytest.mark.parametrize("name", ["broadcast", "reduce_add_coalesced", "all_reduce"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_changing_one_result_leaves_another_valid(name, needs_grad):
    results = CALLS[name](*[torch.ones(2, requires_grad=needs_grad) for _ in range(4)])[-1]
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * results[0]).sum()
    results[1].mul_(2)
    loss.backward()
    assert torch.equal(weight.grad, results[0])


def test_gather_joins_unequal_parts():
    parts = [torch.randn(2, 3), torch.randn(2, 0), torch.randn(1, 2).t()]
    assert torch.equal(comm.gather(parts, 1, "cpu"), torch.cat(parts, 1))
    out = torch.empty(2, 4)
    assert comm.gather(parts, -1, out=out) is out and torch.equal(out, torch.cat(parts, 1))


def test_empty_lists():
    assert comm.broadcast_coalesced([], CPUS) == [[], [], []]
    assert comm.reduce_add_coalesced([[], []]) == ()
    assert comm.all_reduce_coalesced([[], []]) == [[], []]


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: comm.reduce_add_coalesced([[X, X], [X]]), ValueError, r"inputs\[1\] has 1 tensors, but .* has 2"),
        (lambda: comm.all_reduce_coalesced([[X], []]), ValueError, r"inputs\[1\] has 0 tensors"),
        (lambda: comm.all_reduce_coalesced([[X], [X.view(1, 2)]]), ValueError, r"inputs\[1\]\[0\] .* \(1, 2\)"),
        (lambda: comm.all_reduce_coalesced([[X, X], [X, X.int()]]), ValueError, r"inputs\[1\]\[1\] is torch.int32"),
        (lambda: comm.all_reduce_coalesced([[X, 1.0]]), TypeError, r"inputs\[0\]\[1\] must be a tensor"),
        (lambda: comm.all_reduce_coalesced([X, X]), TypeError, r"inputs\[0\] must be a sequence"),
        (lambda: comm.reduce_add([]), ValueError, "inputs is empty"),
        (lambda: comm.reduce_add([X, X[:1]]), ValueError, r"inputs\[1\] .* shape \(1,\)"),
        (lambda: comm.reduce_add([X], "nowhere"), RuntimeError, "destination is 'nowhere'"),
        (lambda: comm.broadcast_coalesced([X], []), ValueError, "devices is empty"),
        (lambda: comm.broadcast_coalesced([X], "cpu"), TypeError, "devices must be a sequence"),
        (lambda: comm.broadcast_coalesced([X, X.to("meta")], CPUS), ValueError, r"tensors\[1\] is on meta"),
        (lambda: comm.gather([X, X.view(1, 2)]), RuntimeError, r"tensors\[1\] has shape \(1, 2\)"),
        (lambda: comm.gather([X, X.int()]), ValueError, r"tensors\[1\] is torch.int32"),
        (lambda: comm.gather([X], 1), IndexError, "dim is 1"),
        (lambda: comm.gather([X], out=torch.ones(3)), RuntimeError, r"out is .* \(3,\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
