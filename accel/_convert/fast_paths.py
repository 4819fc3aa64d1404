"""torch's transformer layers have an inference path that they refuse under any mode, and beside any hook.

It gives other outputs than their ordinary path, such as zeros at padded positions. So accel steps aside where a layer
may take it. No hook can do that, as the layer counts hooks: this wraps methods of torch's classes.

Plain models pass through the wrappers. But `layer.compile()` then compiles, where torch's skips its own layers.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, MultiheadAttention, TransformerEncoder, TransformerEncoderLayer

from .. import _torch
from .scope import current

_OF_ATTENTION = {"in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"}
_OF_A_LAYER = {f"self_attn.{name}" for name in _OF_ATTENTION} | {
    f"{part}.{name}" for part in ("norm1", "norm2", "linear1", "linear2") for name in ("weight", "bias")
}
_LAYERS_FORWARD = TransformerEncoderLayer.forward.__code__

Arguments = tuple[object, ...]
Keywords = dict[str, object]


def _only_infers(module: Module, input: object, weights: set[str]) -> bool:
    """torch's main condition. Where it holds and another fails, stepping aside costs this module's savings at most."""
    if module.training:
        return False
    is_trained = (weight.requires_grad for name, weight in module.named_parameters() if name in weights)
    return not (torch.is_grad_enabled() and (getattr(input, "requires_grad", False) or any(is_trained)))


def _attention_may(module: Module, args: Arguments, kwargs: Keywords) -> bool:
    return _only_infers(module, args[0] if args else kwargs.get("query"), _OF_ATTENTION)


def _layer_may(module: Module, args: Arguments, kwargs: Keywords) -> bool:
    return _only_infers(module, args[0] if args else kwargs.get("src"), _OF_A_LAYER)


def _encoder_may(module: Any, args: Arguments, kwargs: Keywords) -> bool:
    """It looks at its first layer alone, and needs a mask of the padding."""
    if (args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")) is None:
        return False
    return getattr(module, "use_nested_tensor", False) and _layer_may(module.layers[0], args, kwargs)


def _wrap_forward(kind: Any, may_take_it: Callable[[Any, Arguments, Keywords], bool]) -> None:
    torchs = kind.forward

    def run(module: Module, args: Arguments, kwargs: Keywords) -> Any:
        if is_dynamo_compiling() or not _meets_accel(module) or not may_take_it(module, args, kwargs):
            return torchs(module, *args, **kwargs)
        return current.scope.call_unconverted(torchs, (module, *args), kwargs)

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    # TorchScript reads the source of the function inside, but looks its names up in the wrapper's globals.
    wrapper = types.FunctionType(forward.__code__, torchs.__globals__, closure=forward.__closure__)
    kind.forward = functools.update_wrapper(wrapper, torchs)
    kind.forward.__signature__ = inspect.signature(torchs)


def _meets_accel(module: Module) -> bool:
    return current.scope.mode is not None or len(_torch.first_hooks_of(module)) > 0


def install(own_hook: Callable[..., None]) -> None:
    _wrap_forward(MultiheadAttention, _attention_may)
    _wrap_forward(TransformerEncoderLayer, _layer_may)
    _wrap_forward(TransformerEncoder, _encoder_may)

    def modules(self: TransformerEncoderLayer, *args: Any, **kwargs: Any) -> Iterator[Module]:
        """The layer's forward looks through these for hooks, and is not shown those that have only accel's."""
        found = super(TransformerEncoderLayer, self).modules(*args, **kwargs)
        if is_dynamo_compiling() or sys._getframe(1).f_code is not _LAYERS_FORWARD:
            return found
        return (module for module in found if _torch.has_other_hooks(module, own_hook))

    TransformerEncoderLayer.modules = modules  # type: ignore[assignment,method-assign]
