"""Gives the CPU's autocast the lists of CUDA's, which are read from the header that comes with torch."""

import functools
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

_KEY = "AutocastCPU"


def _is_eligible(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast(arguments, dtype):
    return tree_map(lambda each: each.to(dtype) if _is_eligible(each) else each, arguments)


def _to_half(op, args, kwargs):
    return _cast((args, kwargs), torch.get_autocast_dtype("cpu"))


def _to_float(op, args, kwargs):
    return _cast((args, kwargs), torch.float32)


def _with_float_result(op, args, kwargs):
    position = [each.name for each in op._schema.arguments].index("dtype")
    is_given = kwargs.get("dtype") is not None or len(args) > position
    return args, kwargs if is_given or not _is_eligible(args[0]) else kwargs | {"dtype": torch.float32}


def _to_widest(op, args, kwargs):
    has_float = any(_is_eligible(each) and each.dtype == torch.float32 for each in tree_leaves((args, kwargs)))
    return (_to_float if has_float else _to_half)(op, args, kwargs)


_POLICIES = {
    "LOWER_PRECISION_FP": _to_half, "FP32": _to_float, "FP32_SET_OPT_DTYPE": _with_float_result, "PROMOTE": _to_widest,
}  # fmt: skip


@functools.cache
def policies():
    """By the name of an overload, such as "pow.Tensor_Scalar"."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    return {
        f"{name}.{overload}".rstrip("."): policy
        for title, policy in _POLICIES.items()
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", re.search(rf"FORALL_{title}\(_\)(.*)", header)[1])
    }


@functools.cache
def _listed_for_the_cpu():
    return {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY)}


def _kernel(name, policy):
    base, _, overload = name.partition(".")

    def kernel(*args, **kwargs):
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            args, kwargs = policy(op, args, kwargs)
            return op(*args, **kwargs)

    return kernel


def register(library):
    ours = _listed_for_the_cpu()
    for name in ours - set(policies()):
        library.impl(name, torch.library.fallthrough_kernel, _KEY)
    for name, policy in policies().items():
        if not (policy is _to_half and name in ours):  # those are alike, and keep their cache of cast weights
            library.impl(name, _kernel(name, policy), _KEY)
