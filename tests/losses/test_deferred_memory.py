"""Deferred logits have no memory. Whoever reaches for it gets their values or an error, and the process lives on."""

import pytest
import torch
import torch.nn.functional as TF
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.dlpack import to_dlpack

import accel

from ..support import run_python


def logits_and_values():
    head, x = nn.Linear(16, 8192).double(), torch.randn(32, 16, dtype=torch.float64)
    values = head(x).detach()
    logits = accel.convert(head, defer_logits=True)(x)
    assert type(logits) is not torch.Tensor
    return logits, values


@pytest.mark.parametrize("kind", [torch.Tensor.clone, nn.Parameter])
@pytest.mark.parametrize("part", [lambda z: z, lambda z: z.data, lambda z: z.detach()[:, :5].tanh()])
def test_they_are_no_other_tensors_data(kind, part):
    other = kind(torch.ones(3, dtype=torch.float64))
    with pytest.raises(RuntimeError, match=r"logits\.detach\(\)\.clone\(\)"):
        other.data = part(logits_and_values()[0])
    assert other.tolist() == [1, 1, 1]


def test_the_way_out_works():
    (logits, values), other = logits_and_values(), torch.ones(3, dtype=torch.float64)
    other.data = logits.detach().clone()
    assert_close(other, values)


def test_other_subclasses_still_take_data():
    logits_and_values()
    first, second = (TwoTensor(torch.ones(2), torch.ones(2)) for _ in range(2))
    first.data = second
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        first.data = torch.ones(2).to_sparse()


def test_a_capsule_is_refused():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        to_dlpack(logits_and_values()[0].detach())


def test_code_that_reads_their_memory_without_asking_raises():
    run_python("""
        import pytest, torch
        from tests.losses.test_deferred_memory import logits_and_values

        logits = logits_and_values()[0].detach()
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            torch.empty(0, dtype=logits.dtype).set_(logits, 0, logits.shape, logits.stride()) + 0
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # as an extension's kernel would
                logits.sum()
    """)


@pytest.mark.parametrize(
    "use",
    [
        torch.clone, torch.tanh, lambda z: z.T[3:9].softmax(0), lambda z: TF.cross_entropy(z, torch.arange(32)),
        lambda z: (repr(z), z * 2)[1],
    ],
)  # fmt: skip
@pytest.mark.parametrize("role", ["primal", "detached", "tangent"])
def test_forward_mode_gets_their_values(use, role):
    def outcome(given, other):
        pair = (other, given) if role == "tangent" else (given.detach() if role == "detached" else given, other)
        with forward_ad.dual_level():
            return [each.detach() + 0 for each in forward_ad.unpack_dual(use(forward_ad.make_dual(*pair)))]

    logits, values = logits_and_values()
    other = torch.randn_like(values)
    for found, expected in zip(outcome(logits, other), outcome(values, other), strict=True):
        assert_close(found.clone(), expected)


def test_the_profiler_may_record_their_shapes(capfd):
    with torch.profiler.profile(record_shapes=True) as profile:
        logits_and_values()[0].softmax(-1).square().sum().backward()
    assert [[32, 8192]] in [event.input_shapes for event in profile.events() if event.name == "aten::square"]
    assert "Exception" not in capfd.readouterr().err
