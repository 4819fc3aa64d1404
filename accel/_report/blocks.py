"""A model's repeated blocks, and checkpointing each of them: the peer that the report measures."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

_MOST_STAGES = 4  # as a ResNet has
_NEARLY_ALL = 0.9


def _weights_of(modules: list[nn.Module]) -> int:
    return sum(param.numel() for module in modules for param in nn.Module.parameters(module))


def _repeated_in(module: nn.Module, may_be_stages: bool) -> Iterator[nn.Module]:
    children = list(module.children())
    kinds = collections.Counter(map(type, children) if isinstance(module, (nn.Sequential, nn.ModuleList)) else ())
    for child in children:
        if kinds[type(child)] < 2 or isinstance(child, nn.ModuleList) or next(child.children(), None) is None:
            yield from _repeated_in(child, may_be_stages)
            continue
        inner = list(_repeated_in(child, False)) if may_be_stages and kinds[type(child)] <= _MOST_STAGES else []
        yield from inner if inner and _weights_of(inner) >= _NEARLY_ALL * _weights_of([child]) else [child]


def repeated_blocks(models: list[nn.Module]) -> list[nn.Module]:
    """The outermost modules with parts that stand beside one of their class in a list, unless those are stages."""
    return list({id(block): block for model in models for block in _repeated_in(model, True)}.values())


def _without_cache(argument: object) -> object:
    """The second run would add to a key-value cache again. transformers' own checkpointing drops it too."""
    kinds = type(argument).__mro__
    return None if any(kind.__name__ == "Cache" and "transformers" in kind.__module__ for kind in kinds) else argument


def _checkpointed(forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    with_keywords = functools.partial(forward, **{name: _without_cache(each) for name, each in kwargs.items()})
    return checkpoint(with_keywords, *map(_without_cache, args), use_reentrant=False)


def checkpoint_each(blocks: list[nn.Module]) -> None:
    """For modules that a `Rollback` protects."""
    for block in blocks:
        vars(block)["forward"] = functools.partial(_checkpointed, block.forward)
