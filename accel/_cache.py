"""Compiled kernels on disk.

An entry is named by a hash of everything that went into it, starts with a checksum, and appears by an atomic rename.
So processes can share the folder without locks, and a damaged or unwritable cache only costs a compilation.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ._lanes.kernel import KernelSpec

Result = TypeVar("Result")

_PATIENCE = 2.0  # seconds of compiling after which the user is told why

lock = threading.RLock()  # held while compiling or loading
_working = threading.Lock()  # held by the thread of `uninterrupted`, which Ctrl-C may leave running
_seconds_compiling = 0.0
_held_across_fork: list[Callable[[], None]] = []


def folder() -> Path:
    if chosen := os.environ.get("ACCEL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "accel")


def fetch(spec: KernelSpec, target: str, compile_spec: Callable[[], tuple[str, bytes]]) -> tuple[str, bytes]:
    """The symbol and machine code of `spec` for `target`, from the cache if they are there and whole."""
    name = _digest(f"{_environment()} {target} {_describe(spec)}".encode()).hex()
    path = folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _digest(name.encode() + entry[32:]):
            stored_symbol, _, code = entry[32:].partition(b"\0")
            return stored_symbol.decode(), code
    start = time.perf_counter()
    symbol, code = uninterrupted(compile_spec)
    _explain_wait(time.perf_counter() - start)
    content = symbol.encode() + b"\0" + code
    with contextlib.suppress(OSError):
        _write(path, _digest(name.encode() + content) + content)
    return symbol, code


def uninterrupted(function: Callable[[], Result]) -> Result:
    """Calls it on a thread that Ctrl-C does not reach. Numba survives none in its import, nor in a compilation."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def work() -> None:
        with _working:
            try:
                results.append(function())
            except BaseException as error:
                _forget_half_imported("numba")
                errors.append(error)

    thread = threading.Thread(target=work, name="accel compiling")
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def _forget_half_imported(package: str) -> None:
    """Python forgets a package whose import fails, but not its modules, and the next import then trips over those."""
    if package not in sys.modules:
        for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
            del sys.modules[name]


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@functools.cache
def _environment() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))  # a rule may call a helper anywhere in the package
    flags = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    versions = [sys.version, *map(importlib.metadata.version, ("numba", "llvmlite"))]
    return f"{_digest(b''.join(path.read_bytes() for path in sources)).hex()} {flags} {versions}"


def _describe(value: object) -> str:
    """Text that is the same in every process for the same kernel, and differs for any other."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = (type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value)))
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, types.FunctionType):
        captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return f"{value.__module__}.{value.__qualname__}{_describe((value.__code__, value.__defaults__, captured))}"
    if isinstance(value, types.CodeType):
        return _describe((value.co_code.hex(), value.co_consts, value.co_names))
    return repr(value)


def _explain_wait(seconds: float) -> None:
    global _seconds_compiling
    if _seconds_compiling < _PATIENCE <= _seconds_compiling + seconds:
        print(f"accel: compiling kernels on first use; later runs load them from {folder()}", file=sys.stderr)
    _seconds_compiling += seconds


def _before_fork() -> None:
    """A child that inherited a lock from a compiling thread could never compile."""

    def hold(each: Any) -> None:
        each.acquire()
        _held_across_fork.append(each.release)

    hold(lock)
    hold(_working)
    if (numba_locks := sys.modules.get("numba.core.compiler_lock")) is not None:
        hold(numba_locks.global_compiler_lock)


def _after_fork() -> None:
    for release in [_held_across_fork.pop() for _ in range(len(_held_across_fork))]:
        release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
