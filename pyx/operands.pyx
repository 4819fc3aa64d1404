"""Freezes the arguments of a call, so that a replay reads what the call read."""

from libc.stdint cimport int64_t

from dlpack cimport Exchange, View, count_of, device_of, exchange_of, is_dense, is_real, plain_types_of, read_plain

import numbers

import torch

from accel import _torch
from accel._host.graph import Operand
from accel._host.places import Place

cdef Exchange* api = exchange_of(torch.Tensor)
cdef tuple plain_types = plain_types_of(torch)
cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef tuple CONSTANTS = (int, float, str, torch.dtype, torch.device, torch.memory_format, torch.layout, numbers.Real)

cdef enum:
    SMALL = 8  # an operand this many times smaller than the result is copied
    ALIGNMENT = 16  # torch's CUDA kernels take another path for less, and may round in another way


cpdef bint is_weight(tensor) except -1:
    """An optimizer may change a weight, and FSDP may free it, with no new version (invariant 3)."""
    return isinstance(tensor, Parameter) or isinstance(tensor._base, Parameter)


cdef int64_t span_of(View* view) noexcept:
    """The elements from its first to its last."""
    cdef int64_t last = 0
    cdef int dim
    for dim in range(view.ndim):
        last += (view.shape[dim] - 1) * view.strides[dim]
    return last + 1


cdef class Freezer:
    """Serves one call. `freeze` each argument, and then `finish`."""

    cdef readonly list inputs  # the Operands that lie in Values
    cdef readonly object refusal  # why the call cannot be replayed
    cdef readonly bint uniform  # a kernel can read all the tensors, in the precision of the result
    cdef object ledger, result, place, storage, overwritten
    cdef View view
    cdef list small  # (Operand, tensor), for the copies that are yet to be taken

    def __init__(self, ledger, result, place, overwritten):
        """If the call has overwritten its first argument, `overwritten` is the Value that it had."""
        self.ledger, self.result, self.place, self.overwritten = ledger, result, place, overwritten
        self.storage, self.inputs, self.small, self.uniform = result.untyped_storage(), [], [], True
        api.view(<void*>result, &self.view)

    cpdef freeze(self, argument):
        if isinstance(argument, Tensor):
            return self.operand(argument)
        if argument is None or isinstance(argument, CONSTANTS):
            return argument
        if isinstance(argument, (tuple, list)):
            return [self.freeze(each) for each in argument]
        self.refusal = "an argument of it may change"

    cdef operand(self, tensor):
        cdef View view
        if not read_plain(api, plain_types, tensor, &view) or not count_of(&view):
            self.refusal = "an input of it is no ordinary tensor"
            return None
        cdef bint beside = device_of(&view) == device_of(&self.view)
        self.uniform &= beside and is_real(&view) and (view.bits == 64) == (self.view.bits == 64)
        # Whether torch first rounds a 0-d tensor to the result's dtype depends on the op and the device.
        self.uniform &= view.ndim > 0 or tensor.dtype is self.place.dtype
        cdef int64_t span = span_of(&view)
        storage = tensor.untyped_storage()
        if storage is self.storage:
            value = self.overwritten if tensor is self.result else None
        elif span * SMALL <= count_of(&self.view):
            operand = Operand(None, 0, False, Place(tensor, 0))
            self.small.append((operand, tensor if is_dense(&view) else tensor.detach().as_strided((span,), (1,))))
            return operand
        else:
            value = self.ledger.value_of(tensor) if beside and not is_weight(tensor) else None
        if value is None:
            self.refusal = "an input of it is not kept"
            return None
        place = Place(tensor)
        whole = place.matches(self.place) and (value.op is None or place.matches(value.op.result))
        operand = Operand(value, min(place.nbytes, span * (view.bits // 8)), whole, place)
        self.inputs.append(operand)
        return operand

    def finish(self):
        """Takes the copies, unless they would be wasted. Returns whether the call can be replayed."""
        if self.small and self.refusal is None:
            if any([not each.value.slots and each.value.op is None for each in self.inputs]):
                self.refusal = "an input of it is not kept"
            elif 2 * sum([tensor.nbytes for _, tensor in self.small]) > self.place.nbytes:
                self.refusal = "its small inputs would take nearly as much"
            else:
                take_copies(self.small)
        return self.refusal is None


cdef take_copies(list small):
    """Vectors of one kind, such as a norm's weights and statistics, share one buffer and one launch."""
    cdef int64_t offset = 0
    _torch.set_grad_enabled(False)
    try:
        if len(small) == 1 or not are_alike_vectors([tensor for _, tensor in small]):
            for operand, tensor in small:
                operand.copy = tensor.clone()
            return
        with _torch.outside_autocast():
            buffer = torch.cat([tensor for _, tensor in small])
        for operand, tensor in small:
            operand.copy = buffer
            operand.place.offset = offset
            offset += tensor.numel()
    finally:
        _torch.set_grad_enabled(True)


cdef bint are_alike_vectors(list tensors) except -1:
    dtype, device = tensors[0].dtype, tensors[0].device
    for tensor in tensors:
        if tensor.ndim != 1 or tensor.nbytes % ALIGNMENT or tensor.dtype is not dtype or tensor.device != device:
            return False
    return True
