# Rebuilds a dropped Value: by accel's rules where rounding may differ, and else by the call that made it.

cdef object function_modes = _torch.count_function_modes, new_tuple = tuple.__new__
cdef object is_inference_mode_enabled = torch.is_inference_mode_enabled
cdef dict launches = {}  # by chain and geometry

cdef enum:
    MOST_LAUNCHES = 4096
    MOST_NUMBERS = 256  # sizes and strides in a fused launch, which has room for 381 arguments


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Step:
    """A tensor that is yet to be computed: `rule(*terms)` for each element."""

    cdef readonly object rule, terms
    cdef readonly Place place

    def __init__(self, rule, terms, Place place):
        self.rule, self.terms, self.place = rule, terms, place


@cython.final
cdef class Replayer:
    cdef object fuser, call_again, call_with_autograd, fingerprints, chain_type
    cdef set compiled

    def __init__(self, fuser, call_again, call_with_autograd, fingerprints):
        self.fuser, self.call_again, self.call_with_autograd = fuser, call_again, call_with_autograd
        self.fingerprints, self.chain_type, self.compiled = fingerprints, fuser.chain_type, fuser.compiled

    cdef rebuild(self, Value value, Place wanted, bint alone=False):
        """A tensor with the Value's storage: at the `wanted` place, if that costs nothing.

        `alone` says that backward has not begun, so that nothing else should stay.
        """
        if value.op.budgeted and is_inference_mode_enabled():  # a call could not save what was rebuilt in it
            with torch.inference_mode(False):
                return self.rebuild(value, wanted, alone)
        if not (function_modes() or transforms_active() or any_autocast()):
            return self.rebuild_in_order(value, wanted, alone)
        # Nothing that surrounds the backward pass may see the replay, or change it.
        with _torch.outside_torch_function(), _torch.outside_transforms(), _torch.outside_autocast():
            return self.rebuild_in_order(value, wanted, alone)

    cdef rebuild_in_order(self, Value target, Place wanted, bint alone):
        """A budget's chains are too long for recursion. In the order of forward, they take no more memory than it."""
        cdef Value value
        if target.op.budgeted:
            for value in missing_ancestors(target):
                if value.tensor is None:  # else it came with another output of its op
                    value.cache(self.computed(self.replay(value)))
                    if alone:
                        value.unserved = value.waiting_readers
        return self.computed(self.replay(target), wanted)

    cdef replay(self, Value value):
        """A tensor, or a Step."""
        cdef Op op = value.op
        if not value.dropped:  # these classes do not check for None
            raise RuntimeError("accel has lost a tensor that backward needs: please report this")
        if op.needs_autograd or (op.costly and value.need and op.traits.products is not None):
            return self.replay_with_autograd(value)
        cdef bint fuses = op.fusable and value.need == ROUNDED  # invariant 1
        cdef list args = [self.thaw(argument, fuses) for argument in op.args]
        if op.rule is not None:
            return Step(op.rule, args, op.result)
        cdef dict kwargs = {name: self.thaw(argument, fuses) for name, argument in op.kwargs.items()}
        if fuses and (step := consult(op.traits.formula, (op, *args), kwargs)) is not None:
            return step
        args = [self.computed(argument) for argument in args]
        return self.call_again(op, args, {name: self.computed(argument) for name, argument in kwargs.items()})

    cdef replay_with_autograd(self, Value target):
        """Which kernel runs, and what it saves, depends on the gradients that are wanted."""
        cdef Op op = target.op
        cdef Output output
        cdef Operand operand
        cdef Value value
        cdef View view
        args = [self.thaw(argument, False, True) for argument in op.args]
        kwargs = {name: self.thaw(argument, False, True) for name, argument in op.kwargs.items()}
        cdef list made = self.call_with_autograd(op, args, kwargs)  # what it saved, and then its result
        result = made.pop()
        found = result
        for output in op.outputs or ():
            tensor = result if output.index < 0 else made[output.index] if output.index < len(made) else None
            if not (read_plain(api, plain_types, tensor, &view) and output.place.fits(tensor, &view)
                    and ask(get_dtype, tensor) is output.place.dtype):
                raise RuntimeError(
                    f"accel ran {op.traits.name} again for backward, and it saved other tensors than in forward: was a "
                    "global setting of torch changed in between?"
                )
            value = output.value()
            if value is target:
                found = tensor
            elif value is not None and value.dropped and value.tensor is None:
                value.cache(tensor)
                for operand in op.inputs:
                    operand.value.count_use()
        return found

    cdef thaw(self, argument, bint fuses, bint differentiable=False):
        """What the call was given. With `fuses`, a tensor may come as a Step."""
        if type(argument) is list:
            return [self.thaw(each, False, differentiable) for each in argument]
        if type(argument) is Private:
            return (<Private>argument).tensor
        if type(argument) is not Operand:
            return argument
        cdef Operand operand = argument
        if fuses and runs_inside_reader(operand):
            return self.replay(operand.value)
        tensor = self.read(operand)
        return ask(detach, tensor).requires_grad_() if differentiable and operand.differentiable else tensor

    cdef read(self, Operand operand):
        cdef Value value = operand.value
        if value is None:
            return operand.loan.read() if operand.copy is None else operand.place.within(operand.copy)
        tensor = value.at_hand()
        if tensor is None:
            tensor = self.computed(self.replay(value))
            value.cache(tensor)
        tensor = operand.place.within(tensor)
        if not value.dropped:
            check_not_overwritten(operand, tensor, self.fingerprints)
        elif value.op.budgeted:
            value.count_use()
        return tensor

    cdef computed(self, result, Place wanted=None):
        if type(result) is not Step:
            return result
        cdef Step step = result
        cdef list operands = []
        chain = self.chain_of(step, operands)
        cdef Py_ssize_t most = backend_of(step.place).most_fused_tensors
        if len(operands) > most and count_tensors(step) > most:
            step, operands = self.shortened(step, most), []
            chain = self.chain_of(step, operands)
        if len(operands) * (len(step.place.shape) + 2) <= MOST_NUMBERS:
            if chain in self.compiled or self.fuser.is_worth_compiling(chain, step.place.nbytes):
                if wanted is None or not wanted.is_reshaped(step.place):
                    wanted = step.place
                return self.launch(chain, step.place, wanted.empty(), operands)
        return self.step_by_step(step)

    cdef Step shortened(self, Step step, Py_ssize_t most):
        """Computes the longest inner chains apart, until what is left reads at most so many tensors."""
        cdef list terms = [self.shortened(term, most) if type(term) is Step else term for term in step.terms]
        while sum(counts := [count_tensors(term) for term in terms]) > most and max(counts) > 1:
            longest = counts.index(max(counts))
            terms[longest] = self.computed(terms[longest])
        return Step(step.rule, terms, step.place)

    cdef step_by_step(self, Step step):
        """Each step overwrites the one before, so that the peak stays that of the fused kernel."""
        cdef list terms = [], operands = []
        result = None
        for term in step.terms:
            if type(term) is Step:
                term = self.step_by_step(term)
                result = term if term.dtype is step.place.dtype else result
            terms.append(term)
        chain = self.chain_of(Step(step.rule, terms, step.place), operands)
        return self.launch(chain, step.place, step.place.empty() if result is None else result, operands)

    cdef chain_of(self, Step step, list operands):
        """Also appends to `operands` what the kernel reads."""
        cdef list inputs = []
        for term in step.terms:
            if type(term) is Step:
                inputs.append(self.chain_of(term, operands))
            else:
                inputs.append(len(operands))
                operands.append(term)
        return new_tuple(self.chain_type, (step.rule, step.place.dtype, tuple(inputs)))

    cdef launch(self, chain, Place place, result, list operands):
        cdef list key = [chain, place.shape, place.strides, backend_of(place)], arguments = [result]
        for operand in operands:
            if isinstance(operand, tuple):  # packed bits
                key.append(operand[1:])
                operand = operand.words
            else:
                key.append(geometry_of(operand) if is_tensor(operand) else None)
            arguments.append(operand)
        launch = launches.get(tuple(key))
        if launch is None:
            if len(launches) > MOST_LAUNCHES:
                launches.clear()
            launch = launches[tuple(key)] = self.fuser.launch_for(chain, place.within(result), operands)
        launch.launcher(launch.rows, launch.columns, *arguments, *launch.numbers)
        return result


