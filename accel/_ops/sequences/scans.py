"""Scans over tensors in nested containers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.scalars import plain
from ..._torch import pytree


def _leaves(xs: Any, dim: int) -> tuple[list[Tensor], Any, int]:
    """The tensors of `xs`, its structure, and their common length."""
    leaves, structure = pytree.tree_flatten(xs)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"xs must be a tensor, or tuples, lists and dicts of tensors, not {xs!r}")
    lengths = [leaf.size(dim) for leaf in leaves]
    if not lengths or any(length != lengths[0] for length in lengths):
        shapes = [tuple(leaf.shape) for leaf in leaves]
        raise ValueError(f"xs must have tensors of one length along dim={dim}, but their shapes are {shapes}")
    return leaves, structure, lengths[0]


def _flatten_like(tree: Any, structure: Any) -> list[Any]:
    """Matches dicts by key, so their order does not matter."""
    try:
        leaves = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"f must return one structure throughout: {error}") from error
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
        raise ValueError(f"f must return tensors, in one structure throughout, but returned {tree!r}")
    return leaves


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]], xs: Any, init: Any, dim: int = 0, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `y, hidden = f(x, hidden)` over the slices of `xs`. Returns the ys, stacked along `dim`, and hidden.

    `xs` and `y` are tensors, or nested tuples, lists and dicts of them. It is differentiable, in linear work.

    >>> accel.nn.functional.scan(lambda x, h: (x + h, x + h), torch.tensor([1, 2, 3, 4]), 0)
    (tensor([ 1,  3,  6, 10]), tensor(10))
    """
    dim = plain(dim)
    leaves, structure, length = _leaves(xs, dim)
    if not length:
        raise ValueError(f"xs has length 0 along dim={dim}, so the shape of the result is unknown")
    # One unbind, because the backward of each index would fill a tensor of the whole length.
    slices = list(zip(*(leaf.unbind(dim) for leaf in leaves), strict=True))
    hidden, rows, y_structure = init, [], None
    for x in reversed(slices) if reverse else slices:
        result = f(pytree.tree_unflatten(list(x), structure), hidden)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"f must return a pair (y, hidden), not {result!r}")
        y, hidden = result
        y_structure = pytree.tree_structure(y) if y_structure is None else y_structure
        rows.append(_flatten_like(y, y_structure))
    columns = list(zip(*(rows[::-1] if reverse else rows), strict=True))
    if any(len({leaf is None for leaf in each}) > 1 for each in columns):
        raise ValueError("f must return one structure throughout, but part of y is None in only some steps")
    ys = [
        None if each[0] is None else torch.stack(each, max(min(dim, each[0].dim()), ~each[0].dim())) for each in columns
    ]
    return pytree.tree_unflatten(ys, y_structure), hidden


def associative_scan(f: Callable[[Any, Any], Any], xs: Any, dim: int = 0, reverse: bool = False) -> Any:
    """All running combinations of an associative `f(earlier, later)`, in O(log n) calls and O(n) work.

    `f` gets slices that keep `dim`, and must treat each position along it alike.

    `xs` is a tensor, or nested tuples, lists and dicts of them, and the result is differentiable. With `reverse`, the
    result for `[a, b, c]` starts with `f(f(c, b), a)`.

    >>> accel.nn.functional.associative_scan(torch.add, torch.tensor([1, 2, 3, 4]))
    tensor([ 1,  3,  6, 10])
    """
    dim = plain(dim)
    leaves, structure, length = _leaves(xs, dim)
    if length < 2:
        return xs

    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        result = f(*(pytree.tree_unflatten(side, structure) for side in (earlier, later)))
        interchangeable = {type(xs), type(result)} == {list, tuple}
        return _flatten_like(type(xs)(result) if interchangeable else result, structure)

    def take(tensors: list[Tensor], start: int, stop: int, step: int = 1) -> list[Tensor]:
        return [each[(*[slice(None)] * (dim % each.dim()), slice(start, stop, step))] for each in tensors]

    def join(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        return [torch.cat(pair, dim) for pair in zip(first, second, strict=True)]

    def prefixes(items: list[Tensor], count: int) -> list[Tensor]:
        """Scanning the pairs gives every odd position, and one more call gives the even ones."""
        if count < 2:
            return items
        pairs = count // 2
        odd = prefixes(combine(take(items, 0, 2 * pairs, 2), take(items, 1, count, 2)), pairs)
        even = take(items, 0, 1)
        if count > 2:
            even = join(even, combine(take(odd, 0, (count - 1) // 2), take(items, 2, count, 2)))
        woven = [
            torch.stack(pair, (axis := dim % pair[0].dim()) + 1).flatten(axis, axis + 1)
            for pair in zip(take(even, 0, pairs), odd, strict=True)
        ]
        return join(woven, take(even, pairs, pairs + 1)) if count % 2 else woven

    def oriented(tensors: list[Tensor]) -> list[Tensor]:
        return [each.flip(dim) for each in tensors] if reverse else tensors

    return pytree.tree_unflatten(oriented(prefixes(oriented(leaves), length)), structure)
