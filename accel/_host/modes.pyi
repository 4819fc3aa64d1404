from collections.abc import Callable

class Shortcut:
    shortcut: Callable[..., object] | None

def install(kind: type[Shortcut]) -> None: ...
