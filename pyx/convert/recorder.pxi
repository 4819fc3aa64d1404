# Sees each call of a converted forward pass, makes it, and records what it saved and how it could be made again.

cdef dict NO_KEYWORDS = {}
cdef object contiguous = Tensor.contiguous, get_item = Tensor.__getitem__
cdef dict known_traits = {}  # by callable
cdef object is_grad_enabled = torch.is_grad_enabled, get_num_threads = torch.get_num_threads
cdef object is_transforming = _torch.is_transforming, transforms_active = _torch.transforms_active
cdef object top_saved_hooks = _torch.top_saved_hooks, saved_hooks_are_allowed = _torch.saved_hooks_are_allowed
cdef object push_saved_hooks = _torch.push_saved_hooks, pop_saved_hooks = _torch.pop_saved_hooks


cdef inline bint are_plain(types) except -1:
    for kind in types:
        if kind is not Tensor and kind is not Parameter:
            return False
    return True


cpdef why_aside():
    """Why calls go to torch untouched just now, if they do."""
    if not is_grad_enabled():
        return "gradients are off"
    if top_saved_hooks(False) is not None or not saved_hooks_are_allowed():
        return "saved-tensor hooks are active, as in checkpointing or save_on_cpu"
    return "a tracer or a torch.func transform is active" if is_transforming() else None


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Call:
    """One call, while it is being recorded. It is also the hook that packs what the call saves."""

    cdef Traits traits
    cdef object func, written, result
    cdef tuple args
    cdef dict kwargs
    cdef list slots
    cdef Value overwritten  # the Value that `written` had
    cdef object announced, formula  # the result of accel's own op, and its Formula or the way to it
    cdef object mask  # the arguments of `note_mask`
    cdef int needs  # a Fidelity
    cdef bint routed  # one of accel's ops has served it
    cdef Op op
    cdef object random_state  # before it, if it draws

    def __call__(self, tensor):
        cdef Slot slot = Slot.__new__(Slot)
        slot.version, slot.differentiable = version_of(tensor), ask(requires_grad, tensor)
        for argument in self.args:
            slot.is_argument |= argument is tensor and tensor is not self.written
        # A result refers to its node, which refers to the Slot. Anything else is held as torch holds it, since FSDP
        # and others swap a weight's `.data` between forward and backward.
        cdef bint is_input = slot.is_argument or self.traits.saves_only_inputs or not slot.differentiable
        slot.tensor = tensor if is_input or ask(is_leaf, tensor) else ask(detach, tensor)
        self.slots.append(slot)
        return slot

    cdef clear(self):
        """Each saved tensor holds on to its hook."""
        self.args = self.kwargs = self.slots = self.overwritten = self.op = self.random_state = None
        self.func = self.written = self.result = self.announced = self.formula = self.mask = None


