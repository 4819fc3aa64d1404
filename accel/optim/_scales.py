"""The shape of a parameter's scales, and which of them each rank has.

A block never spans two ranks. If every shard is whole blocks, the scales are sharded as the parameter is, and a
checkpoint loads on any other ranks for which that holds too. Otherwise they have a row for each rank, and the shape
shows how the parameter was cut, so that no checkpoint gives a block another's scale.
"""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from .._lanes.kernel import PER_SCALE
from .._runtime.layout import Dims
from ._shards import Sharding, sharding_of

Cut = tuple[int, int] | None  # what a dim of the mesh does to a tensor: the dim that it cuts, and into how many


class ScaleLayout(NamedTuple):
    shape: Dims
    cut_dims: tuple[int | None, ...] | None  # for each dim of the mesh; None if those are the parameter's

    def sharding(self, of_param: Sharding | None) -> Sharding | None:
        if of_param is None or self.cut_dims is None:
            return of_param
        from torch.distributed.tensor import Replicate, Shard

        return Sharding(of_param.mesh, tuple(Replicate() if dim is None else Shard(dim) for dim in self.cut_dims))

    def own_shape(self, own_part_of_param: Tensor) -> Dims:
        if self.cut_dims is not None:
            return *[1] * (len(self.shape) - 1), self.shape[-1]
        if len(self.shape) == 1:
            return (blocks_in(own_part_of_param.numel()),)
        return len(own_part_of_param), math.prod(own_part_of_param.shape[1:]) // PER_SCALE


def blocks_in(elements: int) -> int:
    return -(-elements // PER_SCALE)


def scale_layout(param: Tensor) -> ScaleLayout:
    if (sharding := sharding_of(param)) is None:
        return _layout(param.shape, ())
    pairs = zip(sharding.placements, sharding.mesh.shape, strict=True)
    return _layout(param.shape, tuple((each.dim, ranks) if hasattr(each, "dim") else None for each, ranks in pairs))


@functools.lru_cache(maxsize=1024)
def _layout(shape: Dims, cuts: tuple[Cut, ...]) -> ScaleLayout:
    pieces = [math.prod(cut[1] for cut in cuts if cut and cut[0] == dim) for dim in range(len(shape))]
    flattened = 0 if math.prod(shape[1:]) % PER_SCALE else 1  # the dims from this one on make one dim of the scales
    elements, count = math.prod(shape[flattened:]), pieces[flattened]
    is_whole_blocks = count == 1 or (shape[flattened] % count == 0 and elements // count % PER_SCALE == 0)
    if is_whole_blocks and all(cut is None or cut[0] <= flattened for cut in cuts):
        return ScaleLayout((*shape[:flattened], blocks_in(elements)), None)

    sizes: list[int] = []
    cut_dims: list[int | None] = [None] * len(cuts)
    for dim in range(len(shape)):
        own = [(index, cut[1]) for index, cut in enumerate(cuts) if cut and cut[0] == dim and cut[1] > 1]
        for index, ranks in own:
            cut_dims[index] = len(sizes)
            sizes.append(ranks)
        if not own:
            sizes.append(1)
    largest_part = math.prod(-(-size // count) for size, count in zip(shape, pieces, strict=True))
    return ScaleLayout((*sizes, blocks_in(largest_part)), tuple(cut_dims))
