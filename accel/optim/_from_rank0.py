"""Loading the other width with `set_optimizer_state_dict(..., broadcast_from_rank0=True)`.

That sends a rank only the keys that its optimizer has already. So rank 0 alone would get the saved moments, and the
others would go on from zeros.
"""

from typing import Any

import torch.distributed as dist

from . import _callers, _packing
from ._state import State


class Unsent:
    """What only rank 0 has, by a parameter's index. All ranks must make one, and ask it for the same indices."""

    def __init__(self, saved: dict[Any, State], own: dict[Any, State]) -> None:
        self.entries: dict[Any, State] = {}
        if not _callers.is_loading_from_rank0():
            return
        for index, entry in saved.items():
            unsent = {key: each for key, each in entry.items() if key not in own.get(index, entry)}
            if unsent and any(map(_packing.is_packed, entry)):
                self.entries[index] = unsent
        self.entries = {index: self.entries.get(index, {}) for index in _from_rank0(list(self.entries))}

    def of(self, index: Any) -> State:
        """One at a time, since each is a whole parameter's."""
        return _from_rank0(self.entries[index]) if index in self.entries else {}


def _from_rank0(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], src=0)
    return box[0]
