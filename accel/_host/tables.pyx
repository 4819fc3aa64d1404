"""Chunk tables: many tensors described so that one launch walks them all.

A row is [first chunk, elements, one address for each column]. A kernel finds its row by bisection.
"""

from cpython.dict cimport PyDict_Next
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from libc.stdlib cimport qsort

from accel._host.tripwires cimport quiet_exchange
from accel._host.dlpack cimport (
    BFLOAT, FLOAT, INT, UINT, Exchange, View, ask, count_of, device_of, exchange_of, is_contiguous, is_dense, is_real,
    plain_types_of, read_plain, read_view, same_layout,
)
from accel._host.prefetch cimport fetch_ahead, impl_word_of

import torch

cdef Exchange* api = quiet_exchange()
cdef Exchange* to_write = exchange_of(torch.Tensor)  # its views trip wires
cdef tuple plain_types = plain_types_of(torch)
cdef int impl_word = impl_word_of(torch)
cdef object grad_of = torch.Tensor.grad  # the property itself
cdef object numel_of = torch.Tensor.numel

cdef enum:
    MOST_COLUMNS = 23  # whose dtypes fit in one word, beside the device
    GRADS = 1  # the column whose tensors are new at each step
    PER_SCALE = 32  # as in `_lanes/kernel.py`


cdef class Table:
    """Rows of tensors that share a device, and a dtype in each column."""

    cdef readonly object rows  # int64, on the CPU
    cdef readonly int64_t count, chunks, elements
    cdef readonly list members  # the position of each row in the caller's lists
    cdef int64_t* cursor

    def __init__(self, int64_t capacity, int columns):
        cdef View view
        self.rows = torch.empty((capacity, 2 + columns), dtype=torch.int64, device="cpu")
        api.view(<void*>self.rows, &view)
        self.cursor = <int64_t*>view.data
        self.members = []


cdef int by_start(const void* first, const void* second) noexcept nogil:
    cdef int64_t one = (<int64_t*>first)[0], other = (<int64_t*>second)[0]
    return (one > other) - (one < other)


cdef bytes last_disjoint = b""


cdef bint overlap(int64_t* extents, Py_ssize_t count) except -1:
    """Whether any of these (start, end) pairs overlap. They seldom change from one step to the next."""
    global last_disjoint
    cdef bytes given = (<char*>extents)[:16 * count]
    cdef Py_ssize_t position
    if given != last_disjoint:
        qsort(extents, count, 16, by_start)
        for position in range(1, count):
            if extents[2 * position] < extents[2 * position - 1]:
                return True
        last_disjoint = given
    return False


cdef inline int dtype_code(View* view) noexcept:
    """Two bits that tell the float types apart."""
    return view.bits // 32 + (view.code != BFLOAT)


cdef inline bint is_counter(View* view, View* param) noexcept:
    return view.code == FLOAT and view.bits == 32 and view.ndim == 0 and device_of(view) == device_of(param)


cdef inline bint suits(View* view, char kind, View* param) noexcept:
    if kind == b"s":
        return (
            view.code == BFLOAT and device_of(view) == device_of(param) and is_contiguous(view)
            and count_of(view) == (count_of(param) + PER_SCALE - 1) // PER_SCALE
        )
    if kind == b"f":
        return is_real(view) and same_layout(param, view)
    return view.bits == 8 and view.code == (UINT if kind == b"u" else INT) and same_layout(param, view)


