"""How torch differs between types of device. It is data, so that the tests can give the CPU a GPU's behaviour."""

import warnings
from typing import NamedTuple

import torch

from .._host import tensors


class Behaviour(NamedTuple):
    fuses_dropout: bool  # into one node that saves a bool mask; else it multiplies by noise, and saves that
    fuses_attention_dropout: bool  # else attention with dropout is composed of plain ops
    fuses_rms_norm: bool  # into one node that saves one statistic; else it is composed too
    runs_ahead: bool  # the host does not wait for it, so an error there is a device-side assertion
    fewest_bytes: int  # of a tensor that `convert` follows


CPU = Behaviour(
    fuses_dropout=False, fuses_attention_dropout=False, fuses_rms_norm=False, runs_ahead=False, fewest_bytes=4 << 10
)
# Following and rebuilding a tensor costs the host some 30 µs, in which a GPU would have moved megabytes. The limit is
# lower than that since memory comes first: 4,000 tensors just below it still add up to less than 1 GiB.
CUDA = Behaviour(
    fuses_dropout=True, fuses_attention_dropout=True, fuses_rms_norm=True, runs_ahead=True, fewest_bytes=256 << 10
)

_by_type: dict[str, Behaviour] = {}
_warned_of: set[str] = set()


def assign(device_type: str, behaviour: Behaviour) -> None:
    _by_type[device_type] = behaviour
    tensors.set_fewest_bytes(device_type == "cuda", behaviour.fewest_bytes)


def behaviour_of(device: torch.device) -> Behaviour:
    """A device that accel does not know is taken for a GPU."""
    return _by_type.get(device.type, CUDA)


def is_large(elements: int, itemsize: int, device: torch.device) -> bool:
    """Whether `convert` follows such a tensor."""
    return elements >= tensors.FEWEST_ELEMENTS and elements * itemsize >= behaviour_of(device).fewest_bytes


def foreign_name(device: torch.device) -> str | None:
    """None for a device that accel serves. An AMD GPU goes by the name of "cuda" too."""
    name = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    return None if name in _by_type else name


def warn_once_if_foreign(device: torch.device) -> None:
    if (name := foreign_name(device)) is not None and name not in ("meta", *_warned_of):
        _warned_of.add(name)
        warnings.warn(
            f"accel.convert saves no memory on {name} without a budget: its kernels serve the CPU and NVIDIA GPUs. "
            "Pass one, such as budget=0.3",
            stacklevel=2,
        )


assign("cpu", CPU)
assign("cuda", CUDA)
