"""A declaration for a callable that has none, from what torch says of it."""

import torch

from ... import _torch
from .declaration import Declaration, to_float_like
from .table import effect_by_name

_PYTHON_HOMES = "torch.nn.functional", "torch.functional"
_CHEAP = {"pointwise", "reduction"}
_UNREPEATABLE = {"nondeterministic_seeded", "nondeterministic_bitwise", "dynamic_output_shape"}


def infer(func: object) -> Declaration | None:
    """None unless it is torch's own, and says by its name whether it writes."""
    name, home = getattr(func, "__name__", ""), getattr(func, "__module__", None)
    if home not in _PYTHON_HOMES and not _is_plain_aten_op(func, name):
        return None
    # Names do not prove purity: `batch_norm` and `embedding` write, and `empty` does not repeat. These tags do.
    base = name.removesuffix("_")
    tags = _torch.tags_of(base) | _torch.tags_of(base.removeprefix("special_"))
    repeats = bool(tags & _CHEAP) and not tags & _UNREPEATABLE
    autocast = to_float_like(func) if repeats and "pointwise" in tags else None  # type: ignore[arg-type]
    updates_others = _torch.updates_other_arguments(name)
    return Declaration(name, effect_by_name(name), updates_others, autocast=autocast, repeats=repeats, work=1)


def _is_plain_aten_op(func: object, name: str) -> bool:
    is_torchs = getattr(func, "__module__", None) == "torch._tensor" or any(
        getattr(owner, name, None) is func for owner in (*_torch.NATIVE_NAMESPACES, torch.Tensor)
    )
    # The `unsafe` views have a version counter of their own, and the others swap or share a storage.
    is_odd = name.startswith("_") or "unsafe" in name or name in ("set_", "data", "record_stream")
    return is_torchs and not is_odd and hasattr(torch.ops.aten, name)