def partition(list columns, bytes kinds, int64_t chunk, *, list counters=None, bytearray memory=None):
    """Sorts rows of tensors into tables. Also returns the positions of the rows that no table can take.

    `kinds` has a letter for each column: f for floats, i for int8, u for uint8, and s for the scales of blocks.

    A table takes a row whose tensors are dense in one layout. If the tensors of the first column overlap, threads
    would race on them, so no row is taken. `counters` adds a last column, of float32 scalars on the row's device.

    An optimizer passes the same `memory` at each step. Its parameters and state are then asked for the negative bit
    only when their address has changed: that question costs more than their update, if they are small.
    """
    cdef Py_ssize_t position, length = len(columns[0]), taken = 0
    cdef int column, width = len(columns)
    cdef bint is_counted = counters is not None
    cdef View first, other
    cdef View* view
    cdef int64_t found[MOST_COLUMNS + 1]
    cdef int64_t key, last_key = 0, count
    cdef Table table = None
    cdef dict tables = {}
    cdef list rest = []
    if width > MOST_COLUMNS or any(len(tensors) != length for tensors in columns + [counters] * is_counted):
        raise ValueError(f"expected at most {MOST_COLUMNS} lists of one length")
    if len(kinds) != width:
        raise ValueError(f"expected {width} kinds")
    cdef const char* kind = kinds
    cdef bint remembers = memory is not None
    if remembers and len(memory) != 8 * length * width:
        memory[:] = bytes(8 * length * width)
    cdef char** known = <char**><char*>memory if remembers else NULL
    cdef int64_t* extents = <int64_t*>PyMem_Malloc(16 * length + 1)
    if extents == NULL:
        raise MemoryError
    try:
        for position in range(length):
            key = 1
            for column in range(width):
                fetch_ahead(impl_word, plain_types, <list>columns[column], position)
                tensor = (<list>columns[column])[position]
                view = &other if column else &first
                if not (
                    read_view(to_write, plain_types, tensor, view)
                    and suits(view, kind[column], &first)
                    and (
                        (remembers and column != GRADS and known[position * width + column] == view.data)
                        or not ask(plain_types[2], tensor)
                    )
                ):
                    key = 0
                    break
                if remembers:
                    known[position * width + column] = view.data
                found[column] = <int64_t>view.data
                key = key << 2 | dtype_code(view)
            if key and is_counted:
                fetch_ahead(impl_word, plain_types, counters, position)
                if read_view(api, plain_types, counters[position], &other) and is_counter(&other, &first):
                    found[width] = <int64_t>other.data
                else:
                    key = 0
            count = count_of(&first) if key else 0
            if not count or not is_dense(&first):
                rest.append(position)
                continue
            key = key << 16 | (device_of(&first) + 1)
            if key != last_key:
                table, last_key = tables.get(key), key
                if table is None:
                    table = tables[key] = Table(length - position, width + is_counted)
            table.cursor[0], table.cursor[1] = table.chunks, count
            for column in range(width + is_counted):
                table.cursor[2 + column] = found[column]
            table.cursor += 2 + width + is_counted
            table.count += 1
            table.elements += count
            table.chunks += (count + chunk - 1) // chunk
            table.members.append(position)
            extents[2 * taken] = <int64_t>first.data
            extents[2 * taken + 1] = extents[2 * taken] + count * (first.bits // 8)
            taken += 1
        return ([], list(range(length))) if overlap(extents, taken) else (list(tables.values()), rest)
    finally:
        PyMem_Free(extents)


def addresses(tensors):
    """An int64 tensor of the addresses of tensors that share the first one's dtype and dense layout, else None."""
    cdef View first, view
    cdef Py_ssize_t position
    if not (read_plain(api, plain_types, tensors[0], &first) and is_real(&first) and is_dense(&first)):
        return None
    result = torch.empty(len(tensors), dtype=torch.int64, device="cpu")
    api.view(<void*>result, &view)
    cdef int64_t* cursor = <int64_t*>view.data
    for position, tensor in enumerate(tensors):
        if not (read_plain(api, plain_types, tensor, &view) and same_layout(&first, &view)):
            return None
        if view.code != first.code or view.bits != first.bits:
            return None
        cursor[position] = <int64_t>view.data
    return result


def with_gradients(list params, state, tuple keys, sizes=None, tuple unwanted=()):
    """Lists of the parameters that have a gradient, of those gradients, and of `state[param][key]` for each key.

    None, if any of that state is missing, or has an `unwanted` key. With `sizes`, only parameters with such a number
    of elements count.
    """
    cdef int64_t fewest = 0 if sizes is None else sizes.start, too_many = 0 if sizes is None else sizes.stop, size
    cdef list found = [], grads = [], entries = []
    cdef Py_ssize_t position, cursor = 0
    cdef PyObject* next_param = NULL
    cdef PyObject* next_entry = NULL
    # A tensor's hash is a Python function, and costs more than all the rest. The state is nearly always in the
    # order of the parameters, so walk along it and look up only what is out of step.
    cdef bint walking = isinstance(state, dict) and PyDict_Next(state, &cursor, &next_param, &next_entry)
    for position, param in enumerate(params):
        fetch_ahead(impl_word, plain_types, params, position)
        is_plain = type(param) is plain_types[0] or type(param) is plain_types[1]
        grad = ask(grad_of, param) if is_plain else param.grad
        if sizes is not None and grad is not None:
            size = ask(numel_of, param) if is_plain else param.numel()
            grad = grad if fewest <= size < too_many else None
        if walking and next_param == <PyObject*>param:
            entry = <object>next_entry
            walking = PyDict_Next(state, &cursor, &next_param, &next_entry)
        else:
            entry = None if grad is None or not keys else state.get(param)
        if grad is not None:
            found.append(param)
            grads.append(grad)
            entries.append(entry)
    columns = [found, grads]
    for key in keys:  # in short loops of their own, the waits for memory overlap
        if (column := column_of(entries, key)) is None:
            return None
        columns.append(column)
    for key in unwanted:
        for entry in entries:
            if entry is not None and key in entry:
                return None
    return columns


cdef list column_of(list entries, key):
    cdef list column = []
    for entry in entries:
        value = (<dict>entry).get(key) if type(entry) is dict else None if entry is None else entry.get(key)
        if value is None:
            return None
        column.append(value)
    return column
