"""Makes a dropped Value again: by accel's rules where rounding may differ, and else by the call that made it."""

cimport cython

from .._host.dlpack cimport View, ask
from .._host.hashes cimport of_small
from .._host.tensors cimport all_of_storage, detach, is_tensor, read_view, storage_nbytes, version_of
from .graph cimport (
    DROPPED, KEPT, REBUILT, ROUNDED, SAME_BITS, External, check_unchanged, demands_of, deref, may_hold_operands,
)

import contextlib

import torch

from .. import _torch
from .._host.launch import backends
from .._runtime import fingerprints, summaries
from . import repeat
from .fusion import Chain

cdef object count_modes = _torch.count_function_modes, transforms_active = _torch.transforms_active
cdef object any_autocast = _torch.any_autocast, is_inference_mode = torch.is_inference_mode_enabled
cdef object new_tuple = tuple.__new__
cdef dict launches = {}  # by chain and geometry

cdef enum:
    MOST_LAUNCHES = 4096
    MOST_NUMBERS = 256  # sizes and strides in a fused launch, which has room for 381 arguments

cdef str CHANGED = (
    "a weight, buffer or input has changed: it was modified by an inplace operation, replaced or freed since forward "
    "used it. With a budget, accel reads it again in backward: step the optimizer, or write to it, only after backward."
)
cdef str DIFFERS = (
    "accel ran {} again for backward, and got other values than in forward. It must depend only on its arguments and "
    "on torch's random state, and deterministically where it sorts. Change it so, or train without a budget."
)
cdef str OVERWRITTEN = (
    "an activation from which accel rebuilds others in backward was modified by an inplace operation that bumped no "
    "version, such as a write through .data, numpy or a raw pointer. Write to a clone of it instead."
)


cdef lift_wire(Value value):
    """Call before its tensor goes to a node or a replay."""
    if value is not None and value.wire is not None:
        value.wire.lift()


cdef at_hand(Value value):
    """A tensor with its storage, or None if it has to be rebuilt."""
    if value.state == KEPT and value.tensor is not None:
        lift_wire(value)
        check_unchanged(value.tensor, value.tensor_version)
        if not storage_nbytes(value.tensor):
            raise RuntimeError(f"a tensor of shape {tuple(value.tensor.shape)} was freed, but backward needs it")
    return value.tensor


cdef inline cached(Value value, tensor):
    value.cache(tensor, value.slots + (value.readers if value.is_deep else 0))
    return tensor


cdef rebuilt(Value value, TensorMeta wanted):
    if value.is_behind_late_checkpoints:
        restore_late_checkpoints(value)
        if value.state != DROPPED:
            return value.tensor
    return cached(value, (<Replayer>value.op.replayer).rebuild(value, wanted, False))


cdef list run_again(Op op, dict tensors):
    """All that the op makes, from these tensors for the Values that it reads. It changes no Value."""
    cdef Operand operand
    with torch.inference_mode(False), repeat.undisturbed():
        views = {operand: operand.meta.within(tensors[operand.value]) for operand in op.inputs}
        return (<Replayer>op.replayer).results_of(op, views, False)


cdef restore(Value value, bint faithfully=False):
    """Keeps a dropped Value after all; `faithfully`, with the best Fidelity that it can have, for later replays."""
    cdef Value each
    cdef dict before = {}
    for need in range(SAME_BITS, value.need, -1) if faithfully and value.state == DROPPED else ():
        if (demands := demands_of([value], need)) is not None:
            for each, demanded in demands.items():
                before[each] = each.need
                each.demand(demanded)
            break
    tensor = value.unchanged_original()
    if tensor is None:
        tensor = value.tensor if value.state == REBUILT else (<Replayer>value.op.replayer).rebuild(value, None, True)
        value.fidelity = value.need
    value.keep(tensor)
    for each, need in before.items():
        each.need = need


