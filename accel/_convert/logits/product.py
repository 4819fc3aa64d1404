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
from ..._ops.losses import walks
from ..._ops.losses.sources import Product, Reader, Rows, Source, Stored
from ..._runtime import fingerprints

_CHANGED = (
    "these logits were deferred, and the head's weight has been changed or freed since the forward pass, so they can "
    "no longer be computed. Keep `logits.detach().clone()` from before the change, or convert without defer_logits."
)


class Use:
    """What became of one deferred product. It outlives the product, and holds no tensor."""

    was_computed_whole = False


class HeadProduct(Product):
    """Its input and bias are private copies. The weight is too large for that, and is read in place until `pin`."""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None, use: Use, is_private: bool) -> None:
        is_lasting = _torch.is_lasting_parameter(weight)  # before `detach` shares its storage
        super().__init__(input.clone(), weight.detach(), None if bias is None else bias.clone())
        self.use = use
        self._fingerprint: fingerprints.Fingerprint | None = None  # of a weight that others can change
        self._logits: Stored | None = None
        if is_private:
            return
        if is_lasting:
            self._fingerprint = fingerprints.take(weight)
            watch_optimizers()  # for a model that was unpickled
            _borrowing.add(self)
        else:
            self._keep(self.weight.clone)

    def multiplier(self, rows: Rows) -> Reader:
        if self._logits is not None:
            return self._logits.reader(rows, {})
        if not self._is_intact():
            raise RuntimeError(_CHANGED)
        return super().multiplier(rows)

    def _is_intact(self) -> bool:
        """Versions miss fused optimizers and `.data`, so this reads the weight. On a GPU it synchronises."""
        if self._fingerprint is None:
            return True
        return views.memory_of(self.weight) is not None and bool(fingerprints.take(self.weight) == self._fingerprint)

    def pin(self, copies: dict[object, Tensor]) -> None:
        """Call before the weight changes. Products of one weight share its entry in `copies`."""
        weight = self.weight
        if self._is_intact():
            key = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
            self._keep(lambda: copies[key] if key in copies else copies.setdefault(key, weight.clone()))
        _borrowing.discard(self)

    def _keep(self, copy_of_weight: Callable[[], Tensor]) -> None:
        """The logits or the weight, whichever is smaller."""
        if self.count < self.weight.shape[1]:
            self._logits = Stored(walks.whole(Product(self.input, self.weight, self.bias)), self.count, self.width)
            self.weight = self.weight.new_empty(0)
        else:
            self.weight = copy_of_weight()
        self._fingerprint = None


def uses_behind(source: Source) -> list[Use]:
    seen, waiting = {source}, [source]
    while waiting:
        new = set(waiting.pop().inputs) - seen
        seen |= new
        waiting += new
    return [each.use for each in seen if isinstance(each, HeadProduct)]


_borrowing: weakref.WeakSet[HeadProduct] = weakref.WeakSet()


class PinsForItself(functools.partial[object]):
    """A closure for `step` that calls `pin_for` as it goes, so that nothing is copied ahead of backward's peak."""


def pin_for(params: Iterable[Tensor]) -> None:
    """Call before these change."""
    if not _borrowing:
        return
    with _torch.outside_torch_function():
        stepped = {_torch.storage_address(param) for param in params if _torch.has_storage(param)}
        copies: dict[object, Tensor] = {}
        for product in list(_borrowing):
            if _torch.storage_address(product.weight) in stepped:
                product.pin(copies)


@_torch.outside_compiler
def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args` starts with the optimizer. A closure makes its logits later than this, as under Lightning."""

    def pin() -> None:
        pin_for(param for group in optimizer.param_groups for param in group["params"])

    closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
    if not isinstance(closure, PinsForItself):
        pin()
    if not callable(closure) or list(inspect.signature(optimizer.step).parameters)[:1] != ["closure"]:
        return None

    def then_pin(*given: object, **named: object) -> object:
        loss = closure(*given, **named)
        pin()
        return loss

    return ((args[0], then_pin, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_pin})


@functools.cache
def watch_optimizers() -> None:
    """From now on, every optimizer's step first pins the products whose weight it may change."""
    register_optimizer_step_pre_hook(_before_step)
