"""Whether a model's gradients stay the same when it is converted."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._convert.sizes import readable
from . import notes
from .differences import Difference, Outcome, differences, errors_of, outcome_of
from .measurement import Measurement, measure
from .objective import Loss
from .step import BackwardError
from .tables import DisplayTable, Page, Part
from .timing import step_times
from .workload import RunConfig, Workload

# Shares of a gradient's norm.
_NOTABLE = 0.002
_MOST_DRIFT = 0.02  # a GPU's atomic sums stay below it, even in bfloat16

_MOST_ROWS = 5
_ADVICE = "That is a fault in accel: please report it, and train without convert until it is mended."


class Verification(Page):
    """True if `ok` is."""

    def __init__(self, ok: bool, parts: list[Part]) -> None:
        self.ok, self._shown = ok, parts

    def __bool__(self) -> bool:
        return self.ok

    def _parts(self) -> list[Part]:
        return self._shown


def _costs(plain: Measurement, converted: Measurement, seconds: list[float]) -> DisplayTable:
    rows = [["step time", *(f"{1e3 * each:.1f} ms" for each in seconds), f"{seconds[1] / seconds[0]:.2f}"]]
    if plain.peak and converted.peak:
        rows.insert(0, ["peak", readable(plain.peak), readable(converted.peak), f"{converted.peak / plain.peak:.2f}"])
    return DisplayTable(("", "torch", "accel", "share"), rows, "<>>>")


def _worst(found: list[Difference]) -> DisplayTable:
    """A gradient that is zero but for rounding, as of a bias before a norm, has a huge error that means nothing."""
    noise = max(0.25, 3 * statistics.median(each.rounding for each in found))
    found = sorted(found, key=lambda each: (each.excess <= 1 and each.rounding > noise, -each.excess))
    rows = [
        [each.name, f"{each.error:.1e}", f"{each.rounding:.1e}", "ok" if each.excess <= 1 else "WRONG"]
        for each in found[:_MOST_ROWS]
    ]
    return DisplayTable(("the worst", "relative error", "rounding alone", ""), rows, "<>><")


def _drifts(found: list[Difference]) -> bool:
    return statistics.median(each.drift for each in found) > _MOST_DRIFT


def _verdict(found: list[Difference], expected: Outcome) -> tuple[bool, str]:
    gradients = {name: tensor for name, tensor in expected.items() if not name.startswith("(")}
    if broken := [name for name, gradient in gradients.items() if not gradient.isfinite().all()]:
        return False, f"NOT OK: the gradient of {broken[0]} is not finite in plain torch, so it cannot be compared."
    if _drifts(found):
        return False, (
            "NOT OK: two steps of plain torch differ from each other, so nothing can be compared. The model has state "
            "that verify cannot put back, such as a generator of its own, or an object that forward changes."
        )
    if wrong := sum(each.excess > 1 for each in found):
        return (
            False,
            f"NOT OK: {wrong} of {len(found)} tensors differ from torch's by more than rounding. {_ADVICE}",
        )
    return True, f"OK: {len(gradients)} gradients and the result are torch's, to rounding."


def _blind_spots(
    found: list[Difference], expected: Outcome, plain: Measurement, converted: Measurement
) -> Iterator[str]:
    if plain.held == converted.held and not (converted.is_compiled or converted.profile.bypasses):
        yield "convert saved nothing here, so this shows little. It leaves small tensors to torch: try a larger batch."
    if (rounding := statistics.median(each.rounding for each in found)) > _NOTABLE and not _drifts(found):
        yield (
            f"Rounding alone moves a typical gradient by {rounding:.1%}, which could hide a fault of twice that. In a "
            "wider dtype, or with trained weights, the check is sharper."
        )
    if zero := sum(not tensor.any() for tensor in expected.values()):
        yield f"{zero} gradients are zero, as those of a new LoRA adapter are. Verify again after a few steps."


def _verify(workload: Workload) -> Verification:
    plain = measure(workload, is_plain=True)
    if not plain.profile.needs_gradient:
        raise ValueError("model has no gradients to verify: nothing that its loss depends on requires grad")
    if any(device.type == "meta" for device in plain.profile.devices):
        raise ValueError("model is on the meta device, which has no values to verify")
    expected, converted, config = outcome_of(workload, RunConfig(is_plain=True)), measure(workload), RunConfig()
    try:
        errors = errors_of(workload, config, expected, steps=2)  # the second relies on what the first has learnt
    except BackwardError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise
        return Verification(False, [f"NOT OK: backward raised with accel, and not in plain torch. {error}"])
    found = differences(workload, expected, errors)
    ok, verdict = _verdict(found, expected)
    caveats = *notes.why_nothing_is_saved(converted), *_blind_spots(found, expected, plain, converted)
    seconds = step_times(workload, [RunConfig(is_plain=True), config])
    return Verification(ok, [verdict, _worst(found), _costs(plain, converted, seconds), *caveats])


def verify(
    model: Callable[..., object], args: Any = (), kwargs: Mapping[str, Any] | None = None, *, loss: Loss | None = None
) -> Verification:
    """Runs `model(*args, **kwargs)` plain and converted from the same seed, and compares the results and gradients.

    The result is true, and has `ok` set, if they differ by no more than rounding moves torch's own. It prints as the
    worst parameters with their errors, and both peaks and step times. The arguments are those of `memory_report`, and
    the model is likewise left as it was. It takes a dozen steps or more, and the batch must fit without accel.

    To measure rounding, further plain steps move the result of each product and norm by a unit in its last place. In
    float32 and float64 it is 2 units, and then up to 32, as long sums round.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    >>> accel.verify(model, (torch.randn(128, 64),)).ok
    True
    """
    try:
        return _verify(Workload(model, args, kwargs, loss))
    except (BackwardError, torch.OutOfMemoryError) as error:
        cause = error.__cause__ if isinstance(error, BackwardError) and error.__cause__ else error
        if isinstance(cause, torch.OutOfMemoryError):
            cause.add_note("verify also runs the model without accel, and needs some room: give it a smaller batch.")
        raise cause from None
