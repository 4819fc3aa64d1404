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
from .._rules import columns
from .._rules.optimizers import COUNTER, GRAD, MASTER, PARAM, SCALES, StepRule, precise
from .._runtime import gate
from .._runtime.layout import Layout
from ._buckets import Bucket, DeviceTable
from ._numbers import Number, beside, optional_number
from ._packing import is_packed
from ._shards import ParamTensors
from ._slices import dim_order, slices_of


class StepConfig(NamedTuple):
    """How one group of parameters is stepped."""

    rule: StepRule
    options: tuple[object, ...]
    settings: Any  # the rule's named tuple of Numbers
    state: tuple[str, ...]  # the names of the tensors that the rule keeps for each parameter
    squares: tuple[str, ...]  # those of them that add up squared gradients, which `state_bits` packs in their own way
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
            written = (each for name, each in bucket.lists.items() if self._writes(name) and not is_packed(name))
            for each in (bucket.wrappers, *written):
                _torch.bump_versions(each)
        for table in bucket.chunk_tables:
            self._launch(table)
        for tensors in bucket.rest:
            if not self._step_copies(tensors):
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
        statics = config.rule, config.options, type(config.settings), config.squares, table.dtypes
        update = kernels.update(*statics, dtype=param.dtype, cuda_lanes=kernels.cuda_lanes(table.dtypes))
        count, width = table.rows.shape
        update(table.chunks, table.mean_chunk, table.rows, count, self.number, factor, grad_scale, found_inf, *numbers)
        if COUNTER in table.sample:
            kernels.count()(count, width, table.rows, found_inf)

    def _step_copies(self, tensors: ParamTensors) -> bool:
        """For a strided parameter, a gradient in another layout, or packed state that no kernel serves."""
        codes = next((each for name, each in tensors.items() if is_packed(name)), None)
        if codes is None and not gate.serves_all(*tensors.values()):
            return False
        copies = _laid_out_like(tensors[PARAM] if codes is None else codes, tensors)
        bucket = Bucket({name: [copy] for name, copy in copies.items()}, self.config.squares)
        if not bucket.rest:
            self._launch(*bucket.chunk_tables)
        elif codes is not None:
            self._in_slices(copies, dim_order(codes))
        else:
            return False
        for name, copy in copies.items():
            if copy is not tensors[name] and self._writes(name):
                tensors[name].copy_(copy)
        return True

    def _in_slices(self, tensors: ParamTensors, order: list[int]) -> None:
        config, param, counter = self.config, tensors[PARAM], tensors[COUNTER]
        factor, grad_scale, found_inf, *numbers = (beside(param, value) for value in self.given)
        step, settings = beside(param, counter) + 1, type(config.settings)(*numbers)
        elementwise = {name: each for name, each in tensors.items() if name != COUNTER}
        for part in slices_of(elementwise, order, param.device):
            loaded, noise = {name: part.read(name) for name in elementwise}, part.noise_at(step)
            start, state = columns.read_param(loaded, param.dtype), columns.read_state(loaded, config.squares)
            grad = loaded[GRAD]
            if grad_scale is not None:
                part.write({GRAD: (grad := grad / grad_scale)}, found_inf)
            result = config.rule(config.options, settings, step, start, grad * factor, **state)
            stored = columns.write_param(result.start - result.direction * result.rate, loaded, param.dtype, noise)
            part.write(stored | part.packed(result.state, config.squares, noise), found_inf)
        counter += 1 if found_inf is None else found_inf == 0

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


def _laid_out_like(anchor: Tensor, tensors: ParamTensors) -> ParamTensors:
    """Dense, with their dims in the anchor's order. Only those that are not so already are copied."""
    layout = Layout.like(anchor)

    def laid_out(name: str, tensor: Tensor) -> Tensor:
        if name == COUNTER or name.endswith(SCALES):
            return tensor.contiguous()
        is_alike = (views.dense(anchor) and views.alike(anchor, tensor)) or tensor.stride() == layout.strides
        return tensor.resolve_neg() if is_alike else layout.empty(tensor.dtype).copy_(tensor)

    return {name: laid_out(name, tensor) for name, tensor in tensors.items()}


def for_kernel(table: DeviceTable, like: Tensor, value: Number | None) -> Number | None:
    if not isinstance(value, Tensor):
        return value
    return float(value) if table.on_host or (value.is_cpu and not like.is_cpu) else beside(like, value)
