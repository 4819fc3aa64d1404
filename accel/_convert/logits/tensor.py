"""A tensor whose values are computed only where they are needed.

It lies below autograd, so its history, views, version and hooks are torch's own. An op that has no rule here gets the
values, which are then computed once and stay.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ... import _torch
from ..._host import storages
from ..._ops.losses import walks
from ..._ops.losses.sources import Source, window
from ..._runtime import fingerprints
from ..._runtime.scalars import plain
from .product import uses_behind

aten = torch.ops.aten
Order = tuple[int, ...]  # of all dims, with that of the classes last
Rule = Callable[..., Any]  # takes the arguments of a call, and returns None to decline it

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16

# These reach the memory without an ATen op, or are called where torch keeps subclasses from seeing one.
_RAW_READERS = [
    "numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_",
    "is_shared", "apply_", "map_", "map2_", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__",
    "__format__", "__float__", "__int__", "__bool__",
]  # fmt: skip
_SNAPSHOTS = Tensor.clone, torch.clone  # of detached logits, these are meant to outlast the weights


class Store:
    """What a storage is to an ordinary tensor: a matrix, which views share. It has a source, or is filled."""

    def __init__(self, source: Source) -> None:
        self.source: Source | None = source
        self.elements, self.dtype, self.device = source.count * source.width, source.dtype, source.device
        self.data: Tensor | None = None
        self._is_checkpointed = False
        self._fingerprint: fingerprints.Fingerprint | None = None

    def usable_source(self) -> Source | None:
        """Checkpointing makes its calls twice, and both must save the same, even if the store is filled in between."""
        under_hooks = _torch.saving_is_customised()
        if self.data is None:
            self._is_checkpointed |= under_hooks
            return self.source
        is_needed = under_hooks and self.source is not None
        return self.source if is_needed and fingerprints.take(self.data) == self._fingerprint else None

    def filled(self) -> Tensor:
        if self.data is None:
            assert self.source is not None
            with torch.inference_mode(False):
                self.data = walks.whole(self.source)
            for use in uses_behind(self.source):
                use.was_computed_whole = True
            if self._is_checkpointed:
                self._fingerprint = fingerprints.take(self.data)
            else:
                self.source = None
        return self.data


class DeferredLogits(Tensor):
    """The result of a head under `defer_logits`, or its gradient. Use it as any tensor."""

    _store: Store
    _above_autograd: ClassVar[dict[object, Rule]] = {}  # by torch's function
    _below_autograd: ClassVar[dict[object, Rule]] = {}  # by ATen op; these take the op first

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


def _view(store: Store, like: Tensor) -> DeferredLogits:
    tensor: DeferredLogits = _torch.without_memory(DeferredLogits, like, store.elements, store.device)
    if storages.CAN_LOCK:  # C++ that reads it without asking would else read address 0
        storages.set_locked(_torch.own_storage(tensor), True)
    tensor._store = store
    return tensor


@functools.cache
def _refuse_to_share_data() -> object:
    """`other.data = logits` reaches no method of theirs, and would leave `other` without memory."""

    def check(tensor: Tensor, data: Tensor) -> None:
        if isinstance(tensor, DeferredLogits):
            raise RuntimeError("deferred logits cannot be given other `.data`: use `logits.data.copy_(values)`")
        if isinstance(data, DeferredLogits):
            raise RuntimeError("deferred logits cannot be another tensor's `.data`: use `logits.detach().clone()`")

    return _torch.before_sharing_data(check)


def _on_meta(tensor: DeferredLogits) -> Tensor:
    whole = torch.empty(tensor._store.elements, dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _values(tensor: DeferredLogits) -> Tensor:
    return tensor._store.filled().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def deferred(source: Source, shape: Sequence[int], order: Order | None = None) -> DeferredLogits:
    """A new tensor, dense in this order of its dims."""
    _refuse_to_share_data()
    like = torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=source.dtype, device="meta")
    return _view(Store(source), like)


def order_of(tensor: Tensor) -> Order | None:
    """Its dims from the widest step to the narrowest. None unless that one walks along a row of its store."""
    classes = [dim for dim in range(tensor.dim()) if tensor.stride(dim) == 1 and tensor.shape[dim] > 1]
    if len(classes) != 1:
        return None
    strides, others = tensor.stride(), with_last(tensor, classes[0])[:-1]
    widest_first = iter(sorted((dim for dim in others if strides[dim]), key=lambda dim: -strides[dim]))
    return (*(next(widest_first) if strides[dim] else dim for dim in others), classes[0])  # expanded dims stay


def with_last(tensor: Tensor, dim: int) -> Order:
    return (*(each for each in range(tensor.dim()) if each != dim), dim)


def dims_in(tensor: Tensor, given: object) -> list[int] | None:
    """The dims that a `dim` argument names, counted from 0. None if torch may refuse it."""
    dims: list[Any] = [plain(dim) for dim in (given if isinstance(given, (tuple, list, range)) else [given])]
    if not all(type(dim) is int and -tensor.dim() <= dim < tensor.dim() for dim in dims):
        return None
    dims = [dim % tensor.dim() for dim in dims]
    return dims if len(set(dims)) == len(dims) else None


def matrix_of(tensor: object, order: Order | None = None) -> Source | None:
    """The tensor with its dims in this order, and all but the last flattened; if it is deferred, and that can be."""
    if not isinstance(tensor, DeferredLogits) or not tensor.dim() or not tensor.numel():
        return None
    *others, last = order or range(tensor.dim())
    if tensor.stride(last) != 1 or (source := tensor._store.usable_source()) is None:
        return None
    first_row, first_column = divmod(int(tensor.storage_offset()), source.width)
    rows = np.array(first_row)
    for dim in others:
        step, rest = divmod(tensor.stride(dim), source.width)
        if rest and tensor.shape[dim] > 1:
            return None
        rows = rows[..., None] + np.arange(tensor.shape[dim]) * step
    if first_column + tensor.shape[last] > source.width:
        return None
    return window(source, rows.reshape(-1), first_column, tensor.shape[last])


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DeferredLogits) -> Tensor:
        return _values(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


def whole(tensor: DeferredLogits) -> Tensor:
    """An ordinary tensor with the same memory and history."""
    if tensor.is_leaf:
        return _values(tensor).detach().requires_grad_(tensor.requires_grad)
    with torch.inference_mode(False), torch.enable_grad():
        return _Whole.apply(tensor)


def _read_whole(func: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.outside_compiler
    def read(*args: Any, **kwargs: Any) -> Any:
        with _torch.outside_subclasses():
            given = [whole(each) if isinstance(each, DeferredLogits) else each for each in args]
            result = func(*given, **kwargs)
        return args[0] if result is given[0] else result

    return read


# As methods too: hooks run inside our `__torch_function__`, where that is off.
_reading_whole: dict[object, Callable[..., Any]] = {}
for _name in filter(functools.partial(hasattr, Tensor), _RAW_READERS):
    _reading_whole[getattr(Tensor, _name)] = _read_whole(getattr(Tensor, _name))
    setattr(DeferredLogits, _name, _reading_whole[getattr(Tensor, _name)])
DeferredLogits.__cuda_array_interface__ = property(_read_whole(operator.attrgetter("__cuda_array_interface__")))  # type: ignore[assignment,method-assign]


@_torch.outside_compiler
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.outside_subclasses():
        if func in _reading_whole:
            return _reading_whole[func](*args, **kwargs)
        if func in _SNAPSHOTS and args and not (args[0].requires_grad or _torch.is_transforming()):
            return func(whole(args[0]), **kwargs)
        rule = DeferredLogits._above_autograd.get(func)
        if rule is not None and not _torch.is_transforming() and (result := rule(*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


@_torch.outside_compiler
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.outside_torch_function():
        # Autograd breaks up ops such as `reshape`, which may or may not give a view. In inference mode, nothing has.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(args[0] if args else None, DeferredLogits) and (views := _as_views(op, args, kwargs)) is not None:
            return views
        rule = DeferredLogits._below_autograd.get(op)
        if rule is not None and (result := rule(op, *args, **kwargs)) is not None:
            return result
        return _on_values(op, args, kwargs)


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given: dict[int, Tensor] = {}  # by the id of its values

    def values_of(tensor: DeferredLogits) -> Tensor:
        values = _values(tensor)
        given[id(values)] = tensor
        return values

    def as_given(result: Tensor) -> Tensor:
        tensor = given.get(id(result), result)
        if tensor is not result and tensor.shape != result.shape:
            raise RuntimeError(_no_resizing(op))
        return tensor

    plain_args, plain_kwargs = _torch.pytree.tree_map_only(DeferredLogits, values_of, (args, kwargs))
    return _torch.pytree.tree_map_only(Tensor, as_given, op(*plain_args, **plain_kwargs))


def _no_resizing(op: object) -> str:
    return f"deferred logits cannot be given other memory by {op}: assign a new tensor instead"


def _as_views(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An op that changes only shapes and strides is run on a tensor that has nothing else."""
    first, op = args[0], aten.view.default if op is aten._unsafe_view.default else op
    if torch.Tag.inplace_view in op.tags:
        if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise RuntimeError(_no_resizing(op))
        _torch.restride(first, op(_on_meta(first), *args[1:], **kwargs))
        return first
    if not op.is_view or op.overloadpacket in (aten.view_as_complex, aten._neg_view) or op is aten.view.dtype:
        return None
    likes = op(_on_meta(first), *args[1:], **kwargs)
    # A view of an ordinary tensor is one too, even in inference mode.
    is_odd = torch.is_inference_mode_enabled() != first.is_inference()
    with torch.inference_mode(first.is_inference()) if is_odd else contextlib.nullcontext():
        return _torch.pytree.tree_map_only(Tensor, lambda like: _view(first._store, like), likes)
