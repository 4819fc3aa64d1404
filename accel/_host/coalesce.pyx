"""Many tensors as one buffer: where each one lies, threaded copies, views, and buckets."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy

from accel._host.dlpack cimport (
    COMPLEX, Exchange, View, ask, count_of, device_of, exchange_of, is_contiguous, plain_types_of, read_plain,
    read_view, same_shape,
)
from accel._host.threads cimport run_ranges

import torch

from accel._host.launch import thread_count

cdef extern from *:
    """
    #include <string.h>
    #ifdef __SSE2__
    #include <emmintrin.h>
    static void copy_past_caches(char* target, const char* source, size_t size) {
        size_t done = -(size_t)target & 63;
        if (size < 4096) done = size;
        memcpy(target, source, done);
        for (; done + 64 <= size; done += 64)
            for (int part = 0; part < 4; part++)
                _mm_stream_si128((__m128i*)(target + done) + part, _mm_loadu_si128((__m128i*)(source + done) + part));
        memcpy(target + done, source + done, size - done);
        _mm_sfence();
    }
    #else
    #define copy_past_caches memcpy
    #endif
    """
    void copy_past_caches(char* target, const char* source, size_t size) nogil

cdef Exchange* api = exchange_of(torch.Tensor)
cdef tuple plain_types = plain_types_of(torch)
cdef object strided_layout = torch.strided
cdef object is_neg = torch.Tensor.is_neg, is_inference = torch.Tensor.is_inference
cdef object requires_grad = torch.Tensor.requires_grad

cdef enum:
    GRAIN = 131072  # the fewest bytes that are worth waking threads for; torch's figure for float32
    UNCACHED = 32 << 20  # a copy this large overflows the caches, so its stores need not read memory first
    LARGE = 4096  # the mean size in bytes from which threads repay the search for overlaps

ctypedef struct Piece:
    int64_t address
    int64_t extent  # bytes from its first element to the end of its last
    int64_t offset  # of its place in the buffer, in bytes
    bint contiguous

ctypedef struct Copy:
    Piece* pieces
    int64_t count
    char* flat
    bint inward
    bint uncached


cdef inline int64_t itemsize_of(View* view) noexcept nogil:
    return (view.bits * view.lanes + 7) // 8


cdef int64_t refuse_size(total, str unit) except -1:
    raise RuntimeError(f"the tensors come to at least {total} {unit}, which is more than int64 can count")


cdef inline int64_t size_sum(int64_t first, int64_t second, str unit) except -1:
    """Sizes are never negative. Expanded and meta tensors have no memory to keep theirs small."""
    return first + second if second <= INT64_MAX - first else refuse_size(<object>first + second, unit)


cdef inline int64_t size_product(int64_t first, int64_t second, str unit) except -1:
    cdef bint fits = (first | second) >> 31 == 0 or second == 0 or first <= INT64_MAX // second
    return first * second if fits else refuse_size(<object>first * second, unit)


cdef inline int64_t extent_of(View* view) noexcept nogil:
    cdef int64_t last = 0
    cdef int dim
    for dim in range(view.ndim):
        last += (view.shape[dim] - 1) * view.strides[dim]
    return (last + 1) * itemsize_of(view)


cdef inline int type_of(View* view) noexcept nogil:
    return view.lanes << 16 | view.bits << 8 | view.code


cdef bint is_plainly_empty(object tensor) except -1:
    return type(tensor) in plain_types and tensor.layout is strided_layout and tensor.numel() == 0


cdef int by_address(const void* first, const void* second) noexcept nogil:
    cdef int64_t one = (<Piece*>first).address, other = (<Piece*>second).address
    return (one > other) - (one < other)


cdef void copy_range(int64_t* job, int64_t first, int64_t end) noexcept nogil:
    """Copies the bytes that lie from `first` to `end` in the buffer."""
    cdef Copy* copy = <Copy*>job
    cdef Piece* piece
    cdef int64_t index, start, stop
    cdef char* source
    cdef char* target
    for index in range(copy.count):
        piece = &copy.pieces[index]
        start, stop = max(first, piece.offset), min(end, piece.offset + piece.extent)
        source, target = <char*>piece.address + (start - piece.offset), copy.flat + start
        if not piece.contiguous or start >= stop or source == target:
            continue
        if not copy.inward:
            source, target = target, source
        if copy.uncached:
            copy_past_caches(target, source, stop - start)
        else:
            memcpy(target, source, stop - start)


cdef class Survey:
    """One reading of a list of tensors. It holds their addresses, so it serves one call only."""

    cdef readonly bint plain  # all are ordinary tensors; if not, the other fields say nothing
    cdef readonly bint uniform  # they share a dtype and a device
    cdef readonly bint needs_grad
    cdef readonly bint inference  # one is an inference tensor; asked only `to_write`
    cdef readonly bint threaded  # else `copy` writes to the contiguous ones in order
    cdef readonly int64_t elements
    cdef readonly list strided  # (position, offset in elements) of those that are not contiguous
    cdef Piece* pieces
    cdef int64_t count, size

    def __cinit__(self, list tensors, bint to_write=False):
        cdef View view
        cdef Py_ssize_t position
        cdef int64_t elements
        cdef int kind = 0
        cdef Piece* piece
        self.strided = []
        self.pieces = <Piece*>PyMem_Malloc(len(tensors) * sizeof(Piece) + 1)
        if self.pieces == NULL:
            raise MemoryError
        if not tensors or type(tensors[0]) not in plain_types or not (tensors[0].is_cpu or tensors[0].is_cuda):
            return
        dtype, device = tensors[0].dtype, tensors[0].device
        cdef int number = tensors[0].get_device()
        self.uniform = True
        # Each question to torch costs as much as copying a kilobyte, so none is asked twice or looked up by name.
        for position in range(len(tensors)):
            tensor = tensors[position]
            elements = count_of(&view) if read_view(api, plain_types, tensor, &view) else 0
            if not elements:
                if not is_plainly_empty(tensor):
                    return
                self.uniform &= tensor.dtype is dtype and tensor.device == device
            elif ask(is_neg, tensor) or (view.code == COMPLEX and tensor.is_conj()):
                return
            else:
                if not self.count or view.bits <= 8:  # DLPack does not tell all small types apart
                    kind = type_of(&view)
                    self.uniform &= tensor.dtype is dtype
                self.uniform &= type_of(&view) == kind and device_of(&view) == number
                piece = &self.pieces[self.count]
                piece[0] = Piece(<int64_t>view.data, extent_of(&view), self.size, is_contiguous(&view))
                if not piece.contiguous:
                    self.strided.append((position, self.elements))
                self.count += 1
                self.size = size_sum(self.size, size_product(elements, itemsize_of(&view), "bytes"), "bytes")
                self.elements += elements  # no more than the bytes
            self.needs_grad = self.needs_grad or ask(requires_grad, tensor)
            self.inference = self.inference or (to_write and ask(is_inference, tensor))
        self.threaded = self.size >= max(GRAIN, LARGE * self.count)
        self.plain = True

    def __dealloc__(self):
        PyMem_Free(self.pieces)

    def overlap(self):
        """Whether two of the tensors may share memory."""
        cdef int64_t index
        cdef Piece* ordered = <Piece*>PyMem_Malloc(self.count * sizeof(Piece) + 1)
        if ordered == NULL:
            raise MemoryError
        memcpy(ordered, self.pieces, self.count * sizeof(Piece))
        qsort(ordered, self.count, sizeof(Piece), by_address)
        cdef bint found = False
        for index in range(1, self.count):
            found |= ordered[index].address < ordered[index - 1].address + ordered[index - 1].extent
        PyMem_Free(ordered)
        return found

    cdef char* start_of(self, object flat) except NULL:
        cdef View view
        if not (self.plain and read_plain(api, plain_types, flat, &view) and is_contiguous(&view)):
            raise ValueError("the tensors and the buffer must be ordinary, and the buffer contiguous")
        if count_of(&view) * itemsize_of(&view) != self.size:
            raise ValueError(f"the buffer must have {self.size} bytes")
        return view.data

    def collides(self, flat):
        """Whether a tensor lies in the buffer, other than at its own place."""
        cdef int64_t index, start = <int64_t>self.start_of(flat)
        cdef Piece* piece
        for index in range(self.count):
            piece = &self.pieces[index]
            if piece.address < start + self.size and start < piece.address + piece.extent:
                if not (piece.contiguous and piece.address == start + piece.offset):
                    return True
        return False

    def copy(self, flat, bint inward):
        """Copies the contiguous tensors into the buffer, or out of it, on the CPU."""
        cdef Copy job = Copy(self.pieces, self.count, self.start_of(flat), inward, self.size >= UNCACHED)
        cdef int threads = thread_count() if self.threaded else 1
        with nogil:
            run_ranges(copy_range, <int64_t*>&job, self.size, threads)

    def table(self, flat, bint inward, int64_t unit, int64_t chunk):
        """The same copy as a chunk table of targets and sources, in units of `unit` bytes; and its chunk count."""
        cdef int64_t index, rows = 0, chunks = 0, start = <int64_t>self.start_of(flat)
        cdef Piece* piece
        cdef View view
        table = torch.empty((self.count, 4), dtype=torch.int64, device="cpu")
        api.view(<void*>table, &view)
        cdef int64_t* row = <int64_t*>view.data
        for index in range(self.count):
            piece = &self.pieces[index]
            if piece.contiguous:
                row[0], row[1] = chunks, piece.extent // unit
                row[2 + inward], row[3 - inward] = piece.address, start + piece.offset
                chunks += (row[1] + chunk - 1) // chunk
                row += 4
                rows += 1
        return table[:rows], chunks


def element_count(list tensors):
    cdef int64_t total = 0
    for tensor in tensors:
        total = size_sum(total, tensor.numel(), "elements")
    return total


def carve(flat, list like, bint separate):
    """Contiguous views of a contiguous buffer, in the shapes of `like`. `separate` ones have their own versions.

    An empty piece is a new tensor: resized, a view would cover its neighbours.
    """
    cdef int64_t offset = flat.storage_offset(), covered, elements
    cdef Py_ssize_t dim
    cdef list pieces = [], strides
    as_strided = flat.as_strided
    for tensor in like:
        shape, elements = tensor.shape, tensor.numel()
        if not elements:
            pieces.append(flat.new_empty(shape))
            continue
        strides, covered = [1] * len(shape), 1
        for dim in range(len(shape) - 1, 0, -1):
            covered *= <int64_t>shape[dim]  # no more than the elements
            strides[dim - 1] = covered
        piece = as_strided(shape, strides, offset)
        pieces.append(piece.data if separate else piece)
        offset = size_sum(offset, elements, "elements")
    return pieces


def buckets(list tensors, int64_t limit):
    """Lists of positions, in the order of their first members. It reads nothing that differs between ranks."""
    cdef View view
    cdef Py_ssize_t position
    cdef int64_t size
    cdef list found = [], state
    cdef dict filling = {}  # (dtype, device) -> [positions, bytes]
    for position, tensor in enumerate(tensors):
        if read_view(api, plain_types, tensor, &view):
            size = size_product(count_of(&view), itemsize_of(&view), "bytes")
        elif not isinstance(tensor, plain_types[0]):
            raise TypeError(f"tensors[{position}] must be a tensor, not {tensor!r}")
        elif tensor.layout is strided_layout:
            size = size_product(tensor.numel(), tensor.element_size(), "bytes")
        else:
            found.append([position])
            continue
        key = tensor.dtype, tensor.device
        state = filling.get(key)
        if state is None or size > limit - <int64_t>state[1]:
            state = filling[key] = [[], 0]
            found.append(state[0])
        (<list>state[0]).append(position)
        state[1] = <int64_t>state[1] + size
    return found


def irregular(list rows):
    """The columns of equally long rows, other than those that are plainly of one shape and dtype.

    A column is irregular, too, if one of its tensors is empty, or not on the device of the first in its row.
    """
    cdef View first, view
    cdef Py_ssize_t column, row
    cdef list found = []
    cdef list devices = [tensors[0].get_device() for tensors in rows]
    for column in range(len(rows[0])):
        for row in range(len(rows)):
            tensor = (<list>rows[row])[column]
            if not (read_plain(api, plain_types, tensor, &view) and count_of(&view)):
                break
            if row == 0:
                first, dtype = view, tensor.dtype
            if tensor.dtype is not dtype or not same_shape(&first, &view) or device_of(&view) != devices[row]:
                break
        else:
            continue
        found.append(column)
    return found
