"""Whatever is done with deferred logits is right, and the ways to a loss keep them in pieces."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accel
from accel._convert.logits.tensor import DeferredLogits

from ..convert.support import Lambda
from ..support import kernels_run, peak_bytes
from .support import (
    BATCH,
    CLASSES,
    FEATURES,
    assert_use_follows,
    both_logits,
    deferring,
    flat_loss,
    hidden,
    index,
    labels,
    language_model,
    materializes,
    ramp,
)

ON_THE_WAY = {
    "nothing": lambda z: z,
    "casts": lambda z: z.float().double(),
    "shift": lambda z: z[..., :-1, :].contiguous(),
    "shift_by_reshape": lambda z: z[:, 1:],
    "every_other": lambda z: z[::2, 1::3],
    "one_sequence": lambda z: z[-1],
    "last_position": lambda z: z[:, -1],
    "trimmed_vocabulary": lambda z: z[:, 1:, 7:-50],
    "time_first": lambda z: z.transpose(0, 1) * 2,
    "classes_second": lambda z: (z.transpose(1, 2)[:, :, :-1] / 3).transpose(1, 2),
    "views": lambda z: z.flatten().view(7, 3, 1, -1).squeeze(2).unsqueeze(0),
    "in_place_views": lambda z: z.clone().unsqueeze_(0).transpose_(1, 2),
    "bias": lambda z: ramp(CLASSES) + z - ramp(1, 1, CLASSES),
    "number_for_each_row": lambda z: z / ramp(*BATCH, 1) * ramp(7, 1),
    "scale": lambda z: -(0.5 * z / torch.tensor(3.0)) + 1,
    "soft_cap": lambda z: torch.tanh(z / 3) * 3,
    "in_place": lambda z: z.mul_(0.5).add_(ramp(CLASSES)).div_(2).tanh_(),
    "used_twice": lambda z: z * 0.5 + z.tanh(),
    "log_softmax": lambda z: z.log_softmax(-1),
    "selected_rows": lambda z: z[labels() >= 0],
    "joined": lambda z: torch.stack([torch.cat([z[:, 3:], z[:, :2] * 2], 1), z[:, 1:]]).flatten(0, 1),
}


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("name", ON_THE_WAY)
def test_on_the_way_to_the_loss_they_stay_in_pieces(name, inside):
    def loss(logits):
        return flat_loss(ON_THE_WAY[name](logits))

    if inside:
        assert_use_follows(lambda result, _: result, language_model(lambda _, z: loss(z)))
    else:
        assert_use_follows(lambda z, _: loss(z))


def smoothed(z):
    log_probs = -TF.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    masked = labels()[:, 1:, None] == -100
    picked = log_probs.gather(dim=-1, index=index()[:, 1:]).masked_fill_(masked, 0)
    return picked.sum() + 0.1 * log_probs.sum(dim=-1, keepdim=True, dtype=torch.float64).masked_fill_(masked, 0).mean()


LOSSES = {
    "sequences": lambda z: TF.cross_entropy(z.transpose(1, 2), labels(), reduction="none"),
    "one_row": lambda z: TF.cross_entropy(z[1, 2], torch.tensor(5)),
    "module": lambda z: nn.CrossEntropyLoss(label_smoothing=0.1)(z.flatten(0, 1), labels().flatten()),
    "accels": lambda z: accel.nn.functional.cross_entropy(z.flatten(0, 1), labels().flatten()),
    "keywords": lambda z: TF.cross_entropy(target=labels().flatten(), input=z.flatten(0, 1)),
    "two_losses": lambda z: flat_loss(z[:, :-1]) + flat_loss(z[:, :-2]),
    "label_smoothing": smoothed,
    "z_loss": lambda z: flat_loss(z) + 0.1 * torch.logsumexp(z, -1).square().mean(),
    "preferences": lambda z: torch.gather(z.log_softmax(-1), 2, index()).squeeze(2).sum(-1).diff().sigmoid(),
    "picked_minus_norm": lambda z: z.take_along_dim(index(), -1) - z.logsumexp([2], keepdim=True),
    "repeated_index": lambda z: z.gather(-1, torch.cat([index(), index() // 2, index()], -1)),
    "mean": lambda z: torch.log_softmax(z.mT, 1).mean(1),
    "nll_loss": lambda z: TF.nll_loss(
        TF.log_softmax(z, -1).flatten(0, 1), labels().flatten(), ramp(CLASSES).to(z.dtype)
    ),
    "nll_of_sequences": lambda z: TF.nll_loss(z.mT.log_softmax(1), labels(), reduction="none"),
    "gather_of_fewer_rows": lambda z: z.log_softmax(-1).gather(-1, index()[:2, 1:]),
    "mean_of_all": lambda z: -z.log_softmax(-1).mean() + z.sum((0, 2), keepdim=True) / CLASSES,
    "picked_by_indexing": lambda z: z.flatten(0, 1).log_softmax(-1)[torch.arange(21), index().flatten()],
    "selected": lambda z: flat_loss(z[labels() >= 0]),
    "chunks": lambda z: sum(map(flat_loss, z.chunk(3, 1))),
    "one_of_two_pieces": lambda z: flat_loss(z.split([2, 1])[0]),
    "loop": lambda z: sum(map(flat_loss, z)),
    "loop_that_skips": lambda z: flat_loss(z.unbind(1)[2]),
    "squares": lambda z: (z * z).mean(-1),
    "argmax": lambda z: flat_loss(z) + z.argmax(-1) + z.detach().mT.argmax(1, keepdim=True).squeeze(1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_stay_in_pieces(name):
    assert_use_follows(lambda z, _: LOSSES[name](z))


@pytest.mark.parametrize("name", LOSSES)
def test_losses_have_torchs_dtype_in_half_types_and_under_autocast(name):
    _, logits, expected = both_logits(torch.bfloat16)
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled), materializes(0):
            assert_close(LOSSES[name](logits), LOSSES[name](expected), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("shape", [(), (1,), (CLASSES,), (7, 1)], ids=["0d", "one", "for_each_class", "for_each_row"])
@pytest.mark.parametrize("op", [torch.add, torch.mul, torch.div])
def test_a_small_operand_gets_its_gradient_in_pieces(op, shape):
    model = language_model(lambda m, z: op(z, m.small), small=nn.Parameter(ramp(*shape, 1)[..., 0]))
    assert_use_follows(lambda z, _: flat_loss(z[:, :-1]), model)


@pytest.mark.parametrize("frozen", [(), ("head",), ("head", "body")], ids=str)
def test_an_adapter_on_the_head(frozen):
    def forward(m, x):
        x = m.body(x)
        return m.head(x) + m.up(m.down(x)) * 0.5

    model = language_model(down=nn.Linear(FEATURES, 2, bias=False), up=nn.Linear(2, CLASSES, bias=False))
    model.function = forward
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    assert_use_follows(lambda z, _: flat_loss(z), model)


@pytest.mark.parametrize(
    "head",
    [lambda x, w: x @ w.T, lambda x, w: torch.mm(x.flatten(0, 1), w.t()), lambda x, w: TF.linear(x, weight=w * 2)],
    ids=["matmul", "mm", "derived_weight"],
)
def test_other_spellings_of_a_head(head):
    model = Lambda(lambda m, x: head(x, m.weight), weight=nn.Parameter(torch.randn(CLASSES, FEATURES))).double()
    assert_use_follows(lambda z, _: flat_loss(z), model)


WHOLE = {
    "twice": lambda z: z.sort().values[..., :9] + z.std(-1, keepdim=True),
    "before_the_loss": lambda z: z.median().detach() + flat_loss(z),
    "after_the_loss": lambda z: flat_loss(z) + z.median().detach(),
    "random": lambda z: torch.poisson(z.detach().abs()),
    "assigned_by_rows": lambda z: (z.__setitem__([0, 2], ramp(CLASSES)), flat_loss(z))[1],
    "complex": lambda z: (z.detach() * 1j).imag[..., :9],
    "written_after_a_cast": lambda z: (z.float(), z.data.normal_(), z.sum(0))[2][0],
    "edited_after_the_loss": lambda z: (flat_loss(z), z.detach().normal_())[0],
    "edited_after_a_read_and_the_loss": lambda z: (z.median(), flat_loss(z), z.detach().fill_(1))[1],
    "indexed_rows": lambda z: flat_loss(z[[0, 2, 0]]),
    "a_row_twice": lambda z: flat_loss(z[torch.tensor([0, 2]).repeat(2)]),
    "no_row_selected": lambda z: z[labels() > CLASSES].sum(),
    "picked_twice_from_a_row": lambda z: z[0][torch.arange(7) // 2, index()[0, :, 0]],
    "broadcast_index": lambda z: z.take_along_dim(index()[:1], -1),
    "many_gathered": lambda z: z.gather(-1, index().expand(-1, -1, 1100)),
    "joined_with_others": lambda z: flat_loss(torch.cat([z, ramp(1, 7, CLASSES).requires_grad_()])),
    "strided_classes": lambda z: flat_loss(z[..., ::2]),
    "across_rows": lambda z: flat_loss(z.flatten()[5:-5].view(10, -1)),
    "shorter_rows": lambda z: flat_loss(z.flatten()[: 3 * 5000].view(3, 5000)),
    "a_row_astride_two": lambda z: z.flatten()[5 : 5 + CLASSES].logsumexp(0),
    "a_full_operand_with_a_gradient": lambda z: flat_loss(z + ramp(*BATCH, CLASSES).requires_grad_()),
    "a_larger_operand": lambda z: flat_loss(z + ramp(2, 1, 1, 1)),
    "over_positions": lambda z: z.amax(1) + z.argmax(1) + z.argmax(),
    "as_bits": lambda z: z.detach().view(torch.int64) >> 52,
    "as_out": lambda z: torch.add(ramp(*BATCH, CLASSES), 1, out=z.detach())[0] + z[0],
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_computes_them_once(name):
    assert_use_follows(lambda z, _: WHOLE[name](z), whole=1)


STEPS = [
    *ON_THE_WAY.values(), lambda z: z.detach() + z, lambda z: z.relu(), lambda z: z.flip(0), lambda z: z[..., 1:],
    lambda z: z.expand(2, *z.shape), lambda z: z.movedim(0, -2), lambda z: z.mul_(2), lambda z: z.flatten(0, -2),
]  # fmt: skip


@given(steps=st.lists(st.sampled_from(STEPS), max_size=5))
def test_any_chain_of_steps(steps):
    def outcome(model, x):
        seen = [model(x)]
        for step in steps:
            seen.append(step(seen[-1]))
        grads = torch.autograd.grad(flat_loss(seen[-1]), list(model.parameters()))
        return grads, [each.is_contiguous() for each in seen], [each.detach().clone() for each in seen]

    model, x = language_model(), hidden()
    try:
        expected = outcome(model, x)
    except (RuntimeError, IndexError, ValueError):  # the steps do not fit one another
        return
    assert_close(outcome(deferring(model), x), expected, rtol=1e-6, atol=1e-6)


def test_an_op_on_expanded_logits_has_torchs_strides():
    _, logits, expected = both_logits()
    found, wanted = (each.expand(2, *each.shape) * 2 for each in (logits, expected))
    assert type(found) is DeferredLogits and found.stride() == wanted.stride()
    assert_close(found, wanted)


def test_they_serve_as_the_gradient_of_strided_classes():
    def gradients(model):
        logits = model(x)
        return torch.autograd.grad(logits[..., ::2], list(model.parameters()), logits.detach()[..., : CLASSES // 2])

    model, x = language_model(), hidden()
    with materializes(1):
        assert_close(gradients(deferring(model)), gradients(model))


def test_a_loss_for_each_of_many_rows_stays_in_pieces():
    model = language_model(lambda _, z: torch.cat([z] * 3).flatten(0, 1))
    assert_use_follows(lambda z, _: sum(TF.cross_entropy(z[row], torch.tensor(row)) for row in range(63)), model)


@pytest.mark.parametrize("name", [name for name in ON_THE_WAY if name != "in_place"])
def test_in_inference_mode_where_torch_does_not_break_up_its_ops(name):
    _, logits, expected = both_logits()
    with torch.inference_mode():
        found, wanted = (ON_THE_WAY[name](each).half().cpu().flatten(0, -2) for each in (logits, expected))
    assert type(found) is DeferredLogits
    assert_close(found, wanted)


def test_an_infinite_logit_spoils_the_gradient_as_in_torch():
    """A `GradScaler` relies on that."""
    model, x = language_model(), hidden()
    model.head.bias.data[5] = torch.inf
    converted = deferring(model)
    found, expected = (each(x).logsumexp(-1) for each in (converted, model))
    assert torch.equal(found, expected)
    found.sum().backward()
    assert converted.head.weight.grad[5].isnan().all()


def test_an_ignored_row_may_hold_an_impossible_class():
    model, x = language_model(), hidden()
    model.head.bias.data[0] = -torch.inf
    target = labels().flatten()[1:]
    with materializes(0):
        found, expected = (
            TF.nll_loss(f(x).flatten(0, 1)[1:].log_softmax(1), target) for f in (deferring(model), model)
        )
    assert expected.isfinite()
    assert_close(found, expected)


def test_an_index_out_of_range_is_torchs_error():
    _, logits, _ = both_logits()
    with pytest.raises(IndexError, match="out of bounds"):
        TF.nll_loss(logits.flatten(0, 1), index().flatten() + CLASSES)
    with pytest.raises(RuntimeError, match="out of bounds"):
        logits.gather(-1, index() + CLASSES)


def test_a_long_loop_over_them_ends():
    def doubling(z, _):
        for _ in range(250):
            z = (z + z) / 2
        return flat_loss(z)

    model, x = language_model(), hidden()
    assert_close(doubling(deferring(model)(x), None), doubling(model(x), None))


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save({"logits": tensor}, file)
    return torch.load(io.BytesIO(file.getvalue()))["logits"]


READS = {
    "tolist": lambda z: z[0, 0, :5].tolist(),
    "item": lambda z: z[1, 2, 3].item(),
    "format": lambda z: f"{z[1, 2, 3]:.4f}",
    "numpy": lambda z: z.detach().numpy(),
    "forced_numpy": lambda z: z.numpy(force=True),
    "asarray": lambda z: np.asarray(z.detach()),
    "dlpack": lambda z: np.from_dlpack(z.detach()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "save": saved_and_loaded,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "snapshot": lambda z: z.detach().clone(),
    "new_tensor": lambda z: torch.stack([z, z], -1),
    "in_a_list": lambda z: torch.tensor([z[0, 0, 0].detach(), z[1, 1, 1].detach()]),
    "iteration": lambda z: [row.median() for row in z],
    "storage": lambda z: z.untyped_storage().nbytes() + (z[1].data_ptr() - z.data_ptr()),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", READS)
def test_they_read_as_an_ordinary_tensor(name, inference):
    _, logits, expected = both_logits()
    with materializes(int(name != "item")), torch.inference_mode(inference):
        found, wanted = READS[name](logits), READS[name](expected)
    assert type(found) is type(wanted)
    assert found == wanted if isinstance(found, str) else assert_close(found, wanted) is None
    assert_close(flat_loss(logits), flat_loss(expected))


def test_they_print_their_values():
    _, logits, expected = both_logits()
    assert repr(logits).partition("grad_fn")[:2] == repr(expected).partition("grad_fn")[:2]


def test_a_write_through_numpy_shows():
    _, logits, _ = both_logits()
    logits.detach().numpy()[...] = 0
    assert_close(flat_loss(logits).item(), np.log(CLASSES).item())


def test_what_cannot_work_says_what_to_do():
    _, logits, expected = both_logits()
    with pytest.raises(RuntimeError, match=r"data\.copy_"):
        logits.data = expected.detach()
    with pytest.raises(RuntimeError, match="assign a new tensor"):
        logits.detach().resize_(3)
    with pytest.raises(RuntimeError, match="assign a new tensor"), pytest.warns(UserWarning, match="resized"):
        torch.neg(ramp(3), out=logits.detach()[0, 0])
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(logits.detach())


def test_later_writes_to_what_they_were_made_from_do_not_reach_them():
    model, x = language_model().requires_grad_(False), hidden()
    bias, temperature, per_row = ramp(CLASSES), torch.tensor(2.0), ramp(*BATCH, 1)
    expected = (model.head(x) + bias) / temperature * per_row
    logits = (accel.convert(model.head, defer_logits=True)(x) + bias) / temperature * per_row
    for each in (x, bias, temperature, per_row, model.head.bias):
        each.data.zero_()
    assert type(logits) is DeferredLogits
    assert_close(logits, expected)


def test_nor_do_later_writes_to_an_index_or_to_the_gradient_of_a_loss():
    def gradient(logits, overwrite):
        chosen, scales = index(), ramp(*BATCH)
        losses = LOSSES["sequences"](logits), logits.gather(-1, chosen).squeeze(-1)
        overwrite(chosen)
        (grad,) = torch.autograd.grad(losses, logits, (scales, scales))
        overwrite(scales)
        return grad

    _, logits, expected = both_logits()
    found = gradient(logits, torch.zero_)
    assert type(found) is DeferredLogits
    assert_close(found, gradient(expected, lambda _: None))


def test_autocast_around_a_later_read_does_not_narrow_them():
    _, logits, expected = both_logits(torch.float32)
    with torch.autocast("cpu"), materializes(0):
        assert_close(logits.logsumexp(-1), expected.logsumexp(-1))


def test_a_transform_may_close_over_them():
    def slope(logits):
        return torch.func.grad(lambda scale: scale * logits.logsumexp(-1).sum())(ramp())

    _, logits, expected = both_logits()
    assert_close(slope(logits), slope(expected))


def test_hooks_and_retain_grad_see_torchs_gradient():
    def use(z, _):
        z.retain_grad()
        z.register_hook(lambda grad: grad * 2)
        target = labels().flatten()
        TF.cross_entropy(z.flatten(0, 1), target).backward()
        target.zero_()
        return z.grad.clone()

    assert_use_follows(use, whole=1)


@pytest.mark.parametrize("name", ["sequences", "label_smoothing", "z_loss", "selected", "squares"])
def test_double_backward_and_batched_gradients(name):
    def derivatives(model):
        params, loss = list(model.parameters()), LOSSES[name](model(x)).sum()
        batched = torch.autograd.grad(LOSSES[name](model(x)).sum(), params, ramp(3), is_grads_batched=True)
        grads = torch.autograd.grad(loss, params, create_graph=True)
        return batched, torch.autograd.grad(loss + sum(grad.square().sum() for grad in grads), params)

    model, x = language_model(), hidden()
    with kernels_run():
        assert_close(derivatives(deferring(model)), derivatives(model))


@pytest.mark.parametrize("read", [False, True])
def test_a_checkpointed_loss(read):
    def use(z, _):
        loss = checkpoint(lambda z: LOSSES["z_loss"](z.tanh()), z, use_reentrant=False)
        return loss + z.detach().median() if read else loss

    assert_use_follows(use, whole=int(read))


def test_a_checkpointed_loss_sees_a_write_that_followed_an_earlier_one():
    _, logits, _ = both_logits()
    checkpoint(flat_loss, logits, use_reentrant=False)
    logits.detach().fill_(0)
    assert_close(checkpoint(flat_loss, logits, use_reentrant=False).item(), np.log(CLASSES).item())


def test_a_loss_whose_saved_tensors_are_offloaded():
    def use(z, _):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x), lambda x: x
        ):
            return flat_loss(z)

    assert_use_follows(use)


def test_a_hook_that_reads_what_is_saved():
    def use(z, _):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().numpy(), torch.from_numpy):
            return flat_loss(z.tanh())

    assert_use_follows(use, whole=1)


def test_a_compiled_loss():
    torch.compiler.reset()
    model, x = language_model(), hidden()
    found, expected = torch.compile(flat_loss, backend="aot_eager")(deferring(model)(x)), flat_loss(model(x))
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["module", "label_smoothing", "z_loss", "preferences"])
def test_the_peak_is_a_small_part_of_the_logits(name):
    model, x = deferring(language_model()), hidden()
    assert (
        peak_bytes(lambda: LOSSES[name](model(x)).sum().backward()) < model.head.weight.nbytes + 0.6 * 8 * 21 * CLASSES
    )


def test_the_report_sees_the_saving_and_what_is_computed_whole():
    kept = language_model(lambda _, z: flat_loss(z))
    report = accel.memory_report(deferring(kept), (hidden(),))
    assert report.accel_bytes < 0.06 * report.torch_bytes
    report = accel.memory_report(deferring(language_model(lambda _, z: z.renorm(2, 0, 1))), (hidden(),))
    assert report.accel_bytes == pytest.approx(report.torch_bytes, rel=0.01)
