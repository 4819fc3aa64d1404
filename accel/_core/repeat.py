"""Makes a recorded call again, under the settings that it first ran with."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _torch
from .._host.tensors import tensors_in
from .graph import Op


def call_again(op: Op, args: list[object], kwargs: dict[str, object]) -> Tensor:
    if op.declaration.copies or op.in_place:
        args[0] = copy = op.result.empty().copy_(args[0])  # type: ignore[arg-type]
        if not op.in_place:
            return copy
    return _call(op, args, kwargs)


def call_with_autograd(op: Op, args: list[object], kwargs: dict[str, object]) -> list[Tensor]:
    """The tensors that the call returns, and then those that it saves."""
    saved: list[Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _never_unpacked)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        results = [result.detach() for result in tensors_in(_call(op, args, kwargs))]
    return results + saved


def _never_unpacked(_: None) -> Tensor:
    raise NotImplementedError


def _generator_of(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def random_state(device: torch.device) -> Tensor | bool:
    """False while a CUDA graph is captured, where it could not be set back."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not is_capturing and _generator_of(device).get_state()


def _call(op: Op, args: list[object], kwargs: dict[str, object]) -> Tensor:
    meta = op.result
    is_plain = op.autocast is None and op.random_state is None and op.threads == torch.get_num_threads()
    if is_plain and (op.settings is None or op.settings == op.declaration.settings.read()):  # type: ignore[union-attr]
        result = op.func(*args, **kwargs)
    else:
        with _settings_of(op):
            result = op.func(*args, **kwargs)
    if meta.describes(result) or not isinstance(result, Tensor):  # the caller checks several
        return result
    if result.dtype != meta.dtype or result.shape != meta.shape:
        raise RuntimeError(
            f"accel ran {op.declaration.name} again for backward, and got {result.dtype} {tuple(result.shape)} where "
            f"forward got {meta.dtype} {meta.shape}: was a global setting of torch changed in between?"
        )
    if result.stride() == meta.strides and not result.storage_offset():
        return result
    return meta.empty().copy_(result.detach())


@contextlib.contextmanager
def _settings_of(op: Op) -> Iterator[None]:
    """The thread count decides which elements take a CPU kernel's scalar path, which rounds in its own way."""
    threads, device = torch.get_num_threads(), op.result.device
    with contextlib.ExitStack() as stack:
        if op.autocast is not None:
            stack.enter_context(torch.autocast(device.type, op.autocast, cache_enabled=False))
        if op.threads != threads:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(op.threads)
        if op.settings is not None and op.declaration.settings is not None:
            stack.enter_context(op.declaration.settings.applied(op.settings))
        if op.random_state is not None:
            stack.enter_context(_torch.outside_batched_backward())
            generator = _generator_of(device)
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(op.random_state)
        yield
