from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

_Result = TypeVar("_Result")

def insist(undo: Callable[[], object]) -> None: ...
def call_then(undo: Callable[[], object], function: Callable[..., _Result], /, *args: object) -> _Result: ...

class Block(AbstractContextManager[None]):
    def __init__(
        self, begin: Callable[[], None], undo: Callable[[], None], end: Callable[[BaseException | None], None]
    ) -> None: ...
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...
