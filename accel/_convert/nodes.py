"""Swaps what torch's autograd nodes saved: for a recipe, or for nothing."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import _torch
from .._host import views
from .._ops.masked import function as masked
from .._rules import masked as rules
from .._runtime.layout import Layout
from .ledger import FEWEST_ELEMENTS, Ledger
from .recipes import Kept, Saved, live_view

# A rebuilt tensor is right to rounding, so only nodes that are smooth in it may have one. Others, such as amax,
# compare what they saved for equality, or have a slope that jumps, as ELU, hardswish and softplus do.
_SMOOTH = re.compile(
    r"(Convolution|Addmm|Mm|Bmm|Baddbmm|Addbmm|Mv|Addmv|Mul|Div|Addcmul|Gelu|Silu|Mish|Glu"
    r"|(Native|Cudnn)BatchNorm|NativeLayerNorm|NativeGroupNorm|FusedRmsNorm|LocalBatchNorm|Var|MseLoss|ScaledDotProduct\w+)Backward\d?"
)
BATCH_NORMS = "NativeBatchNormBackward0", "CudnnBatchNormBackward0"
_READS_ONLY_THE_SHAPE = re.compile(r"((Adaptive)?AvgPool\dD|(Reflection|Replication)Pad\dD)Backward\d")


Test = Callable[[Any], bool]


def _always(node: Any) -> bool:
    return True


def _never(node: Any) -> bool:
    return False


def _weight_is_frozen(node: Any) -> bool:
    return node.next_functions[1][0] is None


@functools.cache
def _needs(name: str, slot: str) -> tuple[Test, Test]:
    """For a slot of a kind of node: whether a node reads only its shape, and whether a rebuilt tensor will do."""
    if slot == "input" and name == "ConvolutionBackward0":
        return _weight_is_frozen, _always
    if slot == "input" and name in BATCH_NORMS:
        return lambda node: not _torch.saved(node, "training") and _weight_is_frozen(node), _always
    if name == "PowBackward0":  # a fractional power is steep or undefined around 0, where rounding may land
        return _never, lambda node: _torch.saved(node, "exponent") in range(2, 100)
    if slot == "other" and name.startswith("Div"):  # and so is a quotient, in its divisor
        return _never, _never
    if slot == "self" and _READS_ONLY_THE_SHAPE.fullmatch(name):
        return _always, _never
    if _SMOOTH.fullmatch(name) and "result" not in slot:
        return _never, _always
    return _never, _never


def _stand_in(layout: Layout) -> Tensor:
    with _torch.outside_transforms():
        # Its values reach no gradient. A double backward may multiply them by zero, though.
        return layout.empty().zero_() if torch.is_grad_enabled() else layout.empty()


def _replace(slot: Any, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
    box = [packed]  # the slot holds on to this function, which must not hold on to more
    slot.register_hooks(lambda _: box.pop(), unpack)


def _new_nodes(results: Iterable[Tensor], first: int) -> Iterator[Any]:
    end = _torch.next_node_number()
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and first <= _torch.node_number(node) < end:
            seen.add(node)
            yield node
            if end - first > len(seen):
                waiting += [earlier for earlier, _ in node.next_functions]


def slim(ledger: Ledger, results: Iterable[Tensor], first: int, one_node: bool = False) -> None:
    """Goes through what the nodes from number `first` on have saved, and notes in the ledger what they still keep."""
    for node in _new_nodes(results, first):
        name, slot = type(node).__name__, None
        for slot_name, slot, tensor in _torch.saved_slots(node):
            if type(_torch.base_of(tensor)) is Parameter or not views.is_large(tensor, FEWEST_ELEMENTS):
                continue
            entry = ledger.entry(tensor)
            if entry.keeper:
                continue
            needs_only_the_shape, takes_rebuilt = _needs(name, slot_name)
            if needs_only_the_shape(node):
                _replace(slot, Layout.of(tensor), _stand_in)
            elif (view := ledger.view(tensor, entry)) and takes_rebuilt(node):
                saved = Saved(view, entry.version, tensor)
                entry.savers.append(weakref.ref(saved))
                _replace(slot, saved, Saved.get)
            else:
                entry.keeper = name
        if one_node and slot is not None:
            return


class _MaskSource:
    """The tensor that torch would have kept where a node keeps a mask.

    A write to it through `.data` changes torch's gradient, as in straight-through quantisers. To follow, the node
    then reads its mask off the live tensor.
    """

    def __init__(self, node: Any, tensor: Tensor, is_input: bool) -> None:
        self.node = weakref.ref(node)
        self.input = weakref.ref(tensor) if is_input else None
        self.place = Layout.of(tensor), int(tensor.storage_offset()), _torch.version(tensor)

    def pin(self, alias: Tensor, unseen: bool) -> None:
        node: Any = self.node()
        live = live_view(alias, *self.place, self.input if unseen else None)
        try:
            slots = [slot for _, slot, tensor in _torch.saved_slots(node) if not tensor.is_floating_point()]
        except RuntimeError:  # its backward has run
            return
        for plane, slot in enumerate(slots):
            _replace(slot, live, functools.partial(_mask_of, node.call, plane))


def _mask_of(call: Any, plane: int, live: Kept) -> Tensor:
    with _torch.outside_transforms():
        return masked.masks_of(live.get(), call.rule, call.scalars, call.layout)[plane]


def tie_mask(ledger: Ledger, input: Tensor, result: Any) -> bool:
    """Call after accel's op has served one of torch's functions. Returns whether it was a masked op."""
    node = getattr(result, "grad_fn", None)
    if isinstance(node, masked.NODE) and len((rule := node.call.rule).backwards) == 1:
        keeps_result = rule is rules.relu or (rule is rules.leaky_relu and result is input)
        if keeps_result or result is not input:  # else torch keeps a copy, which nobody can reach
            tensor = result if keeps_result else input
            node.mask_source = _MaskSource(node, tensor, not keeps_result)
            ledger.entry(tensor).savers.append(weakref.ref(node.mask_source))
    return isinstance(node, masked.NODE)
