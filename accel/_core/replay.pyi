from collections.abc import Callable, Sequence
from typing import Any, final

from torch import Tensor

from .._host.tensors import TensorMeta
from .._lanes.values import Rule
from .._runtime import broadcast
from .fusion import Fuser
from .graph import Op

class Expression:
    rule: Rule
    terms: Sequence[Expression | broadcast.Input]
    def __init__(self, rule: Rule, terms: Sequence[Expression | broadcast.Input], meta: TensorMeta) -> None: ...

@final
class Replayer:
    has_met_a_graph: bool
    def __init__(self, fuser: Fuser, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None: ...

def call_again(op: Op, args: list[object], kwargs: dict[str, object]) -> Tensor: ...
