"""An optimizer's numeric settings. A tensor on a GPU stays there, since reading it would stall the host."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime import gate

Number = float | Tensor


def is_remote(tensor: Tensor) -> bool:
    """Whether the host would have to wait for its values."""
    return not tensor.is_cpu or (gate.serves_any_dtype(tensor) and not gate.backend_of(tensor).on_host)


def number(name: str, value: Any) -> Number:
    """A float, or a tensor without dims."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}")
        value = value.detach()
        if is_compiling() or is_remote(value):
            return value.reshape(())
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or a 1-element tensor, not {value!r}") from None


def optional_number(name: str, value: Any) -> Number | None:
    return None if value is None else number(name, value)


def check_not_negative(name: str, label: str, value: Any) -> None:
    """`label` is torch's word for the setting."""
    number(name, value)
    if isinstance(value, str):  # as YAML reads 1e-3
        raise TypeError(f"{name} must be a number, not the string {value!r}")
    if not value >= 0:
        raise ValueError(f"Invalid {label}: {value} ({name} must not be negative)")


def may_be_nonzero(value: Number) -> bool:
    return isinstance(value, Tensor) or value != 0


def log(value: Number) -> Number:
    if isinstance(value, Tensor):
        return value.log()
    return math.log(value) if value else -math.inf


def beside(tensor: Tensor, value: Any) -> Any:
    """A setting, ready for arithmetic with `tensor`."""
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if tensor.dtype in (torch.float64, torch.complex128) else torch.float32
    return value.to(tensor.device, dtype, non_blocking=not tensor.is_cpu)
