import weakref
from types import FrameType
from typing import final

@final
class ActiveCall:
    frame: FrameType
    def __init__(self, frame: FrameType) -> None: ...
    def is_running(self) -> bool: ...

class ThreadState:
    forward: weakref.ref[ActiveCall] | None
    replacing: bool
    disabled: bool
    def on_own_thread(self) -> bool: ...
    def in_forward(self) -> bool: ...
    def is_wanted(self) -> bool: ...
