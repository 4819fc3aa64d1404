from typing import Protocol, final, type_check_only

from .accounts import Accounts
from .ledger import Ledger
from .policy import DropCheap, Policy
from .trace import Trace

@type_check_only
class Planner(Protocol):
    """What `FollowPlan` calls in Python, a few times in each step."""

    def plan_ahead(self, policy: FollowPlan) -> None:
        """Marks a plan in the policy's `plan`, whose sizes are new, and sets its `tolerance`."""

    def other_path(self, position: int, signature: int) -> Trace | None:
        """The call at this position is not the one that was expected. Returns a past step that had it."""

    def note_call(self, name: str) -> None:
        """After each call that no past step had."""

    def make_room(self, policy: FollowPlan, used: float, headroom: float) -> float:
        """Before such a call. Returns the bytes up to which it need not be called again."""

    def weigh_small(self, policy: FollowPlan, used: float) -> None:
        """The tensors that are too small to be followed have grown."""

    def plan_backward(self, policy: FollowPlan) -> None:
        """At the end of any forward pass."""

    def next_pass(self, ledger: Ledger) -> Policy:
        """For the calls after a backward pass inside this one."""

    def note_other_hooks(self) -> None:
        """Someone else's saved-tensor hooks have taken a call."""

@final
class FollowPlan(DropCheap):
    accounts: Accounts
    plan: Trace | None
    has_acted: bool
    is_surprised: bool
    tolerance: float
    error: float
    def __init__(
        self,
        ledger: Ledger,
        planner: Planner,
        expected: Trace | None,
        expansions: dict[int, float],
        follows_small: bool,
    ) -> None: ...
    def updated_trace(self) -> Trace: ...
    def guard_until(self, position: int) -> None: ...
    def follow_small(self) -> None: ...
    def put_off_restores(self) -> None: ...
    def bind_plan(self) -> None: ...
    def can_restore(self) -> bool: ...
    def mark_in_use(self) -> int: ...
    def release_unread(self) -> None: ...
    def carry_out(self, plan: Trace) -> None: ...