cdef restore_late_checkpoints(Value target):
    """They cut a long replay into parts. By now backward has freed the later layers, which leaves room to make them."""
    cdef Value value, source
    cdef Operand operand
    cdef list walked = [target]
    cdef set seen = {target}
    for value in walked:  # it grows meanwhile
        value.is_behind_late_checkpoints = False
        for operand in value.op.inputs:
            source = operand.value
            if source.state == DROPPED and source.is_behind_late_checkpoints and source not in seen:
                seen.add(source)
                walked.append(source)
    cdef list wanted = [value for value in walked if value.is_late_checkpoint and value.is_dropped()]
    if wanted:
        with torch.inference_mode(False), repeat.undisturbed():
            (<Replayer>target.op.replayer).restore_in_one_sweep(wanted)


def order_of_calls(Value value):
    return value.op.sequence_nr


cdef keep_for_graph(Value value, tensor):
    """A backward that builds a graph saves the rebuilt tensor again. A second rebuild would be a second copy."""
    (<Replayer>value.op.replayer).has_met_a_graph |= value.is_deep
    value.fidelity = value.need
    value.keep(tensor)


cdef restore_dependents(Value value):
    """Makes every replay that reads it unnecessary, by holding what torch would have held (invariant 4)."""
    cdef Value reader
    if value.state == KEPT and value.tensor is not None and version_of(value.tensor) != value.tensor_version:
        return  # too late: their replays will raise
    for dependent in list(value.dependents):
        reader = dependent()
        if reader is not None and reader.is_dropped() and reader.slots:
            restore(reader)
        elif reader is not None and reader.is_dropped():
            restore_dependents(reader)


cdef adopt_orphans(list orphans):
    """Frees the Values that are held for replays alone, because the nodes that kept them were discarded."""
    cdef Value value
    while orphans:
        value = orphans.pop()()
        if value is not None and value.readers and not (value.slots or value.is_dropped() or value.is_deep):
            restore_dependents(value)


@cython.no_gc
@cython.freelist(16)
cdef class Expression:
    """A tensor that is yet to be computed: `rule(*terms)` for each element. A term may be another Expression."""

    cdef readonly object rule, terms
    cdef TensorMeta meta

    def __init__(self, rule, terms, TensorMeta meta):
        self.rule, self.terms, self.meta = rule, terms, meta


