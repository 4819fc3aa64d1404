"""Finds the lowest price of memory whose plan meets a budget. It tries a bounded number, whatever the model.

It bisects, in 20 to 100 plans. A plan's forecast for backward comes from what is kept, what is rebuilt and the
gradients in flight, and that for forward from what the model's own variables hold. Keeping everything is always one of
the plans, so none peaks above plain torch.
"""

import math
from typing import Any, NamedTuple

from .._core.solver import LOWEST_PRICE, Forecast, Solver
from .._core.trace import Trace

_HIGHEST_PRICE = 1e6
NEAR_ENOUGH = 1.05  # to the floor, whose last percents can cost more than all the rest
_BELOW_TORCH = 0.95  # of torch's peak: closer to that, hardly any slack is given, since a forecast may err
_FOR_COPIES = 1.01  # that little, for the small operands that replays read


class Offer(NamedTuple):
    """What the solver makes a plan from."""

    price: float  # in FLOPs, for each byte that a replay frees
    split: int  # calls after this position are offered `late_price`
    late_price: float
    heavy: bool  # heavy ops may be replayed
    peak: float  # checkpoints aim at it


class Search:
    """Leaves the cheapest plan that it finds in the Trace. Limits below the floor are raised to it."""

    def __init__(self, trace: Trace, held: float, peak: float, whole: bool = True) -> None:
        """A trace that is not `whole` only aims its checkpoints at the peak: a later plan can still lower that."""
        self._solver, self._calls = Solver(trace), trace.call_count
        self._held, self._peak, self._whole = held, peak, whole
        self._has_opaque_calls = trace.has_opaque_calls
        self.floor, self.trials = 0.0, 1  # the least peak, if that is above its limit
        self.floor_guess = 0.0  # the part of that which may not be needed, or does not count
        self.floor_at = 0  # its position
        if whole:
            self._ceiling = max(self._solver.keep_all().peak, trace.torchs_bytes()[1])  # plain torch's peak
            self._peak = peak = min(peak, self._ceiling)
        self._best = offer = Offer(_HIGHEST_PRICE, trace.call_count, 0, False, peak)
        self.forecast = self._solver.plan(offer)  # of the best plan so far
        is_met = self.forecast.peak <= peak and self.forecast.held <= held
        if not is_met and not self._attempt(offer := offer._replace(heavy=True)):
            offer = self._raise_limits(offer)
        if is_met and whole:  # a few checkpoints in a long chain of cheap replays lower both its cost and its peak
            offer = min((offer._replace(peak=part * peak) for part in (1, 0.9, 0.8)), key=self._rank_of)
        lowest = self._best  # the plan that found the floor may be of another kind
        self._economise(offer)
        if (lowest.split, lowest.peak, lowest.price) != (offer.split, offer.peak, offer.price):
            self._economise(lowest)
        if whole and self.forecast.peak > _FOR_COPIES * self._ceiling:
            self.forecast = self._solver.keep_all()
        else:
            self._solver.plan(self._best, marks=True)

    def _attempt(self, offer: Offer) -> bool:
        """Returns whether the plan meets the limits."""
        found = self._try(offer)
        return found.peak <= self._peak and found.held <= self._held

    def _try(self, offer: Offer) -> Forecast:
        found, self.trials = self._solver.plan(offer), self.trials + 1
        if self._rank(found) < self._rank(self.forecast):
            self._best, self.forecast = offer, found
        return found

    def _rank(self, forecast: Forecast) -> tuple[float, float, float]:
        return max(forecast.peak, self._peak), max(forecast.held, self._held), forecast.cost

    def _rank_of(self, offer: Offer) -> tuple[float, float, float]:
        return self._rank(self._try(offer))

    def _economise(self, offer: Offer) -> None:
        offer = self._lowered(offer, "price")
        if not self._whole:
            return
        # What comes after the peak adds nothing to it, and need not pay its price.
        found = self._solver.plan(offer)
        if found.held * NEAR_ENOUGH < self._held and found.top < 0.9 * offer.split:
            offer = self._lowered(offer._replace(split=found.top, late_price=offer.price), "late_price")
        # Nor does a replay just before it help, whose result is back by then.
        low, high = 0, offer.split
        while high - low > 1 + self._calls // 256:
            middle = (low + high) // 2
            low, high = (low, middle) if self._attempt(offer._replace(split=middle)) else (middle, high)

    def _lowered(self, offer: Offer, field: str) -> Offer:
        low, high = LOWEST_PRICE, getattr(offer, field)
        for _ in range(14 if self._whole else 10):
            middle: Any = math.sqrt(low * high)
            low, high = (low, middle) if self._attempt(offer._replace(**{field: middle})) else (middle, high)
        return offer._replace(**{field: high})

    def _raise_limits(self, offer: Offer) -> Offer:
        """Returns the offer with the aim for its checkpoints."""
        if self.forecast.peak > self._peak:
            self._find_floor(offer)
        aimed = [self._lowest_aim(offer)] if self._whole and self.forecast.peak > self._peak else []
        if self.forecast.peak > self._peak:
            # A Function's backward can free a rebuilt tensor sooner than a kept one, which no forecast shows.
            if self._whole and self._has_opaque_calls:
                self._held = 0
            self.floor_guess, self.floor_at = self.forecast.guessed + self.forecast.of_weights, self.forecast.top
            self.floor, self._peak = self.forecast.peak, NEAR_ENOUGH * self.forecast.peak
            if self._whole:
                self._peak = min(self._peak, max(_FOR_COPIES * self.floor, _BELOW_TORCH * self._ceiling))
            offers = offer._replace(peak=self._peak), *aimed
            offer = min(offers, key=self._rank_of)
        if self.forecast.held > self._held:
            self._held = NEAR_ENOUGH * self.forecast.held
        if self.floor and not self._whole:
            self._peak = math.inf
        return offer

    def _lowest_aim(self, offer: Offer) -> Offer:
        """Checkpoints go by an estimate that errs on the high side, so their best aim may be above the floor."""
        low, high = max(self._peak, self.forecast.peak / 2), 1.5 * self.forecast.peak
        while high > 1.01 * low:
            aim = math.sqrt(low * high)
            low, high = (aim, high) if self._try(offer._replace(peak=aim)).is_aim_too_low else (low, aim)
        return offer._replace(peak=high)

    def _find_floor(self, offer: Offer) -> None:
        """Checkpoints that aim too low keep too much, so their aim is found by halving too."""
        low = max(self._peak, self.forecast.peak / 1024)
        while self.forecast.peak > 1.01 * low:
            self._attempt(offer._replace(peak=(aim := math.sqrt(low * self.forecast.peak))))
            low = aim if self.forecast.peak > aim else low
        # Where none helps, as among DenseNet's shortcuts, it is better to replay only the cheap or the early calls.
        for step in range(1, 7):
            self._attempt(offer._replace(peak=low, price=LOWEST_PRICE * 4**step))
            self._attempt(offer._replace(peak=low, split=self._calls * step // 7))
