"""The torch function mode that shows each call to the recorder, and what that needs of the layers above it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._host.conversion import Demand, Place, Recorder, Replayer, Value
from .._ops.masked import function as masked
from .._rules.masked import Masked
from .._runtime import fingerprints, gate, lazy_copies
from .._runtime.layout import Layout
from . import ops, repeat
from .logits.heads import WATCHED, Heads, deferred_linear
from .masks import TiedMask
from .ops import norms


class Services:
    """What the recorder calls in Python. It lies below these modules, and so cannot import them."""

    declaration_of = staticmethod(ops.declaration_of)
    unknown = ops.UNKNOWN
    own = ops.OWN
    has_kernels = staticmethod(gate.has_kernels)
    formula_holds = staticmethod(norms.formula_holds)
    random_state = staticmethod(repeat.random_state)
    fingerprints = fingerprints
    tied_mask = TiedMask
    lazy_copy = staticmethod(lazy_copies.of)

    @staticmethod
    def blank(place: Place, storage: torch.UntypedStorage | None) -> Tensor:
        """For a node that reads only the shape. A double backward may multiply the values by zero, though."""
        with _torch.outside_transforms():
            if torch.is_grad_enabled():
                return place.empty().zero_()
            if storage is None or not storage.nbytes():
                return place.empty()
            alias = torch.empty(0, dtype=place.dtype, device=place.device)  # someone holds it anyway
            return alias.set_(storage, place.offset, place.shape, place.strides)

    @staticmethod
    def read_mask(rule: Masked, scalars: tuple[float, ...], result: Place, plane: int, tensor: Tensor) -> Tensor:
        layout = Layout(result.shape, result.strides, result.dtype, result.device)
        if (tensor.shape, tensor.stride()) == (result.shape, result.strides):  # in place, it may have gaps
            layout = Layout.like(tensor)
        with _torch.outside_transforms():
            return masked.masks_of(tensor, rule, scalars, layout)[plane]


def _is_watched(func: object) -> bool:
    return type(func).__hash__ is not None and func in WATCHED


def _traced(func: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
    """Dynamo takes `x.unflatten(...)` as one op, but would trace the Python of `Tensor.unflatten(x, ...)`, and fail."""
    if func is Tensor.unflatten:
        return args[0].unflatten(*args[1:], **kwargs)
    if func is Tensor.dim_order:
        return args[0].dim_order(*args[1:], **kwargs)
    return func(*args, **kwargs)


class Recording(TorchFunctionMode):
    """It stays Python because Dynamo traces it, where a converted model has a compiled part."""

    def __init__(self, demand: Demand, orphans: list[weakref.ref[Value]], replayer: Replayer) -> None:
        super().__init__()
        self.recorder = Recorder(demand, orphans, replayer, Services())
        self.demand = demand
        self.heads: Heads | None = None  # during a forward pass with `defer_logits`

    def __torch_function__(
        self, func: Callable[..., object], types: tuple[type, ...], args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:  # fmt: skip
        if is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        if self.heads is not None and _is_watched(func) and self.demand.is_wanted():
            arguments = self.heads.arguments_for(func, args, kwargs or {})
            if arguments is not None:
                return self.recorder.dispatch(self, deferred_linear, (), arguments, None)
        return self.recorder.dispatch(self, func, types, args, kwargs)
