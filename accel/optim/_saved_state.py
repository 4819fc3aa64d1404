"""The checks on one parameter's state as it is loaded, where it is packed or about to be.

`label` is a format for the name of a tensor.
"""

import math
import numbers

import torch
from torch import Tensor

from .._rules.optimizers import CODES, CORRECTION, COUNTER, MASTER, SCALES
from .._runtime.layout import Layout, strides_in_order
from . import _packing
from ._engine import StepConfig
from ._shards import joined, own_part, resharded, sharding_of
from ._slices import dim_order
from ._state import State


def check_shapes(param: Tensor, saved: State, config: StepConfig, label: str) -> None:
    """Of what is not packed; and its values, where packing would hide that they are damaged."""
    for name in (*config.state, MASTER):
        if (tensor := saved.get(name)) is None:
            continue
        if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
            raise ValueError(f"{label.format(name)} must be a tensor of floats")
        if tensor.shape != param.shape:
            raise ValueError(
                f"{label.format(name)} has shape {tuple(tensor.shape)}, but its parameter has {tuple(param.shape)}"
            )
        own = own_part(tensor)
        if name in config.squares and own.is_floating_point() and own.numel() and own.amin() < 0:
            raise ValueError(f"{label.format(name)} is damaged: it has negative squares")
    count = saved.get(COUNTER)
    count = own_part(count).item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if count is not None and not (isinstance(count, numbers.Real) and 0 <= float(count) < math.inf):
        raise ValueError(f"{label.format(COUNTER)} is damaged: {count!r} is no number of steps")


def checked_copy(param: Tensor, saved: State, config: StepConfig, label: str) -> State:
    """Of what is packed: on the parameter's device and ranks, and laid out as it was saved."""
    packed = {key: saved[key] for key in (*_packing.keys_of(config.state), CORRECTION) if key in saved}
    _packing.check_forms(param, packed, config.squares, label)
    if not packed:
        return {}
    order = _checked_order(param, saved, next(iter(packed.values())), label)
    state = {key: _copy_for(param, key, tensor, order) for key, tensor in packed.items()}
    if any(key.endswith(CODES) for key in state) and not _packing.are_sound(param, state, config.squares):
        raise ValueError(f"{label.format('state')} is damaged: no step could have left its scales")
    return state | _packing.order_in(state)


def _checked_order(param: Tensor, saved: State, codes: Tensor, label: str) -> list[int]:
    stored = saved.get(_packing.ORDER)
    order = dim_order(codes) if stored is None else torch.as_tensor(stored).tolist()
    if not isinstance(order, list) or sorted(order) != list(range(param.dim())):
        raise ValueError(f"{label.format(_packing.ORDER)} is damaged: {order} is no order of {param.dim()} dims")
    wide = [dim for dim in map(int, order) if param.shape[dim] > 1]
    if sharding_of(param) is not None and stored is not None and wide != sorted(wide):
        raise ValueError(
            f"{label.format('state')} was packed for a weight that was not contiguous, so it cannot be sharded. "
            "Load it into an optimizer without state_bits, and save that."
        )
    return list(map(int, order))


def _copy_for(param: Tensor, key: str, tensor: Tensor, order: list[int]) -> Tensor:
    sharding = _packing.sharding_for(key, param)
    part = own_part(resharded(tensor, sharding))
    innermost_first = range(part.dim())[::-1] if key.endswith(SCALES) or sharding is not None else order[::-1]
    layout = Layout(part.shape, strides_in_order(part.shape, innermost_first), part.dtype, param.device)
    return joined(layout.empty().copy_(part), tensor.shape, sharding)
