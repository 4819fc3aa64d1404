"""Three fields of torch's C++ tensor (`c10::TensorImpl`) that `convert` reads several times in each call.

They are the storage offset, the negative bit and the version. Asking through Python takes a twentieth of a step with
tiny tensors. accel builds without torch's headers, so at import it looks for the one word in which probes differ as they
should. Where it finds none or several, torch is asked.
"""

from accel._host.prefetch cimport impl_word_of

import torch

from accel import _torch

cdef enum:
    PROBED = 22  # words at the start of a tensor, which is at least that large in every torch
    POINTERS = 8  # the first of them, which have no padding

impl_word = impl_word_of(torch)


cdef int only(list places) noexcept:
    return places[0] if len(places) == 1 else 0


cdef list fields_of(tensor):
    return [words_of(tensor)[place] for place in range(PROBED)]


cdef find_offset(probe):
    global offset_word
    first, second = fields_of(probe[37:]), fields_of(probe[41:])
    offset_word = only([place for place in range(PROBED) if (first[place], second[place]) == (37, 41)])


cdef find_negative_key(probe):
    """It is the one bit that a negative view has, and another view does not."""
    global keys_word, negative_key
    flipped = [own ^ other for own, other in zip(fields_of(probe[:]), fields_of(_torch.negative_view(probe)))]
    keys, wanted = fields_of(probe), _torch.dispatch_keys_of(probe)
    if (place := only([place for place in range(PROBED) if keys[place] == wanted])) and flipped[place].bit_count() == 1:
        keys_word, negative_key = place, flipped[place]


cdef find_counter(probe):
    """A view shares it, and `.data` does not."""
    global counter_word
    own, of_view, of_data = fields_of(probe), fields_of(view := probe[:]), fields_of(data := probe.data)
    counter_word = only([place for place in range(POINTERS) if 0 < own[place] == of_view[place] != of_data[place]])
    for _ in range(3):
        view.zero_()
        if known_version(probe) != probe._version or known_version(data) != data._version:
            counter_word = 0


def found():
    """For tests: which of the three are read directly."""
    return bool(offset_word), bool(keys_word), bool(counter_word)


if impl_word:
    with _torch.outside_all_modes():
        find_offset(torch.ones(64, device="cpu"))
        find_negative_key(torch.ones(64, device="cpu"))
        find_counter(torch.ones(64, device="cpu"))
