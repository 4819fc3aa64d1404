"""A step's pre-hooks run before its closure, so in `step_in_backward` before there is any gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch

_GRAD: Any = Tensor.grad
_ACCESSES = _GRAD.__get__, _GRAD.__set__


class GradientsOnDemand(TorchFunctionMode):
    """From `start` to `stop`, the first access to a parameter's `.grad` calls `backward` first."""

    def __init__(self, params: Sequence[Tensor], backward: Callable[[], object]) -> None:
        super().__init__()
        self._params, self._backward = params, backward
        self.has_run = False

    def start(self) -> None:
        _torch.set_function_modes([*_torch.function_modes(), self])

    def stop(self) -> None:
        """It is safe to repeat."""
        if self in (modes := _torch.function_modes()):
            _torch.set_function_modes([mode for mode in modes if mode is not self])

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:  # fmt: skip
        if not self.has_run and func in _ACCESSES and any(param is args[0] for param in self._params):
            self.has_run = True
            self._backward()
        return func(*args, **(kwargs or {}))
