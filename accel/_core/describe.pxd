from accel._core.calls cimport Call
from accel._core.ledger cimport Ledger
from accel._core.policy cimport Policy

cdef describe(Policy policy, Call call, replayer)
cdef narrowed(Ledger ledger, tensor)
