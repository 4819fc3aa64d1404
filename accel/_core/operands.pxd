from accel._core.calls cimport Call
from accel._core.graph cimport Op
from accel._core.policy cimport Policy
from accel._host.dlpack cimport View

cdef Op op_of(Policy policy, Call call, result, View* view)
