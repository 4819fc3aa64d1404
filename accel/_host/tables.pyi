from collections.abc import Sequence
from typing import Any

from torch import Tensor

class Table:
    rows: Tensor
    count: int
    chunks: int
    elements: int
    members: list[int]
    def __init__(self, capacity: int, columns: int) -> None: ...

def partition(
    columns: list[list[Tensor]],
    kinds: bytes,
    chunk: int,
    *,
    counters: list[Tensor] | None = None,
    memory: bytearray | None = None,
) -> tuple[list[Table], list[int]]: ...
def addresses(tensors: Sequence[Tensor]) -> Tensor | None: ...
def with_gradients(
    params: list[Tensor], state: Any, keys: tuple[str, ...], sizes: range | None = None, unwanted: tuple[str, ...] = ()
) -> list[list[Tensor]] | None: ...
