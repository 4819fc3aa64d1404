import weakref

from torch import UntypedStorage

from .graph import Value

class Ledger:
    def __init__(self, orphans: list[weakref.ref[Value]]) -> None: ...
    def find(self, storage: UntypedStorage) -> Value | None: ...
