"""Watches each op of a step: which tensors outlive forward, where they come from, and what the step reaches."""

import bisect
import dataclasses
import math
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._convert import scope
from .._convert.logits import heads
from .._core.calls import why_bypassed
from .._core.graph import State
from .._core.ledger import Ledger
from .._host.tensors import tensors_in
from .flops import flops_of
from .step import BackwardError, IsolatedStep, isolated_step, uncompiled
from .workload import RunConfig, Workload

_NOTABLE = 0.002  # of the peak: a smaller tensor, such as the mean of a large one, is not what sets it


@dataclasses.dataclass(eq=False)
class Allocation:
    module: str
    function: Any  # the one of torch's that the model called
    aten_op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    nbytes: int
    is_in_loss: bool
    is_recorded: bool  # `convert` was at work
    is_bypassed: bool
    is_in_function: bool  # in the forward of an autograd Function, to judge by the grad mode
    is_differentiable: bool = False  # the function's result is
    is_logits: bool = False
    keeper: str | None = None  # the op that saved it, if `convert` saw that
    has_escaped: bool = False


class Moment(NamedTuple):
    """Where in a step something happens."""

    op: str
    module: str
    is_in_backward: bool = False


@dataclasses.dataclass
class OpProfile:
    held: list[Allocation] = dataclasses.field(default_factory=list)  # after forward
    bypasses: dict[str, str] = dataclasses.field(default_factory=dict)  # by module, why `convert` did nothing there
    devices: set[torch.device] = dataclasses.field(default_factory=set)
    peak: int = 0  # of the results of ops, so without what an op allocates inside
    peak_moment: Moment | None = None
    flops: int = 0
    replayed_flops: int = 0
    needs_gradient: bool = False
    has_budget: bool = False
    defers_logits: bool = False
    has_wide_products: bool = False  # of which one may be a head
    returns_logits: bool = False
    retains_graph: bool = False
    failure: str | None = None  # of backward


class _FunctionTracker(TorchFunctionMode):
    """Knows which of torch's functions is running, and the widths of heads and of what goes to a loss."""

    def __init__(self, modules: list[str]) -> None:
        super().__init__()
        self.modules = modules  # those that are running
        self.function: Any = None
        self.origins: list[tuple[int, Moment]] = []  # of autograd's nodes, each from that number on
        self.is_under_hooks = False  # someone else's: from below, `convert`'s own would be seen too
        self.has_gradients = True
        self.made: list[Allocation] = []
        self.wide: set[int] = set()
        self.classes: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.function, self.is_under_hooks = func, _torch.saving_is_customised()
        self.has_gradients = torch.is_grad_enabled()
        self.note_origin()
        try:
            result = func(*args, **(kwargs or {}))
            if self.made:
                with _torch.outside_torch_function():
                    self._note(func, tensors_in((args, kwargs)), tensors_in(result))
            return result
        finally:
            self.function, self.made = None, []
            self.note_origin()

    def moment(self) -> Moment:
        return Moment(getattr(self.function, "__name__", ""), self.modules[-1])

    def note_origin(self) -> None:
        self.origins.append((_torch.newest_node(), self.moment()))

    def moment_of(self, node: Any) -> Moment:
        """In backward. No function of torch's has made the node of a custom Function, so that goes by its own name."""
        place = bisect.bisect_right(self.origins, _torch.number_of(node), key=lambda origin: origin[0])
        op, module, _ = self.origins[place - 1][1] if place else Moment("", "")
        return Moment(op or node.name().removesuffix("Backward"), module, is_in_backward=True)

    def _note(self, func: Any, arguments: list[Tensor], results: list[Tensor]) -> None:
        for allocation in self.made:
            allocation.is_differentiable = any(result.requires_grad for result in results)
        if any(func is product for product in heads.PRODUCTS) and _may_be_logits(results[0]):
            self.wide.add(results[0].shape[-1])
        elif any(func is loss for loss in heads.LOSSES) and not arguments[0].is_nested:
            self.classes.update(arguments[0].shape[1:])


