"""A tensor whose values are computed only where they are needed.

It lies below autograd, so its history, views, version and hooks are torch's own. An op that has no handler here gets
the values, which are then computed once and stay.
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
from ..._ops.losses import tiled
from ..._ops.losses.lazy import LazyMatrix, submatrix
from ..._runtime import fingerprints
from ..._runtime.scalars import plain
from .product import usages_behind

aten = torch.ops.aten
Order = tuple[int, ...]  # of all dims, with that of the classes last
Handler = Callable[..., Any]  # takes the arguments of a call, and returns None to decline it

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16

# These reach the memory without an ATen op, or are called where torch keeps subclasses from seeing one.
_RAW_READERS = [
    "numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_",
    "is_shared", "apply_", "map_", "map2_", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__",
    "__format__", "__float__", "__int__", "__bool__",
]  # fmt: skip
_SNAPSHOTS = Tensor.clone, torch.clone  # of detached logits, these are meant to outlast the weights


class LazyStorage:
    """What a storage is to an ordinary tensor: a matrix, which views share. It is lazy until materialized."""

    def __init__(self, matrix: LazyMatrix) -> None:
        self.matrix: LazyMatrix | None = matrix
        self.elements, self.dtype, self.device = matrix.count * matrix.width, matrix.dtype, matrix.device
        self.data: Tensor | None = None
        self._is_checkpointed = False
        self._fingerprint: fingerprints.Fingerprint | None = None

    def usable_matrix(self) -> LazyMatrix | None:
        """Checkpointing makes its calls twice, and both must save the same, even if it is materialized in between."""
        under_hooks = _torch.saving_is_customised()
        if self.data is None:
            self._is_checkpointed |= under_hooks
            return self.matrix
        is_needed = under_hooks and self.matrix is not None
        return self.matrix if is_needed and fingerprints.take(self.data) == self._fingerprint else None

    def materialize(self) -> Tensor:
        if self.data is None:
            assert self.matrix is not None
            with torch.inference_mode(False):
                self.data = tiled.materialize(self.matrix)
            for usage in usages_behind(self.matrix):
                usage.was_materialized = True
            if self._is_checkpointed:
                self._fingerprint = fingerprints.take(self.data)
            else:
                self.matrix = None
        return self.data


class DeferredLogits(Tensor):
    """The result of a head under `defer_logits`, or its gradient. Use it as any tensor."""

    _lazy_storage: LazyStorage
    _above_autograd: ClassVar[dict[object, Handler]] = {}  # by torch's function
    _below_autograd: ClassVar[dict[object, Handler]] = {}  # by ATen op; these take the op first

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


def _view(storage: LazyStorage, like: Tensor) -> DeferredLogits:
    tensor: DeferredLogits = _torch.without_memory(DeferredLogits, like, storage.elements, storage.device)
    if storages.CAN_LOCK:  # C++ that reads it without asking would else read address 0
        storages.set_locked(_torch.own_storage(tensor), True)
    tensor._lazy_storage = storage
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
    flat = torch.empty(tensor._lazy_storage.elements, dtype=tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _values(tensor: DeferredLogits) -> Tensor:
    return tensor._lazy_storage.materialize().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def deferred(matrix: LazyMatrix, shape: Sequence[int], order: Order | None = None) -> DeferredLogits:
    """A new tensor, dense in this order of its dims."""
    _refuse_to_share_data()
    like = torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=matrix.dtype, device="meta")
    return _view(LazyStorage(matrix), like)


def order_of(tensor: Tensor) -> Order | None:
    """Its dims from the widest step to the narrowest. None unless that one runs along a row of its storage."""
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


def matrix_of(tensor: object, order: Order | None = None) -> LazyMatrix | None:
    """The tensor with its dims in this order, and all but the last flattened; if it is deferred, and that can be."""
    if not isinstance(tensor, DeferredLogits) or not tensor.dim() or not tensor.numel():
        return None
    *others, last = order or range(tensor.dim())
    if tensor.stride(last) != 1 or (matrix := tensor._lazy_storage.usable_matrix()) is None:
        return None
    first_row, first_column = divmod(int(tensor.storage_offset()), matrix.width)
    rows = np.array(first_row)
    for dim in others:
        step, rest = divmod(tensor.stride(dim), matrix.width)
        if rest and tensor.shape[dim] > 1:
            return None
        rows = rows[..., None] + np.arange(tensor.shape[dim]) * step
    if first_column + tensor.shape[last] > matrix.width:
        return None
    return submatrix(matrix, rows.reshape(-1), first_column, tensor.shape[last])


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DeferredLogits) -> Tensor:
        return _values(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


def materialized(tensor: DeferredLogits) -> Tensor:
    """An ordinary tensor with the same memory and history."""
    if tensor.is_leaf:
        return _values(tensor).detach().requires_grad_(tensor.requires_grad)
    with torch.inference_mode(False), torch.enable_grad():
        return _Materialize.apply(tensor)


def _materializing(func: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.outside_compiler
    def read(*args: Any, **kwargs: Any) -> Any:
        with _torch.outside_subclasses():
            given = [materialized(each) if isinstance(each, DeferredLogits) else each for each in args]
            result = func(*given, **kwargs)
        return args[0] if result is given[0] else result

    return read


# As methods too: hooks run inside our `__torch_function__`, where that is off.
_materializing_methods: dict[object, Callable[..., Any]] = {}
for _name in filter(functools.partial(hasattr, Tensor), _RAW_READERS):
    _materializing_methods[getattr(Tensor, _name)] = _materializing(getattr(Tensor, _name))
    setattr(DeferredLogits, _name, _materializing_methods[getattr(Tensor, _name)])
DeferredLogits.__cuda_array_interface__ = property(_materializing(operator.attrgetter("__cuda_array_interface__")))  # type: ignore[assignment,method-assign]


@_torch.outside_compiler
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.outside_subclasses():
        if func in _materializing_methods:
            return _materializing_methods[func](*args, **kwargs)
        if func in _SNAPSHOTS and args and not (args[0].requires_grad or _torch.is_transforming()):
            return func(materialized(args[0]), **kwargs)
        handler = DeferredLogits._above_autograd.get(func)
        if handler is not None and not _torch.is_transforming() and (result := handler(*args, **kwargs)) is not None:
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
        handler = DeferredLogits._below_autograd.get(op)
        if handler is not None and (result := handler(op, *args, **kwargs)) is not None:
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
        return _torch.pytree.tree_map_only(Tensor, lambda like: _view(first._lazy_storage, like), likes)
