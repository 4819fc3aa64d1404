"""Tells a step of generation before it runs, so that accel need not see its calls.

Without gradients, accel watches a forward pass only to defer a head, which pays from some number of rows on. Once it
has seen how far a call stays below that, it leaves alone the calls of that kind whose arguments have not grown as much.
"""

from typing import NamedTuple

from torch import Tensor

from ... import _torch

_MOST_GROWTH = 256  # for a call that met no wide layer


class Sizes(NamedTuple):
    kind: tuple[object, ...]  # what else may decide on the rows, as `logits_to_keep=1` or `targets=None` does
    elements: list[int]  # of each tensor; and each integer, which may count rows too
    has_tensors: bool  # else nothing shows its rows


class SmallCalls:
    def __init__(self) -> None:
        self._limits: dict[tuple[object, ...], list[float]] = {}

    @staticmethod
    def sizes_of(arguments: object) -> Sizes:
        kind: list[object] = []
        elements, waiting = [], [arguments]
        with _torch.outside_torch_function():
            for each in waiting:
                if isinstance(each, Tensor):
                    elements.append(each.numel())
                elif type(each) is int:
                    elements.append(abs(each))
                elif isinstance(each, (tuple, list)):
                    waiting += each
                elif isinstance(each, dict):
                    kind += each.keys()
                    waiting += each.values()
                kind.append(bool(each) if isinstance(each, int) else type(each))
        return Sizes(tuple(kind), elements, any(isinstance(each, Tensor) for each in waiting))

    def note(self, sizes: Sizes, room: float) -> None:
        """A call of these sizes could have had `room` times its rows."""
        if room > 1 and sizes.has_tensors:
            self._limits[sizes.kind] = [max(count, 1) * min(room, _MOST_GROWTH) for count in sizes.elements]

    def is_small(self, arguments: object) -> bool:
        kind, elements, _ = self.sizes_of(arguments)
        limits = self._limits.get(kind)
        return limits is not None and all(count < limit for count, limit in zip(elements, limits, strict=True))
