from collections.abc import Callable, Mapping

HOOK_KEY: int

class ModeWithShortcut:
    shortcut: Callable[..., object] | None

def enable(kind: type[ModeWithShortcut]) -> None: ...
def has_hooks_to_run(hooks: Mapping[int, object]) -> bool: ...
