"""Makes a recorded call again, under the settings that it first ran with.

Under a budget, a call needs no declaration for that. It runs with gradients on, under its random state and switches,
and gives all that it returns, writes to or saves. Any of those may be kept while the others come back.

- A write to part of a tensor, such as `x[:, ::2] = y`, is repeated on the rebuilt old tensor, or on a copy if that is
  still needed.
- A call whose operands are all small, such as LoRA's second factor or `torch.zeros`, is repeated from copies of those.
- The `__torch_function__` of a subclass runs once, and the calls that it makes are recorded. A weight with no memory of
  its own, or a sparse matrix, makes the call opaque.
- An opaque call, which is also a custom Function, a `torch.library` op or a compiled block, is applied again if
  `opaque.pyx` has seen no effects.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._host.tensors import tensors_in
from .graph import Op


def call_again(op: Op, args: list[object], kwargs: dict[str, object]) -> Tensor:
    if op.declaration.copies or op.in_place:
        args[0] = copy = op.result.empty().copy_(args[0])  # type: ignore[arg-type]
        if not op.in_place:
            return copy
    return laid_out_as_before(op, _call(op, args, kwargs))


def call_with_autograd(op: Op, args: list[object], kwargs: dict[str, object]) -> list[Tensor]:
    """The tensors that the call returns, and then those that it saves."""
    if op.function is not None:
        return _apply_again(op, args, kwargs)
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> int:
        saved.append(_detached(tensor))
        return len(saved) - 1

    # Without torch's context managers, which would take as long as a small call.
    had_gradients = torch.is_grad_enabled()
    _torch.push_saved_hooks(pack, saved.__getitem__)  # unknown code may run a backward of its own
    try:
        _torch.set_grad_enabled(op.had_gradients)
        result = _call(op, args, kwargs)
    finally:
        _torch.pop_saved_hooks()
        _torch.set_grad_enabled(had_gradients)
    results = [laid_out_as_before(op, result)] if op.has_lone_result else tensors_in(result)
    made = [_detached(each) for each in results] + saved
    saved.clear()
    return made


def _apply_again(op: Op, args: list[object], kwargs: dict[str, object]) -> list[Tensor]:
    """Under no hooks, as in forward: `torch.func` refuses them, and some Functions use it."""
    newest = _torch.newest_node()
    if _torch.top_saved_hooks(False) is not None:
        with _torch.outside_saved_hooks():
            return _apply_again(op, args, kwargs)
    with torch.set_grad_enabled(op.had_gradients):
        made = tensors_in(_call(op, args, kwargs))
    for node in function_nodes(made, newest):
        made += [saved.data for saved in _torch.saved_by_function(node)]
        vars(node).clear()  # a result on `ctx` is a cycle
    return [_detached(each) for each in made]


def function_nodes(results: list[Tensor], newest: int) -> list[Any]:
    """Those of Functions in Python that these results have got since `newest_node` gave that number."""
    nodes = {id(node): node for result in results if (node := result.grad_fn) is not None}
    kind = torch.autograd.function.FunctionCtx
    return [node for node in nodes.values() if isinstance(node, kind) and _torch.number_of(node) >= newest]


def _detached(tensor: Tensor) -> Tensor:
    """Tensors of other kinds are only counted."""
    return tensor.detach() if type(tensor) is Tensor else tensor


class _Writable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


def writable(tensor: Tensor) -> Tensor:
    """Has it need a gradient, and yet be no leaf, which autograd would not let a call write to."""
    with torch.enable_grad():
        return _torch.direct_apply(_Writable)(tensor.detach(), torch.empty(0, device="cpu", requires_grad=True))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Nothing that surrounds the backward pass may see a replay, or change it."""
    with _torch.outside_torch_function(), _torch.outside_transforms(), _torch.outside_autocast():
        yield


@contextlib.contextmanager
def holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    """For a replay that finds a tensor by itself, after that has been written to."""
    present = tensor.detach().clone()
    try:
        tensor.data.copy_(values)
        yield
    finally:
        tensor.data.copy_(present)


def _call(op: Op, args: list[object], kwargs: dict[str, object]) -> Any:
    if op.needs_no_setup() and (op.device_modes is None or (_has_the_same_modes(op) and not op.attributes)):
        return op.func(*args, **kwargs)
    with _settings_of(op):
        return op.func(*args, **kwargs)


def _set_attributes(live: dict[str, object], wanted: dict[str, object]) -> None:
    live.update(wanted)
    for name in live.keys() - wanted.keys():
        del live[name]


def _has_the_same_modes(op: Op) -> bool:
    return not (op.device_modes or _torch.count_function_modes()) and op.had_subclasses == _torch.subclasses_are_on()


def laid_out_as_before(op: Op, result: Tensor) -> Tensor:
    meta = op.result
    if meta.describes(result):
        return result
    if result.dtype != meta.dtype or result.shape != meta.shape:
        raise RuntimeError(
            f"accel ran {op.declaration.name} again for backward, and got {result.dtype} {tuple(result.shape)} where "
            f"forward got {meta.dtype} {meta.shape}: was a global setting of torch changed in between?"
        )
    if result.stride() == meta.strides and not result.storage_offset() and not result.is_complex():
        return result
    return meta.empty().copy_(result.detach())


@contextlib.contextmanager
def _settings_of(op: Op) -> Iterator[None]:
    """The thread count decides which elements take a CPU kernel's scalar path, which rounds in its own way."""
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if op.autocast is not None:
            stack.enter_context(torch.autocast(op.result.device.type, op.autocast, cache_enabled=False))
        if op.threads != threads:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(op.threads)
        if op.settings is not None and op.declaration.settings is not None:
            stack.enter_context(op.declaration.settings.applied(op.settings))
        if op.random_state is not None:
            stack.enter_context(op.random_state.restored())
        for live, then in op.attributes or ():
            stack.callback(_set_attributes, live, dict(live))
            _set_attributes(live, then)
        if op.device_modes is not None:
            stack.callback(_torch.set_function_modes, _torch.function_modes())
            _torch.set_function_modes(op.device_modes)
            stack.enter_context(_torch.inside_torch_function())
            if not op.had_subclasses:
                stack.enter_context(_torch.outside_subclasses())
        yield
