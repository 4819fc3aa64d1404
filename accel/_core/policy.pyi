from typing import Protocol, final, type_check_only

from .accounts import Accounts
from .graph import Slot, Value
from .ledger import Ledger
from .solver import Trace

@type_check_only
class Planner(Protocol):
    """What `FollowPlan` calls in Python, a few times in each step."""

    def plan_repeat(self) -> bool:
        """The step begins as the last one did. Returns whether that one's trace now has a plan to follow."""

    def make_room(self, policy: FollowPlan, used: float, headroom: float) -> float:
        """Between two calls of any other step. Returns the bytes up to which it need not be called again."""

    def plan_backward(self, policy: FollowPlan) -> None:
        """At the end of such a step's forward."""

    def note_other_hooks(self) -> None:
        """Someone else's saved-tensor hooks have taken a call."""

class Policy: ...
class Schedule: ...

class DropCheap(Policy):
    def __init__(self, ledger: Ledger, schedule: Schedule | None = None) -> None: ...
    def note_save(self, slot: Slot, value: Value, need: int, position: int) -> None: ...

@final
class FollowPlan(DropCheap):
    accounts: Accounts
    has_acted: bool
    def __init__(
        self, ledger: Ledger, planner: Planner, last: Trace | None, looks_ahead: bool, follows_small: bool
    ) -> None: ...
    def updated_trace(self) -> Trace: ...
    def mark_in_use(self) -> int: ...
    def release_unread(self) -> None: ...
    def carry_out(self) -> None: ...
