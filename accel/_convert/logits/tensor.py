"""A tensor whose values are computed only where they are needed.

It lies below autograd, so its history, views, version and hooks are torch's own. An op that has no handler here gets
the values, which are then computed once and stay.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import _torch
from ..._host import storages
from ..._ops.losses.lazy import LazyMatrix, submatrix
from . import notices
from .layouts import Order, in_own_order, order_of, place_of
from .storage import LazyStorage, computed

aten = torch.ops.aten
Handler = Callable[..., Any]  # takes the arguments of a call, and returns None to decline it

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16
DEEPEST = 100  # a loop could else build an expression that is deeper than Python's stack
_FEW_CLASSES = 1 / 16  # of a row: an op gets so many without the rest
_MOST_COPIES = 16

# These reach the memory without an ATen op, or are called where torch keeps subclasses from seeing one.
_RAW_READERS = [
    "numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_",
    "is_shared", "apply_", "map_", "map2_", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__",
    "__format__", "__float__", "__int__", "__bool__",
]  # fmt: skip
_STORING = aten.detach.default, aten.clone.default, aten.new_empty_strided.default  # how a leaf takes its gradient
_SNAPSHOTS = Tensor.clone, torch.clone  # of detached logits, these are meant to outlast the weights


class DeferredLogits(Tensor):
    """The result of a head under `defer_logits`, or its gradient. Use it as any tensor."""

    _lazy_storage: LazyStorage
    _above_autograd: ClassVar[dict[object, Handler]] = {}  # by torch's function
    _below_autograd: ClassVar[dict[object, Handler]] = {}  # by ATen op; these take the op first
    _for_other_ops: ClassVar[list[Handler]] = []  # and so do these

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


def _view(storage: LazyStorage, like: Tensor) -> DeferredLogits:
    tensor: DeferredLogits = _torch.without_memory(DeferredLogits, like, storage.elements, storage.device)
    # C++ that reads it without asking would else read address 0. But the profiler notes each address, and would fail.
    if storages.CAN_LOCK and not _torch.is_profiling():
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


def values_of(tensor: DeferredLogits) -> Tensor:
    """An ordinary tensor in its memory, which all of its storage gets."""
    return tensor._lazy_storage.materialize().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def deferred(matrix: LazyMatrix, shape: Sequence[int], order: Order | None = None) -> DeferredLogits:
    """A new tensor, dense in this order of its dims."""
    _refuse_to_share_data()
    like = torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=matrix.dtype, device="meta")
    return _view(LazyStorage(matrix), like)


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, DeferredLogits) and tensor._lazy_storage.usable_matrix() is not None


def matrix_of(tensor: object, order: Order | None = None) -> LazyMatrix | None:
    """The tensor with its dims in this order, and all but the last flattened; if it is deferred, and that can be."""
    if not isinstance(tensor, DeferredLogits) or not tensor.dim() or not tensor.numel():
        return None
    order = order or tuple(range(tensor.dim()))
    if (matrix := tensor._lazy_storage.usable_matrix()) is None or not (place := place_of(tensor, order, matrix.width)):
        return None
    return submatrix(matrix, *place, tensor.shape[order[-1]])


def has_few_classes(tensor: object) -> bool:
    """Whether it is a narrow view of logits that are not computed yet, as `logits[..., 0]` is."""
    if not isinstance(tensor, DeferredLogits) or (matrix := tensor._lazy_storage.matrix) is None:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    classes = math.prod(size for size, step in steps if step % matrix.width)
    return tensor._lazy_storage.data is None and classes <= _FEW_CLASSES * matrix.width


def _copy_of_values(tensor: Tensor) -> Tensor | None:
    """It leaves the storage lazy. None once a loop has done that so often that computing all would be cheaper."""
    if not isinstance(tensor, DeferredLogits) or (storage := tensor._lazy_storage).data is not None:
        return None
    order = order_of(tensor)
    matrix = matrix_of(tensor if order else tensor.unsqueeze(-1), order)
    if matrix is None or storage.copies >= _MOST_COPIES:
        return None
    storage.copies += 1
    values = computed(matrix)
    return (in_own_order(values, tensor.shape, order) if order else values.view(tensor.shape)).detach()


def values_to_read(tensor: Tensor) -> Tensor:
    """An ordinary tensor with its values, which nobody may write to."""
    if not isinstance(tensor, DeferredLogits):
        return tensor
    copy = _copy_of_values(tensor) if has_few_classes(tensor) else None
    return values_of(tensor) if copy is None else copy


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DeferredLogits) -> Tensor:
        return values_of(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


def materialized(tensor: DeferredLogits) -> Tensor:
    """An ordinary tensor with the same memory and history."""
    if tensor.is_leaf:
        return values_of(tensor).detach().requires_grad_(tensor.requires_grad)
    with torch.inference_mode(False), torch.enable_grad():
        return _Materialize.apply(tensor)


def _materializing(func: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.outside_compiler
    def read(*args: Any, **kwargs: Any) -> Any:
        with _torch.outside_subclasses(), notices.calling(func):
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
    with _torch.outside_subclasses(), notices.calling(func):
        if func in _materializing_methods:
            return _materializing_methods[func](*args, **kwargs)
        if func in _SNAPSHOTS and args and not (args[0].requires_grad or _torch.is_transforming()):
            copy = None if kwargs else _copy_of_values(args[0])
            return func(materialized(args[0]), **kwargs) if copy is None else copy
        handler = DeferredLogits._above_autograd.get(func)
        if handler is not None and not _torch.is_transforming() and (result := handler(*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


@_torch.outside_compiler
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.outside_torch_function(), notices.calling(op):
        _check_writes(op, args, kwargs)
        if op in _STORING and _is_for_an_ordinary_leaf():
            return op(*_torch.pytree.tree_map_only(DeferredLogits, _ordinary, args), **kwargs)
        handler = DeferredLogits._below_autograd.get(op)
        for each in DeferredLogits._for_other_ops if handler is None else [handler]:
            if (result := each(op, *args, **kwargs)) is not None:
                return result
        # Autograd breaks up ops such as `reshape`, which may or may not give a view. In inference mode, nothing has.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(args[0] if args else None, DeferredLogits) and (views := _as_views(op, args, kwargs)) is not None:
            return views
        return _on_values(op, args, kwargs)


def _check_writes(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """After a write, autograd makes a subclass's views again by the ops that made them, but for those in place."""
    for tensor in _torch.written_by(op, args, kwargs):
        if not isinstance(tensor, DeferredLogits):
            continue
        if tensor._lazy_storage.has_a_reshaped_view:
            raise RuntimeError(
                "deferred logits cannot be changed in place once a view of them has been reshaped in place, as by "
                "`squeeze_` or `transpose_`: use `squeeze` or `transpose` there"
            )
        if torch.Tag.inplace_view in op.tags and tensor.requires_grad and _torch.base_of(tensor) is not tensor:
            tensor._lazy_storage.has_a_reshaped_view = True


def _is_for_an_ordinary_leaf() -> bool:
    """Whether autograd is storing a `.grad`, which must outlast the weights."""
    leaf = getattr(_torch.running_node(), "variable", None)
    return isinstance(leaf, Tensor) and not isinstance(leaf, DeferredLogits)


def _ordinary(tensor: DeferredLogits) -> Tensor:
    copy = _copy_of_values(tensor) if order_of(tensor) else None
    return values_of(tensor) if copy is None else copy


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given: dict[int, Tensor] = {}  # by the id of its values
    only_reads = not (getattr(op, "is_view", True) or _torch.written_by(op, args, kwargs))

    def as_values(tensor: DeferredLogits) -> Tensor:
        values = values_to_read(tensor) if only_reads else values_of(tensor)
        given[id(values)] = tensor
        return values

    def as_given(result: Tensor) -> Tensor:
        tensor = given.get(id(result), result)
        if tensor is not result and tensor.shape != result.shape:
            raise RuntimeError(_no_resizing(op))
        return tensor

    plain_args, plain_kwargs = _torch.pytree.tree_map_only(DeferredLogits, as_values, (args, kwargs))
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
