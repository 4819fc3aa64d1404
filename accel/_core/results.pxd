from .._host.dlpack cimport View
from .calls cimport Call
from .graph cimport Op
from .ledger cimport Ledger
from .policy cimport Policy

cdef bint has_lone_result(Ledger ledger, Call call, View* view) except -1
cdef Op add_lone_result(Policy policy, Call call, View* view, list slots)
cdef Op add_results(Policy policy, Call call, list slots, list small, bint is_grouped)
cdef bint group_slots(Ledger ledger, Call call, Op op) except -1
