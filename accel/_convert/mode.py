"""The one mechanism: a torch function mode that sees each call, and makes autograd keep less for it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._host import views
from .._ops.norms import local_batch_norm
from .._runtime import gate
from . import composites, dropout, nodes, table
from .calls import Effect, effect_of, tensors_in
from .ledger import FEWEST_ELEMENTS, Ledger, Step
from .recipes import Kept, View

Call = Callable[[], tuple[Any, Step | None]]


def why_aside() -> str | None:
    """Why calls go to torch untouched just now, if they do."""
    if not torch.is_grad_enabled():
        return "gradients are off"
    if _torch.saving_is_customised():
        return "saved-tensor hooks are active, as in checkpointing or save_on_cpu"
    return "a tracer or a torch.func transform is active" if _torch.is_transforming() else None


@functools.cache
def _keywords(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters) - {"out"}


class Slimming(TorchFunctionMode):
    """torch takes a mode off its stack while the mode handles a call, so the calls made here are plain ones."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self.is_wanted = is_wanted
        self.ledger = Ledger()
        self.blind = False  # inside a call whose inner calls go unseen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        effect = effect_of(func) if func.__hash__ else Effect.UNKNOWN
        plain = not types or types == (Tensor,)
        harmless = effect is Effect.NONE or (effect is Effect.KEEPS_NOTHING and plain and "out" not in kwargs)
        if harmless or not self.is_wanted():
            return func(*args, **kwargs)
        if effect is Effect.UNKNOWN or not plain:
            return self._unknown(func, args, kwargs)
        if kwargs.get("out") is not None or not args:
            for tensor in tensors_in(kwargs.get("out") if args else kwargs):
                self.ledger.before_write(tensor)
            return func(*args, **kwargs)
        written = args[0] if effect is Effect.WRITES_FIRST or kwargs.get("inplace") else None
        if written is not None:
            for tensor in tensors_in(written):
                self.ledger.before_write(tensor)
        if func in table.LOOKED_INTO and _torch.redispatch is not None:
            with self:
                return _torch.redispatch(func, types, args, kwargs)
        device = views.first_large((args, *kwargs.values()), FEWEST_ELEMENTS)
        if device is None or why_aside() or not _torch.CAN_SWAP_SAVED or not gate.has_kernels(device):
            return func(*args, **kwargs)
        return self._handle(func, args, kwargs, written)

    def _unknown(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.__hash__ and func in table.BACKWARDS:
            self.ledger.drop_recipes()  # they would hold on to what backward is about to free
        else:
            with _torch.outside_torch_function():
                for tensor in tensors_in((args, kwargs)):
                    self.ledger.before_write(tensor, unseen=True)
        was_blind, self.blind = self.blind, True
        try:
            return func(*args, **kwargs)
        finally:
            self.blind = was_blind

    def _handle(self, func: Any, args: Any, kwargs: Any, written: Any) -> Any:
        if func in composites.ON_THE_CPU and gate.serves(args[0]) and args[0].is_cpu:
            with self:
                if (result := composites.ON_THE_CPU[func](*args, **kwargs)) is not None:
                    return result
        if func in table.DROPOUTS and gate.saves(args[0]) and 0 < (p := args[1] if args[1:] else kwargs["p"]) < 1:
            # Only `F.dropout` names all its arguments to a mode; in the other forms, torch must parse them.
            if kwargs.get("training") is True and written is None and (draw := dropout.draw_for(args[0])):
                return self._follow(lambda: dropout.run_fused(draw, args[0], float(p)), None)
            return self._follow(lambda: dropout.run(lambda: func(*args, **kwargs), args[0], float(p)), written)
        if _torch.any_autocast() and (func in table.AUTOCAST_TO_HALF or func in table.AUTOCAST_TO_FLOAT_ON_CUDA):
            args = self._autocast(func in table.AUTOCAST_TO_HALF, args)
        route, describe = table.ROUTES.get(func), table.REBUILDS.get(func)
        if func is torch.nn.functional.batch_norm and local_batch_norm.takes(*args, **kwargs):
            func = local_batch_norm.batch_norm
        if describe is not None:
            return self._follow(lambda: (func(*args, **kwargs), None), written, describe, args, kwargs)
        first = _torch.next_node_number()
        if route is not None and kwargs.keys() <= _keywords(route) and not self.ledger.has_escaped(args[0]):
            result = route(*args, **kwargs)
            if nodes.tie_mask(self.ledger, args[0], result):
                return result  # `watch` has seen it
        else:
            result = func(*args, **kwargs)
        results = [result] if type(result) is Tensor else tensors_in(result)
        nodes.slim(self.ledger, results, first, func in table.ONE_NODE_SAVES)
        return result

    def _autocast(self, to_half: bool, args: Any) -> Any:
        def cast(arg: Any) -> Any:
            if not (gate.serves(arg) and torch.is_autocast_enabled(arg.device.type) and (to_half or arg.is_cuda)):
                return arg
            dtype = torch.get_autocast_dtype(arg.device.type) if to_half else torch.float32
            if arg.dtype in (dtype, torch.float64) or arg.is_leaf or self.ledger.source(arg) is None:
                return arg
            return self._handle(Tensor.to, (arg, dtype), {}, None)

        return tuple(map(cast, args))

    def _follow(self, call: Call, written: Any, describe: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        """Makes a call whose result may be rebuildable, by the step that it returns or else by `describe`."""
        before = None if written is None else self.ledger.source(written)
        first = _torch.next_node_number()
        result, step = call()
        if not (views.is_large(result, FEWEST_ELEMENTS) and result.requires_grad) or _torch.next_node_number() == first:
            return result
        copy = self._copy_of_overwritten(result, before) if written is not None and describe else None
        nodes.slim(self.ledger, [result], first)
        if describe is not None:
            if before is None and copy is None and not any(map(self.ledger.knows, args[:2])):
                self.ledger.entry(result).refusal = "an input of it is not kept"
                return result
            try:
                step = describe(result, *args, **kwargs)
            except TypeError:  # a form of the call that the table does not know
                return result
        if step is not None:
            self.ledger.record(result, step, before if copy is None else before or self.ledger.source(copy))
        return result

    def _copy_of_overwritten(self, result: Tensor, before: Kept | View | None) -> Tensor | None:
        """An in-place op that needs its input saves a clone, which the input's recipe rebuilds just as well."""
        for name, _, copy in _torch.saved_slots(result.grad_fn):
            if name == "self" and copy.shape == result.shape and copy.untyped_storage() is not result.untyped_storage():
                if isinstance(before, View) and before.is_whole(
                    before.recipe.layout._replace(shape=copy.shape, strides=copy.stride())
                ):
                    self.ledger.assign(copy, before.recipe)
                return copy
        return None

    def watch(self, run: Callable[[], Tensor], written: Tensor | None = None, formula: Any = None) -> Tensor:
        """The same for one of accel's own ops."""
        if self.blind or not self.is_wanted():
            return run()
        with _torch.outside_torch_function():
            if written is not None:
                self.ledger.before_write(written)
            if why_aside() or not _torch.CAN_SWAP_SAVED:
                return run()

            def call() -> tuple[Tensor, Step | None]:
                result, found = run(), formula and formula()
                return result, Step(found.rule, found.operands) if found and found.smooth else None

            return self._follow(call, written)
