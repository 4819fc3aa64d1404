"""How every optimizer steps its buckets.

Kernels serve the chunk tables. Any other parameter goes through dense copies if it can, and else through torch's ops.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _torch
from .._host import views
from .._kernels import optimizers as kernels
from .._rules.optimizers import COUNTER, GRAD, MASTER, PARAM, StepRule, precise
from .._runtime import gate
from .._runtime.layout import Layout
from ._buckets import Bucket, DeviceTable
from ._numbers import Number, beside, optional_number
from ._shards import ParamTensors


class StepConfig(NamedTuple):
    """How one group of parameters is stepped."""

    rule: StepRule
    options: tuple[object, ...]
    settings: Any  # the rule's named tuple of Numbers
    state: tuple[str, ...]  # the names of the tensors that the rule keeps for each parameter
    maximize: bool
    refusal_of_sparse: str  # the error for a sparse gradient; empty if the rule takes one


class Scaling(NamedTuple):
    """What happens to all gradients before the rule sees them."""

    grad_scale: Number | None = None  # they are divided by it, in place
    found_inf: Number | None = None  # nothing changes unless it is zero
    clip: Number = 1.0  # they are multiplied by it

    @classmethod
    def of(cls, grad_scale: object, found_inf: object) -> "Scaling":
        flag = optional_number("found_inf", found_inf)
        return cls(optional_number("grad_scale", grad_scale), flag if isinstance(flag, Tensor) or flag else None)

    def skips(self) -> bool:
        """Whether the host knows that it does."""
        return isinstance(self.found_inf, float)


class Stepper:
    """The caller has turned gradients off, and has left out a step that `scaling.skips()`."""

    def __init__(self, config: StepConfig, scaling: Scaling, is_first: bool) -> None:
        """`is_first` stands in for a count, where parameters have no counter."""
        self.config, self.scaling, self.number = config, scaling, 1.0 if is_first else 2.0
        factor = -scaling.clip if config.maximize else scaling.clip
        self.given = factor, scaling.grad_scale, scaling.found_inf, *config.settings

    def run(self, bucket: Bucket) -> None:
        if not is_compiling():  # first, while the tensors' records are in the cache
            written = (each for name, each in bucket.lists.items() if self._writes(name))
            for each in (bucket.wrappers, *written):
                _torch.bump_versions(each)
        for table in bucket.chunk_tables:
            self._launch(table)
        for tensors in bucket.rest:
            if not self._launch_on_copies(tensors):
                self._with_torch(tensors)

    def _writes(self, name: str) -> bool:
        """Of the tensors that a graph may have saved."""
        return name != COUNTER and (name != GRAD or self.scaling.grad_scale is not None)

    def _launch(self, table: DeviceTable) -> None:
        config, param = self.config, table.sample[PARAM]
        factor, grad_scale, found_inf, *numbers = (for_kernel(table, param, value) for value in self.given)
        if isinstance(found_inf, float):  # it came from a GPU, and this table is on the CPU
            if found_inf:
                return
            found_inf = None
        update = kernels.update(config.rule, config.options, type(config.settings), table.dtypes, dtype=param.dtype)
        count, width = table.rows.shape
        update(table.chunks, table.mean_chunk, table.rows, count, self.number, factor, grad_scale, found_inf, *numbers)
        if COUNTER in table.sample:
            kernels.count()(count, width, table.rows, found_inf)

    def _launch_on_copies(self, tensors: ParamTensors) -> bool:
        """For a strided parameter, or a gradient in another layout."""
        if not gate.serves_all(*tensors.values()):
            return False
        like = tensors[PARAM] if views.dense(tensors[PARAM]) else tensors[PARAM].contiguous()
        copies = {
            name: each if name == COUNTER or views.alike(like, each) else Layout.of(like).empty(each.dtype).copy_(each)
            for name, each in tensors.items()
        }
        bucket = Bucket({name: [copy] for name, copy in copies.items()})
        if bucket.rest:
            return False
        self._launch(*bucket.chunk_tables)
        for name, copy in copies.items():
            if copy is not tensors[name] and self._writes(name):
                tensors[name].copy_(copy)
        return True

    def _with_torch(self, tensors: ParamTensors) -> None:
        config, param, is_sparse = self.config, tensors[PARAM], tensors[GRAD].layout != torch.strided
        factor, grad_scale, found_inf, *numbers = (beside(param, value) for value in self.given)
        step = beside(param, tensors[COUNTER]) + 1 if COUNTER in tensors else self.number
        if is_sparse:  # `where` takes no sparse tensors, and their ops wait for the device anyway
            if found_inf is not None and found_inf:
                return
            found_inf, step = None, float(step)
        in_pairs = param.is_complex() and not is_sparse  # as torch does: real and imaginary parts, each by itself

        def read(name: str) -> Tensor:
            wide = tensors[name].to(torch.promote_types(param.dtype, torch.float32))
            return torch.view_as_real(wide.resolve_conj()) if in_pairs else wide

        def write(name: str, value: Tensor) -> None:
            value = value.coalesce() if value.is_sparse else value
            value = torch.view_as_complex(value.contiguous()) if in_pairs and name != COUNTER else value
            tensors[name].copy_(value if found_inf is None else torch.where(found_inf != 0, tensors[name], value))

        grad = read(GRAD)
        if grad_scale is not None:
            write(GRAD, grad := grad / grad_scale)
        start = precise(read(PARAM), tensors[MASTER], param.dtype) if MASTER in tensors else read(PARAM)
        state = {name: read(name) for name in config.state}
        result = config.rule(config.options, type(config.settings)(*numbers), step, start, grad * factor, **state)
        for name, value in result.state.items():
            write(name, value)
        if is_sparse and MASTER not in tensors:
            param.sub_(result.direction * result.rate)
        else:
            write(PARAM, stepped := result.start - result.direction * result.rate)
            if MASTER in tensors:
                write(MASTER, stepped)
        if COUNTER in tensors:
            write(COUNTER, tensors[COUNTER] + 1)


def for_kernel(table: DeviceTable, like: Tensor, value: Number | None) -> Number | None:
    if not isinstance(value, Tensor):
        return value
    return float(value) if table.on_host or (value.is_cpu and not like.is_cpu) else beside(like, value)
