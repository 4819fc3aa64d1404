import weakref
from collections.abc import Callable, Sequence
from typing import final

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._convert.ops.declaration import Declaration
from .._host.formulas import Formula
from .._host.frames import ThreadState
from .._runtime.watch import Describe, Remake
from .graph import Value
from .ledger import Ledger
from .policy import Policy
from .replay import Replayer

@final
class Recorder:
    ledger: Ledger
    def __init__(
        self,
        thread: ThreadState,
        orphans: list[weakref.ref[Value]],
        replayer: Replayer,
        declaration_of: Callable[[Callable[..., object]], Declaration],
    ) -> None: ...
    def is_idle(self) -> bool: ...
    def set_policy(self, policy: Policy) -> None: ...
    def close(self) -> None: ...
    def dispatch(
        self,
        mode: TorchFunctionMode,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...],
        kwargs: dict[str, object] | None,
    ) -> object: ...
    def apply(
        self, function: type, apply: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object: ...
    def watch(
        self, run: Callable[[], Tensor], written: Tensor | None = None, formula: Describe | None = None
    ) -> Tensor: ...
    def announce(self, result: Tensor, formula: Formula | None) -> None: ...
    def note_mask(self, sources: Sequence[Tensor | None], remake: Remake) -> None: ...
    def narrowed(self, tensor: Tensor) -> Tensor | None: ...
    def note_loss(self, logits: int) -> None: ...
    def note_copy(self, nbytes: int) -> None: ...
