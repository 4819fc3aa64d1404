"""`state_bits=8`: the tensors that stand for one parameter's state, and the way to and from floats.

Each block of 32 elements, in the order of memory, has one byte for each element and a 16-bit scale. One kernel reads
the codes, applies the optimizer's rule in float32, and writes them again. `_rules/codes.py` defines the codes:

- That of a mean of squares is logarithmic, from the smallest of the block to its largest. With a fixed range, a square
  beside a spike would round to zero, and its weight would run away.
- That of Adam's mean gradient is linear, of its ratio to the root of that square. The ratio is what moves the weight,
  and it is near 1 for small gradients and large.
- That of SGD's momentum is linear.
- A master weight has the 8 bits that follow the weight's last.

Rounding is stochastic, by a hash of the step and the block's place. To the nearest, a second moment that changes by a
thousandth in a step would never decay, and small updates and weight decay would be lost in the correction.
"""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._rules import codes, columns
from .._rules.optimizers import CODES, CORRECTION, MASTER, PARAM, SCALES
from .._runtime.layout import Layout
from ._scales import blocks_in, scale_layout
from ._shards import ParamTensors, Sharding, joined, own_part, resharded, sharding_of
from ._slices import Slice, dim_order, slices_of

SMALLEST = 4096  # elements. Smaller tensors are few bytes, and are often a norm's or a bias, which matter more
ORDER = "dim_order"  # of the codes in memory. Blocks follow it, and a checkpoint may not keep it

_OTHER_RANKS = (
    " State in 8 bits loads on other ranks than it was saved on only if every shard is whole blocks of 32 elements."
    " On the ranks that saved it, load it into an optimizer without state_bits, and save that."
)


def wants_packing(settings: dict[str, Any]) -> bool:
    bits = settings.get("state_bits")
    if bits is not None and not (isinstance(bits, numbers.Integral) and bits == 8):
        raise ValueError(f"state_bits must be 8, or None for state in floats, not {bits!r}")
    return bits is not None


def can_pack(param: Tensor) -> bool:
    return param.numel() >= SMALLEST and param.is_floating_point() and param.layout == torch.strided


def keys_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name + suffix for name in names for suffix in (CODES, SCALES))


def is_packed(key: object) -> bool:
    return key == CORRECTION or (isinstance(key, str) and key.endswith((CODES, SCALES)))


def dtype_of(key: str, squares: tuple[str, ...]) -> torch.dtype:
    if key.endswith(SCALES):
        return torch.bfloat16
    return torch.uint8 if key.removesuffix(CODES) in squares else torch.int8


def sharding_for(key: str, param: Tensor) -> Sharding | None:
    sharding = sharding_of(param)
    return scale_layout(param).sharding(sharding) if key.endswith(SCALES) else sharding


def zeros(param: Tensor, keys: Iterable[str], squares: tuple[str, ...]) -> ParamTensors:
    own, sharding, scales = own_part(param), sharding_of(param), scale_layout(param)
    layout = Layout.like(own) if sharding is None else Layout.contiguous(own.shape, own.dtype, own.device)
    state = {}
    for key in keys:
        if key.endswith(SCALES):
            part = own.new_zeros(scales.own_shape(own), dtype=dtype_of(key, squares))
            state[key] = joined(part, scales.shape, scales.sharding(sharding))
        else:
            part = own.new_empty_strided(own.shape, layout.strides, dtype=dtype_of(key, squares)).zero_()
            state[key] = joined(part, param.shape, sharding)
    return state


def order_in(state: dict[str, Any]) -> dict[str, Tensor]:
    """The entry that records it, if there are codes. torch's checkpoints want all state on one device."""
    found = next((each for key, each in state.items() if is_packed(key) and key.endswith(CODES)), None)
    if found is None:
        return {}
    return {ORDER: torch.tensor(dim_order(found), device="cpu").to(found.device, non_blocking=True)}


def own_parts(tensors: ParamTensors, param: Tensor) -> ParamTensors:
    """A rank's row of scales may be longer than it needs."""
    parts, blocks = {name: own_part(each) for name, each in tensors.items()}, blocks_in(own_part(param).numel())
    return parts | {name: each.view(-1)[:blocks] for name, each in parts.items() if name.endswith(SCALES)}


