"""Tries `convert`'s options on a workload, so that the report advises only what it has measured."""

import dataclasses
from typing import Any

import torch

from .. import _torch
from .._convert import defaults, options
from .._entry import forward_hook
from .._models import ConvertedFunction
from .allocator import AllocatorReading
from .blocks import repeated_blocks
from .measurement import OVERSHOOT, Measurement, highest_peak, readings_of
from .step import BackwardError
from .whole_step import Savings, WholeStep
from .workload import RunConfig, Workload

Arguments = dict[str, Any]  # of `convert`, where they differ from their defaults

_MOST_SIZES = 4  # that are tried for a limit
_LEAST_CUT = 0.02  # of a size that did not fit


@dataclasses.dataclass(eq=False)
class Trial:
    label: str
    config: RunConfig
    arguments: Arguments | None = None  # None unless one call of `convert` gives it
    readings: list[AllocatorReading] = dataclasses.field(default_factory=list)  # as a Measurement's
    failure: str | None = None
    seconds: float = 0.0

    @property
    def peak(self) -> int:
        return self.readings[-1].peak

    @property
    def first_peak(self) -> int:
        return highest_peak(self.readings)

    def has_deferred(self) -> bool:
        known = (history.heads for history in self.config.histories.values())
        return any(heads is not None and any(heads.is_head.values()) for heads in known)

    def is_overruled(self) -> bool:
        """Whether it has a budget beside checkpointing, which warns."""
        return any(
            history.budget is not None and history.budget.overruled for history in self.config.histories.values()
        )

    def has_missed(self) -> bool:
        budgets = (history.budget for history in self.config.histories.values())
        return any(budget is not None and budget.miss is not None for budget in budgets)


def written(arguments: Arguments) -> list[str]:
    return [f'{name}="{each}"' if isinstance(each, str) else f"{name}={each}" for name, each in arguments.items()]


def _label_of(arguments: Arguments) -> str:
    return ", ".join(written(arguments)) or "convert"


def _size_text(count: float) -> str:
    """Rounded down, to three digits or more."""
    name, unit = next(each for each in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)) if count >= each[1])
    return f"{int(100 * count / unit) / 100:g}{name}"


def _own_arguments(workload: Workload) -> Arguments | None:
    """None if only parts are converted."""
    converted: object = vars(workload.root).get("forward")
    converted = getattr(converted, "__func__", converted)
    if _torch.has_first_hook(workload.root, forward_hook):
        converted = workload.root
    elif not isinstance(converted, ConvertedFunction):
        return None if workload.is_converted else {}
    arguments = options.as_arguments(converted)
    if (limit := options.limit_of(converted)) is not None and limit.size:
        short = _size_text(limit.size)
        arguments["budget"] = short if options.bytes_in(short) == limit.size else arguments["budget"]
    return {name: value for name, value in arguments.items() if value is not None and value is not False}


