import enum
import weakref
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._convert.fusion import Fuser
from .._convert.mode import Services
from .._convert.ops.declaration import Declaration, Term
from .._lanes.values import Rule
from .._rules.masked import Masked
from .._runtime import broadcast

FEWEST_ELEMENTS: int

class Slot: ...

def marks_behind(slot: Slot, marks_of: Callable[[Tensor | None], int], known: dict[object, int]) -> int: ...
def set_fewest_bytes(on_gpu: bool, nbytes: int) -> None: ...
def is_weight(tensor: Tensor) -> bool: ...
def tensors_in(value: object) -> list[Tensor]: ...
def why_aside() -> str | None: ...

class Place:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    def empty(self) -> Tensor: ...

class Forward:
    frame: FrameType
    def __init__(self, frame: FrameType) -> None: ...
    def is_running(self) -> bool: ...

class Demand:
    forward: weakref.ref[Forward] | None
    replacing: bool
    barred: bool
    def set_inputs(self, arguments: object) -> None: ...
    def on_own_thread(self) -> bool: ...
    def in_forward(self) -> bool: ...
    def is_wanted(self) -> bool: ...

class Effect(enum.IntEnum):
    QUERY = ...
    VIEW = ...
    READS = ...
    WRITES = ...
    BACKWARD = ...
    UNKNOWN = ...

class Fidelity(enum.IntEnum):
    ROUNDED = ...
    SAME_CALLS = ...
    SAME_BITS = ...

class ForKnownKeywords:
    def __init__(self, function: Callable[..., object], known: frozenset[str], otherwise: object) -> None: ...
    def __call__(self, *args: object, **kwargs: object) -> object: ...

class Private:
    def __init__(self, tensor: Tensor) -> None: ...

class Formula:
    def __init__(
        self,
        rule: Rule,
        operands: Sequence[broadcast.Operand | Private],
        *,
        exact: bool = False,
        smooth: bool = True,
        masked: Masked | None = None,
    ) -> None: ...

class Op:
    declaration: Declaration
    func: Callable[..., Tensor]
    result: Place
    statistics: list[Tensor]
    autocast: torch.dtype | None
    in_place: bool
    threads: int
    settings: list[object] | None
    random_state: Tensor | None

class Value:
    kept: bool
    escaped: bool
    keeper: str | None
    refusal: str | None

class Ledger:
    def at(self, address: int) -> Value | None: ...

class Step:
    rule: Rule
    terms: Sequence[Term]
    def __init__(self, rule: Rule, terms: Sequence[Term], place: Place) -> None: ...

class Replayer:
    def __init__(
        self,
        fuser: Fuser,
        call_again: Callable[[Op, list[object], dict[str, object]], Tensor],
        call_with_autograd: Callable[[Op, list[object], dict[str, object]], list[Tensor]],
        fingerprints: ModuleType,
    ) -> None: ...

class Allowance:
    share: float | None
    size: int | None
    floor: int
    overruled: bool
    def __init__(self, share: float | None, size: int | None) -> None: ...

class Recorder:
    ledger: Ledger
    def __init__(
        self, demand: Demand, orphans: list[weakref.ref[Value]], replayer: Replayer, services: Services
    ) -> None: ...
    def begin_budget(self, allowance: Allowance) -> None: ...
    def is_idle(self) -> bool: ...
    def end_budget(self) -> None: ...
    def close(self) -> None: ...
    def dispatch(
        self,
        mode: TorchFunctionMode,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...],
        kwargs: dict[str, object] | None,
    ) -> object: ...
    def watch(
        self,
        run: Callable[[], Tensor],
        written: Tensor | None = None,
        formula: Formula | Callable[[], Formula] | None = None,
    ) -> Tensor: ...
    def announce(self, result: Tensor, formula: Formula | None) -> None: ...
    def note_mask(self, sources: Sequence[Tensor | None], remake: Callable[..., Sequence[Tensor]]) -> None: ...
    def narrowed(self, tensor: Tensor) -> Tensor | None: ...
    def note_loss(self, logits: int) -> None: ...
    def note_copy(self, nbytes: int) -> None: ...
