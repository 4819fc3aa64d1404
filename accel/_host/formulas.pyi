from collections.abc import Sequence

from torch import Tensor

from .._lanes.values import Rule
from .._rules.masked import Masked
from .._runtime import broadcast

class Private:
    def __init__(self, tensor: Tensor) -> None: ...

class Formula:
    def __init__(
        self,
        rule: Rule,
        operands: Sequence[broadcast.Input | Private],
        *,
        exact: bool = False,
        smooth: bool = True,
        masked: Masked | None = None,
    ) -> None: ...
