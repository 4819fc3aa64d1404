"""What accel's optimizers share: clipping, loss scaling, and a step that checks everything before it writes.

A new optimizer takes one rule and one class. It then runs on both devices and in all dtypes, with master weights,
`state_bits`, clipping, loss scaling, FSDP2 and `step_in_backward`. `_engine` steps them all, and `_clipping` takes the
norm.

```python
from typing import NamedTuple

import torch

from accel._lanes.values import fma, sqrt
from accel._rules.optimizers import Update
from accel.optim._base import FusedOptimizer
from accel.optim._engine import StepConfig
from accel.optim._numbers import number


# 1. In accel/_rules: the step of one element. Its last arguments are its state.
class AdagradSettings(NamedTuple):
    lr: float
    eps: float


def adagrad(options, settings, step, param, grad, sum):
    total = fma(grad, grad, sum)
    return Update(param, settings.lr, grad / (sqrt(total) + settings.eps), {"sum": total})


# 2. In accel/optim: the constructor, and how a group's settings are read.
class FusedAdagrad(FusedOptimizer):
    def __init__(self, params, lr=1e-2, eps=1e-10, *, state_bits=None, max_grad_norm=None, unscale_in_step=None):
        super().__init__(params, {"lr": lr, "eps": eps, "state_bits": state_bits}, max_grad_norm, unscale_in_step)

    def _step_config(self, group):
        settings = AdagradSettings(number("lr", group["lr"]), number("eps", group["eps"]))
        state = squares = ("sum",)  # `state_bits` has a code of its own for sums of squares
        return StepConfig(
            adagrad, (), settings, state, squares, maximize=False, refusal_of_sparse="no sparse gradients"
        )


ours, packed, theirs = (torch.zeros(5000) for _ in range(3))
optimizers = FusedAdagrad([ours]), FusedAdagrad([packed], state_bits=8), torch.optim.Adagrad([theirs])
for _ in range(3):
    ours.grad = packed.grad = theirs.grad = torch.randn(5000)
    [optimizer.step() for optimizer in optimizers]
torch.testing.assert_close(ours, theirs)
assert 0 < (packed - theirs).norm() < 0.02 * theirs.norm()
```
"""

import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _torch
from .._host import tables
from .._rules.optimizers import CORRECTION, GRAD, MASTER, PARAM
from . import _callers, _packing
from ._backward import stepping_in_backward
from ._buckets import Bucket, buckets_of, check
from ._clipping import Sums, add_squares, clipped, clips
from ._engine import Scaling, StepConfig, Stepper
from ._grad_mode import with_gradients
from ._loading import LoadableOptimizer
from ._numbers import Number, is_remote, optional_number
from ._shards import ParamTensors
from ._state import HALF_TYPES, Group, State


class _Work(NamedTuple):
    config: StepConfig
    buckets: list[Bucket]
    is_first: bool
    to_store: list[tuple[ParamTensors, State]]  # those that may have new state, with what they had


