from .._host.tensors cimport TensorMeta
from .graph cimport Op, Operand, Value

cdef lift_wire(Value value)
cdef at_hand(Value value)
cdef rebuilt(Value value, TensorMeta wanted)
cdef list run_again(Op op, dict tensors)
cdef restore(Value value, bint faithfully=*)
cdef keep_for_graph(Value value, tensor)
cdef restore_dependents(Value value)
cdef adopt_orphans(list orphans)
cdef bint can_fuse(Operand operand) noexcept
