from .._host.dlpack cimport View
from .calls cimport Call
from .graph cimport Op
from .policy cimport Policy

cdef Op lone_op_of(Policy policy, Call call, View* view)
cdef Op any_op_of(Policy policy, Call call, like)
