from collections.abc import Callable

class ModeWithShortcut:
    shortcut: Callable[..., object] | None

def enable(kind: type[ModeWithShortcut]) -> None: ...
