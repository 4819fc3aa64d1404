"""The memory report."""

import collections
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._convert import options
from .._convert.sizes import readable
from . import notes, plots, totals
from .advice import Advice, advice_for
from .measurement import Measurement, measure
from .objective import Loss
from .op_profile import Allocation
from .recommendations import Recommendations
from .tables import DisplayTable, Page, Part
from .timing import step_times
from .totals import HeldTensors, bytes_of
from .trials import Trials
from .whole_step import WholeStep, whole_step_of
from .workload import Workload

BudgetOption = float | str | None
_NOTABLE = 0.2  # of an op's bytes, for a remedy to get a line of its own
_ROUNDS_TO_CHOOSE = 3  # of timing, where the times decide the advice


class BudgetRow(NamedTuple):
    """All figures are None if the step ran out of memory."""

    budget: BudgetOption
    held: int | None
    peak: int | None
    extra_flops: float | None  # as a share of the step's FLOPs without a budget


def _size(count: int | None) -> str:
    return "" if count is None else readable(count)


def _compared(name: str, plain: int | None, converted: int | None) -> list[str]:
    return [name, _size(plain), _size(converted), f"{converted / plain:.2f}" if plain and converted is not None else ""]


class MemoryReport(Page):
    """What a step holds after forward (`torch_bytes`, `accel_bytes`) and at most (`torch_peak`, `accel_peak`)."""

    def __init__(
        self, workload: Workload, plain: Measurement | None, converted: Measurement,
        tried: list[tuple[BudgetOption, Measurement | None]], depth: int | None, whole: WholeStep,
        advice: Recommendations | None, points: list[plots.Point],
    ) -> None:  # fmt: skip
        self.weight_bytes, self.gradient_bytes = whole.weights, whole.gradients
        self.state_bytes = whole.optimizer.state
        self.lowest = None if advice is None else advice.lowest
        self.fastest = None if advice is None else advice.fastest
        self._ending, self._points = [] if advice is None else advice.parts, points
        self.torch_bytes = None if plain is None else plain.held
        self.torch_peak = None if plain is None else plain.peak
        self.accel_bytes, self.accel_peak = converted.held, converted.peak
        self.budgets = [
            BudgetRow(budget, *((None, None, None) if found is None else (found.held, found.peak, found.extra_flops)))
            for budget, found in tried
        ]
        self._first_peaks = [None if found is None else found.first_peak for _, found in tried]
        everything = HeldTensors([] if plain is None else plain.profile.held, converted.profile.held)
        if converted.is_compiled:  # the op profile was of uncompiled code
            everything = HeldTensors([], [])
        modules, ops = totals.by_module(everything, depth), totals.by_op(everything)
        self._modules = {name: (bytes_of(row.plain), bytes_of(row.converted)) for name, row in modules.items()}
        self._ops = {name: (bytes_of(row.plain), bytes_of(row.converted)) for name, row in ops.items()}
        self._advice = {
            name: _advice(row.converted, converted) for name, row in ops.items() if name != totals.OTHER_OPS
        }
        self._warnings = list(notes.why_nothing_is_saved(converted))
        self._notes = [
            *notes.about_the_weights(workload, converted, whole),
            *notes.about_the_peak(converted),
            *_failures(plain, converted),
        ]

    def _parts(self) -> Iterator[Part]:
        unknown = ("torch", "share") if self.torch_bytes is None else ()
        columns = "torch", "accel", "share"
        yield from self._warnings
        summary = [_compared("held after forward", self.torch_bytes, self.accel_bytes)]
        if self.accel_peak is not None:
            summary.append(_compared("peak of forward and backward", self.torch_peak, self.accel_peak))
        yield DisplayTable(("", *columns), summary, "<>>>").without(*unknown)
        yield from self._notes
        if self.budgets:
            yield DisplayTable(
                ("budget", "held", "peak", "first step's peak", "extra FLOPs"), self._budget_rows(), "<>>>>"
            )
        if self._ops:
            header = "held, by op", *columns, "why it stays", "what would remove it"
            yield DisplayTable(header, self._op_rows(), "<>>><<").without(*unknown)
            rows = [_compared(name, *sizes) for name, sizes in self._modules.items()]
            yield DisplayTable(("held, by module", *columns), rows, "<>>>").without(*unknown)
        yield from self._ending

    def _budget_rows(self) -> list[list[str]]:
        return [
            [str(row.budget), "out of memory", "", "", ""]
            if row.extra_flops is None
            else [str(row.budget), _size(row.held), _size(row.peak), _size(first), f"{row.extra_flops:.0%}"]
            for row, first in zip(self.budgets, self._first_peaks, strict=True)
        ]

    def _op_rows(self) -> list[list[str]]:
        rows = []
        for name, sizes in self._ops.items():
            first, *others = self._advice.get(name) or [Advice("", "")]
            rows += [[*_compared(name, *sizes), *first], *(["", "", "", "", *other] for other in others)]
        return rows

    def plot(self) -> Any:
        """Draws what is held by module and by op, and each way's peak and time. Returns the Axes of the modules."""

        def phrase(plain: int | None, converted: int) -> str:
            return readable(converted) if plain is None else f"{readable(plain)} → {readable(converted)}"

        title = f"held: {phrase(self.torch_bytes, self.accel_bytes)}"
        if self.accel_peak is not None:
            title += f"      peak: {phrase(self.torch_peak, self.accel_peak)}"
        modules = self._modules or {"(model)": (self.torch_bytes or 0, self.accel_bytes)}
        return plots.draw(title, modules, self._ops, self._points, self.torch_bytes is not None)