@cython.final
cdef class Recorder:
    """torch takes a mode off its stack while the mode handles a call, so the calls made here are plain ones."""

    cdef readonly Ledger ledger
    cdef Demand demand
    cdef Planner planner
    cdef Describer describer
    cdef Accountant accountant  # under a budget
    cdef object services
    cdef Call current
    cdef list stood_in  # weakly: the Values with a Slot that stands in
    cdef bint blind  # inside a call whose inner calls go unseen

    def __init__(self, Demand demand, list orphans, Replayer replayer, services):
        self.demand, self.ledger, self.planner, self.services = demand, Ledger(orphans), Planner(), services
        self.describer = Describer(self.ledger, demand, replayer, services)
        self.stood_in = []

    def begin_budget(self, Allowance allowance):
        self.end_budget()
        self.ledger.budget = Budget(
            allowance, self.planner, self.ledger.live, self.demand.inputs, self.services.fingerprints
        )
        self.accountant = Accountant(self.ledger)

    def is_idle(self):
        """Whether it has met no large tensor on a device with kernels."""
        return self.describer.device == NO_DEVICE

    def end_budget(self):
        cdef Budget budget = self.ledger.budget
        if budget is None:
            return
        self.ledger.wires.trip_broken()  # before what replays read is copied
        self.planner.finish()
        self.ledger.budget = self.accountant = None
        cdef void* outer = self.ledger.wires.enter(())
        try:
            with _torch.outside_torch_function():
                budget.close()
        finally:
            self.ledger.wires.leave(outer)

    def close(self):
        """Ends the recording. What the nodes hold lives on."""
        cdef void* outer
        try:
            self.end_budget()
            outer = self.ledger.wires.enter(())
            try:
                adopt_orphans(self.ledger.orphans)
            finally:
                self.ledger.wires.leave(outer)
            self.planner.finish()
            self.copy_for_stand_ins()
        finally:
            self.ledger.close()

    cdef copy_for_stand_ins(self):
        cdef Value value
        with _torch.outside_torch_function():
            while self.stood_in:
                value = self.stood_in.pop()()
                if value is not None:
                    value.copy_for_stand_ins(self.services.lazy_copy)

    cdef Traits traits_of(self, func):
        if Py_TYPE(func).tp_hash == PyObject_HashNotImplemented:
            return Traits(self.services.unknown)
        cdef Traits traits = known_traits.get(func)
        if traits is None:
            traits = Traits(self.services.declaration_of(func))
            if traits.effect != UNKNOWN:  # of which there may be no end
                known_traits[func] = traits
        return traits

    def dispatch(self, mode, func, types, tuple args, dict kwargs):
        """Makes one of torch's calls."""
        cdef Traits traits = self.traits_of(func)
        cdef Effect effect = traits.effect
        if kwargs is None:
            kwargs = NO_KEYWORDS
        if effect == QUERY:
            return PyObject_Call(func, args, kwargs)
        cdef bint plain = are_plain(types)
        if effect == VIEW and plain and "out" not in kwargs and func is not get_item:  # an index may make a copy
            return PyObject_Call(func, args, kwargs)
        if not self.demand.is_wanted():
            return PyObject_Call(func, args, kwargs)
        cdef Tripwires wires = self.ledger.wires
        cdef void* outer = wires.enter(args, kwargs)
        try:
            if effect >= BACKWARD or not plain:
                return self.call_blindly(effect, func, args, kwargs)
            if func is get_item:
                result = PyObject_Call(func, args, kwargs)
            else:
                result = self.call_known(mode, traits, func, args, kwargs)
            self.ledger.note_births(result, args, kwargs)
            return result
        finally:
            wires.leave(outer)

    cdef call_known(self, mode, Traits traits, func, tuple args, dict kwargs):
        cdef Effect effect = traits.effect
        cdef int device
        if not args or (kwargs and kwargs.get("out") is not None):
            self.before_writes(kwargs["out"] if args else kwargs)
            return PyObject_Call(func, args, kwargs)
        if traits.composite is not None and is_grad_enabled():
            result = self.compose(mode, traits, args, kwargs)
            if result is not None:
                return result
        if traits.updates_others:
            self.before_updates(args[1:] + tuple(kwargs.values()))
        written = args[0] if effect == WRITES or (kwargs and kwargs.get("inplace")) else None
        cdef bint large = find_large(args, &device) or (kwargs and find_large(kwargs.values(), &device))
        cdef bint hooks = self.may_save_large(traits, args)
        # The result of any other call can only be dropped by a later one of these, which then asks.
        cdef bint acts = hooks or traits.route is not None or self.accountant is not None
        if not (large and (why_aside() is None if acts else is_grad_enabled()) and self.describer.serves(device)):
            self.before_writes(written)
            result = PyObject_Call(func, args, kwargs)
            if self.accountant is not None:
                self.accountant.note_unrecorded(result, args, kwargs, large)
            return result
        if traits.autocast is not None and written is None and any_autocast():
            args = tuple([self.cast_first(traits, argument) for argument in args])
        if traits.flattens_batches and self.accountant is not None and len(args) == 2:
            args = self.flatten_first(args[0], args[1]), self.flatten_first(args[1], args[0])
        return self.record(traits, func, args, kwargs, written, hooks)

    def watch(self, run, written=None, formula=None):
        """Makes a call of accel's own: see `accel._runtime.watch`."""
        cdef Call call = self.current
        if call is not None:  # it serves a call that is being recorded
            if written is not call.written:
                self.before_writes(written)
            result = run()
            call.announced, call.formula = result, formula
            return result
        if self.blind or not self.demand.is_wanted():
            return run()
        cdef void* outer = self.ledger.wires.enter((written,))
        try:
            with _torch.outside_torch_function():
                if why_aside() is None:
                    again = partial(self.watch, run, written, formula)
                    result = self.record(Traits(self.services.own), again, (), NO_KEYWORDS, written, True)
                else:
                    self.before_writes(written)
                    result = run()
                self.ledger.note_births(result, (written,), NO_KEYWORDS)
                return result
        finally:
            self.ledger.wires.leave(outer)

    def announce(self, result, formula):
        """Gives the Formula of the call that is being recorded."""
        if self.current is not None:
            self.current.announced, self.current.formula = result, formula

    def note_mask(self, sources, remake):
        if self.current is not None:
            self.current.mask = sources, remake

    def note_loss(self, int64_t logits):
        if self.accountant is not None:
            self.ledger.budget.note_loss(logits)

    def note_copy(self, int64_t nbytes):
        if self.accountant is not None and self.current is not None:
            self.ledger.budget.note_fixed(nbytes, 0)

    def narrowed(self, tensor):
        return narrowed(self.ledger, tensor)

    cdef bint may_save_large(self, Traits traits, tuple args) except -1:
        """A product keeps a factor only for the other one's gradient."""
        cdef View view
        if not (traits.saves_factors and len(args) == 2):
            return traits.saves
        for factor, other in (args, args[::-1]):
            if read_large(factor, &view) and is_tensor(other) and ask(requires_grad, other):
                return True
        return False

    cdef compose(self, mode, Traits traits, tuple args, dict kwargs):
        """A composite first looks at the call. If it takes it, it returns what makes it from calls that we see."""
        make = consult(traits.composite, args, kwargs)
        if make is not None and why_aside() is None:
            with mode:
                return make()

    cdef before_writes(self, written):
        if written is not None:
            for tensor in tensors_in(written):
                self.ledger.before_write(tensor, False)

    cdef before_updates(self, tuple arguments):
        """Small tensors are copied rather than followed."""
        cdef View view
        for argument in arguments:
            if read_large(argument, &view):
                self.ledger.before_write(argument, False)

    cdef call_blindly(self, Effect effect, func, tuple args, dict kwargs):
        cdef bint was_blind = self.blind
        if effect == BACKWARD:
            self.ledger.forget_ops()
        else:
            with _torch.outside_torch_function():
                for tensor in tensors_in((args, kwargs)):
                    self.ledger.before_write(tensor, True, func is untyped_storage)
        self.blind = True
        cdef void* outer = self.ledger.wires.distrust()
        try:
            return PyObject_Call(func, args, kwargs)
        finally:
            self.blind = was_blind
            self.ledger.wires.leave(outer)

    cdef cast_first(self, Traits traits, argument):
        """Autocast casts out of our sight. So we cast first, if the copy could be rebuilt, or the result from it."""
        cdef View view
        cdef Value value
        if not read_large(argument, &view) or (self.accountant is None and is_weight(argument)):
            return argument
        dtype = traits.autocast(argument)
        if dtype is None:
            return argument
        if dtype is not float32:  # of which autocast caches no copy
            if self.accountant is None:
                value = None if ask(is_leaf, argument) else self.ledger.value_of(argument, &view)
                if value is None or not (value.slots or value.op is not None):
                    return argument
            elif self.accountant.leaves_cast_to_torch(argument):
                return argument
        return self.copy_first(Tensor.to, (argument, dtype))

    cdef flatten_first(self, factor, other):
        """A batched product would copy this factor out of our sight, and be replayed from what came before the copy."""
        cdef View view, others
        if read_large(factor, &view) and read_view(api, plain_types, other, &others):
            if others.ndim > 2 and not has_flat_batches(&view):
                return self.copy_first(contiguous, (factor,))
        return factor

    cdef copy_first(self, func, tuple args):
        result = self.record(self.traits_of(func), func, args, NO_KEYWORDS, None, False)
        self.ledger.note_births(result, args, NO_KEYWORDS)
        return result

    cdef record(self, Traits traits, func, tuple args, dict kwargs, written, bint hooks):
        cdef Call call = Call.__new__(Call)
        call.traits, call.func, call.args, call.kwargs = traits, func, args, kwargs
        call.written, call.slots = written, []
        if self.ledger.orphans:
            adopt_orphans(self.ledger.orphans)
        try:
            if self.accountant is not None:
                self.accountant.begin(call)
            if written is not None:
                call.overwritten = self.overwritten(written)
                self.before_writes(written)
            self.run(call, hooks)
            self.note(call)
            if self.accountant is not None:
                self.accountant.end(call)
            return call.result
        finally:
            call.clear()

    cdef Value overwritten(self, tensor):
        cdef View view
        if read_large(tensor, &view) and fills_its_storage(tensor, &view):
            return self.ledger.value_of(tensor, &view)

    cdef run(self, Call call, bint hooks):
        cdef Traits traits = call.traits
        if hooks:
            push_saved_hooks(call, unpack)
        self.current = call
        try:
            # A mask would not follow the unseen writes that torch's saved tensor does.
            if traits.route is not None and not self.has_escaped(call.args[0]):
                call.result = consult(traits.route, call.args, call.kwargs)
                call.routed = call.result is not None
            if call.result is None:
                if self.accountant is not None and consult(traits.draws, call.args, call.kwargs):
                    call.random_state = self.services.random_state(call.args[0].device)
                call.result = PyObject_Call(call.func, call.args, call.kwargs)
        finally:
            self.current = None
            if hooks:
                pop_saved_hooks()

    cdef bint has_escaped(self, tensor) except -1:
        cdef View view
        cdef Value value = self.ledger.find(tensor) if read_large(tensor, &view) else None
        return value is not None and value.escaped

    cdef note(self, Call call):
        """Inputs come first, since whether the result can be rebuilt depends on which of them are kept."""
        cdef Slot slot
        cdef View view, made
        cdef list of_result = []
        result = call.result
        if call.args and result is call.args[0] and call.written is None and not call.slots:
            return
        cdef Formula formula = None
        if call.announced is result and call.formula is not None:
            formula = call.formula if type(call.formula) is Formula else call.formula()
        cdef bint is_heavy = self.accountant is not None and call.traits.products is not None
        cdef bint repeats = (formula is not None or call.traits.repeats or is_heavy) and self.is_new(call, &made)
        if self.accountant is not None and not repeats:
            self.accountant.note_unrecorded(result, call.args, call.kwargs, False)
        call.needs = call.traits.need_of(call.args, call.kwargs) if repeats or call.slots else SAME_BITS
        if not call.args and formula is not None and formula.masked is None:  # accel's own norms
            call.needs = formula.needs
        self.planner.position += 1
        for slot in call.slots:
            tensor = slot.tensor
            if read_large(tensor, &view) and not is_weight(tensor) and version_of(tensor) == slot.version:
                if repeats and made.data <= view.data < made.data + nbytes_of(&made):
                    of_result.append(slot)
                elif slot.differentiable and consult(call.traits.reads_only_shape, call.args, call.kwargs):
                    if self.accountant is not None:
                        self.accountant.note_spared(tensor)
                    slot.keep_only_the_shape(self.services.blank)
                else:
                    self.attach(call, slot, &view)
            elif self.accountant is not None:
                self.accountant.note_unfollowed(call, slot)
        if repeats:
            self.note_op(call, formula, &made)
            if call.traits.moves:
                note_widening(self.ledger, call.args[0], call.result, &made, call.traits.copies)
        for slot in of_result:
            api.view(<void*>slot.tensor, &view)
            self.attach(call, slot, &view)
        if call.args and call.mask is not None:
            self.tie_to_sources(call)
        elif formula is not None and call.args and formula.masked is not None:
            self.tie_masks(call, formula)

    cdef bint is_new(self, Call call, View* made) except -1:
        """Whether the result is large, and no view of something older."""
        cdef View first
        if not read_large(call.result, made):
            return False
        if call.written is None and call.args and read_view(api, plain_types, call.args[0], &first):
            if first.data == made.data:
                return False
        return is_dense(made) and self.ledger.find(call.result) is None and not ask(is_inference, call.result)

    cdef attach(self, Call call, Slot slot, View* view):
        cdef Value value = call.overwritten
        if value is None or not self.is_copy_of_overwritten(call, slot.tensor, view):
            value = self.ledger.value_of(slot.tensor, view)
        slot.stands_in = keeps_input_instead(call) and slot is call.slots[0]
        if slot.stands_in and value is None:
            slot.take_copy(slot.tensor)
        elif slot.stands_in:
            self.stood_in.append(PyWeakref_NewRef(value, None))
        if value is not None:
            value.is_activation |= slot.differentiable
            if not value.slots:
                value.keeper = call.traits.name
            if self.accountant is not None:
                self.accountant.note_save(call, value, slot.tensor, view)
            self.planner.save(value, slot, call.needs)
            value.note_if_it_may_vanish()

    cdef bint is_copy_of_overwritten(self, Call call, saved, View* view) except -1:
        """An in-place op that needs its input saves a clone, which can be rebuilt as the input could."""
        if not call.traits.saves_copy or saved.dtype is not call.written.dtype:
            return False
        if is_among_arguments(saved, call):
            return False
        return self.ledger.find(saved) is None and place_of(call.written).fits(saved, view)

    cdef note_op(self, Call call, Formula formula, View* made):
        cdef Op op = self.describer.op_of(call, formula, made)
        cdef Value value
        if op is not None:
            value = self.ledger.begin(call.result, made)
            value.op, value.live, value.is_activation = op, PyWeakref_NewRef(call.result, None), True
            if self.accountant is not None:
                self.accountant.note_op(call, op, value)
        elif self.accountant is not None:
            self.accountant.note_unrecorded(call.result, call.args, call.kwargs, False)

    cdef tie_masks(self, Call call, Formula formula):
        cdef Slot slot
        cdef View view
        rule = formula.masked
        if call.written is not None and call.traits.saves_copy:
            return  # torch keeps a copy, which nobody can reach
        cdef bint is_argument = call.written is None and not call.traits.saves_result
        tensor = formula.operands[0] if is_argument else call.result
        cdef Value value = self.ledger.value_of(tensor, &view) if read_large(tensor, &view) else None
        if value is None:
            return
        if self.accountant is not None:
            self.accountant.budget.note_torchs_save(value)
        cdef Place place = place_of(call.result)
        for plane, slot in enumerate(call.slots):
            slot.tie = partial(self.services.read_mask, rule, formula.operands[1:], place, plane)
            slot.place = place_of(tensor) if is_argument else place
            slot.original = PyWeakref_NewRef(tensor, None) if is_argument else None
            slot.link(value)
        value.note_if_it_may_vanish()

    cdef tie_to_sources(self, Call call):
        """For a mask that was read off another mask, or off several operands."""
        cdef Slot slot
        cdef View view
        cdef Value value
        cdef list witnesses = []
        sources, remake = call.mask
        mask = self.services.tied_mask(sources, remake)
        for position, tensor in enumerate(sources):
            if tensor is None or is_weight(tensor) or not read_view(api, plain_types, tensor, &view):
                continue
            if (value := self.ledger.current_value(tensor, &view)) is None:
                mask.expose(position, tensor, partial(old_values_at, place_of(tensor), tensor, None))
                continue
            slot = Slot.__new__(Slot)
            slot.is_witness, slot.tie = True, partial(mask.expose, position)
            slot.place, slot.original = place_of(tensor), PyWeakref_NewRef(tensor, None)
            slot.link(value)
            value.note_if_it_may_vanish()
            witnesses.append(slot)
        for plane, slot in enumerate(call.slots):
            slot.derive, slot.witnesses = partial(mask.read, plane), witnesses
