"""Measures what one forward pass leaves for backward, by watching which storages outlive it."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._convert import scope
from .._convert.history import History
from .._convert.logits.tensor import DeferredLogits
from .._host.conversion import Value, tensors_in, why_aside
from .._runtime import devices
from .rehearsal import unchanged


class Held(NamedTuple):
    module: str  # the one that made it
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    reason: str


class _Allocations(_torch.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.modules = [""]
        self.made: weakref.WeakKeyDictionary[Any, Held] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DeferredLogits in types:
            return NotImplemented  # so that what they allocate comes by here
        with _torch.outside_torch_function():
            result = func(*args, **(kwargs or {}))
            given = [storage for _, storage in _storages((args, kwargs))]
            for tensor, storage in _storages(result):
                if storage not in self.made and not any(storage is other for other in given):
                    op = func.overloadpacket.__name__
                    self.made[storage] = Held(self.modules[-1], tuple(tensor.shape), tensor.dtype, storage.nbytes(), op)
        return result


def _storages(value: Any) -> Iterator[tuple[Tensor, Any]]:
    return ((tensor, tensor.untyped_storage()) for tensor in tensors_in(value) if tensor.layout == torch.strided)


def _nodes_of(output: Any) -> list[Any]:
    """Holding these keeps the graph alive, and not the output."""
    leaves = _torch.pytree.tree_leaves(output)
    fields = [vars(leaf) for leaf in leaves if dataclasses.is_dataclass(leaf) and hasattr(leaf, "__dict__")]
    found = [tensor.grad_fn for tensor in tensors_in([leaves, fields])]
    return found if any(found) else [output]


def _reason(held: Held, device: torch.device, value: Value | None) -> str:
    if held.dtype == torch.int32 and held.reason in ("empty", "new_empty"):
        return "packed bits"
    if value is None or not (value.kept or value.escaped):
        small = not devices.is_large(torch.Size(held.shape).numel(), held.dtype.itemsize, device)
        return f"made by {held.reason}; " + (
            "too small to be worth rebuilding" if small else "kept out of accel's sight"
        )
    keeper = "" if value.keeper is None else f", needed by {value.keeper}"
    return f"made by {held.reason}{keeper}; {value.refusal or 'accel does not repeat that op'}"


def held_after_forward(model: nn.Module, args: Any, kwargs: Any, slim: bool) -> tuple[list[Held], dict[str, str]]:
    """What stays, and for each module where accel stepped aside, why."""
    allocations, own = _Allocations(), scope.current.scope
    asides: dict[str, str] = {}

    def enter(name: str) -> None:
        allocations.modules.append(name)
        if (reason := why_aside()) and not any(map(asides.__contains__, allocations.modules)):
            asides[name] = reason

    def leave(*_: Any) -> None:
        allocations.modules.pop()

    with contextlib.ExitStack() as stack:
        stack.enter_context(unchanged(model))
        stack.enter_context(torch.enable_grad())
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name)))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        # The model may overwrite its inputs, and the other pass needs them too.
        args, kwargs = _torch.pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
        stack.callback(own.update)
        stack.callback(setattr, own.demand, "forced", own.demand.forced)
        torch.clear_autocast_cache()  # or the second pass would not pay for the casts that the first has made
        stack.callback(own.demand.set_inputs, ())
        own.demand.set_inputs(args)
        own.demand.forced = slim
        own.begin(History(model))  # as a first step
        with allocations:
            graph = _nodes_of(model(*args, **kwargs))
        find = (lambda _: None) if own.mode is None else own.mode.recorder.ledger.at
        reasons = weakref.WeakKeyDictionary(
            {each: _reason(held, each.device, find(_torch.address_of(each))) for each, held in allocations.made.items()}
        )
        own.demand.forced = False
        own.update()  # its records may hold tensors that no node does
        held = [held._replace(reason=reasons[storage]) for storage, held in allocations.made.items()]
        del graph
    return held, asides
