from collections.abc import Callable
from typing import Never

class Transforms:
    def __init__(
        self,
        functorch: Callable[[], bool],
        jit_trace: Callable[[], object],
        dispatch_modes: Callable[[], int],
        is_tracing: Callable[[], bool],
        forward_ad: dict[str, object],
    ) -> None: ...
    def __call__(self, *args: Never, **kwargs: Never) -> bool: ...

class Admission:
    def __init__(self, usable: dict[int, bool], check: Callable[[int], bool], transforms: Transforms) -> None: ...
    def __call__(self, device: int | None) -> bool: ...
