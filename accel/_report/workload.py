"""A model with its inputs and its loss, and the configs that it can be run with."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch
from .._convert.history import History
from .._entry import forward_hook
from .._models import ConvertedFunction, revert
from .objective import Loss
from .rollback import Backups

OWN_BUDGET = object()


@dataclasses.dataclass
class RunConfig:
    """How a run of steps uses accel. Its first step is a model's first, whatever the model has done before."""

    is_plain: bool = False
    budget: object = OWN_BUDGET  # for each outermost module that is converted
    arguments: dict[str, Any] | None = None  # with which the whole workload is converted anew
    checkpointed: list[nn.Module] = dataclasses.field(default_factory=list)
    switched_off: list[nn.Module] = dataclasses.field(default_factory=list)  # their library's checkpointing is
    histories: dict[int, History] = dataclasses.field(default_factory=dict)  # by the id of a module
    is_replaying: bool = False

    def marking(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: object) -> object:
            before, self.is_replaying = self.is_replaying, True
            try:
                return replay(*args)
            finally:
                self.is_replaying = before

        return marked

    @property
    def steps_to_settle(self) -> int:
        """After the first. That finds the heads; and a budget that then follows small tensors too plans anew."""
        histories = self.histories.values()
        return max((2 if each.budget is not None else int(bool(each.options)) for each in histories), default=0)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        vars(self)["forward"] = function


def _modules_named_by(function: object) -> Iterator[tuple[str, nn.Module]]:
    """Of these it may call other methods than forward, which no hook would show."""
    function = revert(function) if callable(function) and not isinstance(function, (type, nn.Module)) else function
    values: dict[str, object] = {"self": getattr(function, "__self__", None)}
    if isinstance(function, functools.partial):
        yield from _modules_named_by(function.func)
        values = {"self": function.func} | {f"args[{place}]": each for place, each in enumerate(function.args)}
        values |= function.keywords
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a variable that it closes over has no value yet
            variables = inspect.getclosurevars(function)
            values = {**variables.globals, **variables.nonlocals}
    yield from ((name, value) for name, value in values.items() if isinstance(value, nn.Module))


class Workload:
    """Which modules a function or a loss calls is known only once a step has been watched."""

    def __init__(
        self, model: Callable[..., object], args: object, kwargs: Mapping[str, Any] | None, loss: Loss | None
    ) -> None:
        if not callable(model) or isinstance(model, type):
            raise TypeError(f"model must be a torch.nn.Module or a function, not {model!r}")
        if not (kwargs is None or isinstance(kwargs, Mapping)):
            raise TypeError(f"kwargs must be a dict, not {kwargs!r}")
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss must be a function of the model's output, not {loss!r}")
        self.root = model if isinstance(model, nn.Module) else _Function(model)
        named = model.__wrapped__ if isinstance(model, ConvertedFunction) else model
        name = "model" if isinstance(model, nn.Module) else getattr(named, "__name__", "")
        self.variable = f"self.{name}" if inspect.ismethod(named) else name if name.isidentifier() else "function"
        self.is_function = not isinstance(model, nn.Module)
        self.args = tuple(args) if isinstance(args, (tuple, list)) and not isinstance(args, PackedSequence) else (args,)
        self.kwargs, self.loss = dict(kwargs or {}), loss
        self.models: list[nn.Module] = []  # the root, and then whatever else is called
        self.is_converted = False  # in some part
        self.is_explored = isinstance(model, nn.Module)  # it is known whether any part is converted
        self.names: dict[int, str] = {}  # by the id of a module or a parameter
        self.parameters: dict[int, Tensor] = {}  # by id
        self.hidden_leaves: dict[int, Tensor] = {}  # by id: other tensors that get a gradient
        self.backups = Backups()
        self._add(self.root, "")
        if not isinstance(model, nn.Module):
            modules = {id(module): (name, module) for name, module in _modules_named_by(model)}
            for name, module in modules.values():
                self._add(module, name if len(modules) > 1 else "")

    def modules(self) -> list[nn.Module]:
        return [module for model in self.models for module in nn.Module.modules(model)]

    @property
    def is_sharded(self) -> bool:
        """Whether each step needs the other ranks."""
        return any(map(_torch.is_managed_by_fsdp, self.modules()))

    def discover(self, model: nn.Module, is_in_loss: bool) -> None:
        """For a module outside the root's tree. Without weights it gets no name, and is counted with its caller."""
        name = ""
        if next(nn.Module.parameters(model), None) is not None:
            alike = sum(type(each) is type(model) for each in self.models)
            name = type(model).__name__ + (f"#{alike + 1}" if alike else "")
        self._add(model, name, is_in_loss)

    def _add(self, model: nn.Module, name: str, is_in_loss: bool = False) -> None:
        self.models.append(model)
        for path, module in nn.Module.named_modules(model, prefix=name):
            self.names.setdefault(id(module), path)
            self.is_converted |= not is_in_loss and _torch.has_first_hook(module, forward_hook)
        for path, param in nn.Module.named_parameters(model, prefix=name):
            self.names.setdefault(id(param), path)
            self.parameters[id(param)] = param
