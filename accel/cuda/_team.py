"""CUDA's primitives: each thread has 16 bytes in flight, and a warp packs bits and sums by shuffles.

The warps of a block-wide team meet in shared memory.
"""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir

from .._lanes.kernel import PER_SCALE, WARP
from .._lanes.team import STORED_AS, BlockStages, Pointer, Team, Tile, Variable
from .._lanes.values import BOOL, F32, F64, I16, I32, I64, Lanes, Number, constant, larger, vector
from .._torch import pytree

_WIDEST = 16  # bytes in one access
_BUTTERFLY = 3  # the mode of shfl.sync that pairs lanes by xor
_SHARED = 3  # the address space of a block's own memory

Combine = Callable[[Lanes, Lanes], Lanes]


class CudaTeam(Team):
    address_space = 1  # global memory
    rounds_bfloat = False  # in one instruction, rather than six

    def member(self) -> Lanes:
        if self.spec.threads == 1:
            return self.integer(0)
        return (self.call("llvm.nvvm.read.ptx.sreg.tid.x", I32) & self.spec.threads - 1).to(I64)

    def across_members(self, value: Lanes, combine: Combine, apart: int = 1) -> Lanes:
        threads = self.spec.threads
        scalars = [value[lane] for lane in range(value.width)] if value.width else [value]
        scalars = [self._fold(scalar, combine, min(threads, WARP), apart) for scalar in scalars]
        if threads > WARP:
            scalars = self._across_warps(scalars, combine, apart)
        return vector(scalars) if value.width else scalars[0]

    def _fold(self, scalar: Lanes, combine: Combine, neighbours: int, apart: int = 1) -> Lanes:
        while (neighbours := neighbours // 2) >= apart:
            scalar = combine(scalar, self._exchange(scalar, neighbours))
        return scalar

    def _across_warps(self, scalars: list[Lanes], combine: Combine, apart: int) -> list[Lanes]:
        """Each warp leaves its results in shared memory, and each thread folds those in one order."""
        warps, member, module = self.spec.threads // WARP, self.member().to(I32), self.builder.module
        kind = ir.ArrayType(scalars[0].type, len(scalars) * warps * apart)
        shared = ir.GlobalVariable(module, kind, module.get_unique_name("of_warps"), addrspace=_SHARED)
        shared.linkage, shared.initializer, shared.align = "internal", ir.Constant(kind, ir.Undefined), _WIDEST

        def cell(index: int, warp: Number) -> ir.Value:
            return self.builder.gep(shared, [I32(0), ((index * warps + warp) * apart + member % apart).llvm])

        with self.when(member % WARP < apart):
            for index, scalar in enumerate(scalars):
                self.builder.store(scalar.llvm, cell(index, member // WARP))
        self.call("llvm.nvvm.barrier0", ir.VoidType())
        folded = [
            functools.reduce(combine, [Lanes(self.builder, self.builder.load(cell(at, warp))) for warp in range(warps)])
            for at in range(len(scalars))
        ]
        self.call("llvm.nvvm.barrier0", ir.VoidType())  # or in a loop, a fast warp would overwrite its results
        return folded

    def _exchange(self, scalar: Lanes, distance: int) -> Lanes:
        if scalar.type in (F64, I64):
            halves = scalar.bitcast(ir.VectorType(I32, 2))
            return vector([self._exchange(halves[half], distance) for half in (0, 1)]).bitcast(scalar.type)
        operands = I32(-1), I32(_BUTTERFLY), scalar.reinterpret(I32).llvm, I32(distance), I32(31)
        result = self.call("llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, BOOL]), *operands)
        return Lanes(self.builder, self.builder.extract_value(result.llvm, 0)).reinterpret(scalar.type)

    def map_blocks(self, first: Lanes, end: Lanes, most: int, stages: BlockStages) -> None:
        for tile in self.tiles(first, end):
            values = stages.compute(tile)
            largest = pytree.tree_map(self._largest_of_block, stages.measure(values))
            stages.finish(tile, values, stages.summarise(tile.block(), largest))

    def _largest_of_block(self, integers: Lanes) -> Lanes:
        return self._fold(integers.fold(larger), larger, PER_SCALE // self.width)

    def _access_bytes(self, first: Pointer, stride: Number) -> int | None:
        """How much one instruction can move, if that is whole words, and more than one element."""
        size = min(self.width * first.dtype.itemsize, _WIDEST)
        return size if isinstance(stride, int) and stride == 1 and self.width > 1 and size >= 4 else None

    def _suits_words(self, first: Pointer, size: int, only: Lanes | None) -> Lanes:
        is_aligned = first.address & size - 1 == 0
        return is_aligned if only is None else is_aligned & only.spread(self.width).fold(operator.and_)

    def load(self, first: Pointer, stride: Number, only: Lanes | None) -> Lanes:
        if (size := self._access_bytes(first, stride)) is None:
            return self._load_each(first, stride, only)
        # Kept as words across the branch: nothing waits for the load until its values are used.
        total, piece = self.width * first.dtype.itemsize, ir.VectorType(I32, size // 4)
        words = Variable(constant(self.builder, I32, [0] * (total // 4)))
        with self.builder.if_else(self._suits_words(first, size, only).llvm) as (by_words, by_elements):
            with by_words:
                pieces = [self.read(first.address + offset, piece, align=size) for offset in range(0, total, size)]
                words.value = vector([each[word] for each in pieces for word in range(piece.count)])
            with by_elements:
                words.value = self._load_each(first, 1, only).bitcast(words.like.llvm.type)
        return words.value.bitcast(ir.VectorType(STORED_AS[first.dtype], self.width))

    def _load_each(self, first: Pointer, stride: Number, only: Lanes | None) -> Lanes:
        kind = STORED_AS[first.dtype]
        if only is None:
            return vector([self.read((first + lane * stride).address, kind) for lane in range(self.width)])
        elements = [Variable(constant(self.builder, kind, 0)) for _ in range(self.width)]
        for lane, element in enumerate(elements):
            with self.when(only.spread(self.width)[lane]):
                element.value = self.read((first + lane * stride).address, kind)
        return vector([element.value for element in elements])

    def store(self, first: Pointer, stride: Number, only: Lanes | None, raw: Lanes) -> None:
        if (size := self._access_bytes(first, stride)) is None:
            self._store_each(first, stride, only, raw)
            return
        count = self.width * first.dtype.itemsize // 4
        with self.builder.if_else(self._suits_words(first, size, only).llvm) as (by_words, by_elements):
            with by_words:
                words = raw.bitcast(ir.VectorType(I32, count))
                if raw.type == I16:  # NVVM would undo the bitcast, and store eight bytes at a time
                    pairs = [raw[lane].to(I32) | raw[lane + 1].to(I32) << 16 for lane in range(0, self.width, 2)]
                    words = vector(pairs)
                for word in range(0, count, size // 4):
                    self.write(first.address + 4 * word, words.shuffle(range(word, word + size // 4)), align=size)
            with by_elements:
                self._store_each(first, 1, only, raw)

    def _store_each(self, first: Pointer, stride: Number, only: Lanes | None, raw: Lanes) -> None:
        mask = self.full(True, BOOL) if only is None else only.spread(self.width)
        for lane in range(self.width):
            with self.when(mask[lane]):
                self.write((first + lane * stride).address, raw[lane])

    def unpack(self, word: Lanes) -> Lanes:
        return word & constant(self.builder, I32, [1 << lane for lane in range(self.width)]) != 0

    def store_bits(self, tile: Tile, words: Pointer, bits: Lanes) -> None:
        own = constant(self.builder, I32, 0)
        for lane in range(self.width):
            own |= bits[lane].to(I32) << lane
        place = (tile.start & 31).to(I32)
        word = self._fold(own << place, lambda one, other: one | other, 32 // self.width)
        with self.when(place == 0 if tile.stop is None else (place == 0) & (tile.start < tile.stop)):
            words[tile.start >> 5] = word

    def multiply_add(self, factor: Lanes, other: Lanes, term: Lanes) -> Lanes:
        return factor * other + term  # NVVM contracts it

    def square_root(self, value: Lanes) -> Lanes:
        if value.width:
            return vector([self.square_root(value[lane]) for lane in range(value.width)])
        return self.call(f"llvm.sqrt.{value.type.intrinsic_name}", value.type, value.llvm)

    def _convert(self, instruction: str, registers: str, result: ir.Type, value: Lanes) -> Lanes:
        if value.width:
            return vector([self._convert(instruction, registers, result, value[lane]) for lane in range(value.width)])
        signature = ir.FunctionType(result, [value.type])
        return Lanes(
            self.builder, self.builder.asm(signature, f"{instruction} $0, $1;", registers, [value.llvm], False)
        )

    def from_half(self, raw: Lanes) -> Lanes:
        return self._convert("cvt.f32.f16", "=f,h", F32, raw)

    def to_bfloat(self, value: Lanes) -> Lanes:
        return self._convert("cvt.rn.bf16.f32", "=h,f", I16, value) if self.rounds_bfloat else super().to_bfloat(value)

    def to_half(self, value: Lanes) -> Lanes:
        return self._convert("cvt.rn.f16.f32", "=h,f", I16, value)
