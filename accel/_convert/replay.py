"""Rebuilds a dropped Value: by accel's rules where rounding may differ, and else by the call that made it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _torch
from .._host.graph import Op, Operand, Value
from .._runtime.watch import Private
from .fusion import Fuser, Step
from .plan import can_fuse


class Replayer:
    def __init__(self) -> None:
        self._fuser = Fuser()

    def rebuild(self, value: Value) -> Tensor:
        """Nothing that surrounds the backward pass may see the replay, or change it."""
        with _torch.outside_torch_function(), _torch.outside_transforms(), _torch.outside_autocast():
            return self._computed(self._replay(value))

    def _computed(self, result: Step | Tensor) -> Tensor:
        return self._fuser.run(result) if isinstance(result, Step) else result

    def _replay(self, value: Value) -> Step | Tensor:
        op = value.op
        assert op is not None
        fuses = op.fusable and not value.exact  # invariant 1
        args = [self._thaw(argument, fuses) for argument in op.args]
        if op.rule is not None:
            return Step(op.rule, args, op.result)  # type: ignore[arg-type]
        kwargs = {name: self._thaw(argument, fuses) for name, argument in op.kwargs.items()}
        formula = op.declaration.formula
        if fuses and formula is not None and (step := formula(op, *args, **kwargs)) is not None:
            return step
        return _call_again(op, list(map(self._settled, args)), {name: self._settled(kwargs[name]) for name in kwargs})

    def _thaw(self, argument: object, fuses: bool) -> object:
        """What the call was given. With `fuses`, a tensor may come as a Step."""
        if type(argument) is Operand:
            if argument.copy is not None:
                return argument.place.within(argument.copy)
            if fuses and can_fuse(argument):
                return self._replay(argument.value)
            return argument.place.within(self._contents(argument.value))
        if type(argument) is list:
            return [self._thaw(each, False) for each in argument]
        return argument.tensor if type(argument) is Private else argument

    def _settled(self, argument: object) -> object:
        return self._fuser.run(argument) if isinstance(argument, Step) else argument

    def _contents(self, value: Value) -> Tensor:
        tensor = value.at_hand()
        if tensor is None:
            value.cache(tensor := self._computed(self._replay(value)))
        return tensor


def _call_again(op: Op, args: list[object], kwargs: dict[str, object]) -> Tensor:
    place = op.result
    if op.declaration.copies or op.in_place:
        args[0] = copy = place.empty().copy_(args[0])  # type: ignore[arg-type]
        if not op.in_place:
            return copy
    if op.autocast is None and op.threads == torch.get_num_threads():
        result = op.func(*args, **kwargs)
    else:
        with _settings_of(op):
            result = op.func(*args, **kwargs)
    if result.dtype != place.dtype or result.shape != place.shape:
        raise RuntimeError(
            f"accel ran {op.declaration.name} again for backward, and got {result.dtype} {tuple(result.shape)} where "
            f"forward got {place.dtype} {place.shape}: was a global setting of torch changed in between?"
        )
    return result if result.stride() == place.strides and not result.storage_offset() else place.empty().copy_(result)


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
        yield
