from .calls cimport Call
from .ledger cimport Ledger
from .policy cimport Policy

cdef describe(Policy policy, Call call, replayer)
cdef narrowed(Ledger ledger, tensor)
