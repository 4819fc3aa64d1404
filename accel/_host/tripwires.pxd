from accel._host.dlpack cimport Exchange


cdef Exchange* quiet_exchange() except NULL
cdef Wire wire_at(address)
cdef long birth_of(tensor) except -1
cdef bint is_in_known_call() noexcept


cdef class Wire:
    cdef readonly bint is_since_birth  # it has been on the storage since a call that was seen allocated it
    cdef long birth  # then, how many storages its owner had seen allocated, this one included
    cdef object address, storage  # the latter weakly
    cdef void* pointer  # the address
    cdef Tripwires owner
    cdef list kept_for  # weakly: who else is told of a trip
    cdef bint is_armed, is_cut, tells_of_death
    cdef list borrowers  # while it is lent: callables that hear of a pointer in place of its listeners
    cdef object failure  # of one who was told
    cdef object clone  # without hooks: the old values

    cdef bint is_broken(self, tensor=*) except -1
    cdef lift(self, tensor=*)
    cdef trip(self)
    cdef cut(self)
    cdef abandon(self)
    cdef keep_for(self, other)
    cdef set_may_vanish(self, bint may_vanish)
    cdef let_vanish_if_unused(self)
    cdef arm(self, tensor)
    cdef disarm(self)
    cdef bint lend(self, borrower) except -1
    cdef tell_borrowers(self)
    cdef take_back(self)
    cdef reference(self)
    cdef tensor(self)


cdef class Tripwires:
    cdef object listener, tell, on_death
    cdef list wires, lifted
    cdef Py_ssize_t most_wires
    cdef dict held
    cdef object failure
    cdef long queued_backward, births

    cdef void* enter(self, args, kwargs=*) except? NULL
    cdef leave(self, void* outer)
    cdef void* distrust(self) noexcept
    cdef Wire cover(self, tensor, address, bint is_new)
    cdef trip_broken(self)
    cdef close(self)
    cdef adopt(self, Wire wire)
    cdef lift_all(self, arguments)
    cdef poll(self)
