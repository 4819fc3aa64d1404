"""The budget's planner, on traces of bare numbers."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel._convert.search import Search
from accel._core.graph import Fidelity
from accel._core.trace import Trace

SIZE = 1000
CHEAP, DEAR = 200, 2000  # FLOPs for each byte of a result


def call(trace, inputs=(), *, saves=(), price=CHEAP, nbytes=SIZE, heavy=True, needs=Fidelity.ROUNDED):
    """Records a call, and returns its result. With no price it cannot be replayed."""
    for value in saves:
        trace.add_save(value, needs)
    result = trace.add_value(nbytes, differentiable=True, made=price is not None)
    if price is not None:
        for value in inputs:
            trace.add_read(value)
        trace.describe_replay(price * nbytes, heavy, False, needs, Fidelity.SAME_CALLS if heavy else Fidelity.SAME_BITS)
    trace.end_call(2 * SIZE)
    return result


def chain(prices, **traits):
    """Each layer saves its input. Layer `i` is call `i + 1`."""
    trace = Trace()
    value = call(trace, price=None)
    for price in prices:
        value = call(trace, [value], saves=[value], price=price, **traits)
    return trace


def test_no_more_is_replayed_than_the_limit_needs():
    trace = chain([CHEAP] * 40)
    forecast = Search(trace, 35 * SIZE, math.inf).forecast
    assert (forecast.held, len(trace.replayed_calls())) == (35 * SIZE, 5)


def test_the_cheapest_per_byte_go_first():
    trace = chain([CHEAP, DEAR] * 20)
    Search(trace, 20 * SIZE, math.inf)
    assert trace.replayed_calls() == list(range(1, 40, 2))


def test_no_heavy_op_is_replayed_where_light_ones_suffice():
    trace = Trace()
    value = call(trace, price=None)
    for heavy in [True, False] * 10:
        value = call(trace, [value], saves=[value], price=20 if heavy else 90, heavy=heavy)
    Search(trace, 12 * SIZE, math.inf)
    assert trace.replayed_calls() == list(range(2, 20, 2))


@pytest.mark.parametrize("depth", [100, 400, 10_000])
def test_the_floor_of_a_chain_grows_as_its_root(depth):
    """With stretches that shrink by one, `k` cuts serve `k * (k + 1) / 2` layers."""
    search = Search(chain([CHEAP] * depth), 0, 0)
    assert search.forecast.peak <= 1.07 * (math.sqrt(2 * depth) + 4) * SIZE
    assert search.trials <= 100


def test_below_the_floor_nothing_is_replayed_that_would_not_lower_the_peak():
    trace = Trace()
    trace.end_call(100 * SIZE)
    value = call(trace, price=None)
    for _ in range(20):
        value = call(trace, [value], saves=[value])
    assert Search(trace, 30 * SIZE, 30 * SIZE).floor == 100 * SIZE and trace.replayed_calls() == []


def test_a_cut_keeps_a_narrow_value_that_no_node_saves():
    trace = Trace()
    stream = call(trace, price=None)
    for _ in range(20):
        wide = call(trace, [stream], nbytes=8 * SIZE)
        stream = call(trace, [wide], saves=[wide], price=DEAR)
    assert Search(trace, 20 * SIZE, 32 * SIZE).forecast.held <= 20 * SIZE


def test_a_value_that_would_need_a_larger_one_kept_stays():
    trace = Trace()
    small = call(trace, [call(trace, price=None, nbytes=4 * SIZE)])
    call(trace, [small], saves=[small])
    assert Search(trace, 0, math.inf).forecast.held == SIZE


@pytest.mark.parametrize("needs", Fidelity)
def test_what_must_be_exact_is_not_replayed_by_an_op_that_may_differ(needs):
    trace = chain([CHEAP] * 10, needs=needs)
    Search(trace, 0, math.inf)
    assert (trace.replayed_calls() == []) == (needs > Fidelity.SAME_CALLS)


def test_what_follows_the_peak_does_not_pay_for_it():
    trace = chain([DEAR] * 10)
    trace.end_call(100 * SIZE)
    value = call(trace, price=None)
    for _ in range(20):
        value = call(trace, [value], saves=[value])
    assert Search(trace, 100 * SIZE, 105 * SIZE).forecast.peak <= 105 * SIZE
    assert 0 < max(trace.replayed_calls()) <= 10


@given(st.lists(st.tuples(st.sampled_from([None, 30, CHEAP, DEAR]), st.integers(1, 4), st.integers(0, 3)), min_size=8))
def test_a_plan_meets_its_limit_or_else_the_floor(layers):
    trace = Trace()
    values = [call(trace, price=None)]
    for price, width, skip in layers:
        inputs = [values[-1], values[max(0, len(values) - 1 - skip)]]
        values.append(call(trace, inputs, saves=inputs[:1], price=price, nbytes=width * SIZE))
    whole = Search(trace, math.inf, math.inf).forecast.peak
    floor = Search(trace, 0, 0).forecast.peak
    for share in (0.9, 0.7, 0.5, 0.3):
        peak = Search(trace, share * whole, share * whole).forecast.peak
        assert peak <= max(share * whole, 1.05 * floor)


def test_keeping_everything_is_a_plan_where_even_the_cheapest_replay_has_a_larger_temporary():
    trace = Trace()
    last = trace.add_value(100, True, False)
    trace.add_save(last, 0)
    for nbytes, is_saved in ((10_000, False), (100, True)):
        trace.add_read(last)
        last = trace.add_value(nbytes, False, True)
        if is_saved:
            trace.add_save(last, 0)
        trace.describe_replay(1, False, False, 0, 3)
        trace.end_call(0)
    assert Search(trace, 0, 0).forecast.peak == 200 and not any(trace.marks())
