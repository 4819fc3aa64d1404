from .._host.dlpack cimport View
from .calls cimport Call
from .graph cimport Op
from .policy cimport Policy

cdef Op op_of(Policy policy, Call call, result, View* view)