def _may_be_logits(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() >= heads.FEWEST_LOGITS and tensor.shape[-1] >= heads.FEWEST_CLASSES


def _storages(tensors: list[Tensor]) -> list[tuple[Tensor, torch.UntypedStorage]]:
    return [
        (each, each.untyped_storage()) for each in tensors if each.layout == torch.strided and _torch.has_storage(each)
    ]


class _OpProfiler(_torch.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, step: IsolatedStep) -> None:
        super().__init__()
        self.modules = [""]
        self.step, self.profile, self.calls = step, OpProfile(), _FunctionTracker(self.modules)
        self.made: weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation] = weakref.WeakKeyDictionary()
        self.leaves: dict[int, Tensor] = {}  # reentrant checkpointing hides them from the graph
        self._alive = 0
        self._is_paused = False
        self._thread = threading.get_ident()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # so that what a subclass allocates, such as deferred logits, comes by here
        kwargs = kwargs or {}
        with _torch.outside_torch_function():
            for tensor in tensors_in(_torch.written_by(func, args, kwargs)):
                self.step.workload.backups.before_write(tensor)
            result = func(*args, **kwargs)
            if not self._is_paused:
                self._note_call(func.__name__.partition(".")[0], args, tensors_in((args, kwargs)), result)
        return result

    def _note_call(self, name: str, args: Any, arguments: list[Tensor], result: object) -> None:
        flops = flops_of(name, args, result)
        self.profile.flops += flops
        self.profile.replayed_flops += flops * self.step.config.is_replaying
        given = _storages(arguments)
        for tensor, storage in given:
            if tensor.requires_grad and tensor.is_leaf and _torch.base_of(tensor) is tensor:
                is_older = isinstance(tensor, nn.Parameter) or storage not in self.made
                if is_older and _torch.current_backward() < 0:
                    self.leaves[id(tensor)] = tensor
        for tensor, storage in _storages(tensors_in(result)):
            if storage in self.made or any(storage is other for _, other in given):
                continue
            if name == "_lazy_clone" and given[0][1] in self.made:  # the two share their memory
                self.made[storage] = self.made[given[0][1]]
            else:
                self.made[storage] = self._allocation(tensor, storage.nbytes(), name)

    def _allocation(self, tensor: Tensor, nbytes: int, aten_op: str) -> Allocation:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        allocation = Allocation(
            self.modules[-1], self.calls.function, aten_op, shape, tensor.dtype, tensor.device, nbytes,
            is_in_loss=self.step.is_in_loss, is_recorded=scope.current.scope.mode is not None,
            is_bypassed=self.calls.is_under_hooks or any(map(self.profile.bypasses.__contains__, self.modules)),
            is_in_function=not self.calls.has_gradients,
        )  # fmt: skip
        if self.calls.function is not None:
            self.calls.made.append(allocation)
        if not tensor.is_meta:  # deferred logits work out their shapes there
            self.profile.devices.add(tensor.device)
        self._count(nbytes)
        weakref.finalize(allocation, self._count, -nbytes)
        return allocation

    def _count(self, nbytes: int) -> None:
        self._alive += nbytes
        if self._alive > self.profile.peak and nbytes >= _NOTABLE * self._alive:
            node = _torch.running_node()
            self.profile.peak_moment = self.calls.moment() if node is None else self.calls.moment_of(node)
        self.profile.peak = max(self.profile.peak, self._alive)

    def enter_module(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() != self._thread:
            return
        workload = self.step.workload
        if id(module) not in workload.names:
            self.modules.append(self.modules[-1])  # the hook after forward runs even if this one raises
            self._is_paused = True
            with _torch.outside_torch_function():
                workload.discover(module, self.step.is_in_loss)
                self.step.admit(module)
            self._is_paused = False
            self.modules.pop()
        self.modules.append(workload.names[id(module)] or self.modules[-1])
        self.calls.note_origin()
        if (reason := why_bypassed()) and not any(map(self.profile.bypasses.__contains__, self.modules)):
            self.profile.bypasses[self.modules[-1]] = reason

    def leave_module(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self.modules.pop()
            self.calls.note_origin()

    def read(self, ledger: Ledger) -> None:
        for storage, allocation in self.made.items():
            if (value := ledger.at(_torch.address_of(storage))) is not None:
                allocation.keeper = value.saved_by if value.slots and value.state == State.KEPT else None
                allocation.has_escaped = value.state == State.ESCAPED

    def note_results(self, results: list[Tensor]) -> None:
        with _torch.outside_torch_function():
            self.profile.devices.update(each.device for each in results)
            self.profile.returns_logits = any(
                _may_be_logits(each) and each.shape[-1] in self.calls.wide for each in results
            )

    def held(self) -> list[Allocation]:
        classes = self.calls.wide & self.calls.classes
        if self.step.scalar is not None and _torch.has_storage(self.step.scalar):
            self.made.pop(self.step.scalar.untyped_storage(), None)

        def is_logits(each: Allocation) -> bool:
            return math.prod(each.shape) >= heads.FEWEST_LOGITS and each.shape[-1] in classes

        return [dataclasses.replace(each, is_logits=is_logits(each)) for each in dict.fromkeys(self.made.values())]


def profile_ops(workload: Workload, config: RunConfig, with_backward: bool = True) -> OpProfile:
    """The first step of any workload must be this one, which finds what the others have to protect."""
    with uncompiled(), isolated_step(workload, config) as step, _OpProfiler(step) as profiler:
        profile, step.on_close, step.on_results = profiler.profile, profiler.read, profiler.note_results
        with (
            register_module_forward_pre_hook(profiler.enter_module),
            register_module_forward_hook(profiler.leave_module, always_call=True),
            profiler.calls,
        ):
            step.forward()
        profile.held, profile.needs_gradient = profiler.held(), step.scalar is not None
        profile.has_wide_products = bool(profiler.calls.wide)
        profile.has_budget = any(each.budget is not None for each in config.histories.values())
        profile.defers_logits = any(each.heads is not None for each in config.histories.values())
        for leaf in list(profiler.leaves.values()):
            step.intercept(leaf, lasting=True)
        try:
            if with_backward:
                step.backward()
        except BackwardError as error:
            profile.failure = str(error)
        profile.retains_graph = step.retains_graph
    workload.is_explored = True
    return profile
