"""Decides which saved tensors are dropped, to be rebuilt in backward. It reads numbers and links, never a tensor.

The invariants of the conversion. The code that keeps one cites its number.

1. A Value comes back bit for bit, unless everything that gets it is smooth in it. The demand passes from a Slot, and
   from an op that is not smooth, to all that is rebuilt for it. It is met by making the very same calls again.
2. Only a Value that a node saved is held, so accel never holds more than torch. It is rebuilt once, and stays until
   its last node has had it. Any other Value lives for one rebuild.
3. A replay reads only tensors that a node keeps, and private copies of small ones. It never reads a weight.
4. Before a kept Value is written to, or escapes, or once its last node is discarded, the Values that would be rebuilt
   from it are held instead.
5. A rebuild costs at most a fixed multiple of the bytes that it saves, in bytes moved and in bytes alive at once.
"""

import collections
from typing import NamedTuple

from .._host.graph import Operand, Value

# These three are multiples of the rebuilt Value's size.
MOST_MOVED = 10  # by its own rebuild: the tanh form of GELU, written out, takes 9
MOST_MOVED_IN_A_BURST = 24  # with its dropped ancestors': eight residual blocks, where ResNet-50 has up to six
MOST_ALIVE = 2  # itself and its temporaries: the gradient that its node makes next takes as much
# A temporary that has no rule is computed again for each reader.
MOST_READERS = 4
_MOST_WAITING = 8

NOT_KEPT = "an input of it is not kept"
NOT_EXACT = "it must be exact there"
TOO_SLOW = "rebuilding it would take too long"
TOO_LARGE = "rebuilding it would take too much memory at once"


class Refusal(Exception):
    def __init__(self, reason: str, missing: Value | None = None) -> None:
        self.reason = reason
        self.missing = missing  # keeping this might change the verdict


class _Bytes(NamedTuple):
    alive: int  # of the temporaries that an op is yet to read
    peak: int


class Rebuild:
    """What it takes to rebuild `target`. Raises a Refusal if that cannot be done, or does not pay (invariant 5)."""

    def __init__(self, target: Value, exact: bool) -> None:
        self.target = target
        self.dropped: list[Value] = []  # the target and its temporaries, each after its inputs
        self.exact: list[Value] = []
        self.moved = self.burst = 0.0
        self._outliving: set[Value] = set()
        if self._make(target, exact) > MOST_ALIVE * target.nbytes:
            raise Refusal(TOO_LARGE)

    def _make(self, value: Value, exact: bool) -> int:
        """Plans `value` into a tensor of its own, and returns the peak of that."""
        self._move(value.nbytes)
        temporaries = self._gather(value, exact, _Bytes(0, 0))
        return max(temporaries.peak, temporaries.alive + value.nbytes)

    def _gather(self, value: Value, exact: bool, temporaries: _Bytes) -> _Bytes:
        """Plans the inputs of the op behind `value`."""
        op = value.op
        if op is None:
            raise Refusal(NOT_KEPT, value)
        if exact and not op.repeatable:
            raise Refusal(NOT_EXACT)
        if value is not self.target and value.readers >= MOST_READERS and not op.fusable:
            raise Refusal(TOO_SLOW)
        self._move(op.work * value.nbytes)
        for operand in op.inputs:
            source = operand.value
            source_exact = exact or source.exact or not op.smooth
            if source_exact and not source.exact:  # invariant 1
                self.exact.append(source)
            if source.slots:
                self._read_saved(operand, exact or not op.smooth)
            elif op.fusable and not source_exact and can_fuse(operand):
                temporaries = self._gather(source, False, temporaries)
            else:
                self._move(operand.nbytes)
                peak = temporaries.alive + self._make(source, source_exact)
                temporaries = _Bytes(temporaries.alive + source.nbytes, max(temporaries.peak, peak))
        self.dropped.append(value)
        return temporaries

    def _read_saved(self, operand: Operand, exact: bool) -> None:
        source = operand.value
        if exact and source.approximate:
            raise Refusal(NOT_EXACT)
        if source.dropped:
            self.burst += source.burst
            if exact and not source.exact:
                self.exact += Rebuild(source, exact=True).exact
        if source.first_saved > self.target.first_saved:  # its node runs first, so we would hold it for longer
            self._outliving.add(source)
            if sum(each.nbytes for each in self._outliving) > self.target.nbytes:
                raise Refusal(TOO_LARGE)
        self._move(operand.nbytes)

    def _move(self, nbytes: float) -> None:
        self.moved += nbytes
        self.burst += nbytes
        if self.moved > MOST_MOVED * self.target.nbytes or self.burst > MOST_MOVED_IN_A_BURST * self.target.nbytes:
            raise Refusal(TOO_SLOW)


def can_fuse(operand: Operand) -> bool:
    """Whether the op behind an operand can run inside its reader's kernel, with no tensor between them."""
    value = operand.value
    return operand.whole and not (value.slots or value.exact) and value.op is not None and value.op.fusable


class Planner:
    """The policy without a budget: drop whatever is cheap to rebuild, as soon as that is known."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Value, Value]] = collections.deque()  # (kept, the input that it misses)

    def saved(self, value: Value) -> None:
        """Call when a Value gets its first Slot, or a Slot that needs it exact."""
        if value.op is not None:
            self._decide(value)
        if value.awaited:  # as in `x * sigmoid(x)`, where the gate is saved before `x` is
            value.awaited = False
            for pair in [pair for pair in self._waiting if pair[1] is value]:
                self._waiting.remove(pair)
                self._reconsider(pair[0])

    def finish(self) -> None:
        while self._waiting:
            _give_up(self._waiting.pop()[0])

    def _reconsider(self, value: Value) -> None:
        if value.kept and value.op is not None and not value.readers:  # their costs were counted with it kept
            self._decide(value)
        else:
            _give_up(value)

    def _decide(self, value: Value) -> None:
        try:
            rebuild = Rebuild(value, value.exact)
        except Refusal as refusal:
            value.refusal = refusal.reason
            if refusal.missing is None or value.dropped:
                value.keep()
            else:
                self._wait(value, refusal.missing)
            return
        for each in rebuild.exact:
            each.demand_exact()
        for each in rebuild.dropped:
            each.drop()
        value.burst, value.refusal = rebuild.burst, None

    def _wait(self, value: Value, missing: Value) -> None:
        missing.awaited = True
        self._waiting.append((value, missing))
        if len(self._waiting) > _MOST_WAITING:
            _give_up(self._waiting.popleft()[0])


def _give_up(value: Value) -> None:
    """Frees the record of how a kept Value was made."""
    if value.kept:
        value.keep()
