"""Converting a model or a function, and undoing it."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _torch
from ._convert import compiled, hooks, options, scope
from ._convert.logits.product import watch_optimizers
from ._entry import HOOK_KEY, forward_hook

Model = TypeVar("Model", bound=Callable[..., Any])

# Each makes at most one call, which needs all that it saves. They are half of a transformer's modules, and a hook
# costs as much as a small op.
_GAIN_NOTHING_ALONE = torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.Identity
_RETURNS_AT_ONCE = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction


class ConvertedFunction:
    """No closure, so that the copy of a module which has it as an attribute calls the copy's own method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], chosen: options.Options) -> None:
        functools.update_wrapper(self, function, updated=())
        options.store(self, chosen)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if torch.is_grad_enabled() and options.has_budget(self):
                compiled.warn_if_compiled_whole()
        elif torch.is_grad_enabled() or options.defers_logits(self):
            own = scope.current.scope
            if not (own.thread.in_forward() or own.is_unconverted() or is_compiling()):
                return own.call_converted(self, self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """It binds where the function would."""
        binds = instance is not None and inspect.isfunction(self.__wrapped__)
        return MethodType(self, instance) if binds else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name, found = getattr(self, "__qualname__", ""), cast(object, sys.modules.get(self.__module__))
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:  # it has taken the function's name, as a decorator does
            return name
        return functools.partial(convert, **options.as_arguments(self)), (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<converted {self.__wrapped__!r}>"


def _plain_function(model: Any) -> Any:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a torch.nn.Module or a function, not {model!r}")
    if isinstance(model, MethodType) and isinstance(model.__func__, ConvertedFunction):
        return MethodType(model.__func__.__wrapped__, model.__self__)
    return model.__wrapped__ if isinstance(model, ConvertedFunction) else model


def _set_hooks(model: torch.nn.Module, wanted: bool, chosen: options.Options) -> None:
    # On the parts too, so that they are converted when they are called alone, or again by checkpointing.
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            _torch.remove_hooks(module, forward_hook)
            hooks.undo(module)
            options.store(module, {})
            if wanted and (module is model or type(module) not in _GAIN_NOTHING_ALONE or "forward" in vars(module)):
                options.store(module, chosen)
                _torch.add_first_hook(module, HOOK_KEY, forward_hook)
                if module is model:
                    _torch.add_last_hook(module, HOOK_KEY, forward_hook)


def convert(model: Model, *, budget: float | str | None = None, defer_logits: bool = False) -> Model:
    """Makes a model keep less for backward, in place, and returns it.

    From the same seed it gives the same outputs and gradients, to rounding. Its classes and its `state_dict` do not
    change, and copies and pickles of it stay converted, with their options. Converting again replaces the options.
    Where converted modules or functions nest, those of the outermost one that is called count.

    A `cross_entropy` inside the model is accel's, from 32 classes and 32,768 logits on. Where half-type logits are cast
    to float32 for it, it keeps the half type.

    Calls go to torch untouched under `no_grad` (but for a head under `defer_logits`), under someone else's saved-tensor
    hooks (non-reentrant checkpointing, `save_on_cpu`), under `torch.func` and forward-mode AD, and while compiling or
    tracing. `memory_report` lists the modules where that happened. A forward that starts under `no_grad` and turns
    gradients on inside is converted only in the modules that it then calls.

    If a tensor that a node has saved is changed in place after forward, backward may raise even if that node never
    runs, where torch's would not.

    Functions
    ---------

    For a function or a bound method, but no generator or coroutine, it returns a new callable with the same name and
    signature, which `memory_report` and `verify` take too. All that runs inside one call is converted, and shares one
    budget: several forwards, a cell in a loop, and the loss. It may call `backward()` and step an optimizer. A share
    then holds for each forward up to its backward, and a size for the whole call.

    budget
    ------

    Without one, no matrix product, convolution or custom op runs twice. With one, backward also repeats the calls that
    are cheapest per byte, and no more of them than it needs to. A budget limits what is held after forward and the peak
    of forward and backward, on all of a process's GPUs together; weights, their gradients and optimizer state do not
    count. It is either

    - a number from 0 to 1: that share of the activation memory that plain torch would use, where 0 is as little as
      accel can reach; or
    - a size, such as `"6GiB"` or `"500 MB"`: that many bytes for each outermost forward and its backward. KB, MB, GB
      and TB are powers of 1000, and KiB, MiB, GiB and TiB are powers of 1024, in upper or lower case.

    How closely it is met:

    - It holds within 5% in every step, and within 10% in the very first. What a kernel takes for itself is estimated,
      so one that takes far more than its arguments and results can exceed that. So can the first call of a custom
      Function that saves or takes far more than it is given.
    - A step whose calls are new is planned as it runs, which takes longer. Near the floor, which is the lowest peak
      that any plan reaches, it may run some layers a third time.
    - Below the floor, accel gets within 5% of the lowest peak that it finds, and then holds as little as that allows.
      Unless the budget is 0 it warns once, with what was reached, and the op and module that hold the most.
    - A backward with `create_graph=True` saves again all that is rebuilt for it, so it misses the budget too.
    - Inside checkpointing a budget has no effect. It warns once, except where reentrant checkpointing wraps nothing but
      functions and plain layers such as `Linear`.
    - In a model that is compiled whole it has no effect, and warns. Compile the blocks one by one, or else set torch's
      own `torch._functorch.config.activation_memory_budget`.

    What it repeats:

    - Any call: also custom Functions, `torch.library` ops, compiled blocks, recurrent layers, scatters and assignments
      to slices. A weight that is widened or dequantised at each call is made again. That needs none of accel's kernels,
      so a budget is meant for ROCm and MPS too.
    - The forward of a custom Function or op runs again with the random state that it had. One that calls a module,
      writes to a buffer or talks to other ranks never does, and what it makes is kept. If it gives other values than in
      forward, backward raises and names it. That happens if it depends on something that accel cannot set back, such as
      a global counter or a numpy `Generator`, or if its kernel leaves a part of its result uninitialised.
    - Backward reads weights and buffers again, and raises if one has changed since forward, even through `.data`. What
      torch does not save may change freely if it is an input, is added to an activation, or is an embedding's table,
      except under autocast.
    - On a GPU both of those errors are device-side assertions, since asking the host would stall it.

    What stays, and so raises the floor. The first two stay because a repeated call may round in another way, as under
    `cudnn.benchmark`:

    - The result of a comparison or of rounding, and the input of a root, a logarithm or a quotient, if those come from
      a matrix product or the like. An input that is positive by the way it was made, as `x * x + eps` is, need not
      stay.
    - Indices that were read off the result of a convolution, and those of a router, which are few. Other indices, as
      from `sort`, come back, and raise if they have changed.
    - What TorchScript and `torch.vmap` make, what has gone to `.data` or numpy, tensors that a Function hangs on `ctx`,
      and activations of a subclass with no memory of its own, such as `DTensor`.
    - Packed masks, at a bit for each element.

    defer_logits
    ------------

    The result of a language model's head is then computed a tile at a time, wherever its loss is. It is still a tensor.

    A head is a `linear` or a product with a matrix, with 131,072 results or more. One with 8,192 outputs or more, and
    six times its inputs, is deferred from the first step; or from the second, if it is fed by a narrowing product, as
    LoRA's second factor is. One with 1,024 or more is deferred once it has fed a loss inside the model.

    A wide layer whose result only feeds further layers is left alone from the second step on. Under
    `no_grad` a head is deferred from 256 rows on, or from as many as it has inputs; accel watches the first smaller
    call, as of generation, and stays out of those whose arguments have such sizes. Nothing is deferred in a head under
    non-reentrant checkpointing, nor during CUDA graph capture.

    - The logits stay deferred through views, slices, `split`, `cat`, `logits[mask]`, casts and `.to(device)`; `softmax`
      and `log_softmax`; assignments to a slice or under a mask; and `sum`, `mean` and `logsumexp` of up to 8 stacked
      logits. So they do through any elementwise op that draws no random numbers, in place too, with numbers, ordinary
      tensors or other deferred logits, such as a teacher's or a LoRA adapter's.
    - These are computed in tiles, over the classes: `sum`, `mean`, `logsumexp`, `max`, `min`, `amax`, `amin`, `argmax`,
      `argmin`, `any` and `all`; and `topk`, `gather` and indexing, of up to 256 classes or an eighth of them. So are
      `cross_entropy`, `nll_loss`, `kl_div`, `mse_loss`, `l1_loss`, `smooth_l1_loss`, `huber_loss` and both binary cross
      entropies. Each result costs one pass, and all of backward one more. On a GPU each pass waits for the device, to
      check the weight and to find the ignored rows.
    - Anything else computes them whole, once, and from then on they are as good as an ordinary tensor: `sort`, `std`,
      `layer_norm`, printing, `numpy`, pickling, or an op with an ordinary tensor that varies over rows and classes and
      needs a gradient. From a million logits on, accel warns. The other steps are still deferred.

    They, and what is deferred from them, such as a teacher's softmax, are never computed from changed weights. At the
    `step()` of a torch or accel optimizer, accel first copies the head's weight or computes the logits that are still
    alive, whichever takes less memory. Under FSDP, and for a weight that is no parameter, the copy is made in forward.
    After any other change to the weight, reading them raises. `logits.detach().clone()` outlasts that, and so does
    `logits.detach().cpu()` from a GPU.

    They have no memory of their own. Resizing them raises. So does a write after `squeeze_` or the like on a view of
    them, and so do `logits.data = ...` and `other.data = logits`. A C++ extension that asks for their pointer gets
    torch's "Cannot access data pointer". Their `softmax` or `log_softmax` over a dim that is not the last has their
    strides, where torch's is contiguous.

    Examples
    --------

    >>> model = accel.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
    >>> model = accel.convert(model, budget=0.25)
    >>> model = accel.convert(model, budget="6GiB", defer_logits=True)
    >>> similarity = accel.convert(lambda first, second: (model(first) * model(second)).sum(), budget="6GiB")
    """
    chosen = options.checked(budget=budget, defer_logits=defer_logits)
    if isinstance(model, torch.nn.Module):
        _set_hooks(model, True, chosen)
    else:
        function = _plain_function(model)
        if any(test(function) for test in _RETURNS_AT_ONCE):
            raise TypeError(f"model must do its work when it is called, but {function!r} is a generator or a coroutine")
        model = cast(Model, ConvertedFunction(function, chosen))
    if budget is not None:
        compiled.compiled_models.note_new_budget()
    if defer_logits:
        watch_optimizers()  # the first forward may run inside a step
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. For a converted function, it returns the original."""
    if not isinstance(model, torch.nn.Module):
        return _plain_function(model)
    _set_hooks(model, False, {})
    return model