def _slices(param: Tensor, tensors: ParamTensors, like: Tensor) -> Iterable[Slice]:
    return slices_of(own_parts(tensors, param), dim_order(own_part(like)), param.device)


def _placed_like(param: Tensor, name: str, floats: Tensor) -> Tensor:
    if floats.shape != param.shape:
        raise ValueError(f"{name} has shape {tuple(floats.shape)}, but its parameter has {tuple(param.shape)}")
    return resharded(floats.to_dense() if floats.is_sparse else floats, sharding_of(param))


def packed(param: Tensor, floats: ParamTensors, squares: tuple[str, ...]) -> ParamTensors:
    state = zeros(param, keys_of(floats), squares)
    floats = {name: _placed_like(param, name, each) for name, each in floats.items()}
    for part in _slices(param, floats | state, next(iter(state.values()))):
        values = {name: part.read(name).abs() if name in squares else part.read(name) for name in floats}  # -0.0
        part.write(part.packed(values, squares, columns.no_noise))
    return state


def unpacked(
    param: Tensor, stored: ParamTensors, names: tuple[str, ...], squares: tuple[str, ...], dtype: torch.dtype
) -> ParamTensors:
    state = {key: stored[key] for key in keys_of(names)}
    floats = {name: torch.empty_like(state[name + CODES], dtype=dtype) for name in names}
    for part in _slices(param, floats | state, next(iter(floats.values()))):
        part.write(columns.read_state({key: part.read(key) for key in state}, squares))
    return floats


def correction_of(param: Tensor, master: Tensor) -> Tensor:
    """Against the master's own weight, since the model's may be loaded later."""
    state = zeros(param, [CORRECTION], ())
    for part in _slices(param, {MASTER: _placed_like(param, MASTER, master)} | state, state[CORRECTION]):
        weight = part.read(MASTER).to(param.dtype).float()
        part.write({CORRECTION: codes.correction_between(weight, part.read(MASTER), param.dtype)})
    return state[CORRECTION]


def master_of(param: Tensor, correction: Tensor) -> Tensor:
    master = torch.empty_like(correction, dtype=torch.float32)
    for part in _slices(param, {PARAM: param, CORRECTION: correction, MASTER: master}, master):
        no_tie = part.read(CORRECTION).clamp(min=-127)  # which might round to the neighbouring weight
        part.write({MASTER: codes.corrected(part.read(PARAM), no_tie, param.dtype)})
    return master


def check_forms(param: Tensor, state: dict[str, Any], squares: tuple[str, ...], label: str) -> None:
    """The dtypes and shapes of packed tensors. `label` is a format for the name of one."""
    for key, tensor in state.items():
        _check_form(param, key, tensor, squares, label)


def _check_form(param: Tensor, key: str, tensor: object, squares: tuple[str, ...], label: str) -> None:
    dtype, shape = dtype_of(key, squares), scale_layout(param).shape if key.endswith(SCALES) else tuple(param.shape)
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.layout != torch.strided:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"{label.format(key)} must be a dense tensor of {dtype}, not {found}: was the state cast?")
    if tensor.shape != shape:
        raise ValueError(
            f"{label.format(key)} has shape {tuple(tensor.shape)}, but a parameter of shape {tuple(param.shape)} needs "
            f"{shape}." + _OTHER_RANKS * (key.endswith(SCALES) and max(tensor.dim(), len(shape)) > param.dim())
        )


def are_sound(param: Tensor, state: ParamTensors, squares: tuple[str, ...]) -> bool:
    """Whether a step could have left these values, in tensors that have passed `check_forms`."""
    scales = [own_part(each) for key, each in state.items() if key.endswith(SCALES)]
    verdicts = [((each >= 0) & each.isfinite()).all() for each in scales]
    for part in _slices(param, state, next(each for key, each in state.items() if key.endswith(CODES))):
        for name in squares:
            top = codes.Squares.decode(part.read(name + CODES).amax(1, True), part.read(name + SCALES))
            verdicts.append((top <= 2 * codes.Squares.LIMIT).all())
    return bool(torch.stack(verdicts).all())
