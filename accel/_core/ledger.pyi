import weakref
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, UntypedStorage

from .._host.tensors import TensorMeta
from .graph import Value

_OldValues: TypeAlias = Callable[[], UntypedStorage | None]

def expose(value: Value, storage: UntypedStorage, old: _OldValues, in_forward: bool = False) -> None: ...
def old_values_at(meta: TensorMeta, alias: Tensor, old: _OldValues | None) -> Tensor: ...

class Ledger:
    ours: int
    def __init__(self, orphans: list[weakref.ref[Value]]) -> None: ...
    def at(self, address: int) -> Value | None: ...
    def set_inputs(self, arguments: object) -> None: ...
    def expose(self, storage: UntypedStorage, old: _OldValues) -> None: ...
