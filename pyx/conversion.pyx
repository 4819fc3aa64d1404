"""The part of `convert` that runs at every call. One module, so that its parts reach each other without Python."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject_Call, PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_REFCNT, PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from accel._host.storages cimport has_hooks, storage_of
from accel._host.tripwires cimport Tripwires, Wire, quiet_exchange, wire_at
from dlpack cimport (
    CPU, Exchange, View, ask, count_of, device_of, is_dense, is_real, plain_types_of, read_plain,
    read_view,
)

cdef extern from "Python.h":
    ctypedef struct Hashable "PyTypeObject":
        void* tp_hash
    Hashable* Py_TYPE(object)
    void* PyObject_HashNotImplemented

import numbers
from functools import partial

import torch

from accel import _torch
from accel._host.launch import backends
from accel._host.views import prefer_huge_pages

include "convert/tensors.pxi"
include "convert/frames.pxi"
include "convert/traits.pxi"
include "convert/formulas.pxi"
include "convert/graph.pxi"
include "convert/exposure.pxi"
include "convert/ledger.pxi"
include "convert/widening.pxi"
include "convert/operands.pxi"
include "convert/describer.pxi"
include "convert/recorder.pxi"
include "convert/plan.pxi"
include "convert/replay.pxi"
# For a budget.
include "convert/trace.pxi"
include "convert/forecast.pxi"
include "convert/search.pxi"
include "convert/loans.pxi"
include "convert/eviction.pxi"
include "convert/accounts.pxi"
include "convert/allowance.pxi"
include "convert/budget.pxi"
# For optimizers.
include "convert/readings.pxi"
