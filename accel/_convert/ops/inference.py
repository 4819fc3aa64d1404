"""A declaration for a callable that has none, from what torch says of it."""

import inspect

import torch

from ... import _torch
from ..._core.calls import Effect
from ..._host.tensors import tensors_in
from . import footprints, settings, signs
from .declaration import Declaration, to_float_like
from .table import effect_by_name

_PYTHON_HOMES = "torch.nn.functional", "torch.functional"
_CHEAP = {"pointwise", "reduction"}
_UNREPEATABLE = {"nondeterministic_seeded", "nondeterministic_bitwise", "dynamic_output_shape"}
# torch has no tag for these.
_CONTINUOUS = {
    "sigmoid", "exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh", "atan", "asinh", "erf", "erfc", "elu", "selu",
    "celu", "softplus", "logsumexp", "logaddexp", "lerp", "std", "std_mean", "var_mean", "outer", "inner", "dot",
    "cosine_similarity", "nll_loss", "binary_cross_entropy_with_logits", "smooth_l1_loss", "huber_loss", "kl_div",
    "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "sort", "topk", "embedding", "index_add", "index_copy",
    "index_put", "scatter_add", "polar", "complex", "hypot", "conj_physical", "copy", "fill", "zero",
    "tanh", "neg", "square", "addcmul",  # in place
}  # fmt: skip
_ATOMIC = "scatter", "index_add", "index_put", "index_reduce", "put", "bincount", "histc", "cum", "embedding_bag", "ctc"
_UNKNOWN_WORKSPACE = 1.5  # a backward that is written with torch's ops has a few temporaries
_ALIASING = "unsafe", "foreach", "lazy_clone", "alias", "make_"  # in the names of private ops


def opaque(name: str) -> Declaration:
    """For unknown code that a budget may run again: a custom op or Function."""
    return Declaration(
        name, Effect.OPAQUE, from_one_run=True, work=4, workspace=_UNKNOWN_WORKSPACE, settings=settings.ALL
    )


def infer(func: object) -> Declaration | None:
    """None where nothing says that it computes, rather than hands out memory or changes a tensor's attributes."""
    name, home = getattr(func, "__name__", ""), getattr(func, "__module__", None)
    if home not in _PYTHON_HOMES and not _is_plain_aten_op(func, name):
        return opaque(str(func) if isinstance(func, _torch.OP_TYPES) else name) if _computes(func, name, home) else None
    # Names do not prove purity: `batch_norm` and `embedding` write, and `empty` does not repeat. These tags do.
    base = name.removesuffix("_")
    tags = _torch.tags_of(base) | _torch.tags_of(base.removeprefix("special_"))
    repeats = bool(tags & _CHEAP) and not tags & _UNREPEATABLE
    autocast = to_float_like(func) if repeats and "pointwise" in tags else None  # type: ignore[arg-type]
    is_untagged = home in _PYTHON_HOMES and not (repeats or name.startswith("embedding"))  # its Python may draw
    return Declaration(
        name, effect_by_name(name), _torch.updates_other_arguments(name),
        continuous=base.removeprefix("special_") in _CONTINUOUS or name.startswith("fft_"),
        from_one_run="pointwise" not in tags, autocast=autocast, repeats=repeats, work=1 if repeats else 8,
        pure=_renorms_nothing if name.startswith("embedding") else "inplace_view" not in _torch.tags_of(name),
        varies=_is_off_the_host if any(part in name for part in _ATOMIC) else False,
        draws="nondeterministic_seeded" in tags | _torch.tags_of(name) or is_untagged,
        workspace=3.5 if base.endswith("_reduce") else 0,  # the backward of a scatter's maximum counts its ties
        settings=None if repeats else settings.ALL, **footprints.traits_of(name), **signs.traits_of(name),
    )  # fmt: skip


def _renorms_nothing(*_: object, max_norm: object = None, **__: object) -> bool:
    return max_norm is None


def _is_off_the_host(*args: object, **kwargs: object) -> bool:
    return not all(tensor.is_cpu for tensor in tensors_in((args, kwargs)))


def _computes(func: object, name: str, home: str | None) -> bool:
    """An op of `torch.ops`, a private one such as `_int_mm`, or a library's function that asks for modes."""
    if isinstance(func, _torch.OP_TYPES):
        return not any(part in str(func) for part in (*_ALIASING, "aten.set", "record_stream", "resize"))
    if inspect.isfunction(func):
        return not (home or "").startswith(("torch.", "accel.")) and home != "torch"
    is_private = inspect.isbuiltin(func) and name.startswith("_") and hasattr(torch.ops.aten, name)
    return is_private and not any(part in name for part in _ALIASING)


def _is_plain_aten_op(func: object, name: str) -> bool:
    is_torchs = getattr(func, "__module__", None) == "torch._tensor" or any(
        getattr(owner, name, None) is func for owner in (*_torch.NATIVE_NAMESPACES, torch.Tensor)
    )
    # The `unsafe` views have a version counter of their own, and the others swap or share a storage.
    is_odd = name.startswith("_") or "unsafe" in name or name in ("set_", "data", "record_stream")
    return is_torchs and not is_odd and hasattr(torch.ops.aten, name)
