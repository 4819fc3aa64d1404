import enum
import weakref
from collections.abc import Callable

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._convert.mode import Services
from .._convert.plan import Planner
from .._convert.replay import Replayer
from .._runtime.watch import Describe
from .frames import Demand
from .graph import Value
from .ledger import Ledger

FEWEST_ELEMENTS: int

class Effect(enum.IntEnum):
    QUERY = ...
    VIEW = ...
    READS = ...
    WRITES = ...
    BACKWARD = ...
    UNKNOWN = ...

def why_aside() -> str | None: ...
def tensors_in(value: object) -> list[Tensor]: ...

class Recorder:
    ledger: Ledger
    def __init__(
        self,
        demand: Demand,
        ledger: Ledger,
        orphans: list[weakref.ref[Value]],
        planner: Planner,
        replayer: Replayer,
        services: Services,
    ) -> None: ...
    def close(self) -> None: ...
    def dispatch(
        self,
        mode: TorchFunctionMode,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...],
        kwargs: dict[str, object] | None,
    ) -> object: ...
    def watch(
        self, run: Callable[[], Tensor], written: Tensor | None = None, formula: Describe | None = None
    ) -> Tensor: ...
