"""Two switches of torch's C++ storage (`c10::StorageImpl`) that Python cannot reach.

- The *hook* is a function that torch calls, once, before it hands out a writable pointer. torch 2.13 has it.
- The *lock* makes every access to the memory raise.

accel builds without torch's headers. So at import it watches which bytes of a probe change when torch uses these
switches itself, and then tries each on a probe. One that does not behave as expected is never used.
"""

from libc.stdint cimport uint8_t, uintptr_t

from accel._host.prefetch cimport impl_word_of

import torch

from accel import _torch

cdef enum:
    PROBED = 80  # bytes at the start of a storage, which is larger than that in every torch

impl_word = impl_word_of(torch)
cdef int read_checks_at = 0  # in torch 2.16, a reader looks at the lock only while this byte is set

LOCKED = "Cannot access data pointer"  # how torch's error begins


def set_locked(storage, bint is_locked):
    """Only where `CAN_LOCK`."""
    cdef uint8_t* fields = <uint8_t*><uintptr_t>storage._cdata
    fields[lock_at] = is_locked
    fields[checks_at] |= is_locked
    if read_checks_at:  # torch sets it too, for a GPU's memory that is copy-on-write
        is_shared = has_hooks() and hook_of(fields) != NULL and storage.device.type == "cuda"
        fields[read_checks_at] = is_locked or is_shared


cdef new_probe():
    return torch.ones(1, device="cpu")


cdef bytes fields_of(probe):
    return (<char*><uintptr_t>_torch.storage_address(probe))[:PROBED]


cdef list changed_by(switch):
    probe = new_probe()
    before = fields_of(probe)
    switch(probe)
    return [place for place, (old, new) in enumerate(zip(before, fields_of(probe))) if old != new]


cdef bint lock_works() except -1:
    probe = new_probe()
    set_locked(probe.untyped_storage(), True)
    try:
        probe.clone()
    except RuntimeError as error:
        set_locked(probe.untyped_storage(), False)
        return LOCKED in str(error) and probe.item() == 1
    return False


cdef void* last_hooked = NULL


cdef void note_hooked(void* storage) noexcept nogil:
    global last_hooked
    last_hooked = storage


cdef bint hook_works() except -1:
    probe = new_probe()
    cdef void* storage = <void*><uintptr_t>_torch.storage_address(probe)
    if not impl_word or storage_of(probe) != storage or hook_of(storage) != NULL:
        return False
    _torch.lazy_clone(probe)  # copy-on-write is torch's own use of the hook
    if hook_of(storage) == NULL or not probe.data_ptr() or hook_of(storage) != NULL:
        return False
    set_hook(storage, note_hooked)
    probe.clone()
    if last_hooked != NULL:
        return False
    probe.data_ptr()
    return last_hooked == storage and hook_of(storage) == NULL


cdef find_switches():
    global checks_at, read_checks_at, lock_at, hook_at
    flags = changed_by(_torch.refuse_writable_pointers)
    if len(flags) != 2 or flags[1] != flags[0] + 1:
        return
    checks_at, lock_at = flags[0], flags[1] + 1
    if not lock_works():
        read_checks_at = checks_at - 1
        if not lock_works():
            lock_at = read_checks_at = 0
            return
    hook_at = (lock_at + 1) // sizeof(void*) * sizeof(void*) + sizeof(void*)  # the word after the flags
    if hook_at + sizeof(void*) > PROBED or not hook_works():
        hook_at = 0


with _torch.outside_all_modes():
    find_switches()
CAN_LOCK = lock_at != 0
