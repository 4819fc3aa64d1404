from collections.abc import Callable

from torch import Tensor

from .graph import Slot

def unpack(slot: Slot) -> Tensor: ...
def marks_behind(slot: Slot, marks_of: Callable[[Tensor | None], int], known: dict[object, int]) -> int: ...