@cython.final
cdef class Replayer:
    """Serves one model. `wrap` gets each function that makes one of torch's calls again, for those who look on."""

    cdef object fuser, call_again, call_with_autograd
    cdef set compiled
    cdef readonly bint has_met_a_graph  # a backward with `create_graph` has kept what a budget had dropped

    def __init__(self, fuser, wrap):
        self.fuser, self.compiled = fuser, fuser.compiled
        self.call_again, self.call_with_autograd = wrap(call_again), wrap(repeat.call_with_autograd)

    cdef rebuild(self, Value value, TensorMeta wanted, bint in_forward):
        """A tensor with the Value's storage, and with the `wanted` shape if that costs nothing."""
        if value.is_deep and is_inference_mode():  # a call could not save what was rebuilt in it
            with torch.inference_mode(False):
                return self.rebuild(value, wanted, in_forward)
        if not (count_modes() or transforms_active() or any_autocast()):
            return self.rebuild_in_order(value, wanted, in_forward)
        with repeat.undisturbed():
            return self.rebuild_in_order(value, wanted, in_forward)

    cdef rebuild_in_order(self, Value target, TensorMeta wanted, bint in_forward):
        """Deep replays are too long for recursion. In forward's order, they take no more memory than it."""
        cdef Value value
        cdef dict missing = missing_ancestors([target]) if target.is_deep else None
        for value in sorted(missing, key=order_of_calls) if missing else ():
            if value.state == DROPPED:  # else it came with another result of its op
                cached(value, self.computed(self.replay(value, in_forward)))
                if in_forward:
                    cache_only_for(missing, value)
        tensor = self.computed(self.replay(target, in_forward), wanted)
        if in_forward and target.is_deep:
            for value in (*missing, *map(deref, target.op.results or ())):
                if value is not None:
                    value.uncache()
        return tensor

    cdef restore_in_one_sweep(self, list wanted):
        """One by one, each would repeat all the calls since the last tensor that cuts the graph in two."""
        cdef Value value
        cdef dict missing = missing_ancestors([value for value in wanted if value.state == DROPPED])
        cdef set to_keep = set(wanted)
        for value in wanted:
            missing[value] = missing.get(value, 0) + 1
        for value in sorted(missing, key=order_of_calls):
            if value.state == DROPPED:
                cached(value, self.computed(self.replay(value, True)))
                cache_only_for(missing, value)
            if value in to_keep and value.is_dropped():
                restore(value)
        for value in missing:
            value.uncache()

    cdef replay(self, Value value, bint in_forward=False):
        """A tensor, or an Expression."""
        cdef Op op = value.op
        if not value.is_dropped():
            raise RuntimeError("accel has lost a tensor that backward needs: please report this")
        if op.results is not None or op.needs_autograd or (op.is_heavy and value.need):
            return self.replay_with_autograd(value, in_forward)
        cdef bint fuses = op.fusable and value.need == ROUNDED  # invariant 1
        cdef list args = [self.term_for(argument, fuses) for argument in op.args]
        if op.rule is not None:
            return Expression(op.rule, args, op.result)
        cdef dict kwargs = {name: self.term_for(argument, fuses) for name, argument in op.kwargs.items()}
        if fuses and (expression := op.declaration.formula(op, *args, **kwargs)) is not None:
            return expression
        args = [self.computed(argument) for argument in args]
        return self.call_again(op, args, {name: self.computed(argument) for name, argument in kwargs.items()})

    cdef term_for(self, argument, bint fuses):
        """What the call was given. With `fuses`, a tensor may come as an Expression."""
        if type(argument) is not Operand:
            return self.filled_in(None, argument, None) if may_hold_operands(argument) else argument
        if fuses and runs_inside_reader(argument):
            return self.replay((<Operand>argument).value)
        return self.read(argument)

    cdef replay_with_autograd(self, Value target, bint in_forward):
        """Makes all results of its op. Which kernel runs, and what it saves, depends on the wanted gradients."""
        cdef Op op = target.op
        cdef Operand operand
        cdef Value value
        cdef list made = self.results_of(op, {operand: self.read(operand) for operand in op.inputs}, True)
        for value in map(deref, op.results or ()):
            if value is not None and value is not target and value.state == DROPPED:
                cached(value, result_for(value, made))
                for operand in () if in_forward else op.inputs:  # it counts as a reader of its own
                    operand.value.count_use()
        if (group := deref(op.group)) is not None:
            group.note_replay(made)
        return result_for(target, made)

    cdef list results_of(self, Op op, dict views, bint may_overwrite):
        """`views` has a tensor for each Operand that lies in a Value."""
        cdef External external
        cdef list rooms = [room_for(op, value, views, may_overwrite) for value in op.overwritten or ()]
        cdef dict given = {operand: as_argument(op, operand, tensor) for operand, tensor in views.items()}
        args, kwargs = self.filled_in(op, op.args, given), self.filled_in(op, op.kwargs, given)
        if not op.found:
            return checked(op, rooms + self.call_with_autograd(op, args, kwargs))
        with contextlib.ExitStack() as stack:
            for external in op.found:
                values = read_external(external)
                if external.original is not None:
                    stack.enter_context(repeat.holding(external.original, values))
            return checked(op, rooms + self.call_with_autograd(op, args, kwargs))

    cdef filled_in(self, Op op, argument, dict given):
        """With a tensor in place of each Operand. For a replay with autograd, `given` has those known so far."""
        kind = type(argument)
        if kind is Operand:
            if given is None:
                return self.read(argument)
            if argument not in given:
                given[argument] = as_argument(op, argument, self.read(argument))
            return given[argument]
        if kind is dict:
            return {name: self.filled_in(op, each, given) for name, each in (<dict>argument).items()}
        if not may_hold_operands(argument) or not (kind is list or kind is tuple or hasattr(kind, "_make")):
            return argument
        items = [self.filled_in(op, each, given) for each in argument]
        return items if kind is list else tuple(items) if kind is tuple else kind._make(items)

    cdef read(self, Operand operand):
        cdef Value value = operand.value
        if operand.copy is not None:
            return operand.meta.within(operand.copy)
        if value is None:
            return operand.given if operand.external is None else read_external(operand.external)
        tensor = at_hand(value)
        tensor = operand.meta.within(cached(value, self.computed(self.replay(value))) if tensor is None else tensor)
        if value.is_dropped():
            if value.is_deep:
                value.count_use()
            return tensor
        if operand.fingerprint is not None:  # invariant 8
            fingerprints.verify(tensor, operand.fingerprint, OVERWRITTEN)
        if value.suspect is not None:
            fingerprints.verify(operand.meta.within(value.suspect), fingerprints.take(tensor), OVERWRITTEN)
        return tensor

    cdef computed(self, result, TensorMeta wanted=None):
        if type(result) is not Expression:
            return result
        cdef Expression expression = result
        cdef TensorMeta meta = expression.meta
        cdef list operands = []
        chain = chain_of(expression, operands)
        cdef Py_ssize_t most = backend_of(meta).most_fused_tensors
        if len(operands) > most and count_tensors(expression) > most:
            expression, operands = self.shortened(expression, most), []
            chain = chain_of(expression, operands)
        if len(operands) * (len(meta.shape) + 2) <= MOST_NUMBERS:
            if chain in self.compiled or self.fuser.is_worth_compiling(chain, meta.nbytes):
                room = (wanted if wanted is not None and wanted.is_reshaped(meta) else meta).empty()
                return self.launch(chain, meta, room, operands)
        return self.rule_by_rule(expression)

    cdef Expression shortened(self, Expression expression, Py_ssize_t most):
        """Computes the longest inner chains apart, until what is left reads at most so many tensors."""
        terms = [self.shortened(term, most) if type(term) is Expression else term for term in expression.terms]
        while sum(counts := [count_tensors(term) for term in terms]) > most and max(counts) > 1:
            longest = counts.index(max(counts))
            terms[longest] = self.computed(terms[longest])
        return Expression(expression.rule, terms, expression.meta)

    cdef rule_by_rule(self, Expression expression):
        """Each rule overwrites the result of the one before, so that the peak stays that of the fused kernel."""
        cdef TensorMeta meta = expression.meta
        cdef list terms = [], operands = []
        room = None
        for term in expression.terms:
            if type(term) is Expression:
                term = self.rule_by_rule(term)
                room = term if term.dtype is meta.dtype else room
            terms.append(term)
        chain = chain_of(Expression(expression.rule, terms, meta), operands)
        return self.launch(chain, meta, meta.empty() if room is None else room, operands)

    cdef launch(self, chain, TensorMeta meta, result, list operands):
        cdef list parts = [chain, meta.shape, meta.strides, backend_of(meta)], arguments = [result]
        for operand in operands:
            is_packed = isinstance(operand, tuple)  # bits
            parts.append(operand[1:] if is_packed else geometry_of(operand))
            arguments.append(operand.words if is_packed else operand)
        launch = launches.get(key := tuple(parts))
        if launch is None:
            if len(launches) > MOST_LAUNCHES:
                launches.clear()
            launch = launches[key] = self.fuser.launch_for(chain, meta.within(result), operands)
        launch.launcher(launch.rows, launch.columns, *arguments, *launch.numbers)
        return result


