"""Every private call into torch."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ._host.transforms import Transforms

Callback = TypeVar("Callback", bound=Callable[..., Any])

_C: Any = torch._C
_TRACING_MODES = tuple(getattr(_C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL"))
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
count_function_modes: Callable[[], int] = _C._len_torch_function_stack

bump_versions: Callable[[Any], None] = _C._increment_version
pytree: Any = _pytree
memory_format_of: Callable[[Tensor], torch.memory_format] = suggest_memory_format
outside_compiler: Callable[[Any], Any] = torch._disable_dynamo  # it imports Dynamo at the first call, not before
dynamos_frame_hook: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback  # None unless it is at work
outside_transforms: Callable[[], Any] = _C._DisableFuncTorch


def _is_tracing() -> bool:
    return any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


# Whether a tracer, `torch.func` or forward-mode AD is at work. None of them would see a kernel.
is_transforming = Transforms(
    transforms_active, _C._get_tracing_state, _C._len_torch_dispatch_stack, _is_tracing, vars(forward_ad)
)


def never_compile_alone(function: Callback) -> Callback:
    """For what torch calls back, maybe from code that Dynamo has given up on, such as a loop with a graph break.

    Dynamo would compile it there as a frame of its own, and reuse what it compiled for one method of Tensor for any
    other. It still traces the function as part of a user's frame, and leaves what this calls alone too.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing(function: Callback) -> Callback:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@never_compile_alone
def call_uncompiled(function: Callable[..., Any], *args: object) -> Any:
    return function(*args)


def never_compile_backwards_alone(package: str) -> None:
    for function in torch.autograd.Function.__subclasses__():
        if function.__module__.startswith(f"{package}."):
            never_compile_alone(inspect.unwrap(function.backward))


FunctionBase: Any = torch.autograd.function._SingleLevelFunction  # `Function.apply` ends in `super().apply`
FUNCTION_APPLY: object = vars(torch.autograd.Function)["apply"]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which costs 3 µs and serves only `torch.func`."""
    return super(FunctionBase, function).apply


def call_backward_directly(function: type[torch.autograd.Function]) -> None:
    """Has a Function's nodes call its backward without torch's wrapper."""
    node: Any = function._backward_cls
    node.apply = function.backward


def as_output(tensor: Tensor) -> Tensor:
    """For the result of a Function that Dynamo traces.

    In torch 2.11 it silently gets a zero gradient if an op has returned it unchanged, as `to` and `copy_` do.
    """
    return tensor.clone() if torch.compiler.is_dynamo_compiling() else tensor


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def allows_in_place(tensor: Tensor, recorded: bool) -> bool:
    """Whether autograd accepts a write, `recorded` or not. A Function finds out only after it has written."""
    if tensor.is_inference():
        return torch.is_inference_mode_enabled()
    if not recorded:
        return True
    base = tensor._base
    if base is None:
        return not (tensor.requires_grad and tensor.is_leaf)
    ordinary_view = _C._autograd._get_creation_meta(tensor) == _C._autograd.CreationMeta.DEFAULT
    return ordinary_view and not (tensor.requires_grad and (base.is_leaf or tensor.is_leaf))


NormBase = torch.nn.modules.batchnorm._NormBase
BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
is_batched_gradient: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor


def is_replica(module: torch.nn.Module) -> bool:
    """Whether `DataParallel` made this module."""
    return getattr(module, "_is_replica", False)


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module | None]]:
    """Unlike `named_children`, with every name of a child that has several."""
    return list(module._modules.items())


def device_for_messages(group: Any) -> str:
    """The CPU if the process group serves it, and else its own type of device."""
    return torch.distributed.distributed_c10d._get_object_coll_device(group)


# What `convert` needs.

any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
outside_autocast: Callable[[], Any] = _C._DisableAutocast
outside_torch_function: Callable[[], Any] = _C.DisableTorchFunction
negative_view: Callable[[Tensor], Tensor] = torch._neg_view
VERSION, BASE = Tensor._version, Tensor._base  # the properties themselves
storage_address: Callable[[Tensor], int] = _C._storage_address  # unlike `untyped_storage`, it makes no object
has_storage: Callable[[Tensor], bool] = _C._has_storage
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
push_saved_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
current_backward: Callable[[], int] = _C._current_graph_task_id  # a number for each backward pass; -1 outside one
running_node: Callable[[], Any] = _C._current_autograd_node  # None outside backward
_redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)
DispatchMode: Any = TorchDispatchMode
NATIVE_NAMESPACES = _C.TensorBase, _C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft
top_saved_hooks: Callable[[bool], object] = _C._autograd._top_saved_tensors_default_hooks
saved_hooks_are_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


is_retaining_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def dispatch_keys_of(tensor: Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


def call_past_modes(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Runs the body of one of torch's Python functions, so that a mode sees the calls inside it rather than itself."""
    if _redispatch is not None:
        return _redispatch(function, (Tensor,), args, kwargs)
    # In torch 2.10 to 2.12, only by a copy of the function for which its opening check finds no mode.
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)