class Trials:
    """Ranks that share the weights must all take the same steps, so there no trial depends on a figure."""

    def __init__(self, workload: Workload, plain: Measurement | None, own: Measurement, whole: WholeStep) -> None:
        self._workload, self._own, self._whole = workload, own, whole
        # Without a plain pass, the batch may fit only with the model's own options.
        self._has_room = plain is not None
        self.all: list[Trial] = []
        self.torch = None if plain is None else self._add("torch", plain)
        arguments = _own_arguments(workload)
        self.own = self._add("as it is" if arguments is None else _label_of(arguments), own, arguments)
        self.savings: Savings | None = None  # that the limit needs, if it can be met
        self._deferring: Arguments = {}
        self._switches = list(filter(defaults.checkpoints, workload.modules()))  # which a budget replaces

    def _add(self, label: str, found: Measurement, arguments: Arguments | None = None) -> Trial:
        self.all.append(Trial(label, found.config, arguments, found.readings, found.profile.failure))
        return self.all[-1]

    def add_budget(self, budget: object, found: Measurement | None) -> None:
        """One that the user has asked for, with the model's own `defer_logits`."""
        own = {name: value for name, value in (self.own.arguments or {}).items() if name != "budget"}
        arguments = own if budget is None else {"budget": budget} | own
        if found is not None and all(each.arguments != arguments for each in self.all):
            self._add(_label_of(arguments), found, None if self.own.arguments is None else arguments)

    def try_the_options(self, limit: int | None) -> None:
        self._try_checkpointing()
        self._try_the_floor()
        if limit is not None:
            self._try_within(limit)

    def _run(self, trial: Trial) -> Trial:
        """A way that fails is one that is not advised. The user has not asked for it, so it must not raise."""
        try:
            trial.readings = readings_of(self._workload, trial.config, self._own.profile.devices)
        except Exception as error:
            cause = (error.__cause__ or error) if isinstance(error, BackwardError) else error
            is_full = isinstance(cause, torch.OutOfMemoryError)
            trial.failure = "out of memory" if is_full else f"{type(cause).__name__}: {cause}"
        self.all.append(trial)
        return trial

    def _converted(self, **arguments: Any) -> Trial:
        config = RunConfig(arguments=arguments, switched_off=self._switches if "budget" in arguments else [])
        label = _label_of(arguments) + ", no checkpointing" * bool(config.switched_off)
        known = (each for each in self.all if each.label == label and not self._workload.is_sharded)
        return next(known, None) or self._run(Trial(label, config, arguments))

    def _try_checkpointing(self) -> None:
        blocks = repeated_blocks(self._workload.models)
        if blocks and self._has_room and not self._own.profile.bypasses:
            self._run(Trial("checkpointing", RunConfig(is_plain=True, checkpointed=blocks)))

    def _try_the_floor(self) -> None:
        profile, is_sharded = self._own.profile, self._workload.is_sharded
        if is_sharded or profile.has_wide_products or profile.defers_logits:
            deferring = self._converted(budget=0, defer_logits=True)
            if is_sharded or deferring.has_deferred():
                self._deferring = {"defer_logits": True}
            else:
                self._forget(deferring)
        if self._has_room or not (self._deferring and profile.defers_logits):
            self._converted(budget=0)
        self._try_the_floor_as_a_size()
        if self._deferring and (self._has_room or not profile.has_budget):
            self._converted(**self._deferring)

    def _try_the_floor_as_a_size(self) -> None:
        """Budget 0 cannot know in its first step where the floor will be. Told of it, that step may stay closer."""
        floor = min(self.advisable(), key=lambda each: each.peak)
        if not self._workload.is_sharded and floor.first_peak > OVERSHOOT * floor.peak:
            trial = self._converted(budget=_size_text(floor.peak), **self._deferring)
            if trial.failure or trial.has_missed() or trial.first_peak > floor.first_peak / OVERSHOOT:
                self._forget(trial)

    def _forget(self, trial: Trial) -> None:
        self.all = [each for each in self.all if each is not trial or each is self.own]

    def whole_step(self, trial: Trial, savings: Savings) -> int:
        return max(self._whole.peak_of(reading, savings) for reading in trial.readings)

    def that_ran(self) -> list[Trial]:
        return [each for each in self.all if each.failure is None]

    def advisable(self) -> list[Trial]:
        """Reverting a function would leave the modules that it calls converted."""
        converted = (_torch.has_first_hook(module, forward_hook) for module in self._workload.modules())
        has_parts = self._workload.is_function and any(converted)
        plain = None if has_parts else self.torch
        ran = self.that_ran()
        return [each for each in ran if each is plain or not (each.arguments is None or each.is_overruled())] or ran

    def fitting(self, limit: int, savings: Savings) -> list[Trial]:
        return [each for each in self.advisable() if self.whole_step(each, savings) <= limit]

    def _try_within(self, limit: int) -> None:
        """Looks for the loosest budget that fits. The gradients pile up during backward, so that takes a few tries."""
        if self._has_room:
            self._converted()
        self.savings = next((each for each in self._whole.offers() if self.fitting(limit, each)), None)
        savings, is_sharded = self.savings or Savings(), self._workload.is_sharded
        needs_a_budget = all("budget" in (each.arguments or {}) for each in self.fitting(limit, savings))
        if not (is_sharded or (self.savings is not None and needs_a_budget)):
            return
        size: float = limit - self._whole.fixed(savings)
        for attempt in range(1, 1 + _MOST_SIZES):
            trial = self._converted(budget=_size_text(max(1, size)), **self._deferring)
            excess = limit if trial.failure else self.whole_step(trial, savings) - limit
            if excess > 0 or trial.has_missed():
                self._forget(trial)
            if not is_sharded and (trial.failure or excess <= 0 or trial.has_missed()):
                return
            if not trial.failure:
                size = min(size, trial.peak) - attempt * max(excess, _LEAST_CUT * size)
