"""The host's part in the CPU's batch norm. With small tensors, the same in Python takes longer than the kernels."""

from libc.stdint cimport int64_t

from accel._host.tripwires cimport quiet_exchange
from accel._host.dlpack cimport (
    CPU, Exchange, View, ask, count_of, device_of, is_contiguous, is_dense, is_real, plain_types_of,
    read_plain,
)

import torch

from accel._host.launch import backends, thread_count
from accel._host.views import empty_like, result_like

cdef Exchange* api = quiet_exchange()
cdef tuple plain_types = plain_types_of(torch)
cdef object requires_grad = torch.Tensor.requires_grad, new_empty_strided = torch.Tensor.new_empty_strided

cdef enum:
    SMALLEST_PLANE = 16  # below it most lanes would idle


cdef bint read_batch(tensor, View* view) except -1:
    return read_plain(api, plain_types, tensor, view) and view.ndim > 2 and is_contiguous(view)


cdef bint is_row_for(View* batch, tensor) except -1:
    """Whether this is None, or dense with one element for each channel, in the batch's dtype and on its device."""
    cdef View row
    return tensor is None or (
        read_plain(api, plain_types, tensor, &row)
        and row.ndim == 1
        and row.shape[0] == batch.shape[1]
        and row.code == batch.code and row.bits == batch.bits and device_of(&row) == device_of(batch)
        and is_dense(&row)
    )


def suits_forward(input, weight, bias, running_mean, running_var):
    """Whether the tensors are sound, and in the form where the kernels are faster than torch's."""
    cdef View view
    if not (read_batch(input, &view) and view.device_type == CPU and is_real(&view) and view.bits > 16):
        return False
    if view.shape[1] < thread_count() or count_of(&view) < max(SMALLEST_PLANE * view.shape[0] * view.shape[1], 1):
        return False
    for row in (weight, bias, running_mean, running_var):
        if not is_row_for(&view, row):
            return False
    if not backends[device_of(&view)].on_host:
        return False
    if running_mean is None or running_var is None:
        return running_mean is running_var
    return not (ask(requires_grad, running_mean) or ask(requires_grad, running_var))


def suits_backward(input, weight):
    """Someone may have swapped their `.data`."""
    cdef View view
    return read_batch(input, &view) and is_row_for(&view, weight)


def statistics_for(input):
    """Room for the mean and the inverse deviation, and for a scale and a shift that broadcast against the input."""
    cdef View view
    api.view(<void*>input, &view)
    channels, ones = <object>view.shape[1], (1,) * (view.ndim - 1)
    shape = (channels, *ones[1:])
    statistics = new_empty_strided(input, (2, channels), (channels, 1))  # `new_empty` takes half as long again
    return statistics, new_empty_strided(input, shape, ones), new_empty_strided(input, shape, ones)


def forward(launch, input, tuple tensors, double momentum, double eps):
    cdef View view
    output = result_like(input)
    api.view(<void*>input, &view)
    cdef int64_t batch = view.shape[0], channels = view.shape[1]
    launch(channels, count_of(&view) // channels, output, input, *tensors, batch, channels, momentum, eps)
    return output


def backward(launch, tuple wanted, grad, input, weight, statistics):
    """The gradients of the input, the weight and the bias."""
    cdef View view
    api.view(<void*>input, &view)
    cdef int64_t batch = view.shape[0], channels = view.shape[1], count = count_of(&view)
    results = (
        empty_like(input) if wanted[0] else None,
        new_empty_strided(input, (channels,), (1,)) if wanted[1] else None,
        new_empty_strided(input, (channels,), (1,)) if wanted[2] else None,
    )
    launch(channels, count // channels, *results, grad.contiguous(), input, weight, statistics, batch, channels)
    return results
