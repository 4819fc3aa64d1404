import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._convert.ops.declaration import Declaration
from .._lanes.values import Rule
from .places import Place

class Operand:
    value: Value
    copy: Tensor | None
    place: Place
    nbytes: int
    whole: bool
    def __init__(self, value: Value, nbytes: int = 0, whole: bool = False) -> None: ...

class Op:
    inputs: list[Operand]
    work: float
    fusable: bool
    repeatable: bool
    smooth: bool
    declaration: Declaration
    func: Callable[..., Tensor]
    rule: Rule | None
    args: list[object]
    kwargs: dict[str, object]
    result: Place
    statistics: list[Tensor]
    autocast: torch.dtype | None
    in_place: bool
    threads: int
    def __init__(
        self,
        inputs: list[Operand],
        *,
        work: float = 0,
        fusable: bool = False,
        repeatable: bool = True,
        smooth: bool = False,
    ) -> None: ...

class Value:
    nbytes: int
    op: Op | None
    slots: int
    readers: int
    first_saved: int
    dropped: bool
    kept: bool
    exact: bool
    approximate: bool
    escaped: bool
    burst: float
    awaited: bool
    keeper: str | None
    refusal: str | None
    def __init__(self, nbytes: int, op: Op | None = None) -> None: ...
    def attach(self, slot: Slot, position: int) -> None: ...
    def demand_exact(self) -> None: ...
    def drop(self) -> None: ...
    def keep(self) -> None: ...
    def at_hand(self) -> Tensor | None: ...
    def cache(self, rebuilt: Tensor) -> None: ...

class Slot: ...

def adopt_orphans(orphans: list[weakref.ref[Value]]) -> None: ...
