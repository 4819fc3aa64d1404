"""How to get a tensor back in backward, from tensors that are kept anyway. A chain of rules runs as one kernel."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._lanes.values import F64, Value, rounded
from .._runtime import broadcast
from .._runtime.layout import Dims, Layout

# A chain ends, and its tensor is kept, beyond these. Eight reads cover the longest stage of ResNet-50.
MOST_READS = 8
MOST_STEPS = 32


class Kept:
    """A tensor that a recipe reads. Hooks skip torch's check for in-place changes, so this makes it."""

    __slots__ = ("__weakref__", "tensor", "version")

    def __init__(self, tensor: Tensor, version: int | None = None) -> None:
        self.tensor = tensor.detach()
        self.version = _torch.version(tensor) if version is None else version

    def get(self) -> Tensor:
        if _torch.version(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.tensor.dtype} tensor of shape {tuple(self.tensor.shape)} is at version "
                f"{_torch.version(self.tensor)}; expected version {self.version} instead"
            )
        if not self.tensor.untyped_storage().nbytes():
            raise RuntimeError(f"a tensor of shape {tuple(self.tensor.shape)} was freed, but backward needs it")
        return self.tensor

    def make_private(self) -> None:
        """Takes a copy, because the original is about to change."""
        if _torch.version(self.tensor) == self.version:
            self.tensor = self.tensor.clone()
            self.version = _torch.version(self.tensor)


class View(NamedTuple):
    """A view of what a recipe makes."""

    recipe: "Recipe"
    shape: Dims
    strides: Dims
    offset: int

    def get(self) -> Tensor:
        return self.recipe.make().as_strided(self.shape, self.strides, self.offset)

    def is_whole(self, layout: Layout) -> bool:
        own = self.recipe.layout
        return (self.shape, self.strides) == (own.shape, own.strides) == (layout.shape, layout.strides)


class Recipe:
    """`function(*inputs)`, in a dense `layout`. The function is a rule if `fused`, and else one of torch's.

    An input is a `Kept`, a `View`, or something that the recipe owns: a small copy, packed bits, a number or None.
    """

    __slots__ = ("function", "fused", "inputs", "layout", "made", "reads", "served", "steps", "stream", "users")

    def __init__(self, function: Callable[..., Any], fused: bool, inputs: list[Any], layout: Layout, stream: int):
        self.function, self.fused, self.inputs, self.layout, self.stream = function, fused, inputs, layout, stream
        earlier = [each.recipe for each in inputs if isinstance(each, View)]
        self.reads: int = sum(isinstance(each, Kept) for each in inputs) + sum(each.reads for each in earlier)
        self.steps: int = 1 + sum(each.steps for each in earlier)
        self.made: Tensor | None = None
        self.users = self.served = 0

    def serve(self) -> Tensor:
        """For a node. The tensor stays until all nodes that saved it have had it, which is never longer than torch."""
        with _torch.outside_transforms():
            tensor = self.make()
        self.served += 1
        self.made = tensor if self.served % self.users else None
        return tensor

    def make(self) -> Tensor:
        if (made := self.made) is not None:
            return made
        if not self.fused:
            with _torch.outside_autocast(), _torch.outside_torch_function():
                return self.layout.holding(self.function(*map(_value_of, self.inputs)))
        operands: list[Any] = []
        program = self._program(operands, None)
        result = self.layout.empty()
        broadcast.run(_as_rule(program), [result], *operands)
        return result

    def _program(self, operands: list[Any], narrowed_to: torch.dtype | None) -> tuple[Any, ...]:
        """(rule, dtype, inputs), where an input is another program or a position in `operands`, which this fills."""
        inputs: list[Any] = []
        for each in self.inputs:
            if isinstance(each, View) and each.recipe.fused and each.is_whole(self.layout) and self._as_wide(each):
                inputs.append(each.recipe._program(operands, each.recipe.layout.dtype))
            else:
                inputs.append(len(operands))
                operands.append(_value_of(each))
        return self.function, narrowed_to, tuple(inputs)

    def _as_wide(self, input: View) -> bool:
        """A kernel computes in one precision, so a chain ends where float64 starts or stops."""
        return (input.recipe.layout.dtype == torch.float64) == (self.layout.dtype == torch.float64)


def _value_of(source: Any) -> Any:
    return source.get() if isinstance(source, Kept | View) else source


def _evaluate(program: Any, operands: tuple[Value, ...]) -> Value:
    if isinstance(program, int):
        return operands[program]
    rule, dtype, inputs = program
    value = rule(*(_evaluate(each, operands) for each in inputs))
    value = value[0] if isinstance(value, tuple) else value  # a masked rule gives its bits too
    if dtype == torch.float64:
        return value.to(F64)
    return value if dtype is None else rounded(value, dtype)  # as it was stored in forward


@functools.cache
def _as_rule(program: tuple[Any, ...]) -> Callable[..., Value]:
    return lambda *operands: _evaluate(program, operands)


def live_view(alias: Tensor, layout: Layout, offset: int, version: int, original: weakref.ref[Tensor] | None) -> Kept:
    """The tensor that has this layout in the storage of `alias`; or `original` itself, while that lives."""
    live = alias.detach()
    if live.dtype != layout.dtype:
        live = live.as_strided((live.untyped_storage().nbytes() // live.itemsize,), (1,), 0).view(layout.dtype)
    kept = Kept(live.as_strided(layout.shape, layout.strides, offset), version)
    if original and (tensor := original()) is not None:
        kept.tensor = tensor  # torch's node would follow even `tensor.data = other`
    return kept


class Saved:
    """What a node holds in place of a tensor."""

    __slots__ = ("__weakref__", "original", "source", "version")

    def __init__(self, view: View, version: int, original: Tensor) -> None:
        self.original = weakref.ref(original)
        self.source: View | Kept = view
        self.version = version
        view.recipe.users += 1

    def pin(self, alias: Tensor, unseen: bool) -> None:
        """Holds the live tensor after all, so that a write to it has the effect that it has in plain torch."""
        if isinstance(view := self.source, View):
            view.recipe.users -= 1
            layout = view.recipe.layout._replace(shape=view.shape, strides=view.strides)
            self.source = live_view(alias, layout, view.offset, self.version, self.original if unseen else None)

    def get(self) -> Tensor:
        if isinstance(view := self.source, View):
            made = view.recipe.serve()
            return made if view.is_whole(view.recipe.layout) else made.as_strided(view.shape, view.strides, view.offset)
        return view.get()
