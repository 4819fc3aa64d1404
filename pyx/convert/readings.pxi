# What backward will read on behalf of a Slot. An optimizer that steps during backward asks before it begins.


def marks_behind(Slot slot, marks_of, dict known):
    """The union of the bits `marks_of(tensor)`, over the tensors that the Slot holds or that its replays read.

    `known` has that union for each Value met so far. A loop, since a budget's chains are as long as the model.
    """
    cdef Value value
    cdef Operand operand
    if slot.tensor is not None or slot.value is None:
        return marks_of(slot.tensor)
    cdef list waiting = [slot.value]
    while waiting:
        value = waiting[len(waiting) - 1]
        if value in known:
            waiting.pop()
        elif not value.dropped:
            known[value] = marks_of(value.obtainable())
        elif unknown := [operand.value for operand in value.op.inputs if operand.value not in known]:
            waiting += unknown
        else:
            marks = 0
            for operand in value.op.inputs:
                marks |= known[operand.value]
            for loan in value.op.loans or ():
                marks |= marks_of((<Loan>loan).tensor)
            known[value] = marks
    return known[slot.value]
