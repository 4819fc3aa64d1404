import enum
from collections.abc import Callable
from typing import final

def why_bypassed() -> str | None: ...

class Effect(enum.IntEnum):
    QUERY = 0
    VIEW = 1
    READS = 2
    WRITES = 3
    BACKWARD = 4
    UNKNOWN = 5

@final
class ForKnownKeywords:
    def __init__(self, function: Callable[..., object], known: frozenset[str], otherwise: object) -> None: ...
    def __call__(self, *args: object, **kwargs: object) -> object: ...
