import enum
from collections.abc import Callable

import torch
from torch import Tensor

from .._convert.ops.declaration import Declaration
from .._host.tensors import TensorMeta
from .._runtime.random_state import RandomState
from .arguments import Attributes

class Fidelity(enum.IntEnum):
    ROUNDED = 0
    SAME_CALLS = 1
    LIKELY_SAME_BITS = 2
    SAME_BITS = 3

class Sign(enum.IntEnum):
    UNSIGNED = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2

class State(enum.IntEnum):
    UNUSED = 0
    KEPT = 1
    DROPPED = 2
    REBUILT = 3
    ESCAPED = 4

class Value:
    state: State
    slots: int
    readers: int
    need: int
    nbytes: int
    saved_by: str | None
    refusal: str | None
    def __init__(self, nbytes: int, op: Op | None = None) -> None: ...

class Slot: ...
class External: ...

class Operand:
    def __init__(self, value: Value, nbytes: int, *, whole: bool) -> None: ...

class Op:
    declaration: Declaration
    func: Callable[..., Tensor]
    result: TensorMeta
    statistics: list[Tensor]
    autocast: torch.dtype | None
    in_place: bool
    threads: int
    settings: list[object] | None
    random_state: RandomState | None
    function: type | None
    device_modes: list[object] | None
    attributes: list[Attributes] | None
    had_gradients: bool
    had_subclasses: bool
    has_lone_result: bool
    def __init__(self, inputs: list[Operand], *, fusable: bool = False, gives: int = ..., needs: int = ...) -> None: ...
    def needs_no_setup(self) -> bool: ...
