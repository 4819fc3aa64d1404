"""The policy without a budget, on graphs of bare numbers."""

import pytest

from accel._core.graph import Fidelity, Op, Operand, Slot, State, Value
from accel._core.ledger import Ledger
from accel._core.policy import DropCheap

SIZE = 1000
ROUNDED, SAME_CALLS, _, SAME_BITS = Fidelity


class Graph:
    def __init__(self):
        self.policy, self.slots, self.position = DropCheap(Ledger([])), {}, 0

    def save(self, value, need=ROUNDED):
        self.position += 1
        self.policy.note_save(slot := Slot(), value, need, self.position)
        self.slots.setdefault(value, []).append(slot)
        return value

    def kept(self, nbytes=SIZE):
        return self.save(Value(nbytes))

    def discard(self, value):
        del self.slots[value]


def made(*inputs, nbytes=SIZE, reads=None, fusable=True, needs=ROUNDED, **traits):
    operands = [Operand(each, reads or each.nbytes, whole=each.nbytes == nbytes) for each in inputs]
    return Value(nbytes, Op(operands, fusable=fusable, needs=needs, **traits))


def kept(value):
    return value.state == State.KEPT and value.slots > 0


def dropped(value):
    return value.state == State.DROPPED


@pytest.fixture
def graph():
    return Graph()


def test_what_follows_from_a_kept_value_is_dropped(graph):
    source = graph.kept()
    result = graph.save(made(middle := made(source)))
    assert (kept(source), dropped(middle), dropped(result), source.readers) == (True, True, True, 1)


def test_a_value_whose_input_nobody_keeps_stays(graph):
    result = graph.save(made(graph.kept(), Value(SIZE)))
    assert kept(result) and "not kept" in result.refusal


def test_it_is_dropped_once_that_input_is_kept(graph):
    gate = graph.save(made(made(x := Value(SIZE))))
    assert kept(gate)
    graph.save(x)
    assert dropped(gate)


def test_but_not_if_that_would_hold_more_for_longer(graph):
    result = graph.save(made(x := Value(2 * SIZE)))
    graph.save(x)
    assert kept(result)


def test_nor_if_others_are_rebuilt_from_it(graph):
    gate = graph.save(made(x := Value(SIZE)))
    reader = graph.save(made(gate))
    graph.save(x)
    assert kept(gate) and dropped(reader)


def test_a_discarded_node_keeps_nothing(graph):
    graph.discard(source := graph.kept())
    assert kept(graph.save(made(source)))


def test_discarding_a_reader_frees_its_whole_history(graph):
    source = graph.kept()
    graph.discard(graph.save(made(middle := made(source))))
    assert (source.readers, dropped(middle)) == (0, False)


def test_a_demand_for_the_very_bits_reaches_all_that_is_rebuilt_for_it(graph):
    early = graph.save(made(graph.kept()))
    late = graph.save(made(middle := made(early)))
    assert early.need == middle.need == ROUNDED
    graph.save(late, SAME_BITS)
    assert dropped(late) and early.need == middle.need == SAME_BITS


def test_an_op_that_is_not_smooth_makes_that_demand(graph):
    result = graph.save(made(middle := made(graph.kept()), needs=SAME_CALLS))
    assert dropped(result) and (middle.need, result.need) == (SAME_CALLS, ROUNDED)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("gives", [ROUNDED, SAME_CALLS])
def test_what_cannot_be_repeated_well_enough_is_kept_for_it(graph, is_saved, gives):
    rough = made(graph.kept(), gives=gives)
    result = graph.save(made(graph.save(rough) if is_saved else rough))
    assert dropped(graph.save(result, gives))
    graph.save(result, gives + 1)
    assert kept(result) and "exact" in result.refusal and not rough.readers


def test_a_slice_does_not_pay_for_its_whole_tensor(graph):
    whole = made(graph.kept(100 * SIZE), nbytes=100 * SIZE)
    assert "too long" in graph.save(made(whole, reads=SIZE)).refusal


def test_branches_are_not_rebuilt_side_by_side(graph):
    branches = [made(graph.kept(), fusable=False) for _ in range(2)]
    assert "memory" in graph.save(made(*branches)).refusal
    assert dropped(graph.save(made(*[made(graph.kept()) for _ in range(2)])))  # fused, they take no memory


def test_a_residual_chain_is_cut_every_few_blocks(graph):
    blocks = [graph.kept()]
    for _ in range(90):
        blocks.append(graph.save(made(graph.kept(), blocks[-1])))
    assert [at for at, block in enumerate(blocks) if kept(block)] == list(range(0, 91, 9))


def test_a_temporary_without_a_rule_is_not_computed_over_and_over(graph):
    shared = made(graph.kept(), fusable=False)
    assert sum(dropped(graph.save(made(shared))) for _ in range(50)) == 4


def test_a_value_goes_from_state_to_state(graph):
    result = made(source := graph.kept(), gives=SAME_CALLS)
    states = [result.state, graph.save(result).state, graph.save(result, SAME_BITS).state]
    graph.discard(result)
    assert [*states, result.state] == [State.UNUSED, State.DROPPED, State.KEPT, State.UNUSED]
    assert (source.state, source.readers) == (State.KEPT, 0)
