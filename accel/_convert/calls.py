"""What a torch callable may do to its arguments. One that is not known to be harmless is taken for the worst."""

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch


class Effect(enum.Enum):
    NONE = "looks at no values"
    KEEPS_NOTHING = "reads, and keeps no float tensor for backward"
    READS = "reads"
    WRITES_FIRST = "writes to its first argument, and bumps the version"
    UNKNOWN = "may write to any argument, now or later, unseen"


_QUERIES = """
    shape dtype device ndim layout requires_grad grad_fn grad is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_mps
    is_xpu is_quantized is_mkldnn itemsize nbytes names output_nr retains_grad _version _base _backward_hooks T mT H mH
    size dim ndimension numel nelement stride storage_offset element_size get_device is_contiguous is_floating_point
    is_complex is_neg is_conj is_inference dim_order register_hook retain_grad __len__ __hash__ __repr__ __format__
    __bool__ __int__ __float__ __index__ item tolist
""".split()  # noqa: SIM905
# Only for speed: without this list, their nodes would be searched in vain.
_KEEPING_NOTHING = """
    view view_as reshape reshape_as flatten unflatten transpose permute t squeeze unsqueeze expand expand_as narrow
    chunk split unbind cat stack neg sum mean detach __neg__ __getitem__
""".split()  # noqa: SIM905
_READING_METHODS = """
    float double half bfloat16 int long short bool byte char cpu cuda type new new_tensor __iter__
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __div__ __rdiv__ __floordiv__
    __rfloordiv__ __mod__ __rmod__ __pow__ __rpow__ __matmul__ __rmatmul__ __pos__ __abs__ __invert__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __contains__ __reversed__ _safe_softmax
""".split()  # noqa: SIM905
_WRITING_METHODS = "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__".split()  # noqa: SIM905
_PYTHON_HOMES = "torch.nn.functional", "torch.functional", "torch._tensor"


def _is_torchs(func: Any, name: str) -> bool:
    namespaces = (*_torch.NATIVE_NAMESPACES, Tensor)
    return getattr(func, "__module__", None) in _PYTHON_HOMES or any(
        getattr(ns, name, None) is func for ns in namespaces
    )


@functools.lru_cache(maxsize=4096)
def effect_of(func: Any) -> Effect:
    name = getattr(func, "__name__", "")
    if isinstance(func, types.MethodWrapperType):  # a property
        is_query = name == "__get__" and getattr(func.__self__, "__name__", "") in _QUERIES
        return Effect.NONE if is_query else Effect.UNKNOWN
    if name == "_set_grad_enabled" or (name in _QUERIES and _is_torchs(func, name)):
        return Effect.NONE
    if not _is_torchs(func, name):
        return Effect.UNKNOWN
    if name in _KEEPING_NOTHING:
        return Effect.KEEPS_NOTHING
    if name in _READING_METHODS or name in _WRITING_METHODS:
        return Effect.READS if name in _READING_METHODS else Effect.WRITES_FIRST
    if getattr(func, "__module__", None) not in _PYTHON_HOMES[:2]:
        # An ATen op says by its name whether it writes. The `unsafe` views have a version counter of their own.
        odd = name.startswith("_") or "unsafe" in name or name in ("set_", "backward", "data", "record_stream")
        if odd or not hasattr(torch.ops.aten, name):
            return Effect.UNKNOWN
    return Effect.WRITES_FIRST if name.endswith("_") else Effect.READS


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