def call_under(mode: Any, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """For a mode that is handling this call, and wants to see those inside it."""
    if _redispatch is not None:
        with mode:
            return _redispatch(function, (Tensor,), args, kwargs)
    # torch 2.10 to 2.12 show only those of a custom op, which the dispatcher calls without asking the mode.
    if (op := _dispatched_op(function, args, kwargs)) is None:
        return function(*args, **kwargs)
    with mode:
        return _C._dispatch_call_boxed(op._handle, *args, **kwargs)


def _dispatched_op(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """None unless it is an op of `torch.ops`, and the dispatcher knows it: some are only TorchScript's."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        function = getattr(function, _C._jit_resolve_packet(function._qualified_op_name, *args, **kwargs))
    return function if type(function) is torch._ops.OpOverload and _C._dispatch_has_kernel(function.name()) else None


subclasses_are_on: Callable[[], bool] = _C._is_torch_function_enabled
inside_torch_function: Callable[[], Any] = _C._EnableTorchFunction


def handles_functions(kind: Any) -> bool:
    """Whether a subclass of Tensor has a `__torch_function__`, which Parameter turns off."""
    return kind is not Tensor and kind.__torch_function__ is not _C._disabled_torch_function_impl


def handles_ops(tensor: Tensor) -> bool:
    """Whether it is of a subclass with a `__torch_dispatch__`, which seldom has memory of its own."""
    return type(tensor).__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def sparse_parts_of(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def is_compiled_graph(function: type) -> bool:
    """Whether a Function is the one through which `torch.compile` runs a graph."""
    return function.__module__.startswith("torch._functorch._aot_autograd.")


COMPILED_FUNCTION = "CompiledFunction"  # its name
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def modules_running_in(frame: types.FrameType | None) -> list[torch.nn.Module]:
    """Those that are being called in this frame and its callers, from the innermost on."""
    modules = []
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


def has_attributes(tensor: Tensor) -> bool:
    """Other than the marks of changing sizes that a compiled graph leaves on its results."""
    return bool(names := vars(tensor)) and not all(name.startswith("_dynamo_") for name in names)


def saved_by_function(node: Any) -> list[Any]:
    """The SavedTensors of a Function's node that are not None."""
    return [saved for saved in node._raw_saved_tensors if saved.data is not None]


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map) if torch.distributed.is_available() else []


def collectives_of(group: Any) -> int | None:
    """How many it has made, or None if its back end does not count them."""
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return None


def outside_batched_backward() -> Any:
    """`is_grads_batched` refuses any random op, even on plain tensors."""
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._parse_dispatch_key("VmapMode")))


def is_shared(tensor: Tensor) -> bool:
    """Whether any other tensor lies in its storage."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) > 2


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether that is torch's, rather than shared with an array, a file or another process."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone  # the first of the two to be written to gets new memory
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
refuse_writable_pointers: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr


def unseen_lazy_clone(tensor: Tensor) -> Tensor | None:
    """None for a conjugate or negative view, of which torch would clone a resolved copy."""
    with outside_torch_function(), _C._DisableTorchDispatch():
        return None if tensor.is_conj() or tensor.is_neg() else lazy_clone(tensor.detach())


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors and slices it has."""
    return _C._storage_Use_Count(storage._cdata) - 1


