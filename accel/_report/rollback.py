"""Running a model without changing its tensors, its attributes or the random state."""

import collections
import contextlib
import copy
import operator
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from .._convert.hooks import IdleHooks

_CONTAINERS = dict, list, set, collections.OrderedDict, IdleHooks, collections.defaultdict, collections.deque


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_ordinary else None


class Backups:
    """Copies a weight just before it is first written, as by `Embedding(max_norm=...)`. All would double the memory."""

    def __init__(self) -> None:
        self._unwritten: dict[int, torch.UntypedStorage] = {}
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def watch(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None and id(storage) not in self._copies:
            self._unwritten[id(storage)] = storage

    def before_write(self, tensor: Tensor) -> None:
        if (storage := self._unwritten.pop(id(storage_of(tensor)), None)) is not None:
            self._copies[id(storage)] = storage, storage.clone()

    def restore(self) -> None:
        for storage, values in self._copies.values():
            storage.copy_(values)


class Rollback(contextlib.ExitStack):
    """At its end, the random state and each module that it has protected are as they were."""

    def __init__(self, backups: Backups) -> None:
        super().__init__()
        self.backups = backups
        self.originals: dict[int, Tensor] = {}  # by the id of a parameter that stands in
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the original, and with it
        self._protected: set[int] = set()

    def __enter__(self) -> "Rollback":
        self.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.callback(self.backups.restore)
        self.enter_context(register_optimizer_step_pre_hook(self._refuse_step))
        return self

    def _refuse_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(id(param) in self._protected for group in optimizer.param_groups for param in group["params"]):
            raise RuntimeError(
                f"the model steps its {type(optimizer).__name__}, whose state could not be put back afterwards: pass "
                "only the forward pass and its loss"
            )

    def protect_argument(self, value: object, package: str | None = None) -> None:
        """For one that is not copied, such as a key-value cache. It follows the objects of that one's own package."""
        if id(value) in self._protected or callable(value):
            return
        home = type(value).__module__.partition(".")[0]
        if isinstance(value, Tensor):
            if package is not None and storage_of(value) is not None:
                self._protect_tensor(value)
        elif isinstance(value, torch.Generator):
            self.callback(value.set_state, value.get_state())
        elif type(value) in _CONTAINERS or isinstance(value, tuple):
            self._protected.add(id(value))
            self.callback(_restore, value, copy.copy(value))
            for member in _members(value):
                self.protect_argument(member, package)
        elif hasattr(value, "__dict__") and package in (None, home) and home not in sys.stdlib_module_names:
            self.protect_argument(vars(value), home)

    def protect(self, model: nn.Module) -> None:
        modules = [module for module in nn.Module.modules(model) if id(module) not in self._protected]
        self._protected.update(map(id, modules))
        for module in modules:
            self._protect_attributes(module)
            # Copies stand in, so not even the versions of the originals change: a pending backward may have saved them.
            self._stand_in(_torch.buffers_of(module), lambda buffer: buffer.clone())
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                self._isolate(module)

    def _protect_attributes(self, module: nn.Module) -> None:
        """Hooks and submodules are among them, so this also undoes `convert`."""
        parameters = _torch.parameters_of(module)
        is_sharded = _torch.is_managed_by_fsdp(module)  # which swaps and frees the parameters, and keeps books of it
        for name, tensor in (*parameters.items(), *_torch.buffers_of(module).items()):
            if tensor is not None and nn.parameter.is_lazy(tensor):
                raise ValueError(f"model has the uninitialised tensor {name}: run one forward pass first")
        if is_sharded:
            self.callback(_restore, vars(module), dict(vars(module)), unless=lambda value: isinstance(value, Tensor))
        else:
            self.callback(_restore, vars(module), dict(vars(module)))
        for value in vars(module).values():
            if type(value) in _CONTAINERS and not (is_sharded and value is parameters):
                self.callback(_restore, value, value.copy())
            elif isinstance(value, torch.Generator):
                self.callback(value.set_state, value.get_state())
        if not is_sharded:
            attributes = [value for value in vars(module).values() if value is not _torch.buffers_of(module)]
            members = [each for value in attributes if type(value) in _CONTAINERS for each in _members(value)]
            for each in (*(param for _, param in parameters.items()), *attributes, *members):
                if isinstance(each, Tensor) and storage_of(each) is not None and id(each) not in self._protected:
                    self._protect_tensor(each)

    def _protect_tensor(self, tensor: Tensor) -> None:
        self._protected.add(id(tensor))
        self.backups.watch(tensor)
        if tensor.is_inference():
            return
        self.enter_context(_torch.keeping_version(tensor))  # its values come back too
        if tensor.is_leaf:
            self.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
            if _could_be_assigned(tensor.grad, tensor):
                self.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None  # out of the reach of a `zero_grad` in forward
        self.callback(setattr, tensor, "data", tensor.data)

    def _stand_in(self, tensors: dict[str, Any], make: Callable[[Tensor], Tensor]) -> None:
        for name, original in list(tensors.items()):
            if original is not None:
                if id(original) not in self._stand_ins:
                    self._stand_ins[id(original)] = make(original), original
                self.callback(operator.setitem, tensors, name, original)
                tensors[name] = self._stand_ins[id(original)][0]

    def _isolate(self, wrapper: Any) -> None:
        """DDP then makes no collective, and its reducer, which hooks into each parameter, counts no backward."""

        def alias(param: Tensor) -> Tensor:
            if type(param) is not nn.Parameter:
                return param
            stand_in = nn.Parameter(param.data, param.requires_grad)
            vars(stand_in).update(vars(param))
            self.originals[id(stand_in)] = param
            return stand_in

        wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
        wrapper.static_graph = wrapper.find_unused_parameters = False
        for module in wrapper.modules():
            self._stand_in(_torch.parameters_of(module), alias)


def _could_be_assigned(grad: Tensor | None, tensor: Tensor) -> bool:
    """One from before a swap of `.data` may no longer fit, and torch would not take it back."""
    return grad is None or (grad.shape, grad.dtype, grad.device) == (tensor.shape, tensor.dtype, tensor.device)


def _members(container: Any) -> Iterable[object]:
    return (*container, *container.values()) if isinstance(container, dict) else container


def _restore(container: Any, before: Any, unless: Callable[[object], bool] | None = None) -> None:
    if unless is not None:
        before = {name: value for name, value in before.items() if not unless(value)}
        before |= {name: value for name, value in container.items() if unless(value)}
    if len(container) != len(before) or not all(map(operator.is_, _members(container), _members(before))):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(before)
