"""The rules for every op, over the table of cases."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ..cases import CASES, inputs_of
from ..support import FLOATS, kernels_run, saved_bytes, with_slow

every_case = pytest.mark.parametrize("case", CASES, ids=repr)
in_place_cases = pytest.mark.parametrize("case", [case for case in CASES if case.in_place], ids=repr)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = [channels_last, lambda x: x.mT.contiguous().mT, sliced, misaligned]


def laid_out(inputs, layout):
    return [layout(x.detach()).requires_grad_() if x.dim() > 2 else x for x in inputs]


def assert_like_torch(case, inputs, function=None, grad_layout=lambda grad: grad):
    expected = case.torch(*inputs)
    grad = grad_layout(torch.randn_like(expected))
    expected_grads = torch.autograd.grad(expected, inputs, grad)
    untouched = grad.clone()
    with kernels_run():
        found = (function or case.ours)(*inputs)
    grads = torch.autograd.grad(found, inputs, grad, retain_graph=True)
    adds_atomically = grad.is_cuda and grad.is_neg() and case.name == "max_pool2d_overlapping"  # by `scatter_add`
    assert_close(torch.autograd.grad(found, inputs, grad), grads, rtol=0, atol=1e-5 if adds_atomically else 0)
    assert torch.equal(grad, untouched)
    if case.exact:
        assert_close((found, *grads), (expected, *expected_grads), rtol=0, atol=0)
    elif found.dtype.itemsize > 2:
        assert_close((found, *grads), (expected, *expected_grads), **tolerance(case, found))
    else:  # torch rounds its steps to the half type, so ours must be about as near to the float32 result as it is
        wide = [x.detach().float().requires_grad_() for x in inputs]
        precise = case.torch(*wide)
        references = precise, *torch.autograd.grad(precise, wide, grad.float())
        for ours, theirs, reference in zip((found, *grads), (expected, *expected_grads), references, strict=True):
            assert ours.dtype == theirs.dtype
            rounding = torch.finfo(found.dtype).eps * reference.norm()
            assert (ours - reference).norm() <= (theirs - reference).norm() + rounding
    return found, expected


def tolerance(case, result):
    if result.dtype == torch.float32:
        return {"rtol": 1e-5, "atol": 1e-5}
    if result.is_cuda and case.name == "hardsigmoid":  # there torch multiplies by a float32 sixth, in float64 too
        return {"rtol": 1e-7, "atol": 1e-12}
    return {"rtol": 1e-12, "atol": 1e-12}


@every_case
@pytest.mark.parametrize(
    "dtype", with_slow(FLOATS, torch.float16, torch.float64, mark=pytest.mark.slow_if_emulated), ids=str
)
def test_values_and_gradients(case, dtype, device):
    assert_like_torch(case, inputs_of(case, dtype, device))


@every_case
def test_any_layout_gives_torchs_result_and_memory_format(case, device):
    for layout in LAYOUTS:
        found, expected = assert_like_torch(case, laid_out(inputs_of(case, device=device), layout))
        assert found.stride() == expected.stride()


@every_case
def test_the_arriving_gradient_may_have_any_layout(case, device):
    for layout in (sliced, lambda grad: grad.flatten()[0].expand(grad.shape), torch._neg_view):
        assert_like_torch(case, inputs_of(case, device=device), grad_layout=layout)


@pytest.mark.parametrize("case", [case for case in CASES if case.bits is not None], ids=repr)
def test_keeps_only_its_bits(case, device):
    inputs = inputs_of(case, device=device)
    padding = 4 * 4  # each of up to four masks ends in a whole word
    assert saved_bytes(lambda: case.ours(*inputs)) <= case.bits * inputs[0].numel() / 8 + padding


@in_place_cases
def test_in_place(case, device):
    def overwrite(layout):
        def call(first, *others):
            target = layout(first * 1)
            version = target._version
            assert case.in_place(target, *others) is target
            assert target._version > version
            return target

        return call

    for layout in (lambda x: x, channels_last, sliced, misaligned):
        assert_like_torch(case, inputs_of(case, device=device), overwrite(layout))


@in_place_cases
def test_in_place_calls_that_torch_refuses_write_nothing(case):
    leaf, *others = inputs_of(case)
    result = leaf * 1
    with torch.no_grad():
        untracked_view = result[:]
    for target in (leaf, leaf[:], result[:1].expand(leaf.shape), torch.stack([result] * 2).unbind()[0], untracked_view):
        before = target.detach().clone()
        with pytest.raises(RuntimeError):
            case.in_place(target, *others)
        assert torch.equal(target.detach(), before)


def compare(case, use, dtype=torch.float64):
    inputs = inputs_of(case, dtype)
    torch.manual_seed(1)
    found = use(case.ours, inputs)
    torch.manual_seed(1)
    assert_close(found, use(case.torch, inputs))


@every_case
def test_double_backward(case):
    if case.name == "hardsigmoid":
        pytest.skip("torch has none to compare with; see test_masked.py")

    def penalty_gradients(function, inputs):
        grads = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs, materialize_grads=True)

    compare(case, penalty_gradients)


@every_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    def gradients(function, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        checkpoint(function, *inputs, use_reentrant=reentrant).square().sum().backward()
        return [x.grad for x in inputs]

    compare(case, gradients)


@every_case
def test_batched_gradients(case):
    def gradients(function, inputs):
        y = function(*inputs)
        grads = torch.randn(3, *y.shape, dtype=y.dtype)
        by_vmap = torch.vmap(lambda grad: torch.autograd.grad(y, inputs, grad, retain_graph=True))(grads)
        return by_vmap, torch.autograd.grad(y, inputs, grads, is_grads_batched=True)

    compare(case, gradients)


@every_case
def test_forward_mode_and_torch_func(case):
    def derivatives(function, inputs):
        inputs = tuple(x.detach() for x in inputs)
        tangents = tuple(map(torch.randn_like, inputs))
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents))).tangent
        mapped = None
        if case.name not in ("masked_select", "rrelu"):  # torch cannot vmap these
            mapped = torch.vmap(function)(*(torch.stack([x, -x]) for x in inputs))
        gradient = torch.func.grad(lambda *xs: function(*xs).square().sum())(*inputs)
        return dual, mapped, gradient, torch.func.jvp(function, inputs, tangents)

    compare(case, derivatives)


@every_case
def test_compiles_as_one_graph(case):
    def gradients(function, inputs):
        if function is case.ours:
            torch.compiler.reset()
            function = torch.compile(function, fullgraph=True, backend="aot_eager")
        y = function(*inputs)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compare(case, gradients)


@every_case
def test_autocast_gives_torchs_dtype(case, device):
    inputs = inputs_of(case, torch.bfloat16, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert case.ours(*inputs).dtype == case.torch(*inputs).dtype


class Tagged(torch.Tensor):
    pass


@every_case
def test_tensors_out_of_a_kernels_reach_still_work(case):
    for wrap in (torch._neg_view, lambda x: x.as_subclass(Tagged)):
        compare(case, lambda function, inputs, wrap=wrap: function(*map(wrap, inputs)))
    if case.name != "masked_select":
        on_meta = [x.to("meta") for x in inputs_of(case)]
        assert case.ours(*on_meta).shape == case.torch(*on_meta).shape


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.in_place and case.shapes[1:] and case.name != "masked_scatter"], ids=repr
)
def test_in_place_beside_operands_of_a_wider_dtype(case):
    first, *others = inputs_of(case)
    others = [other.detach().double().requires_grad_() for other in others]
    target = first * 1
    assert case.in_place(target, *others) is target
    expected = case.torch(first, *others).float()
    assert_close(target, expected)
    assert_close(*(torch.autograd.grad(y.sum(), [first, *others]) for y in (target, expected)), rtol=1e-5, atol=1e-5)


@every_case
def test_a_node_has_one_output(case):
    inputs, seen = inputs_of(case), []
    with kernels_run():
        y = case.ours(*inputs)
    expected = torch.autograd.grad(2 * y.sum(), inputs, retain_graph=True)
    y.grad_fn.register_prehook(lambda grads: (2 * grads[0],))
    y.grad_fn.register_hook(lambda _, grads: seen.append(len(grads)))
    assert_close(torch.autograd.grad(y.sum(), inputs), expected)
    assert seen == [1]
