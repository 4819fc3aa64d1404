"""The conversion, for code that is not inside a module."""

from contextlib import AbstractContextManager

from . import scope


def _switch(mode: bool) -> bool:
    own = scope.current.scope
    before, own.thread.replacing = own.thread.replacing, mode
    own.update()
    return before


class _Restore(AbstractContextManager[None]):
    def __init__(self, before: bool) -> None:
        self._before = before

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        _switch(self._before)


def set_replace_torch(mode: bool = True) -> AbstractContextManager[None]:
    """Makes torch's own functions and methods save memory on this thread, as they do inside a converted model.

    It takes effect at once. As a `with` block, it restores the earlier state at the end. It cannot reach calls that
    torch makes in C++, as in `nn.LSTM`.

    >>> with accel.nn.functional.set_replace_torch():
    ...     y = torch.randn(100, 100, requires_grad=True).relu()
    """
    if not isinstance(mode, int):
        raise TypeError(f"mode must be True or False, not {mode!r}")
    return _Restore(_switch(bool(mode)))
