from .calls cimport Call
from .graph cimport Op
from .ledger cimport Ledger

cdef int sign_of_result(Call call, Op op) except -1
cdef bint is_clear_of_its_pole(Ledger ledger, Call call) except -1
