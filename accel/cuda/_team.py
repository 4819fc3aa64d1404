"""CUDA's primitives: each thread has 16 bytes in flight, and a warp packs bits and sums by shuffles."""

from collections.abc import Callable

from llvmlite import ir

from .._lanes.team import STORED_AS, Pointer, Team, Tile, Variable
from .._lanes.values import BOOL, F32, F64, I16, I32, I64, Lanes, Value, constant, vector

BLOCK = 256  # threads
_QUAD = ir.VectorType(I32, 4)
_BUTTERFLY = 3  # the mode of shfl.sync that pairs lanes by xor


class CudaTeam(Team):
    address_space = 1  # global memory
    rounds_bfloat = False  # in one instruction, rather than six

    def member(self) -> Lanes:
        if self.plan.threads == 1:
            return self.integer(0)
        return (self.call("llvm.nvvm.read.ptx.sreg.tid.x", I32) & 31).to(I64)

    def across_members(self, scalar: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        return self._fold(scalar, combine, self.plan.threads)

    def _fold(self, scalar: Lanes, combine: Callable[[Lanes, Lanes], Lanes], neighbours: int) -> Lanes:
        while (neighbours := neighbours // 2) > 0:
            scalar = combine(scalar, self._exchange(scalar, neighbours))
        return scalar

    def _exchange(self, scalar: Lanes, distance: int) -> Lanes:
        if scalar.type in (F64, I64):
            halves = scalar.bitcast(ir.VectorType(I32, 2))
            return vector([self._exchange(halves[half], distance) for half in (0, 1)]).bitcast(scalar.type)
        operands = I32(-1), I32(_BUTTERFLY), scalar.reinterpret(I32).llvm, I32(distance), I32(31)
        result = self.call("llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, BOOL]), *operands)
        return Lanes(self.builder, self.builder.extract_value(result.llvm, 0)).reinterpret(scalar.type)

    def _is_wide(self, first: Pointer, stride: Value, only: Lanes | None) -> bool:
        whole_quads = self.width * first.dtype.itemsize % 16 == 0
        return isinstance(stride, int) and stride == 1 and only is None and whole_quads

    def load(self, first: Pointer, stride: Value, only: Lanes | None) -> Lanes:
        if not self._is_wide(first, stride, only):
            return self._load_each(first, stride, only)
        # Kept as words across the branch: nothing waits for the load until its values are used.
        words = Variable(constant(self.builder, I32, [0] * (self.width * first.dtype.itemsize // 4)))
        whole = words.like.llvm.type
        with self.builder.if_else((first.address & 15 == 0).llvm) as (aligned, unaligned):
            with aligned:
                quads = [self.read(first.address + 4 * word, _QUAD, align=16) for word in range(0, whole.count, 4)]
                words.value = vector([quad[word] for quad in quads for word in range(4)])
            with unaligned:
                words.value = self._load_each(first, 1, None).bitcast(whole)
        return words.value.bitcast(ir.VectorType(STORED_AS[first.dtype], self.width))

    def _load_each(self, first: Pointer, stride: Value, only: Lanes | None) -> Lanes:
        kind = STORED_AS[first.dtype]
        if only is None:
            return vector([self.read((first + lane * stride).address, kind) for lane in range(self.width)])
        elements = [Variable(constant(self.builder, kind, 0)) for _ in range(self.width)]
        for lane, element in enumerate(elements):
            with self.when(only.spread(self.width)[lane]):
                element.value = self.read((first + lane * stride).address, kind)
        return vector([element.value for element in elements])

    def store(self, first: Pointer, stride: Value, only: Lanes | None, raw: Lanes) -> None:
        if not self._is_wide(first, stride, only):
            self._store_each(first, stride, only, raw)
            return
        count = self.width * first.dtype.itemsize // 4
        with self.builder.if_else((first.address & 15 == 0).llvm) as (aligned, unaligned):
            with aligned:
                words = raw.bitcast(ir.VectorType(I32, count))
                if raw.type == I16:  # NVVM would undo the bitcast, and store eight bytes at a time
                    pairs = [raw[lane].to(I32) | raw[lane + 1].to(I32) << 16 for lane in range(0, self.width, 2)]
                    words = vector(pairs)
                for word in range(0, count, 4):
                    self.write(first.address + 4 * word, words.shuffle(range(word, word + 4)), align=16)
            with unaligned:
                self._store_each(first, 1, None, raw)

    def _store_each(self, first: Pointer, stride: Value, only: Lanes | None, raw: Lanes) -> None:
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