class FusedOptimizer(LoadableOptimizer):
    """A subclass has a constructor, and `_step_config`, which names its rule and reads a group's settings."""

    # These also serve the pickles that lack them.
    max_grad_norm: Number | None = None
    grad_norm: Tensor | None = None
    unscale_in_step: bool | None = None
    _early_sums: Sums | None = None  # while `step_in_backward` runs: of the gradients that it has freed

    def __init__(
        self, params: ParamsT, defaults: Group, max_grad_norm: Number | None, unscale_in_step: bool | None
    ) -> None:
        _checked_limit(max_grad_norm)
        if unscale_in_step not in (None, False, True):
            raise TypeError(f"unscale_in_step must be True, False or None, not {unscale_in_step!r}")
        self.max_grad_norm, self.unscale_in_step = max_grad_norm, unscale_in_step
        self._addresses: dict[object, bytearray] = {}  # by group and sizes; see `tables.partition`
        self._warnings_given: set[str] = set()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """As torch's."""
        if isinstance(param_group, dict):
            _check_has_no_limit(param_group)
        super().add_param_group(param_group)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler sets `grad_scale` and `found_inf`. Otherwise it unscales, which it refuses for float16."""
        if _callers.is_sharded_scaler(sys._getframe(1)):  # only where it unscales do its ranks agree on overflows
            return False
        if self.unscale_in_step is not None:
            return self.unscale_in_step
        params = (param for group in self.param_groups for param in group["params"])
        return any(torch.float16 in (param.dtype, getattr(param.grad, "dtype", None)) for param in params)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns.

        Every group is checked before anything is written. A skipped step changes nothing, even if it is the first.
        `lr`, `weight_decay` and `betas` may be tensors. On a GPU, a step with dense gradients never waits for the
        device.

        Strided parameters go through a copy. Complex parameters and CUDA graph capture use torch's ops. So do sparse
        gradients, which only SGD without weight decay takes.
        """
        if (wrapper := _callers.wrapper_with_own_limit(self.max_grad_norm)) is not None:
            raise RuntimeError(
                f"max_grad_norm was set on the {wrapper}, which does not pass it on: set it on the optimizer inside, "
                "or call clip_grad_norm_"
            )
        loss = None if closure is None else with_gradients(True, closure)
        self._step_parameters(enumerate(group["params"] for group in self.param_groups))
        return loss

    def step_in_backward(self) -> AbstractContextManager[None]:
        """A block that is `backward(); step(); zero_grad()`, without all the gradients existing at once.

        Each parameter is stepped, and its gradient freed, soon after backward is done with it. To accumulate, wrap only
        the last backward. A loss that a `GradScaler` has scaled raises.

        - Schedulers and step hooks see one step, with the backward inside it, as with a closure. So neither post-hooks
          nor the rest of the block see the gradients, and torch's clipping raises there.
        - Some steps need all the gradients, or all the weights. They are taken at the end of the block, save nothing,
          and warn once: with a finite `max_grad_norm`, under DDP or FSDP1, with `retain_graph=True`, where `step` is
          overridden or wrapped, and where a step pre-hook uses the gradients.
        - With no warning, gradients also wait under FSDP2 with reentrant checkpoints or CPU offloading, where all
          weights lie in one storage, and once backward has used a second CUDA stream.
        - Both kinds of checkpointing work, but a checkpoint holds back every weight that its function can reach. Pass
          it the layer, rather than a lambda or a method that leads to the whole model.
        - Using a stepped weight raises, until the block ends. If your hook needs a weight, give it a copy, or use
          `register_full_backward_hook`, which accel waits for. Step hooks see the stepped weights, as usual.
        - If backward raises or is interrupted, some parameters have been stepped and the others keep their gradients.
          The next step works.

        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = accel.optim.FusedAdamW(model.parameters())
        >>> loss = model(torch.ones(4)).sum()
        >>> with optimizer.step_in_backward():
        ...     loss.backward()
        >>> model.weight.grad is None
        True
        """
        return stepping_in_backward(self, FusedOptimizer.step)

    @_torch.outside_compiler
    def _step_parameters(self, by_group: Iterable[tuple[int, list[Tensor]]], is_early: bool = False) -> None:
        """If it `is_early`, the step of the other parameters is still to come."""
        with_gradients(False, self._prepare_and_step, by_group, is_early)

    def _clips(self) -> bool:
        return clips(_checked_limit(self.max_grad_norm))

    def _prepare_and_step(self, by_group: Iterable[tuple[int, list[Tensor]]], is_early: bool) -> None:
        scaling = Scaling.of(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        if (limit := _checked_limit(self.max_grad_norm)) is not None and not is_early:
            self._check_has_all_gradients()
        may_skip = scaling.found_inf is not None or (clips(limit) and self._runs_ahead())
        all_work = [work for index, params in by_group for work in self._prepare(index, params, may_skip)]
        if limit is not None:
            sums = {} if self._early_sums is None else self._early_sums
            add_squares(sums, [bucket for work in all_work for bucket in work.buckets], scaling.grad_scale)
            if not is_early:
                self.grad_norm, scaling = clipped(sums, scaling, limit, may_skip)
        if scaling.skips():
            return
        for work in all_work:  # the first write
            for tensors, state in work.to_store:
                self._store(tensors, state, work.config.state, may_be_skipped=may_skip and work.is_first)
            for bucket in work.buckets:
                Stepper(work.config, scaling, work.is_first).run(bucket)

    def _check_has_all_gradients(self) -> None:
        """It raises on every rank, whether or not its part has a gradient."""
        if any(any(map(_torch.is_sharded_by_fsdp1, group["params"])) for group in self.param_groups):
            raise RuntimeError(
                "max_grad_norm would see only this rank's part of FSDP1's gradients: use fully_shard, or call the "
                "wrapped model's clip_grad_norm_ instead"
            )
        if wrapper := _callers.partitioner():
            raise RuntimeError(
                f"max_grad_norm would see only this rank's part of the gradients under {wrapper}: clip before the "
                "step instead, with clip_grad_norm_ or that wrapper's own option"
            )

    def _runs_ahead(self) -> bool:
        """Whether the host should not wait to know if a step is skipped."""
        return any(is_remote(param) for group in self.param_groups for param in group["params"][:1])

    def _check_group(self, index: int, params: list[Tensor]) -> None:
        """What a step checks of its settings, and of these parameters' state."""
        group = self.param_groups[index]
        _check_has_no_limit(group)
        _packing.wants_packing(group)
        config = self._step_config(group)
        for param in params:
            self._starts_afresh(param, config)

    def _prepare(self, index: int, params: list[Tensor], may_skip: bool) -> list[_Work]:
        """Checks and sorts these parameters of one group."""
        if all(param.grad is None for param in params):
            return []
        group = self.param_groups[index]
        config = self._step_config(group)
        _check_has_no_limit(group)
        if (buckets := self._usual_buckets(index, params, config)) is not None:
            return [_Work(config, buckets, is_first=False, to_store=[])]

        if group.get("state_bits") and any(map(_torch.is_sharded_by_fsdp1, params)):
            raise RuntimeError("FSDP1 could not save state in 8 bits: use fully_shard, or leave state_bits out")
        cohorts: dict[tuple[bool, tuple[str, ...]], list[tuple[ParamTensors, State]]] = {}
        by_id: dict[int, tuple[ParamTensors, State]] = {}  # torch lets a group have a parameter twice
        for param in params:
            if (grad := param.grad) is None:
                continue
            is_first = self._starts_afresh(param, config)
            if id(param) not in by_id:
                state = self._in_own_width(group, config, param, self.state.get(param, {}))
                by_id[id(param)] = self._tensors_of(group, config, param, grad, state, is_first, may_skip), state
            tensors, _ = by_id[id(param)]
            check(tensors, config.refusal_of_sparse, f"the {{}} of a parameter in group {index}")
            cohorts.setdefault((is_first, tuple(tensors)), []).append(by_id[id(param)])
            if param.is_complex() and group.get("state_bits"):
                self._warn_once("state_bits leaves the state of complex parameters in floats.")
        return [
            _Work(config, buckets_of([tensors for tensors, _ in cohort], config.squares), is_first, cohort)
            for (is_first, _), cohort in cohorts.items()
        ]

    def _usual_buckets(self, index: int, params: list[Tensor], config: StepConfig) -> list[Bucket] | None:
        """In the usual step all state exists, and chunk tables take all parameters, which leaves nothing to check."""
        group, buckets = self.param_groups[index], []
        for sizes, keys in self._usual_keys(group, config.state).items():
            replaced = (*config.state, MASTER) if any(map(_packing.is_packed, keys)) else ()  # a user may assign them
            lists = tables.with_gradients(params, self.state, tuple(keys.values()), sizes, replaced)
            if lists is None:
                return None
            if lists[0]:
                memory = self._addresses.setdefault((index, sizes), bytearray()) if params is group["params"] else None
                buckets.append(Bucket(dict(zip((PARAM, GRAD, *keys), lists, strict=True)), config.squares, memory))
        samples = (table.sample for bucket in buckets for table in bucket.chunk_tables)
        was_widened = any(CORRECTION in sample and sample[PARAM].dtype not in HALF_TYPES for sample in samples)
        return None if was_widened or any(bucket.rest for bucket in buckets) else buckets

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, stacklevel=4)

    def __getstate__(self) -> dict[str, Any]:
        names = "max_grad_norm", "grad_norm", "unscale_in_step"
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_warnings_given", set())
        self._addresses = {}


def _check_has_no_limit(group: Group) -> None:
    if group.get("max_grad_norm") is not None:
        raise ValueError(
            "a group cannot have a max_grad_norm: give it to the optimizer, which clips all groups as one. "
            "ZeroRedundancyOptimizer puts it in the groups of each rank's part: with it, call clip_grad_norm_ instead"
        )


def _checked_limit(max_grad_norm: object) -> Number | None:
    limit = optional_number("max_grad_norm", max_grad_norm)
    if isinstance(limit, float) and not limit > 0:
        raise ValueError(f"max_grad_norm must be positive, or None for no clipping, not {max_grad_norm}")
    return limit