def call_again(Op op, list args, dict kwargs):
    """Most calls need nothing set up, and are spared the Python for that."""
    if op.in_place or op.declaration.copies or op.device_modes is not None or not op.needs_no_setup():
        return repeat.call_again(op, args, kwargs)
    result = op.func(*args, **kwargs)
    return result if op.result.describes(result) else repeat.laid_out_as_before(op, result)


cdef as_argument(Op op, Operand operand, tensor):
    """It needs a gradient if it did in forward."""
    if operand.given is not None and (operand.external is None or operand.external.original is None):
        return operand.given
    if not operand.differentiable:
        return tensor
    if op.overwritten and operand.value in op.overwritten:
        return repeat.writable(tensor)
    return ask(detach, tensor).requires_grad_()


cdef room_for(Op op, Value value, dict views, bint may_overwrite):
    """A storage with the Value that the op may write to. Its views take the place of those in `views`."""
    cdef Operand operand
    cdef list operands = [operand for operand in op.inputs if operand.value is value]
    room = all_of_storage(views[operands[0]])
    if not may_overwrite or value.state != DROPPED or value.slots or value.readers > len(operands):
        room = room.clone()
    for operand in operands:
        views[operand] = ask(detach, operand.meta.within(room))
    return room


cdef list checked(Op op, list made):
    for output_nr, check in op.checks or ():
        message = DIFFERS.format(op.declaration.name)
        if output_nr >= len(made):
            raise RuntimeError(message)
        if type(check) is summaries.TensorSummary:
            summaries.verify(made[output_nr], check, message)
        else:
            fingerprints.verify(all_of_storage(made[output_nr]), check, message)
    return made


