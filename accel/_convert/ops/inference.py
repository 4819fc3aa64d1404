"""A declaration for a callable that has none, from what torch says of it."""

import torch

from ... import _torch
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
    "lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell",
    "tanh", "neg", "square", "addcmul",  # in place
}  # fmt: skip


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
    return Declaration(
        name, effect_by_name(name), updates_others, continuous=base.removeprefix("special_") in _CONTINUOUS,
        autocast=autocast, repeats=repeats, work=1,
    )  # fmt: skip


def _is_plain_aten_op(func: object, name: str) -> bool:
    is_torchs = getattr(func, "__module__", None) == "torch._tensor" or any(
        getattr(owner, name, None) is func for owner in (*_torch.NATIVE_NAMESPACES, torch.Tensor)
    )
    # The `unsafe` views have a version counter of their own, and the others swap or share a storage.
    is_odd = name.startswith("_") or "unsafe" in name or name in ("set_", "data", "record_stream")
    return is_torchs and not is_odd and hasattr(torch.ops.aten, name)