def copy_on_any_stream(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """For a rare case, whose thread and stream are unknown. So it waits for a GPU, unless on the default stream."""
    device = storage.device
    is_plain = device.type != "cuda" or torch.cuda.is_current_stream_capturing() or _is_on_default_stream(device)
    copy = storage.clone()
    if not is_plain:
        torch.cuda.current_stream(device).synchronize()
    return copy


def _is_on_default_stream(gpu: torch.device) -> bool:
    return torch.cuda.current_stream(gpu) == torch.cuda.default_stream(gpu)


_NO_KEYS = _C.DispatchKeySet(_C.DispatchKey.Undefined)
_USUAL_KEYS = (  # those that a thread includes and excludes at its start
    _NO_KEYS.add(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView),
    _NO_KEYS.add(_C.DispatchKey.AutocastCPU).add(_C.DispatchKey.AutocastCUDA),
)


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    """Calls work as at the top of a plain program, even from the middle of one of torch's ops."""
    with (
        torch.inference_mode(False), torch.no_grad(), _C._ForceDispatchKeyGuard(*_USUAL_KEYS),
        outside_torch_function(), _C._DisableTorchDispatch(),
    ):  # fmt: skip
        yield


def after_backward(callback: Callable[[], None]) -> None:
    """Call during a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def release_saved(ctx: Any) -> None:
    """Lets go of a node's saved tensors during its backward, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def references_to(tensor: Tensor) -> int:
    """From C++, such as a view's to its base. All of them together add one to Python's count of references."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


class Switch(NamedTuple):
    """A global setting."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


def _switch(getter: str, setter: str, *key: str) -> Switch:
    return Switch(*(functools.partial(getattr(_C, name), *key) for name in (getter, setter)))


def _precision(backend: str, op: str) -> Switch:
    return _switch("_get_fp32_precision_getter", "_set_fp32_precision_setter", backend, op)


_ONE_DNN = _switch("_get_mkldnn_enabled", "_set_mkldnn_enabled")
DEFAULT_DTYPE = Switch(torch.get_default_dtype, torch.set_default_dtype)
PRODUCT_SWITCHES = _precision("cuda", "matmul"), _precision("mkldnn", "matmul"), _ONE_DNN
CONVOLUTION_SWITCHES = (
    _precision("cuda", "conv"), _precision("mkldnn", "conv"), _ONE_DNN,
    *(_switch(f"_get_cudnn_{name}", f"_set_cudnn_{name}") for name in ("enabled", "benchmark", "deterministic")),
)  # fmt: skip
ATTENTION_SWITCHES = (
    *(
        _switch(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}")
        for name in ("flash", "mem_efficient", "cudnn", "math", "overrideable")
    ),
    _switch("_get_sdp_priority_order", "_set_sdp_priority_order"),
    _switch("_get_math_sdp_allow_fp16_bf16_reduction", "_set_math_sdp_allow_fp16_bf16_reduction"),
)

safe_softmax: Any = getattr(torch, "_safe_softmax", None)  # a row of -inf gives zeros


def attends_by_plain_ops() -> bool:
    """Whether attention may fall back on its "math" back end, with half types widened."""
    flags = torch.backends.cuda  # they steer the CPU too
    return safe_softmax is not None and flags.math_sdp_enabled() and not flags.fp16_bf16_reduction_math_sdp_allowed()


def has_fused_attention(*args: Any, **kwargs: Any) -> bool:
    """For these arguments of `scaled_dot_product_attention`."""
    return bool(torch._fused_sdp_choice(*args, **kwargs) != torch._C._SDPBackend.MATH.value)


def address_of(storage: torch.UntypedStorage) -> int:
    """What `storage_address` gives for its tensors."""
    return storage._cdata


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _overloads_of(name: str) -> list[Any]:
    op = getattr(torch.ops.aten, name, None)
    return [getattr(op, each) for each in op.overloads()] if isinstance(op, torch._ops.OpOverloadPacket) else []


def tags_of(name: str) -> set[str]:
    """What torch says of any overload of the ATen op with this name, such as "pointwise"."""
    return {tag.name for overload in _overloads_of(name) for tag in overload.tags}


OP_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket  # what `torch.ops` has


def signatures_of(name: str) -> list[tuple[list[str], set[str]]]:
    """For each overload of an ATen op: the names of its positional parameters, and of all. As Python has them."""
    found = []
    for overload in _overloads_of(name):
        names = {"input" if each.name == "self" else each.name: each.kwarg_only for each in overload._schema.arguments}
        found.append(([each for each, is_keyword in names.items() if not is_keyword], set(names)))
    return found


def _may_be_written(argument: Any) -> bool:
    """Schemas keep quiet about running statistics."""
    return argument.name.startswith("running_") or bool(argument.alias_info and argument.alias_info.is_write)


def updates_other_arguments(name: str) -> bool:
    """Whether the op writes to more than its first argument and `out`."""
    later = [each for overload in _overloads_of(name) for each in overload._schema.arguments[1:] if not each.kwarg_only]
    return any(map(_may_be_written, later))


@contextlib.contextmanager
def outside_saved_hooks() -> Iterator[None]:
    taken: list[Any] = []
    try:
        while (hooks := top_saved_hooks(False)) is not None:
            taken.append(hooks)
            pop_saved_hooks()
        yield
    finally:
        for hooks in reversed(taken):
            push_saved_hooks(*hooks)


def saving_is_customised() -> bool:
    """Whether someone else decides how tensors are saved, as checkpointing and `save_on_cpu` do."""
    return top_saved_hooks(False) is not None or not saved_hooks_are_allowed()


def saved(node: Any, name: str) -> Any:
    return getattr(node, "_saved_" + name, None)


def argument_of(op: Any, args: Any, kwargs: dict[str, Any], name: str) -> Any:
    """What an ATen op gets for this parameter, or None if it has none of that name."""
    for place, each in enumerate(op._schema.arguments):
        if each.name == name:
            return args[place] if place < len(args) else kwargs.get(name, each.default_value)
    return None


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen op may write."""
    declared = op._schema.arguments if hasattr(op, "_schema") else ()
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if _may_be_written(each)]


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def is_default_device_mode(mode: object) -> bool:
    """Whether this is the mode of `torch.set_default_device`, which insists on the bottom of the stack."""
    return isinstance(mode, _device.DeviceContext) and _device.CURRENT_DEVICE is not None


def device_modes() -> list[Any]:
    """Those of `torch.set_default_device` and `with torch.device(...)`."""
    return [mode for mode in function_modes() if isinstance(mode, _device.DeviceContext)]


# Those that run before any module's forward, and at each assignment to a buffer.
GLOBAL_MODULE_HOOKS: tuple[dict[int, Any], ...] = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_buffer_registration_hooks,
)


def first_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    """The module's own dict of forward pre-hooks."""
    return module._forward_pre_hooks


def set_first_hooks(module: torch.nn.Module, hooks: dict[int, Any]) -> None:
    vars(module)["_forward_pre_hooks"] = hooks


def has_other_hooks(module: torch.nn.Module, hook: Callable[..., None]) -> bool:
    return any(each is not hook for each in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))


