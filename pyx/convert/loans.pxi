# Weights, buffers and inputs that a budget's replays read in place (invariant 7).


@cython.final
@cython.no_gc
cdef class Loan:
    """A large tensor that is not ours, and that may change with no new version."""

    cdef object tensor  # as the call got it: FSDP and others swap its `.data`
    cdef object fingerprint  # taken when a replay comes to rely on it
    cdef object fingerprints
    cdef int64_t version
    cdef Place place
    cdef bint is_saved  # by the node of each call that read it

    cdef bint is_intact(self) except -1:
        cdef View view
        if self.tensor is None or version_of(self.tensor) != self.version:
            return False
        if not ask(storage_nbytes, ask(untyped_storage, self.tensor)):
            return False
        return read_plain(api, plain_types, self.tensor, &view) and self.place.is_like(self.tensor, &view)

    cdef bint seal(self) except -1:
        """Returns whether a replay can rely on it."""
        if self.fingerprint is None and self.is_intact():
            self.fingerprint = self.fingerprints.take(self.tensor)
        return self.fingerprint is not None and self.tensor is not None

    cdef read(self):
        if not self.is_intact():
            raise RuntimeError(f"{CHANGED} It has shape {self.place.shape}.")
        self.fingerprints.verify(self.tensor, self.fingerprint, CHANGED)
        return ask(detach, self.tensor)

    cdef end(self):
        """Call before a write. Replays that rely on it get a copy, and no others can be planned."""
        if self.fingerprint is None or not self.is_intact():
            self.tensor = None
            return
        with torch.inference_mode(False):
            self.tensor = self.place.within(copy_of_storage(ask(detach, self.tensor)))
        self.version = version_of(self.tensor)


cdef str CHANGED = (
    "a weight or an input was modified by an inplace operation, replaced or freed since forward used it. With a "
    "budget, accel reads it again in backward: step the optimizer, or change the tensor, only after backward."
)


@cython.final
cdef class Loans:
    cdef dict by_storage  # lists
    cdef dict by_tensor  # by id
    cdef object fingerprints
    cdef int fences  # how often one of them went to code that may free it
    cdef bint may_plan_more  # for calls that have already run

    def __init__(self, fingerprints):
        self.by_storage, self.by_tensor, self.fingerprints = {}, {}, fingerprints

    cdef Loan of(self, tensor, bint is_saved):
        cdef Loan loan = self.by_tensor.get(id(tensor))
        if loan is None or loan.tensor is not tensor or loan.version != version_of(tensor):
            loan = self.by_tensor[id(tensor)] = Loan.__new__(Loan)
            loan.tensor, loan.version, loan.place = tensor, version_of(tensor), place_of(tensor)
            loan.fingerprints, loan.is_saved = self.fingerprints, True
            self.by_storage.setdefault(storage_address(tensor), []).append(loan)
        loan.is_saved &= is_saved
        return loan

    cdef before_write(self, address, bint unseen, bint by_storage):
        """FSDP2 frees a unit's weights through their storage, and gathers them again for the unit's own nodes."""
        cdef Loan loan
        for loan in self.by_storage.pop(address, ()):
            self.by_tensor.pop(id(loan.tensor), None)
            self.fences += unseen
            may_stay = unseen and (by_storage or loan.is_saved)  # else torch's gradient would survive a write
            if not (may_stay and (loan.fingerprint is not None or (self.may_plan_more and loan.seal()))):
                loan.end()
