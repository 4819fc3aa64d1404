from collections.abc import Sequence

from .._lanes.values import Rule
from .._rules.masked import Masked
from .._runtime import broadcast

class Formula:
    def __init__(
        self,
        rule: Rule,
        operands: Sequence[broadcast.Input],
        *,
        exact: bool = False,
        smooth: bool = True,
        private: bool = False,
        masked: Masked | None = None,
    ) -> None: ...
