from typing import Self, final

from .trace import Trace

LOWEST_PRICE: float

class Forecast:
    held: float
    peak: float
    cost: float
    guessed: float
    of_weights: float
    top: int
    is_in_forward: bool
    is_heavy: bool
    is_aim_too_low: bool

@final
class Solver:
    def __new__(cls, trace: Trace) -> Self: ...
    def plan(self, offer: tuple[float, int, float, bool, float], marks: bool = False) -> Forecast: ...
    def follow(self, marks: bytes) -> Forecast: ...
    def keep_all(self) -> Forecast: ...
    def bytes_by_call(self, forecast: Forecast | None) -> list[int]: ...
    def as_it_stands(self) -> Forecast: ...