def _advice(tensors: list[Allocation], found: Measurement) -> list[Advice]:
    """Each notable remedy, with its commonest cause."""
    by_advice: collections.Counter[Advice] = collections.Counter()
    by_remedy: collections.Counter[str] = collections.Counter()
    for tensor in tensors:
        advice = advice_for(tensor, found.profile)
        by_advice[advice] += tensor.nbytes
        by_remedy[advice.remedy] += tensor.nbytes
    return [
        next(advice for advice, _ in by_advice.most_common() if advice.remedy == remedy)
        for rank, (remedy, nbytes) in enumerate(by_remedy.most_common())
        if not rank or nbytes >= _NOTABLE * by_remedy.total()
    ]


def _failures(plain: Measurement | None, converted: Measurement) -> Iterator[str]:
    for name, found in (("torch", plain), ("accel", converted)):
        if found is not None and found.profile.failure is not None:
            message = f"There is no peak with {name}, since backward raised: {found.profile.failure}"
            warnings.warn(message, stacklevel=4)
            yield message


def _checked_budgets(budgets: object) -> list[Any]:
    listed = list(budgets) if isinstance(budgets, Iterable) and not isinstance(budgets, str) else [budgets]
    for budget in listed:
        options.checked(budget=budget, defer_logits=False)
    return listed


def _try_budget(workload: Workload, budget: BudgetOption) -> Measurement | None:
    try:
        found = measure(workload, budget=budget)
    except torch.OutOfMemoryError:
        return None
    if found.profile.failure is not None and not found.profile.failure.startswith("OutOfMemoryError"):
        raise RuntimeError(f"backward raised with budget={budget!r}: {found.profile.failure}")
    return None if found.profile.failure else found


def _checked_limit(limit: object, advise: bool) -> int | None:
    if not (limit is None or isinstance(limit, str)):
        raise TypeError(f'limit must be a size with its unit, such as "24GiB", or None, not {limit!r}')
    if limit is not None and not advise:
        raise ValueError(f"limit={limit!r} is for the advice, which advise=False leaves out")
    return None if limit is None else options.bytes_in(limit, "limit")


def _check_others(depth: object, optimizer: object) -> None:
    if depth is not None and (isinstance(depth, bool) or not isinstance(depth, numbers.Integral)):
        raise TypeError(f"depth must be an int or None, not {depth!r}")
    if isinstance(depth, numbers.Integral) and depth < 0:
        raise ValueError(f"depth must be 0 or more, not {depth!r}")
    if not (optimizer is None or isinstance(optimizer, torch.optim.Optimizer)):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, not {optimizer!r}")


