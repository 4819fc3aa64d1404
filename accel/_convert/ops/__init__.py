"""One declaration for each op that needs one, compiled into one table. It knows ops, never models."""

from collections.abc import Callable

from ..._core.calls import Effect
from ..._core.record import Recorder
from ..logits.heads import deferred_linear
from . import arithmetic, attention, dropout, heavy, losses, masked, norms, plumbing
from .declaration import Declaration
from .inference import infer, opaque
from .table import DeclarationTable

UNKNOWN: Declaration = Declaration("an unknown function", Effect.UNKNOWN)
OWN: Declaration = Declaration("one of accel's ops", Effect.READS, continuous=True)

_FAMILIES = plumbing, arithmetic, masked, dropout, norms, attention, heavy, losses
TABLE = DeclarationTable(each for family in _FAMILIES for each in family.DECLARATIONS)


def declaration_of(func: Callable[..., object]) -> Declaration:
    if func is Recorder:
        return OWN
    if isinstance(func, type):  # a custom Function
        return opaque(func.__name__)
    if func is deferred_linear:
        return losses.DEFERRED_LINEAR
    return TABLE.entries.get(func) or infer(func) or UNKNOWN
