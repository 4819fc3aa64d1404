# Turns a call that has just run into an Op.

trusted_formulas = set()  # the kinds of call whose formula has been seen to give torch's result

cdef enum:
    NO_DEVICE = -2
    MOST_STEPS = 16  # no rebuild takes more calls than this, so longer histories are not recorded


@cython.final
cdef class Describer:
    cdef Ledger ledger
    cdef Demand demand
    cdef Replayer replayer
    cdef object services
    cdef int device  # the last one that was found to have kernels
    cdef bint on_host  # it is the CPU

    def __init__(self, Ledger ledger, Demand demand, Replayer replayer, services):
        self.ledger, self.demand, self.replayer, self.services = ledger, demand, replayer, services
        self.device = NO_DEVICE

    cdef bint serves(self, int device) except -1:
        if device != self.device and self.services.has_kernels(device):
            self.device, self.on_host = device, backends[device].on_host
        return device == self.device

    cdef Op op_of(self, Call call, Formula formula, View* made):
        """One that can be replayed cheaply; or else one for the budget, if there is one; or None."""
        cdef Traits traits = call.traits
        cdef Freezer freezer = Freezer.__new__(Freezer)
        freezer.ledger, freezer.call, freezer.result, freezer.view = self.ledger, call, call.result, made[0]
        freezer.overwritten, freezer.model_inputs = call.overwritten, self.demand.inputs
        arguments = call.args[:1] if traits.copies else call.args if formula is None else formula.operands
        cdef dict keywords = NO_KEYWORDS if traits.copies or formula is not None else call.kwargs
        cdef Op op = None
        if (formula is not None or traits.repeats) and freezer.is_hopeful(arguments):
            if (not keywords or freezer.is_hopeful(keywords.values())) and fills_its_storage(call.result, made):
                op = self.frozen_op(call, formula, freezer, arguments, keywords)
        if op is None and self.ledger.budget is not None:
            if is_worth_a_record(call) and fills_its_storage(call.result, made):
                freezer.costly, freezer.refused, freezer.loans = True, False, []
                op = self.frozen_op(call, formula, freezer, arguments, keywords)
        return op

    cdef Op frozen_op(self, Call call, Formula formula, Freezer freezer, arguments, dict keywords):
        cdef Traits traits = call.traits
        cdef Operand operand
        cdef Op op = Op.__new__(Op)
        op.traits, op.replayer, op.kwargs, op.steps = traits, self.replayer, NO_KEYWORDS, 1
        op.result = freezer.place = place_of(call.result)
        op.inputs = freezer.inputs = []
        freezer.small, freezer.unwired, freezer.uniform = [], [], True
        freezer.on_host = self.on_host and device_of(&freezer.view) == self.device
        if formula is None:
            op.args = freezer.freeze(arguments)
            if keywords:
                op.kwargs = {name: freezer.freeze(each) for name, each in keywords.items()}
            op.func, op.gives, op.needs, op.work = call.func, SAME_BITS, call.needs, traits.work
            op.in_place, op.threads = call.written is not None, get_num_threads()
            op.autocast = _torch.autocast_dtype(op.result.device) if any_autocast() else None
        else:
            op.args = [freezer.operand(each) if is_tensor(each) else each for each in arguments]
            op.rule, op.gives, op.needs = formula.rule, formula.gives, formula.needs
        for operand in op.inputs:
            if not operand.value.slots and operand.value.op is not None:
                op.steps += operand.value.op.steps
        for operand in freezer.small:
            op.copied += operand.nbytes
        if freezer.costly:
            op.costly, op.loans = True, freezer.loans or None
        elif op.steps > MOST_STEPS or 2 * op.copied > op.result.nbytes:
            return None
        # A tracer would see the copies.
        if freezer.refused or (freezer.small and not call.slots and why_aside() is not None):
            return None
        if freezer.small:
            freezer.take_copies()
        for operand, tensor in freezer.unwired:
            operand.fingerprint = self.services.fingerprints.take(tensor)
        op.fusable = freezer.uniform and (formula is not None or traits.formula is not None)
        if op.costly and (op.steps > MOST_STEPS or not op.fusable):  # a fused chain ends here
            op.fusable, op.steps = False, 1
        if op.fusable and formula is None and traits.reads_statistics:
            op.statistics = self.statistics_of(call, count_of(&freezer.view))
            op.fusable = self.formula_holds(op, call)
        return op

    cdef bint formula_holds(self, Op op, Call call) except -1:
        """What a node saves is not promised, so the first call of each kind is compared with its formula."""
        kind = (
            op.func, op.result.dtype, op.result.device, tuple([ask(get_dtype, each) for each in op.statistics]),
            tuple([each for each in call.kwargs.values() if type(each) is bool]),
        )
        if kind not in trusted_formulas and self.services.formula_holds(op, call.result, call.args, call.kwargs):
            trusted_formulas.add(kind)
        return kind in trusted_formulas

    cdef list statistics_of(self, Call call, int64_t elements):
        """The float tensors that a norm has saved and not been given, with fewer than so many elements."""
        cdef Slot slot
        cdef View view
        cdef list found = []
        for slot in call.slots:
            if not slot.is_argument and read_view(api, plain_types, slot.tensor, &view):
                is_given = any([each is slot.tensor for each in call.kwargs.values()])
                if is_real(&view) and 0 < count_of(&view) < elements and not is_given:
                    found.append(slot.tensor)
        return found


cdef bint is_worth_a_record(Call call) except -1:
    """What needs no gradient is seldom saved, apart from autocast's copy of a frozen weight."""
    if call.random_state is False:
        return False
    return ask(requires_grad, call.result) or (call.traits.copies and any_autocast())
