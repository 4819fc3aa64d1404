"""What is known about each storage during one forward pass: who keeps it, and how it could be rebuilt."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._host import views
from .._runtime.bits import Bits
from .._runtime.layout import Layout
from .recipes import MOST_READS, MOST_STEPS, Kept, Recipe, View

# Smaller tensors are left to torch: following one costs some 30 µs, and would save 16 KiB.
FEWEST_ELEMENTS = 4096
_SMALL = 8  # an operand this many times smaller than the result is copied

_confirmed: set[object] = set()


class Step(NamedTuple):
    """How a result follows from its operands."""

    function: Callable[..., Any]
    operands: Sequence[Any]
    fused: bool = True
    # Set where the step relies on what torch's nodes hold, which is not promised: the first of a kind is compared.
    kind: object = None


class Owned(NamedTuple):
    """An operand that nobody else can change, so that a recipe need not copy it."""

    tensor: Tensor


class Entry:
    __slots__ = ("escaped", "keeper", "readers", "recipe", "refusal", "savers", "version")

    def __init__(self) -> None:
        self.keeper: str | None = None  # a node that keeps the storage itself
        self.recipe: Recipe | None = None
        self.version = 0  # at which the recipe holds
        self.refusal: str | None = None  # why there is no recipe
        self.escaped = False  # someone may write to it unseen
        self.readers: list[weakref.ref[Kept]] = []
        self.savers: list[weakref.ref[Any]] = []  # stand-ins that a node holds for it; each has `pin`


class Ledger:
    def __init__(self) -> None:
        self.entries: weakref.WeakKeyDictionary[Any, Entry] = weakref.WeakKeyDictionary()

    def entry(self, tensor: Tensor) -> Entry:
        storage = tensor.untyped_storage()
        return self.entries.get(storage) or self.entries.setdefault(storage, Entry())

    def has_escaped(self, tensor: Tensor) -> bool:
        return views.plain_device(tensor) is not None and self.entry(tensor).escaped

    def knows(self, tensor: Any) -> bool:
        """A quick test that `source` may find something."""
        entry = None if views.plain_device(tensor) is None else self.entries.get(tensor.untyped_storage())
        return entry is not None and bool(entry.keeper or entry.recipe)

    def source(self, tensor: Any) -> Kept | View | None:
        """Where backward could get this tensor without keeping more."""
        if views.plain_device(tensor) is None or (entry := self.entries.get(tensor.untyped_storage())) is None:
            return None
        if entry.escaped:
            return None
        if entry.keeper:
            # Never a weight: an optimizer may change it, and FSDP frees it, without a change of version.
            if isinstance(_torch.base_of(tensor), torch.nn.Parameter) or not _is_operand(tensor):
                return None
            entry.readers.append(weakref.ref(kept := Kept(tensor)))
            return kept
        return self.view(tensor, entry)

    def view(self, tensor: Tensor, entry: Entry) -> View | None:
        recipe = entry.recipe
        if recipe is None or entry.version != _torch.version(tensor) or recipe.layout.dtype != tensor.dtype:
            return None
        if recipe.stream != views.current_stream(tensor):
            return None
        return View(recipe, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def record(self, result: Tensor, step: Step, overwritten: Kept | View | None = None) -> None:
        """Gives `result` a recipe, if all it needs is at hand. If it was an operand, `overwritten` is its old value."""
        entry = self.entry(result)
        recipe = None if entry.escaped else self._recipe(result, step, overwritten, entry)
        if recipe is not None and (step.kind is None or confirm(recipe, result, step.kind)):
            self.assign(result, recipe)

    def assign(self, tensor: Tensor, recipe: Recipe) -> None:
        entry = self.entry(tensor)
        entry.recipe, entry.version, entry.refusal = recipe, _torch.version(tensor), None

    def _recipe(self, result: Tensor, step: Step, overwritten: Kept | View | None, entry: Entry) -> Recipe | None:
        storage = result.untyped_storage()
        if not (result.is_floating_point() and views.dense(result) and storage.nbytes() == result.nbytes):
            entry.refusal = "it is part of a larger tensor"
            return None
        inputs: list[Any] = []
        for operand in step.operands:
            if operand is result:
                source: Any = overwritten
            elif not isinstance(operand, Tensor):
                inputs.append(operand if operand is None or isinstance(operand, Bits | Owned) else float(operand))
                continue
            elif not _is_operand(operand) or operand.device != result.device or operand.untyped_storage() is storage:
                source = None
            else:
                source = operand if operand.numel() * _SMALL <= result.numel() else self.source(operand)
            if source is None:
                entry.refusal = "an input of it is not kept"
                return None
            inputs.append(source)
        recipe = Recipe(step.function, step.fused, inputs, Layout.of(result), views.current_stream(result))
        if recipe.reads > MOST_READS or recipe.steps > MOST_STEPS:
            entry.refusal = "the chain of ops behind it is too long to repeat"
            return None
        recipe.inputs = list(map(_private, inputs))
        return recipe

    def before_write(self, tensor: Tensor, unseen: bool = False) -> None:
        """Call before a write to `tensor`; with `unseen`, before giving it to code that may write at any time."""
        try:
            entry = self.entry(tensor)
        except (RuntimeError, NotImplementedError):  # it has no storage
            return
        if entry.readers or entry.savers:
            with _torch.outside_torch_function(), torch.inference_mode(False):  # the copies need version counters
                for kept in filter(None, (reader() for reader in entry.readers)):
                    kept.make_private()
                for saved in filter(None, (saver() for saver in entry.savers)):
                    saved.pin(tensor, unseen)
            entry.readers, entry.savers = [], []
        if unseen:
            entry.escaped, entry.recipe = True, None
            entry.refusal = "it went to code that may change it unseen, such as .data, numpy or a custom op"
        else:
            entry.keeper = None
            if not torch.is_grad_enabled():  # else the write may extend the recipe, which lapses with the version
                entry.recipe = None

    def drop_recipes(self) -> None:
        for entry in list(self.entries.values()):
            entry.recipe = entry.keeper = None


def _private(source: Any) -> Any:
    """Parameters and running statistics change in ways that no version counter sees."""
    if isinstance(source, Owned):
        return source.tensor
    return source.detach().clone() if isinstance(source, Tensor) else source


def _is_operand(tensor: Tensor) -> bool:
    return views.real_device(tensor) is not None or (
        views.plain_device(tensor) is not None and tensor.dtype == torch.bool
    )


def confirm(recipe: Recipe, actual: Tensor, kind: object) -> bool:
    """Whether recipes of this kind have been seen to give what torch gave."""
    key = kind, actual.device, actual.dtype
    if key not in _confirmed and not (actual.is_cuda and torch.cuda.is_current_stream_capturing()):
        expected = actual.detach().double()
        tolerance = 1e-2 if actual.itemsize == 2 else 1e-4
        if (recipe.make().double() - expected).norm() < tolerance * expected.norm():
            _confirmed.add(key)
    return key in _confirmed
