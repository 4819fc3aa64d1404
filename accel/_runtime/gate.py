"""The one gate in front of every launch: may kernels serve these tensors, here and now?"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _cache, _torch
from .._host import views
from .._host.launch import backends
from .._host.transforms import Admission
from . import edge_cases, first_use
from .layout import may_overlap

CPU = -1
_usable: dict[int, bool] = {}
refusals: dict[int, str] = {}  # why a device gets torch's ops


def serves(tensor: object) -> bool:
    """Whether kernels can take this float tensor, directly or through a dense copy."""
    return not is_dynamo_compiling() and is_open(views.real_device(tensor))


def serves_any_dtype(tensor: Tensor) -> bool:
    return not is_compiling() and is_open(views.plain_device(tensor))


def saves(tensor: Any) -> bool:
    """Whether kernels can take this tensor, and autograd would keep something for it."""
    return (
        not is_dynamo_compiling()
        and torch.is_grad_enabled()
        and (device := views.real_device(tensor)) is not None
        and tensor.requires_grad
        and is_open(device)
    )


def serves_all(*tensors: object) -> bool:
    if is_dynamo_compiling():
        return False
    devices = set(map(views.real_device, tensors))
    return len(devices) == 1 and is_open(devices.pop())


def serves_backward(grad: Tensor, *saved: Tensor) -> bool:
    """Whether a kernel may compute this backward. If it has to be differentiable itself, torch's ops must."""
    if saved:
        return not torch.is_grad_enabled() and serves_all(grad, *saved)
    return not (torch.is_grad_enabled() or is_dynamo_compiling()) and is_open(views.real_device(grad))


def serves_mask(mask: object, like: Tensor) -> bool:
    return views.plain_device(mask) == like.get_device() and isinstance(mask, Tensor) and mask.dtype == torch.bool


def is_autocasting(tensor: Tensor) -> bool:
    """Whether autocast might run an op on this tensor in a wider type."""
    return tensor.dtype.itemsize == 2 and torch.is_autocast_enabled(tensor.device.type)


def wants_grad(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def may_overwrite(tensor: Tensor, *others: object) -> bool:
    """Whether a kernel that also reads `others` may write to this tensor, which has passed the gate, in a Function."""
    recorded = tensor.requires_grad
    for other in others:
        if isinstance(other, Tensor):
            if other.untyped_storage() is tensor.untyped_storage():
                return False
            recorded |= other.requires_grad
    return not may_overlap(tensor) and _torch.allows_in_place(tensor, recorded and torch.is_grad_enabled())


def backend_of(tensor: Tensor) -> Any:
    return backends[tensor.get_device()]


def has_kernels(device: int) -> bool:
    if (usable := _usable.get(device)) is not None:
        return usable
    if device < CPU:  # such as ROCm and MPS
        return False
    if device != CPU and torch.cuda.is_current_stream_capturing():
        return False  # the check would synchronise; it runs at the next call outside the capture
    with _cache.lock:
        if device not in _usable:
            if device == CPU:
                backends[CPU], _usable[CPU] = _cache.uninterrupted(_cpu_backend), True
            else:
                admit(device, torch.device("cuda", device), lambda: _cuda_backend(device))
    return _usable[device]


# Whether kernels may run on the device with this number just now.
is_open: Callable[[int | None], bool] = Admission(_usable, has_kernels, _torch.is_transforming)


def _cpu_backend() -> Any:
    from .._cpu.backend import CpuBackend

    return CpuBackend()


def _cuda_backend(index: int) -> Any:
    from ..cuda._backend import CudaBackend
    from ..cuda._driver import Driver, open_library

    return CudaBackend(Driver(open_library(), index), torch.device("cuda", index))


def _hint_for(error: Exception) -> str:
    # The compiler's libraries are loaded at their first use, so a missing one need not be an ImportError.
    if not isinstance(error, ImportError) and not any(name in str(error).lower() for name in ("nvvm", "nvjitlink")):
        return ""
    extra = "cuda12" if (torch.version.cuda or "").startswith("12.") else "cuda"
    return f' Install the extra: pip install ".[{extra}]" in accel\'s folder.'


def admit(number: int, device: torch.device, make_backend: Any) -> None:
    """Opens a device to kernels only if they give known answers on it. Otherwise warns, once."""
    try:
        backends[number] = make_backend()
        first_use.check(device)
        edge_cases.read(device)
    except Exception as error:  # whatever went wrong, torch's ops still work
        refusals[number] = f"{type(error).__name__}: {error}.{_hint_for(error)}"
        _usable[number] = False
        warnings.warn(
            f"accel uses torch's ops on {device}, where only a budget saves memory. {refusals[number]}", stacklevel=2
        )
    else:
        _usable[number] = True
