# Turns what the recorder sees into the numbers of a Budget: what is ours, what torch would keep, what a replay costs.


@cython.final
cdef class Accountant:
    cdef Ledger ledger
    cdef Budget budget
    cdef int64_t weight_gradients  # of the current call
    cdef int first_new  # the Values from this one on were not among its arguments

    def __init__(self, Ledger ledger):
        self.ledger, self.budget = ledger, ledger.budget

    cdef begin(self, Call call):
        cdef Budget budget = self.budget
        cdef Trace trace = budget.trace
        if not budget.matching:
            size = None if budget.allowance.size is None else consult(call.traits.result_bytes, call.args, call.kwargs)
            budget.make_room(size or 0)
        budget.sign(<uintptr_t><void*>call.traits.declaration)
        budget.gradients = self.weight_gradients = 0
        self.meet_arguments(call.args)
        if call.kwargs:
            self.meet_arguments(call.kwargs.values())
        self.first_new = trace.value_count

    cdef meet_arguments(self, arguments):
        cdef View view
        cdef Value value
        for argument in arguments:
            if type(argument) is tuple or type(argument) is list:
                self.meet_arguments(argument)
            elif read_large(argument, &view):
                self.budget.sign(nbytes_of(&view))
                if is_weight(argument):
                    self.weight_gradients += ask(requires_grad, argument) * nbytes_of(&view)
                    continue
                self.budget.gradients += ask(requires_grad, argument) * nbytes_of(&view)
                value = self.ledger.value_of(argument, &view)
                self.budget.sign(NEVER if value is None else value.index)

    cdef end(self, Call call):
        cdef Budget budget = self.budget
        cdef View view
        cdef int64_t made = nbytes_of(&view) if read_large(call.result, &view) else 0
        if made and ask(requires_grad, call.result):
            budget.gradients += made if call.args else 2 * made
        # A weight's gradient is outside the budget. But it is first made apart, which is noticed in a tight one.
        budget.gradients += min(self.weight_gradients, budget.gradients)
        if call.routed and made and call.traits.torch_keeps is not None:
            self.note_replaced(call, &view)
        budget.sign(made)
        budget.end_call(call.op, call.traits.workspace)

    cdef note_replaced(self, Call call, View* result):
        """One of accel's ops has kept bits where torch keeps tensors."""
        if call.result is call.args[0] and call.written is None or not ask(requires_grad, call.result):
            return
        for kept in consult(call.traits.torch_keeps, (call.result, *call.args), call.kwargs):
            if is_tensor(kept):
                self.note_spared(kept)
            elif type(kept) is int:
                self.budget.note_fixed(0, kept)
        if not call.slots:  # dropout saves its bits under no hook of ours
            self.budget.note_fixed(count_of(result) // 8, 0)

    cdef note_spared(self, tensor):
        """torch would keep it, and we do not."""
        cdef View view
        cdef Value value = self.ledger.value_of(tensor, &view) if read_large(tensor, &view) else None
        if value is not None:
            self.budget.note_torchs_save(value)

    cdef note_unfollowed(self, Call call, Slot slot):
        cdef View view
        if read_view(api, plain_types, slot.tensor, &view) and not (is_large(&view) or is_weight(slot.tensor)):
            self.budget.note_fixed(nbytes_of(&view), 0 if is_mask(call, &view) else nbytes_of(&view))

    cdef note_save(self, Call call, Value value, tensor, View* view):
        if not value.is_ours and value.index >= self.first_new and not is_among_arguments(tensor, call):
            if call.args or not is_real(view):  # accel's own ops show no arguments
                self.ledger.live.add(value)
        self.budget.note_save(value, call.needs, not (is_mask(call, view) or keeps_input_instead(call)))

    cdef note_unrecorded(self, result, tuple args, dict kwargs, bint was_wanted):
        """Claims the large results of a call that cannot be replayed."""
        cdef View view
        cdef Value value
        if was_wanted and is_grad_enabled() and top_saved_hooks(False) is not None:
            self.budget.allowance.overruled = True
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            if not read_large(tensor, &view) or self.ledger.find(tensor) is not None or ask(is_inference, tensor):
                continue
            # One that cannot be resized has its memory from numpy or the like.
            if not (shares_storage(tensor, args) or shares_storage(tensor, kwargs.values())):
                if args and ask(untyped_storage, tensor).resizable():
                    value = self.ledger.begin(tensor, &view)
                    self.ledger.live.add(value)

    cdef note_op(self, Call call, Op op, Value value):
        cdef Traits traits = call.traits
        cdef double flops = 0
        if call.written is None or (call.overwritten is not None and call.overwritten.is_ours):
            self.ledger.live.add(value)
        self.budget.follow(value, call.result, True)
        if traits.products is not None and op.rule is None:
            flops = 2.0 * count_of_place(op.result) * (consult(traits.products, call.args, call.kwargs) or 1)
            op.gives, op.random_state = SAME_CALLS, call.random_state
            op.settings = None if traits.settings is None else traits.settings.read()
            if call.routed:
                op.func, op.needs_autograd = traits.route, True
        if op.costly and op.rule is None and not (call.routed or op.in_place):
            self.note_outputs(call, op, value)
        call.op = op
        self.budget.note_op(op, flops, traits.workspace)

    cdef note_outputs(self, Call call, Op op, Value result):
        """What a call makes on the way and saves, such as attention's log-sum-exp, comes back with its result."""
        cdef Slot slot
        cdef int index
        for index, slot in enumerate(call.slots):
            if slot.value is not None and slot.value.index >= self.first_new and slot.value.is_ours:
                if slot.value.op is None and slot.tensor is not None:
                    slot.value.op = op
                    self.budget.trace.values[slot.value.index].maker = self.budget.trace.call_count
                    op.outputs = op.outputs or [output_of(-1, op.result, result)]
                    op.outputs.append(output_of(index, place_of(slot.tensor), slot.value))
                    op.needs_autograd, op.fusable = True, False

    cdef bint leaves_cast_to_torch(self, tensor) except -1:
        """From a weight's second use on, autocast's cache holds one copy for all."""
        if not (ask(is_leaf, tensor) and ask(requires_grad, tensor)):
            return False
        cdef bint is_known = id(tensor) in self.budget.cast_weights
        self.budget.cast_weights.add(id(tensor))
        return is_known


cdef inline bint is_mask(Call call, View* saved) noexcept:
    return (call.routed or not call.args) and not is_real(saved)


cdef inline bint keeps_input_instead(Call call) noexcept:
    return call.routed and call.traits.keeps_input_instead


cdef inline bint is_among_arguments(tensor, Call call) except -1:
    return shares_storage(tensor, call.args) or shares_storage(tensor, call.kwargs.values())


cdef inline int64_t count_of_place(Place place) except -1:
    return place.nbytes // <int64_t>place.dtype.itemsize


cdef Output output_of(int index, Place place, Value value):
    cdef Output output = Output.__new__(Output)
    output.index, output.place, output.value = index, place, PyWeakref_NewRef(value, None)
    return output
