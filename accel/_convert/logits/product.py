"""The product behind deferred logits. It reads the head's weight long after forward, so it guards that."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _torch
from ..._host import views
from ..._ops.losses import tiled
from ..._ops.losses.lazy import LazyMatrix, Product, Rows, TileFunction, selector
from ..._runtime import fingerprints
from .notices import ProductUsage

_CHANGED = (
    "these logits were deferred, and the head's weight has been changed or freed since the forward pass, so they can "
    "no longer be computed. Keep `logits.detach().clone()` from before the change, or convert without defer_logits."
)


class HeadProduct(Product):
    """Its input and bias are private copies. The weight is too large, so it is shared until `unshare_weight`."""

    def __init__(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, usage: ProductUsage, is_private: bool
    ) -> None:
        is_lasting = _torch.is_lasting_parameter(weight)  # before `detach` shares its storage
        super().__init__(input.clone(), weight.detach(), None if bias is None else bias.clone())
        self.usage = usage
        self._fingerprint: fingerprints.Fingerprint | None = None  # of a weight that others can change
        self._logits: Tensor | None = None
        if is_private:
            return
        if is_lasting:
            self._fingerprint = fingerprints.take(weight)
            watch_optimizers()  # for a model that was unpickled
            _sharing_a_weight.add(self)
        else:
            self._keep(self.weight.clone)

    def check(self) -> None:
        if not self._is_intact():
            raise RuntimeError(_CHANGED)

    def multiplier(self, rows: Rows) -> TileFunction:
        if (logits := self._logits) is None:
            return super().multiplier(rows)
        chosen = selector(rows, self.device)
        return lambda columns: logits[chosen, columns]

    def _is_intact(self) -> bool:
        """Versions miss fused optimizers and `.data`, so this reads the weight. On a GPU it synchronises."""
        if self._fingerprint is None:
            return True
        return views.memory_of(self.weight) is not None and bool(fingerprints.take(self.weight) == self._fingerprint)

    def unshare_weight(self, copies: dict[object, Tensor]) -> None:
        """Takes a copy, before the weight changes. Products of one weight share its entry in `copies`."""
        weight = self.weight
        if self._is_intact():
            key = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
            self._keep(lambda: copies[key] if key in copies else copies.setdefault(key, weight.clone()))
        _sharing_a_weight.discard(self)

    def _keep(self, copy_of_weight: Callable[[], Tensor]) -> None:
        """The logits or the weight, whichever is smaller."""
        if self.count < self.weight.shape[1]:
            self._logits = tiled.materialize(Product(self.input, self.weight, self.bias))
            self.weight = self.weight.new_empty(0)
        else:
            self.weight = copy_of_weight()
        self._fingerprint = None


def usages_behind(matrix: LazyMatrix) -> list[ProductUsage]:
    return [each.usage for each in matrix.parts() if isinstance(each, HeadProduct)]


_sharing_a_weight: weakref.WeakSet[HeadProduct] = weakref.WeakSet()


class UnsharingClosure(functools.partial[object]):
    """A closure for `step` that calls `unshare_weights` as it goes, so nothing is copied before backward's peak."""


def unshare_weights(params: Iterable[Tensor]) -> None:
    """Call before these change."""
    if not _sharing_a_weight:
        return
    with _torch.outside_torch_function():
        stepped = {_torch.storage_address(param) for param in params if _torch.has_storage(param)}
        copies: dict[object, Tensor] = {}
        for product in list(_sharing_a_weight):
            if _torch.storage_address(product.weight) in stepped:
                product.unshare_weight(copies)


@_torch.outside_compiler
def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args` starts with the optimizer. A closure makes its logits later than this, as under Lightning."""

    def unshare() -> None:
        unshare_weights(param for group in optimizer.param_groups for param in group["params"])

    closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
    if not isinstance(closure, UnsharingClosure):
        unshare()
    if not callable(closure) or list(inspect.signature(optimizer.step).parameters)[:1] != ["closure"]:
        return None

    def then_unshare(*given: object, **named: object) -> object:
        loss = closure(*given, **named)
        unshare()
        return loss

    return ((args[0], then_unshare, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_unshare})


@functools.cache
def watch_optimizers() -> None:
    """From now on, every optimizer's step first unshares the weights that it may change."""
    register_optimizer_step_pre_hook(_before_step)