def has_first_hook(module: torch.nn.Module, hook: Callable[..., None]) -> bool:
    return any(each is hook for each in module._forward_pre_hooks.values())


def remove_hooks(module: torch.nn.Module, hook: Callable[..., None]) -> None:
    """Under any key: `fuse_modules`, for one, registers the hooks of a module anew on its replacement."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, each in hooks.items() if each is hook]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def add_first_hook(module: torch.nn.Module, key: int, hook: Callable[..., None]) -> None:
    """Puts `hook` first before the module's forward.

    Under our own key: torch numbers hooks from 0 in each process, so a new one could replace an unpickled one.
    """
    module._forward_pre_hooks[key] = hook
    module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]


def add_last_hook(module: torch.nn.Module, key: int, hook: Callable[..., None]) -> None:
    """Has `hook` run last after the module's forward, even if that raises."""
    module._forward_hooks[key] = hook
    module._forward_hooks.move_to_end(key)  # type: ignore[attr-defined]
    module._forward_hooks_always_called[key] = True


outside_subclasses: Callable[[], Any] = _C.DisableTorchFunctionSubclass


def without_memory(kind: type, like: Tensor, elements: int, device: torch.device) -> Any:
    """A tensor of a subclass that serves all ops itself, laid out as `like` in a storage of so many elements."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device,  # type: ignore[arg-type]
        storage_size=elements * like.itemsize,
    )  # fmt: skip
    refuse_writable_pointers(tensor)  # an extension would else write to address 0
    return tensor


def own_storage(tensor: Tensor) -> torch.UntypedStorage:
    """Whatever its class makes of `untyped_storage`."""
    with outside_torch_function():
        return _C.TensorBase.untyped_storage(tensor)


def before_sharing_data(check: Callable[[Tensor, Tensor], None]) -> object:
    """Has `tensor.data = data` call `check` first if one of them serves its own ops, as long as the result lives."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: Tensor, data: Tensor) -> bool:
        check(tensor, data)
        with outside_torch_function():
            return op.decompose(tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, checked, "PythonTLSSnapshot")
    return library


def restride(tensor: Tensor, like: Tensor) -> None:
    """For a tensor `without_memory`."""
    with _C._DisableTorchDispatch():
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def _fsdp2_states() -> Any:
    """By module, a weak reference to its state. Empty until `fully_shard` has been called."""
    return getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})


def is_lasting_parameter(tensor: Tensor) -> bool:
    """Whether it lies in a parameter that FSDP will not free. What FSDP2 gathers shares its storage with a buffer."""
    base = base_of(tensor)
    if not isinstance(base, torch.nn.Parameter) or getattr(base, "_is_flat_param", False):
        return False
    return not (_fsdp2_states() and is_shared(base))


