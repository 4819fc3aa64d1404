"""`step_in_backward`: the block's backward runs as the closure of one `step()`, which schedulers and hooks see.

The block takes over the call of `backward`, and first reads the graph (`_graph`). A parameter waits for its gradient,
and for every node that

- has saved a tensor in the parameter's memory, such as `weight.detach()`;
- will have a tensor rebuilt from it;
- runs code that can reach it, as a checkpoint or a module's backward hook does (`_reachable`).

`_early` then steps it, and `_locks` guards against any other way to the weight. Deferred logits that are still alive
get a copy of the head's weight just before that is stepped.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from .. import _torch
from .._convert.logits import product
from .._host import interrupts, storages
from . import _interception
from ._clipping import Sums
from ._early import EarlySteps
from ._graph import Uses, members, uses_of
from ._locks import Locks, is_from_a_lock
from ._pre_hooks import GradientsOnDemand
from ._replicas import wrapper_of
from ._scalers import is_scaled
from ._shards import sharding_of

_SECOND_BACKWARD = (
    "step_in_backward() has already stepped, so this block can have no further backward through those parameters. "
    "To accumulate gradients, wrap only the last backward."
)
_LATE_GRADIENT = (
    "a parameter of shape {} got a gradient after step_in_backward() had stepped it, so it missed that part. Something "
    "that accel cannot see uses it in backward: call backward() and step() as usual."
)
_STEPPED_WEIGHT = (
    "code inside step_in_backward(), such as a hook, used a weight that the block had already stepped, where ordinary "
    "training would still have the old one. Give that code a copy from before the block, or move it out of the block. "
    "To accumulate gradients, wrap only the last backward."
)
_CLIPPING = (
    "step_in_backward() frees each gradient once it is applied, so torch's functions cannot clip them all inside the "
    "block. Give the optimizer a max_grad_norm, or clip each parameter in a hook of its own."
)
_SCALED_LOSS = (
    "step_in_backward() cannot take a loss that a GradScaler has scaled, since an overflow is known only when all "
    "gradients are. Use bfloat16 with no scaler, or call backward() and the scaler's step() as usual."
)
_WIDE_CHECKPOINTS = (
    "the checkpointed functions can each reach nearly the whole model, so its gradients wait for them all. Pass "
    "checkpoint() the layer itself"
)
_WORTH_A_WARNING = 16 * 2**20  # bytes of gradients


class _Optimizer(Protocol):
    """What a block uses of `FusedOptimizer`."""

    param_groups: list[dict[str, Any]]
    max_grad_norm: Any
    _early_sums: Sums | None

    def step(self, closure: Callable[[], Any] | None = None) -> Any: ...
    def zero_grad(self) -> None: ...
    def _clips(self) -> bool: ...
    def _warn_once(self, message: str) -> None: ...
    def _check_group(self, index: int, params: list[Tensor]) -> None: ...
    def _step_parameters(self, by_group: Iterable[tuple[int, list[Tensor]]], is_early: bool) -> None: ...


def stepping_in_backward(optimizer: _Optimizer, own_step: Callable[..., Any]) -> AbstractContextManager[None]:
    """`own_step` is the `step` method that is known to treat each parameter by itself."""
    context = _SteppingContext(optimizer, own_step)
    return interrupts.Block(context.begin, context.undo, context.end)


class _SteppingContext:
    def __init__(self, optimizer: _Optimizer, own_step: Callable[..., Any]) -> None:
        self.optimizer, self.own_step = optimizer, own_step
        self.thread = threading.get_ident()
        self.is_in_backward = self.has_stepped = False
        self.reason_to_wait: str | None = None
        self.params: list[Tensor] = []
        self.groups: list[int] = []  # of each parameter
        self.stepped: dict[int, Tensor] = {}  # by id
        self.locks = Locks([])

    def begin(self) -> None:
        self.thread = threading.get_ident()
        _interception.start(self)

    def undo(self) -> None:
        self.optimizer._early_sums = None
        self.locks.unlock()
        _interception.stop(self)

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self._explain(error)
            return
        if self.has_stepped:
            _check_no_gradients(self.params)
        else:
            if self.reason_to_wait:
                self.warn(f"it steps at the end of the block, since {self.reason_to_wait}")
            self.optimizer.step()
        self.optimizer.zero_grad()

    def before_clipping(self, params: Sequence[Tensor]) -> None:
        """A hook may clip the gradients that are still there."""
        own = (param for group in self.optimizer.param_groups for param in group["params"])
        refused = self.stepped.keys() if _torch.current_backward() >= 0 else set(map(id, own))
        is_filtered = self.stepped and not params and threading.get_ident() == self.thread  # by `grad is not None`
        if is_filtered or not refused.isdisjoint(map(id, params)):
            raise RuntimeError(_CLIPPING)

    @_torch.outside_compiler
    def around_backward(
        self, roots: Sequence[Any], grads: Sequence[Tensor | None], retains_graph: bool, backward: Callable[[], object]
    ) -> None:
        if is_scaled(roots, grads):
            raise RuntimeError(_SCALED_LOSS)
        try:
            self.is_in_backward = True
            self._step_in(roots, retains_graph, backward)
        except RuntimeError as error:
            self._explain(error)
            raise
        finally:
            self.is_in_backward = False

    def _step_in(self, roots: Sequence[Any], retains_graph: bool, backward: Callable[[], object]) -> None:
        groups = self.optimizer.param_groups
        self.params = [param for group in groups for param in group["params"]]
        self.groups = [index for index, group in enumerate(groups) for _ in group["params"]]
        self.reason_to_wait = None if self.has_stepped else self._find_reason_to_wait(retains_graph)
        uses = Uses([]) if self.reason_to_wait else uses_of(self.params, roots)
        if self.has_stepped and (uses.leaves or uses.reading_nodes):
            raise RuntimeError(_SECOND_BACKWARD)
        if self.has_stepped or not uses.may_get_gradients:
            backward()
            return
        self.locks = Locks(self.params)
        on_demand = GradientsOnDemand(self.params, backward)
        interrupts.call_then(on_demand.stop, self._call_step, on_demand, uses, backward)
        self.has_stepped, self.optimizer._early_sums = True, None
        for param in self.params:
            param.grad = None
        self.locks.lock(self.stepped.values())

    def _call_step(self, on_demand: GradientsOnDemand, uses: Uses, backward: Callable[[], object]) -> None:
        """After its closure, `step` takes the gradients that are left."""
        if _torch.has_step_pre_hooks(self.optimizer):
            on_demand.start()
        self.optimizer.step(product.UnsharingClosure(self._run_backward, on_demand, uses, backward))

    @_torch.outside_compiler
    def _run_backward(self, on_demand: GradientsOnDemand, uses: Uses, backward: Callable[[], object]) -> None:
        on_demand.stop()
        if on_demand.has_run:
            self.warn("a step pre-hook uses the gradients")
        else:
            early = EarlySteps(self.params, uses, self._step_and_free)
            self._check_before(early)
            if self.optimizer.max_grad_norm is not None:  # the ranks may step in different orders, but must sum in one
                self.optimizer._early_sums = {sharding_of(param): [] for param in self.params}
            interrupts.call_then(self.locks.unlock, early.run, backward)  # step hooks see the weights, as usual
            _check_no_gradients([self.params[position] for position in early.stepped])
        self.stepped |= {id(param): param for param in self.params if param.grad is not None}

    def _explain(self, error: BaseException) -> None:
        if self.stepped and is_from_a_lock(error):
            raise RuntimeError(_STEPPED_WEIGHT) from error

    def _find_reason_to_wait(self, retains_graph: bool) -> str | None:
        if self.optimizer._clips():
            return "max_grad_norm needs all the gradients"
        if wrapper := wrapper_of(self.params):
            return f"{wrapper} averages the gradients only as backward ends"
        if _torch.without_torchs_wrappers(self.optimizer.step) is not self.own_step:
            return "step() is overridden, and may need all the gradients"
        if len(set(map(id, self.params))) < len(self.params):
            return "the optimizer has a parameter twice"
        if not storages.CAN_LOCK:
            return "with this torch, accel could not tell if a hook reads a weight that is already stepped"
        return "a retained graph still needs the weights" if retains_graph else None

    def _check_before(self, early: EarlySteps) -> None:
        """Nothing has been written yet."""
        with_gradients = (position for position, param in enumerate(self.params) if param.grad is not None)
        positions = sorted({*members(early.uses.may_get_gradients), *with_gradients})
        for index, some in itertools.groupby(positions, key=self.groups.__getitem__):
            self.optimizer._check_group(index, [self.params[each] for each in some])
        total, regions = sum(early.sizes), early.uses.regions
        wide = [each for each in set(regions) if sum(early.sizes[member] for member in members(each)) > 0.75 * total]
        if total >= _WORTH_A_WARNING and any(regions.count(each) > 1 for each in wide):
            self.warn(_WIDE_CHECKPOINTS)

    def _step_and_free(self, positions: list[int]) -> list[int]:
        """Returns those that it has stepped. The others wait for the end."""
        if self.optimizer._clips():  # a step pre-hook has set a limit
            return []
        positions = [position for position in positions if self.locks.can_cover(self.params[position])]
        params = [self.params[position] for position in positions]
        product.unshare_weights(params)
        runs = itertools.groupby(positions, key=self.groups.__getitem__)
        by_group = ((index, [self.params[each] for each in some]) for index, some in runs)
        self.optimizer._step_parameters(by_group, is_early=True)
        for param in params:
            param.grad, self.stepped[id(param)] = None, param
        self.locks.lock(params)
        return positions

    def warn(self, cause: str) -> None:
        self.optimizer._warn_once(f"step_in_backward() saves no memory here: {cause}.")


def _check_no_gradients(stepped: Sequence[Tensor]) -> None:
    for param in stepped:
        if param.grad is not None:
            raise RuntimeError(_LATE_GRADIENT.format(tuple(param.shape)))
