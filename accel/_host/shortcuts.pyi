from collections.abc import Callable

HOOK_KEY: int

class ModeWithShortcut:
    shortcut: Callable[..., object] | None

def enable_for_mode(kind: type[ModeWithShortcut]) -> None: ...
def enable_for_hooks(kind: type) -> None: ...
