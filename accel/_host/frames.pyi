import weakref
from types import FrameType

class Call:
    frame: FrameType
    def __init__(self, frame: FrameType) -> None: ...

class Demand:
    forward: weakref.ref[Call] | None
    replacing: bool
    forced: bool | None
    def on_own_thread(self) -> bool: ...
    def in_forward(self) -> bool: ...
    def is_wanted(self) -> bool: ...