def _timed(workload: Workload, trials: Trials, rounds: int) -> list[plots.Point]:
    ran = trials.that_ran()
    for trial, seconds in zip(ran, step_times(workload, [each.config for each in ran], rounds), strict=True):
        trial.seconds = seconds
    return [plots.Point(each.label, each.peak, each.seconds, not each.config.is_plain) for each in ran]


def memory_report(
    model: Callable[..., object], args: Any = (), kwargs: Mapping[str, Any] | None = None, *, loss: Loss | None = None,
    budgets: Iterable[BudgetOption] = (), depth: int | None = None, compare: bool = True, advise: bool = True,
    limit: str | None = None, optimizer: torch.optim.Optimizer | None = None,
) -> MemoryReport:  # fmt: skip
    """Runs `model(*args, **kwargs)` forward and backward, without accel and with it, and reports the memory of each.

    The model is a module or a function. If it is converted, it runs with its own options. Its parameters, gradients and
    buffers, its conversion and the random state are left as they were. A peak counts no weights or gradients, and
    the "whole step" counts all of them, the optimizer's state and the inputs.

    It then tries `convert`'s options, and ends with the line of code that had the lowest peak. That is `report.lowest`.

    - `loss` turns the output into a scalar. By default that is the output's `loss`, or else a fixed random projection.
    - Each of `budgets` is tried as well, for its memory and its extra FLOPs.
    - `depth` is the level of the module tree that gets a row each. By default it is chosen to fit a screen.
    - With `compare=False` there is no plain pass, so the batch need fit only with accel.
    - `advise=False` tries no options, which saves some twenty steps.
    - With a `limit` for the whole step, such as `"24GiB"`, it also finds the fastest line that fits: `report.fastest`.
      Of lines whose times are within 3%, that is the one with the lowest peak.
    - The state of `optimizer` is counted, in place of torch's AdamW's, and so are the temporaries of its step.

    These are put back too: the modules' other attributes, the inputs, and an argument with state, such as a key-value
    cache. Other objects that your code changes are not. So a lazy module that has not yet run is refused, and stepping
    an optimizer raises. Hooks on modules and tensors run, but not those that follow a gradient's accumulation.

    Each of `budgets` has the model's own `defer_logits`, and None is no budget. Its `extra_flops` are a share of the
    products, convolutions and attention of a step without one. A tensor is counted with the module and the op that made
    it, which need not be the ones that keep it. `convert` saves nothing on the meta device, and the report says so.
    There, and while a profiler runs, the peaks leave out what ops allocate inside. Compiled code may compile again.

    A peak is what torch's allocator hands out, on all the GPUs together if the step uses any. There the report resets
    torch's peak statistics. On the CPU it follows the allocator with torch's profiler, whose log then
    stays silent unless `KINETO_LOG_LEVEL` was set.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    >>> report = accel.memory_report(model, (torch.randn(128, 64),))
    >>> report.accel_bytes / report.torch_bytes
    0.5
    """
    workload, listed = Workload(model, args, kwargs, loss), _checked_budgets(budgets)
    most = _checked_limit(limit, advise)
    _check_others(depth, optimizer)
    try:
        plain = measure(workload, is_plain=True) if compare else None
    except torch.OutOfMemoryError as error:
        error.add_note("This was memory_report's pass without accel. compare=False leaves it out.")
        raise
    converted = measure(workload)
    tried = [(each, _try_budget(workload, each)) for each in listed]
    whole, advice, points = whole_step_of(workload, converted.profile.devices, optimizer), None, []
    is_meta = any(device.type == "meta" for device in converted.profile.devices)
    # On the meta device no option acts. Compiled code is compiled anew for each, and Dynamo does that only a few times.
    advises = advise and not is_meta and (most is not None or not converted.is_compiled)
    if converted.readings and (plain is None or plain.readings) and (advises or tried):
        trials = Trials(workload, plain, converted, whole)
        for budget, found in tried:
            trials.add_budget(budget, found)
        if advises:
            trials.try_the_options(most)
        points = _timed(workload, trials, 1 if most is None else _ROUNDS_TO_CHOOSE)
        advice = Recommendations(workload, trials, whole, limit) if advises else None
    return MemoryReport(workload, plain, converted, tried, depth, whole, advice, points)
