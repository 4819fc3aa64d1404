"""Makes a recorded call again, under the settings that it first ran with."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._host.conversion import Op


def call_again(op: Op, args: list[object], kwargs: dict[str, object]) -> Tensor:
    place = op.result
    if op.declaration.copies or op.in_place:
        args[0] = copy = place.empty().copy_(args[0])  # type: ignore[arg-type]
        if not op.in_place:
            return copy
    if op.autocast is None and op.threads == torch.get_num_threads():
        result = op.func(*args, **kwargs)
    else:
        with _settings_of(op):
            result = op.func(*args, **kwargs)
    if result.dtype != place.dtype or result.shape != place.shape:
        raise RuntimeError(
            f"accel ran {op.declaration.name} again for backward, and got {result.dtype} {tuple(result.shape)} where "
            f"forward got {place.dtype} {place.shape}: was a global setting of torch changed in between?"
        )
    return result if result.stride() == place.strides and not result.storage_offset() else place.empty().copy_(result)


@contextlib.contextmanager
def _settings_of(op: Op) -> Iterator[None]:
    """The thread count decides which elements take a CPU kernel's scalar path, which rounds in its own way."""
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if op.autocast is not None:
            stack.enter_context(torch.autocast(op.result.device.type, op.autocast, cache_enabled=False))
        if op.threads != threads:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(op.threads)
        yield
