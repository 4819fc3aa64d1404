"""The planner, on graphs of bare numbers."""

import pytest

from accel._host.conversion import Fidelity, Op, Operand, Planner, Slot, Value

SIZE = 1000
ROUNDED, SAME_CALLS, SAME_BITS = Fidelity


class Graph:
    def __init__(self):
        self.planner, self.slots = Planner(), {}

    def save(self, value, need=ROUNDED):
        self.planner.position += 1
        self.planner.save(value, slot := Slot(), need)
        self.slots.setdefault(value, []).append(slot)
        return value

    def kept(self, nbytes=SIZE):
        return self.save(Value(nbytes))

    def discard(self, value):
        del self.slots[value]


def made(*inputs, nbytes=SIZE, reads=None, fusable=True, needs=ROUNDED, **traits):
    operands = [Operand(each, reads or each.nbytes, whole=each.nbytes == nbytes) for each in inputs]
    return Value(nbytes, Op(operands, fusable=fusable, needs=needs, **traits))


@pytest.fixture
def graph():
    return Graph()


def test_what_follows_from_a_kept_value_is_dropped(graph):
    source = graph.kept()
    result = graph.save(made(middle := made(source)))
    assert (source.kept, middle.dropped, result.dropped, source.readers) == (True, True, True, 1)


def test_a_value_whose_input_nobody_keeps_stays(graph):
    result = graph.save(made(graph.kept(), Value(SIZE)))
    assert result.kept and "not kept" in result.refusal


def test_it_is_dropped_once_that_input_is_kept(graph):
    gate = graph.save(made(made(x := Value(SIZE))))
    assert gate.kept
    graph.save(x)
    assert gate.dropped


def test_but_not_if_that_would_hold_more_for_longer(graph):
    result = graph.save(made(x := Value(2 * SIZE)))
    graph.save(x)
    assert result.kept


def test_nor_if_others_are_rebuilt_from_it(graph):
    gate = graph.save(made(x := Value(SIZE)))
    reader = graph.save(made(gate))
    graph.save(x)
    assert gate.kept and reader.dropped


def test_a_discarded_node_keeps_nothing(graph):
    graph.discard(source := graph.kept())
    assert graph.save(made(source)).kept


def test_discarding_a_reader_frees_its_whole_history(graph):
    source = graph.kept()
    graph.discard(graph.save(made(middle := made(source))))
    assert (source.readers, middle.dropped) == (0, False)


def test_a_demand_for_the_very_bits_reaches_all_that_is_rebuilt_for_it(graph):
    early = graph.save(made(graph.kept()))
    late = graph.save(made(middle := made(early)))
    assert early.need == middle.need == ROUNDED
    graph.save(late, SAME_BITS)
    assert late.dropped and early.need == middle.need == SAME_BITS


def test_an_op_that_is_not_smooth_makes_that_demand(graph):
    result = graph.save(made(middle := made(graph.kept()), needs=SAME_CALLS))
    assert result.dropped and (middle.need, result.need) == (SAME_CALLS, ROUNDED)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("gives", [ROUNDED, SAME_CALLS])
def test_what_cannot_be_repeated_well_enough_is_kept_for_it(graph, is_saved, gives):
    rough = made(graph.kept(), gives=gives)
    result = graph.save(made(graph.save(rough) if is_saved else rough))
    assert graph.save(result, gives).dropped
    graph.save(result, gives + 1)
    assert result.kept and "exact" in result.refusal and not rough.readers


def test_a_slice_does_not_pay_for_its_whole_tensor(graph):
    whole = made(graph.kept(100 * SIZE), nbytes=100 * SIZE)
    assert "too long" in graph.save(made(whole, reads=SIZE)).refusal


def test_branches_are_not_rebuilt_side_by_side(graph):
    branches = [made(graph.kept(), fusable=False) for _ in range(2)]
    assert "memory" in graph.save(made(*branches)).refusal
    assert graph.save(made(*[made(graph.kept()) for _ in range(2)])).dropped  # fused, they take no memory


def test_a_residual_chain_is_cut_every_few_blocks(graph):
    blocks = [graph.kept()]
    for _ in range(90):
        blocks.append(graph.save(made(graph.kept(), blocks[-1])))
    assert [at for at, block in enumerate(blocks) if block.kept] == list(range(0, 91, 9))


def test_a_temporary_without_a_rule_is_not_computed_over_and_over(graph):
    shared = made(graph.kept(), fusable=False)
    assert sum(graph.save(made(shared)).dropped for _ in range(50)) == 4