cdef result_for(Value value, list made):
    if value.output_nr < len(value.op.overwritten or ()):
        return value.meta.within(made[value.output_nr])
    if value.output_nr < len(made) and value.meta.describes(made[value.output_nr]):
        if storage_nbytes(made[value.output_nr]) >= value.nbytes:
            return made[value.output_nr]
    raise RuntimeError(
        f"accel ran {value.op.declaration.name} again for backward, and it made or saved other tensors than in "
        "forward: was a global setting changed in between?"
    )


cdef read_external(External external):
    if not external.is_intact():
        raise RuntimeError(f"{CHANGED} It has shape {external.meta.shape}.")
    if type(external.fingerprint) is not int or of_small(external.tensor) != external.fingerprint:
        fingerprints.verify(external.tensor, external.fingerprint, CHANGED)
    return ask(detach, external.tensor)


cdef chain_of(Expression expression, list operands):
    """Also appends to `operands` what the kernel reads, which takes numbers as floats."""
    cdef list inputs = []
    for term in expression.terms:
        if type(term) is Expression:
            inputs.append(chain_of(term, operands))
        else:
            inputs.append(len(operands))
            operands.append(term if term is None or is_tensor(term) or isinstance(term, tuple) else float(term))
    return new_tuple(Chain, (expression.rule, expression.meta.dtype, tuple(inputs)))


cdef inline backend_of(TensorMeta meta):
    index = meta.device.index
    return backends[-1 if index is None else index]


cdef bytes geometry_of(operand):
    cdef View view
    if read_view(operand, &view):
        return (<bytes>(<char*>view.shape)[:8 * view.ndim]) + <bytes>(<char*>view.strides)[:8 * view.ndim]


cdef Py_ssize_t count_tensors(term) except -1:
    """That a kernel would read for this term. Packed bits are a tuple."""
    if type(term) is Expression:
        return sum([count_tensors(each) for each in (<Expression>term).terms])
    return is_tensor(term) or isinstance(term, tuple)


cdef bint can_fuse(Operand operand) noexcept:
    """Whether the op behind an operand can run inside its reader's kernel, with no tensor between them."""
    cdef Value value = operand.value
    return operand.whole and not (value.slots or value.need) and value.op is not None and value.op.fusable


cdef inline bint runs_inside_reader(Operand operand) noexcept:
    """For a reader that is fused."""
    cdef Value value = operand.value
    if value is None or not value.is_dropped() or not can_fuse(operand):
        return False
    return not value.is_deep or (value.readers == 1 and value.state == DROPPED)


cdef cache_only_for(dict missing, Value made):
    """In forward, nothing that a replay has made should stay for the nodes."""
    cdef Value value
    for value in (made,) if made.op.results is None else map(deref, made.op.results):
        if value is not None and value.state == REBUILT:
            if value in missing:
                value.cache(value.tensor, missing[value])
            else:
                value.uncache()


cdef dict missing_ancestors(list targets):
    """The Values that need a tensor of their own before the `targets` can be rebuilt, and how often each is read."""
    cdef Value value
    cdef Operand operand
    cdef list walked = list(targets)
    cdef set first = set(targets)
    cdef dict missing = {}
    cdef set ops = set()  # with several results, which one run makes
    for value in walked:  # it grows meanwhile
        if value.op.results is not None:
            if value.op in ops:
                continue
            ops.add(value.op)
        for operand in value.op.inputs:
            if operand.value.state == DROPPED:
                if operand.value not in missing and operand.value not in first:
                    walked.append(operand.value)
                if not (value.op.fusable and value.need == ROUNDED and runs_inside_reader(operand)):
                    missing[operand.value] = missing.get(operand.value, 0) + 1
    return missing
