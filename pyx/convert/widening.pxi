# Language models cast half-type logits to float32 for their loss, which can keep the half type's values instead.

cdef object float32 = torch.float32


@cython.final
@cython.no_gc
cdef class Widening:
    cdef object dtype
    cdef object original, value  # weakly: the tensor that was cast, if its layout is the same, and its Value then


cdef note_widening(Ledger ledger, argument, result, View* made, bint is_cast):
    """The call has made `result` of the values in `argument`."""
    cdef View view
    cdef Value source, value
    cdef Widening widening
    if ask(get_dtype, result) is not float32 or not read_large(argument, &view) or not is_real(&view):
        return
    if view.bits != 16:
        source = ledger.find(argument)
        if source is None or source.widening is None:
            return
    source, value = ledger.current_value(argument, &view), ledger.current_value(result, made)
    if value is None or (view.bits != 16 and source is None):
        return
    widening = value.widening = Widening.__new__(Widening)
    widening.dtype = ask(get_dtype, argument) if view.bits == 16 else source.widening.dtype
    if view.bits == 16 and is_cast and source is not None and argument.stride() == result.stride():
        if not is_weight(argument):
            widening.original, widening.value = PyWeakref_NewRef(argument, None), PyWeakref_NewRef(source, None)


cdef narrowed(Ledger ledger, tensor):
    """A detached half-type tensor with the same values, or None: a view of the original if that is unchanged."""
    cdef View view
    cdef Value value = ledger.current_value(tensor, &view) if read_large(tensor, &view) else None
    if value is None or value.widening is None:
        return None
    cdef Widening widening = value.widening
    original = None if widening.original is None else widening.original()
    source = None if original is None or not read_large(original, &view) else ledger.current_value(original, &view)
    if source is None or source is not widening.value():
        return ask(detach, tensor).to(widening.dtype)
    offset = ask(storage_offset, original) + ask(storage_offset, tensor)
    return ask(detach, original).as_strided(tensor.shape, tensor.stride(), offset)
