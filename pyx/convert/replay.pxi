# Rebuilds a dropped Value: by accel's rules where rounding may differ, and else by the call that made it.

cdef object function_modes = _torch.count_function_modes, new_tuple = tuple.__new__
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
    cdef object fuser, call_again, chain_type
    cdef set compiled

    def __init__(self, fuser, call_again):
        self.fuser, self.call_again = fuser, call_again
        self.chain_type, self.compiled = fuser.chain_type, fuser.compiled

    cdef rebuild(self, Value value, Place wanted):
        """A tensor with the Value's storage: at the `wanted` place, if that costs nothing."""
        if not (function_modes() or transforms_active() or any_autocast()):
            return self.computed(self.replay(value), wanted)
        # Nothing that surrounds the backward pass may see the replay, or change it.
        with _torch.outside_torch_function(), _torch.outside_transforms(), _torch.outside_autocast():
            return self.computed(self.replay(value), wanted)

    cdef replay(self, Value value):
        """A tensor, or a Step."""
        cdef Op op = value.op
        if not value.dropped:  # these classes do not check for None
            raise RuntimeError("accel has lost a tensor that backward needs: please report this")
        cdef bint fuses = op.fusable and not value.exact  # invariant 1
        cdef list args = [self.thaw(argument, fuses) for argument in op.args]
        if op.rule is not None:
            return Step(op.rule, args, op.result)
        cdef dict kwargs = {name: self.thaw(argument, fuses) for name, argument in op.kwargs.items()}
        if fuses and (step := consult(op.traits.formula, (op, *args), kwargs)) is not None:
            return step
        args = [self.computed(argument) for argument in args]
        return self.call_again(op, args, {name: self.computed(argument) for name, argument in kwargs.items()})

    cdef thaw(self, argument, bint fuses):
        """What the call was given. With `fuses`, a tensor may come as a Step."""
        if type(argument) is list:
            return [self.thaw(each, False) for each in argument]
        if type(argument) is Private:
            return (<Private>argument).tensor
        if type(argument) is not Operand:
            return argument
        cdef Operand operand = argument
        if operand.copy is not None:
            return operand.place.within(operand.copy)
        if fuses and operand.value.dropped and can_fuse(operand):
            return self.replay(operand.value)
        tensor = operand.value.at_hand()
        if tensor is None:
            tensor = self.computed(self.replay(operand.value))
            operand.value.cache(tensor)
        return operand.place.within(tensor)

    cdef computed(self, result, Place wanted=None):
        if type(result) is not Step:
            return result
        cdef Step step = result
        cdef list operands = []
        chain = self.chain_of(step, operands)
        if len(operands) * (len(step.place.shape) + 2) <= MOST_NUMBERS:
            if chain in self.compiled or self.fuser.is_worth_compiling(chain, step.place.nbytes):
                if wanted is None or not wanted.is_reshaped(step.place):
                    wanted = step.place
                return self.launch(chain, step.place, wanted.empty(), operands)
        return self.step_by_step(step)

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
        cdef list key = [chain, place.shape, place.strides], arguments = [result]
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


cdef bytes geometry_of(tensor):
    cdef View view
    api.view(<void*>tensor, &view)
    cdef Py_ssize_t size = view.ndim * sizeof(int64_t)
    return PyBytes_FromStringAndSize(<char*>view.shape, size) + PyBytes_FromStringAndSize(<char*>view.strides, size)