_LONGEST_ASSERTION = 254  # bytes; on CUDA, torch refuses a longer message even where the condition holds


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails without a synchronisation: on a GPU, at some later call, and the process cannot use that GPU again."""
    if condition.device.type not in ("cpu", "cuda"):  # not every device has the op
        condition = condition.cpu()
    torch._assert_async(condition, message.encode()[:_LONGEST_ASSERTION].decode(errors="ignore"))


# What measuring a step needs.


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict, which also has the buffers that are None."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def hooks_after_accumulation(leaf: Tensor, node: Any) -> list[dict[int, Any]]:
    """The live dicts of those that were added from Python, but for FSDP1's, which free its weights."""
    with node.register_hook(lambda *_: None) as handle:  # torch shows a node's hooks only to one who adds another
        of_node = None if getattr(leaf, "_is_flat_param", False) else handle.hooks_dict_ref()
    return [hooks for hooks in (leaf._post_accumulate_grad_hooks, of_node) if hooks]


def newest_node() -> int:
    """This thread's later nodes have at least this `number_of`."""
    return _C._autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    return node._sequence_nr()


keeping_version: Callable[[Tensor], Any] = torch.autograd._unsafe_preserve_version_counter
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


# What stepping in backward needs.

SavedTensor: type = _C._autograd.SavedTensor
AccumulateGrad: Any = _C._functions.AccumulateGrad


def _attribute(owner: object, name: str) -> Switch:
    return Switch(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


# What `backward` and `grad` call. It gets the roots, their gradients and `retain_graph`, and `accumulate_grad` by name.
ENGINE_CALL = _attribute(torch.autograd, "_engine_run_backward")
# The bodies of torch's functions that clip, which take the parameters first. Users import the functions by name.
CLIPPING_CALLS = [
    _attribute(function.__closure__[function.__code__.co_freevars.index("func")], "cell_contents")  # type: ignore[index]
    for function in (torch.nn.utils.clip_grads_with_norm_, torch.nn.utils.clip_grad_value_)
]


def inner_tensors_of(tensor: Any) -> list[str] | None:
    """The attributes that have the values of a subclass such as DTensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [name for name in tensor.__tensor_flatten__()[0] if isinstance(getattr(tensor, name), Tensor)]


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    return getattr(scaler, "_scale", None)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def all_saved(node: Any) -> list[Any]:
    """A node's SavedTensors. Unlike `saved`, it runs no unpack hook."""
    found: list[Any] = []
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            raw = getattr(node, name)
        except RuntimeError:  # they were freed, which the node will say if it needs them
            continue
        found += raw if isinstance(raw, tuple) else [raw]
    return found


def packed_and_hook(saved: Any) -> tuple[object, object]:
    """What a SavedTensor holds, and the hook that unpacks that, if any."""
    return saved.data, saved.unpack_hook


def backward_of(node: Any) -> object:
    """The code of a Function's node; None for torch's own nodes."""
    return getattr(getattr(node, "_forward_cls", None), "backward", None)


def module_hooks_on(node: Any) -> list[object]:
    """The full backward hooks that a node runs. torch shows a node's hooks only to one who adds another."""
    if type(node).__name__ != "BackwardHookFunctionBackward":
        return []
    with node.register_hook(lambda *_: None) as handle:
        return list(handle.hooks_dict_ref().values())


def without_torchs_wrappers(method: Any) -> object:
    """The function inside what schedulers, step hooks and the compiler put around `Optimizer.step`."""
    function = getattr(method, "__func__", method)
    is_torchs = getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")
    return without_torchs_wrappers(function.__wrapped__) if is_torchs and hasattr(function, "__wrapped__") else function


def segment_run_by(function: Any) -> list[object] | None:
    """The layers that a function of `checkpoint_sequential` runs. Its closure has those of all segments."""
    captured = function.__code__.co_freevars
    if function.__module__ != "torch.utils.checkpoint" or captured != ("end", "functions", "start"):
        return None
    end, functions, start = (cell.cell_contents for cell in function.__closure__)
    return [functions[index] for index in range(start, end + 1)]


def checkpoint_arguments_in(tensor: object) -> list[object]:
    """Older torch keeps the arguments of a non-reentrant checkpoint in the node of an empty tensor."""
    node = getattr(tensor, "grad_fn", None)
    return [vars(node), *all_saved(node)] if type(node).__name__ == "_NoopSaveInputsBackward" else []


def is_sharded_by_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def gathered_by_fsdp2() -> dict[int, Tensor | None]:
    """By the id of each sharded parameter, the parameter that stands for it in forward, once there is one."""
    found = {}
    for state in (reference() for reference in _fsdp2_states().values()):
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:  # one, in older torch
            for each in getattr(group, "fsdp_params", ()):
                found[id(each.sharded_param)] = getattr(each, "_unsharded_param", None)
    return found