cdef inline backend_of(Place place):
    index = place.device.index
    return backends[-1 if index is None else index]


cdef Py_ssize_t count_tensors(term) except -1:
    """That a kernel would read for this term. Packed bits are a tuple."""
    if type(term) is Step:
        return sum([count_tensors(each) for each in (<Step>term).terms])
    return is_tensor(term) or isinstance(term, tuple)


cdef inline bint runs_inside_reader(Operand operand) noexcept:
    """For a reader that is fused."""
    cdef Value value = operand.value
    if value is None or not value.dropped or not can_fuse(operand):
        return False
    return not value.op.budgeted or (value.readers == 1 and value.tensor is None)


cdef list missing_ancestors(Value target):
    """The Values that need a tensor of their own before `target` can be rebuilt, from the first to the last."""
    cdef Value value, source
    cdef Operand operand
    cdef list walked = [target], missing = []
    cdef set seen = set()
    for value in walked:  # it grows meanwhile
        for operand in value.op.inputs:
            source = operand.value
            if not source.dropped or source.tensor is not None:
                continue
            if value.op.fusable and value.need == ROUNDED and runs_inside_reader(operand):
                walked.append(source)
            elif source in seen:
                source.waiting_readers += 1
            else:
                seen.add(source)
                source.waiting_readers = 1
                walked.append(source)
                missing.append(source)
    if len(missing) > 1:
        missing.sort(key=position_of)
    return missing


def position_of(Value value):
    return value.op.position


cdef bytes geometry_of(tensor):
    cdef View view
    api.view(<void*>tensor, &view)
    cdef Py_ssize_t size = view.ndim * sizeof(int64_t)
    return PyBytes_FromStringAndSize(<char*>view.shape, size) + PyBytes_FromStringAndSize(<char*>view.strides, size)
