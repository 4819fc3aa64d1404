"""Knows which tensors are positive by the way that they were made, as `x * x + eps` is.

A root, a logarithm or a quotient is steep near 0, so it needs the very bits of its operand, and no heavy op is replayed
for it. But no rounding takes such a tensor across 0.
"""

from .._host.dlpack cimport View, is_discrete
from .._host.tensors cimport has_storage, is_tensor, read_view, tensors_in
from .calls cimport OF_OPERANDS, OF_PRODUCT, OF_SUM
from .graph cimport NOT_NEGATIVE, POSITIVE, UNSIGNED, Operand, Value


cdef int sign_of_result(Call call, Op op) except -1:
    cdef Operand operand
    cdef int least = POSITIVE, most = UNSIGNED, followed = 0, sign
    if call.declared.sign is not None:
        if not op.result.dtype.is_floating_point:
            return UNSIGNED
        return call.declared.sign(*call.args, **call.kwargs) if callable(call.declared.sign) else call.declared.sign
    if not call.declared.sign_rule:
        return UNSIGNED
    if call.declared.sign_rule == OF_PRODUCT and len(call.args) == 2 and call.args[0] is call.args[1]:
        return <int>NOT_NEGATIVE if call.declared.saves_factors else <int>UNSIGNED
    for operand in op.inputs:
        if operand.value.sign:
            least, most, followed = min(least, operand.value.sign), max(most, operand.value.sign), followed + 1
    if not followed or followed != count_floats(call):
        return UNSIGNED
    if call.declared.sign_rule == OF_OPERANDS:
        return UNSIGNED if "alpha" in call.kwargs else least
    if call.kwargs or len(call.args) != 2:
        return UNSIGNED
    for argument in call.args:
        if type(argument) is float or type(argument) is int:
            sign = POSITIVE if argument > 0 else NOT_NEGATIVE if argument == 0 else UNSIGNED
            least, most = min(least, sign), max(most, sign)
        elif not is_tensor(argument) or not argument.is_floating_point():
            return UNSIGNED
    return most if call.declared.sign_rule == OF_SUM and least else least


cdef int count_floats(Call call) except -1:
    cdef View view
    return sum([not (read_view(each, &view) and is_discrete(&view)) for each in tensors_in((call.args, call.kwargs))])


cdef bint is_clear_of_its_pole(Ledger ledger, Call call) except -1:
    cdef int position = call.declared.pole_in
    if not 0 <= position < len(call.args) or call.kwargs:
        return False
    operand = call.args[position]
    if not (is_tensor(operand) and has_storage(operand)):
        return False
    cdef Value value = call.overwritten if operand is call.written else ledger.find(operand)
    return value is not None and value.sign == POSITIVE
