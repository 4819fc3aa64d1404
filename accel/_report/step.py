"""One forward and backward of a workload, which changes nothing."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from .._convert import defaults, options, scope
from .._convert.history import History
from .._convert.replace import set_replace_torch
from .._core.ledger import Ledger
from .._models import convert, revert
from . import inputs, objective
from .blocks import checkpoint_each
from .rollback import Rollback
from .workload import OWN_BUDGET, RunConfig, Workload


class BackwardError(RuntimeError):
    """Its cause was raised in backward, and its message names it."""


class IsolatedStep:
    """Call `forward` and then `backward`. Each gradient goes to `on_gradient`, and none to a `.grad`."""

    def __init__(self, workload: Workload, config: RunConfig, rollback: Rollback) -> None:
        self.workload, self.config, self.rollback = workload, config, rollback
        self.on_gradient: Callable[[str, Tensor], None] = lambda name, grad: None
        self.on_results: Callable[[list[Tensor]], None] = lambda results: None
        self.on_close: Callable[[Ledger], None] = lambda ledger: None
        self.is_in_loss = self.retains_graph = False
        self.scalar: Tensor | None = None  # None if nothing needs a gradient
        self.output_bytes = 0  # it is let go before backward
        self._graph: list[object] = []
        self._intercepted: dict[int, object] = {}  # by the id of a leaf, its node
        self._first_node = _torch.newest_node()
        for model in workload.models:
            self.admit(model)
        checkpoint_each(config.checkpointed)
        for module in config.switched_off:
            vars(module)[defaults.SWITCH] = False
        for leaf in workload.hidden_leaves.values():
            self.intercept(leaf)
        rollback.protect_argument((workload.args, workload.kwargs))
        self._input_numbers = itertools.count()
        self._args, self._kwargs = inputs.copied((workload.args, workload.kwargs), self._stand_in)

    def admit(self, model: nn.Module) -> None:
        """Sets up a model for this config. The rollback undoes it."""
        self.rollback.protect(model)
        for param in nn.Module.parameters(model):
            if param.requires_grad and param.is_leaf:
                self.intercept(param)
        if self.config.is_plain:
            revert(model)
        elif self.config.arguments is not None:
            if model is self.workload.root:
                convert(model, **self.config.arguments)
        elif self.workload.is_explored and not self.workload.is_converted and model is self.workload.root:
            convert(model)

    def history_of(self, model: object) -> History:
        if not isinstance(model, nn.Module):  # a converted function
            self.workload.is_converted |= not self.is_in_loss
            self.rollback.callback(options.store, model, options.of(model) or {})
        if id(model) not in self.config.histories:
            if self.config.budget is not OWN_BUDGET:
                options.store(
                    model, options.checked(budget=self.config.budget, defer_logits=options.defers_logits(model))
                )
            history = self.config.histories[id(model)] = History(model, self.config.marking)
            history.is_silent = True
        return self.config.histories[id(model)]

    def before_close(self, ledger: Ledger) -> None:
        self.on_close(ledger)

    def intercept(self, leaf: Tensor, name: str | None = None, *, lasting: bool = False) -> None:
        """A node that is handed None accumulates nothing. The hooks after it, which may step an optimizer, are muted.

        A `lasting` leaf is intercepted in later steps too.
        """

        def take(name: str, grads: tuple[Tensor | None]) -> tuple[None]:
            if grads[0] is not None:
                self.on_gradient(name, grads[0])
            return (None,)

        if id(leaf) not in self._intercepted:
            if lasting:
                self.workload.hidden_leaves[id(leaf)] = leaf
            with _torch.outside_torch_function():
                node = self._intercepted[id(leaf)] = get_gradient_edge(leaf).node
                self.rollback.enter_context(node.register_prehook(functools.partial(take, name or self._name(leaf))))
                for hooks in _torch.hooks_after_accumulation(leaf, node):
                    self.rollback.callback(hooks.update, dict(hooks))
                    hooks.clear()

    def _name(self, leaf: Tensor) -> str:
        key = id(self.rollback.originals.get(id(leaf), leaf))
        if key not in self.workload.names:
            key = next((sharded for sharded, each in _torch.gathered_by_fsdp2().items() if each is leaf), key)
        return self.workload.names.get(key) or f"tensors of shape {list(leaf.shape)}"

    def _stand_in(self, input: Tensor) -> Tensor:
        """It has no history, so that backward ends at it."""
        leaf = input.detach()
        if input.requires_grad:
            self.intercept(leaf.requires_grad_(), f"input {next(self._input_numbers)}")
        return leaf.clone()

    def forward(self) -> None:
        # Until it is known whether a function calls converted modules, this saves memory and leaves them their options.
        is_exploring = not (self.workload.is_explored or self.config.is_plain)
        # On a GPU's own thread, the nodes of a gradient penalty would be numbered apart, and taken for older ones.
        with torch.autograd.set_multithreading_enabled(False):
            with set_replace_torch() if is_exploring else contextlib.nullcontext():
                output = self.workload.root(*self._args, **self._kwargs)
            self.is_in_loss = True
            results = objective.results_of(output, self.workload.loss)
        self.on_results(results)
        self.output_bytes = objective.bytes_of(output)
        self.scalar = objective.scalar_of(results) if results else None
        self._graph = [tensor.grad_fn for tensor in objective.tensors_of(output)]  # but not the output itself

    def backward(self) -> None:
        self._graph.clear()
        torch.clear_autocast_cache()  # as the end of an autocast block does
        if self.scalar is None:
            return
        # An earlier graph, as behind a hidden state, is the user's to free.
        self.retains_graph = self._intercept_leaves(get_gradient_edge(self.scalar).node)
        try:
            with _torch.outside_autocast():
                self.scalar.backward(retain_graph=self.retains_graph)
        except Exception as error:
            raise BackwardError(f"{type(error).__name__}: {error}") from error
        finally:
            self.scalar = self.scalar.detach()

    def _intercept_leaves(self, root: Any) -> bool:
        """Returns whether the graph has nodes from before this step."""
        seen, waiting, has_older = {root}, [root], False
        while waiting:
            node = waiting.pop()
            if isinstance(node, _torch.AccumulateGrad):
                self.intercept(node.variable)
            else:
                has_older |= not self._first_node <= _torch.number_of(node) < _torch.newest_node()
            new = [each for each, _ in node.next_functions if each is not None and each not in seen]
            seen.update(new)
            waiting += new
        return has_older


@contextlib.contextmanager
def isolated_step(workload: Workload, config: RunConfig) -> Iterator[IsolatedStep]:
    own = scope.current.scope
    with torch.inference_mode(False), torch.enable_grad(), Rollback(workload.backups) as rollback:
        rollback.callback(own.update)
        rollback.callback(setattr, own.thread, "disabled", own.thread.disabled)
        rollback.callback(setattr, own, "observer", own.observer)
        rollback.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()  # or this step would not pay for the casts that an earlier one has made
        step = IsolatedStep(workload, config, rollback)
        rollback.callback(vars(step).clear)  # its observers refer back to it, which would keep its tensors alive
        own.thread.disabled, own.observer = config.is_plain, step
        own.update()
        yield step


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Dynamo would trace the hooks and modes that watch."""
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
        yield
