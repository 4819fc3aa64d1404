"""Which products of a model are deferred.

A head is told by its shape at first, and then by what becomes of its result. A wrong guess costs memory, never a wrong
value: an op that needs the whole of deferred logits gets them.
"""

import collections
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as TF
from torch import Tensor

from ... import _torch
from ..._host.tensors import tensors_in
from ..._ops.losses import tiled
from ..._ops.losses.linear_cross_entropy import dtype_of_product
from ..._runtime import gate, watch
from .generation import SmallCalls
from .notices import Notice, ProductUsage
from .product import HeadProduct
from .tensor import deferred, matrix_of

# A head at first sight. The inner layers of transformers widen by up to 5.3 times, or twice that if fused with a gate.
_SURE_CLASSES, _SURE_WIDENING = 8192, 6
FEWEST_CLASSES = 1024  # of one that is seen to feed a loss
FEWEST_LOGITS = 1 << 17
# Without gradients, unless the logits outweigh the weight. To generate a token, hashing that would outlast using it.
_FEWEST_ROWS_TO_EVALUATE = 256


class _DeferredLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, usage: ProductUsage, is_private: bool
    ) -> Tensor:
        needs, ctx.shape = ctx.needs_input_grad, input.shape
        ctx.save_for_backward(input if needs[1] else None, weight if needs[0] else None)
        product = HeadProduct(input.reshape(-1, input.shape[-1]), weight, bias, usage, is_private)
        watch.note_copy(input.nbytes)
        return deferred(product, (*input.shape[:-1], len(weight)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        operands = None if input is None else input.reshape(-1, ctx.shape[-1]), weight, ctx.needs_input_grad[2]
        if not torch.is_grad_enabled() and (matrix := matrix_of(grad)) is not None:
            of_input, of_weight, of_bias = tiled.linear_backward(matrix, *operands)
        else:
            of_input, of_weight, of_bias = tiled.linear_backward_by_torch(grad.reshape(-1, grad.shape[-1]), *operands)
        return None if of_input is None else of_input.reshape(ctx.shape), of_weight, of_bias, None, None


def deferred_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, usage: ProductUsage, is_private: bool
) -> Tensor:
    """The call that the recorder sees in place of torch's. It saves what torch's would."""
    bias = None if bias is None else bias.to(weight.dtype)
    return _DeferredLinear.apply(input.to(weight.dtype), weight, bias, usage, is_private)


def looks_like_a_head(classes: int, features: int) -> bool:
    return classes >= max(_SURE_CLASSES, _SURE_WIDENING * features)


class _Layer(NamedTuple):
    """A product, as it is known from one step to the next. Its weight may be a new tensor each time."""

    classes: int
    features: int
    number: int  # among those of this shape, in one forward pass
    source: int  # the features before a product that leads straight to it, as LoRA's first factor does; else 0

    def looks_like_a_head(self) -> bool:
        """Before it is known where its result goes."""
        return looks_like_a_head(self.classes, max(self.features, self.source))

    def fewest_rows(self) -> float:
        """For which deferring it pays."""
        to_evaluate = 0 if torch.is_grad_enabled() else min(self.features, _FEWEST_ROWS_TO_EVALUATE)
        return max(FEWEST_LOGITS / self.classes, to_evaluate)


class KnownHeads:
    """What is remembered of a model's wide layers."""

    def __init__(self) -> None:
        self.is_head: dict[_Layer, bool] = {}  # for those that a pass has shown to be one, or to be none
        self.small_calls = SmallCalls()


PRODUCTS = {TF.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}
LOSSES = {
    TF.cross_entropy, TF.log_softmax, torch.log_softmax, Tensor.log_softmax, torch.logsumexp, Tensor.logsumexp,
}  # fmt: skip
WATCHED = frozenset(PRODUCTS | LOSSES)


class Heads:
    """Serves one forward pass."""

    def __init__(self, known: KnownHeads, tell: Callable[[Notice], None], arguments: object) -> None:
        self._known, self._tell = known, tell
        self._learns = torch.is_grad_enabled()  # an evaluation reads what training does not
        self._call = None if self._learns else known.small_calls.sizes_of(arguments)
        self._room = math.inf  # how many times more rows the wide layers could take, and not be worth deferring
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._usages: dict[_Layer, ProductUsage | None] = {}
        self._last: _Layer | None = None  # if no other product has followed it
        self._sizes_in_losses: set[int] = set()
        self._product: tuple[weakref.ref[Tensor], int] | None = None  # the last one's result, and its input's width

    def arguments_for(self, func: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Those of `deferred_linear`, if that is to be called instead of one of the `WATCHED` functions."""
        if func in LOSSES:
            self._sizes_in_losses |= _class_counts(tensors_in((args, kwargs))[:1])
            return None
        self._last = None
        if func is TF.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            input, weight, bias = named.get("input"), named.get("weight"), named.get("bias")
            if _is_wide(weight, 0) and _fit(input, weight, bias):
                return self._deferring(input, weight, bias)
        elif len(args) == 2 and not kwargs and _is_wide(args[1], 1):
            input, weight = args[0], args[1].t()
            if _fit(input, weight, None) and (input.dim() == 2 or func not in (torch.mm, Tensor.mm)):
                return self._deferring(input, weight, None)
        return None

    def note_result(self, func: Callable[..., object], args: tuple[Any, ...], result: object) -> None:
        """Of one of the `WATCHED` functions, which was not deferred."""
        if func in PRODUCTS and type(result) is Tensor and args and type(args[0]) is Tensor:
            with _torch.outside_torch_function():
                self._product = None if args[0].is_nested else (weakref.ref(result), args[0].shape[-1])

    def has_met(self, classes: int) -> bool:
        """Whether a product of this width could have been deferred."""
        return any(shape[0] == classes for shape in self._counts)

    def _deferring(self, input: Any, weight: Any, bias: Any) -> Any:
        shape = len(weight), weight.shape[1]
        self._counts[shape] += 1
        source = self._product[1] if self._product is not None and self._product[0]() is input else 0
        self._last = layer = _Layer(*shape, self._counts[shape], source)
        self._usages[layer], rows = None, input.shape[:-1].numel()
        self._room = min(self._room, layer.fewest_rows() / max(rows, 1))
        dtype = dtype_of_product(input, weight, bias)
        if dtype is None or rows < layer.fewest_rows() or not self._known.is_head.get(layer, layer.looks_like_a_head()):
            return None
        self._usages[layer] = usage = ProductUsage(rows * layer.classes)
        return input, weight.to(dtype), bias, usage, weight.dtype != dtype

    def learn(self, output: object) -> None:
        """Call at the end of the forward pass. A head stays one, even in steps that need its logits whole."""
        if self._call is not None:
            self._known.small_calls.note(self._call, self._room)
        returned, is_head = _class_counts(tensors_in(output)), self._known.is_head
        for layer, usage in self._usages.items():
            is_last = layer.number == self._counts[layer.classes, layer.features]
            is_returned = layer == self._last or (is_last and layer.classes in returned)
            is_output = is_returned and looks_like_a_head(layer.classes, layer.features)
            stayed_in_tiles = usage is not None and not usage.was_materialized
            seems_one = is_output or stayed_in_tiles or (is_last and layer.classes in self._sizes_in_losses)
            if self._learns and (seems_one or usage is not None):
                is_head[layer] = is_head.get(layer, False) or seems_one
            if usage is not None and (seems_one or is_head.get(layer)):
                usage.confirm(self._tell)


def _class_counts(tensors: list[Tensor]) -> set[int]:
    """How many classes they might have."""
    with _torch.outside_torch_function():
        return {size for tensor in tensors if not tensor.is_nested for size in tensor.shape[1:]}


def _is_wide(weight: Any, dim: int) -> bool:
    return gate.serves(weight) and weight.dim() == 2 and weight.shape[dim] >= FEWEST_CLASSES


def _fit(input: Any, weight: Any, bias: Any) -> bool:
    return (
        gate.serves_all(input, weight, *(() if bias is None else (bias,)))
        and input.dim() > 1
        and input.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and not _torch.saving_is_customised()
        and not gate.backend_of(input).is_capturing()
    )
