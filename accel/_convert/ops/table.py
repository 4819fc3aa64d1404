"""Compiles declarations into a dict with an entry for each of torch's callables."""

import inspect
import types
from collections.abc import Iterable

import torch

from ..._core.calls import Effect
from . import footprints, signs
from .declaration import Declaration

_OWNERS = {
    "torch": torch, "Tensor": torch.Tensor, "F": torch.nn.functional, "special": torch.special,
    "linalg": torch.linalg, "autograd": torch.autograd, "_C": torch._C,
}  # fmt: skip
_USUAL_OWNERS = "torch", "Tensor", "F", "special"
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
# For each function of a declaration: its answer to a call whose keywords it does not know.
_PASSED_OVER = {
    "smooth": False, "continuous": False, "reads_only_shape": False, "route": None, "composite": None, "formula": None,
    "draws": True, "pure": False, "varies": True,
}  # fmt: skip


class DeclarationTable:
    def __init__(self, declarations: Iterable[Declaration]) -> None:
        self.entries: dict[object, Declaration] = {}
        # A test fails on these. They do not raise, since a later torch may drop a name that nobody uses.
        self.mistakes: list[str] = []
        for declaration in declarations:
            self._add(declaration)

    def _add(self, declaration: Declaration) -> None:
        entries: dict[object, Declaration] = {}
        for full_name in declaration.name.split():
            prefix, _, name = full_name.rpartition(".")
            found = _callables(name, [prefix] if prefix else _USUAL_OWNERS)
            if not found:
                self.mistakes.append(f"torch has no {full_name}")
            if any(func in self.entries for func in found):
                self.mistakes.append(f"{full_name} is declared twice")
            effect = effect_by_name(name) if declaration.effect is None else declaration.effect
            named = declaration.but(name, effect=effect, **footprints.traits_of(name), **signs.traits_of(name))
            entries |= dict.fromkeys(found, _for_known_keywords(named))
        self.entries |= entries


def effect_by_name(name: str) -> Effect:
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return Effect.WRITES if is_in_place else Effect.READS


def _callables(name: str, owners: Iterable[str]) -> list[object]:
    """What a mode is shown. For a property that is its getter, or with a `=` after the name its setter."""
    found = [getattr(_OWNERS[owner], name.removesuffix("="), None) for owner in owners]
    properties = [each for each in found if isinstance(each, types.GetSetDescriptorType)]
    accessors = [each.__set__ if name.endswith("=") else each.__get__ for each in properties]
    return [*accessors, *(each for each in found if inspect.isroutine(each))]


def _for_known_keywords(declaration: Declaration) -> Declaration:
    """torch takes numpy's names too, such as `x2` for `other`."""
    known, passed_over = [], {}
    for field, otherwise in _PASSED_OVER.items():
        if callable(function := getattr(declaration, field)):
            parameters = inspect.signature(function).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                known.append(frozenset(parameters) - {"out"})
                passed_over[field] = otherwise
    if not known:
        return declaration
    fallback = declaration.but(declaration.name, **passed_over)
    return declaration.but(declaration.name, keywords=frozenset.intersection(*known), otherwise=fallback)
