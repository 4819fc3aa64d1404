"""The CPU's primitives: a team is one thread with an LLVM vector."""

from collections.abc import Callable

from llvmlite import ir

from .._lanes.team import STORED_AS, BlockStages, Pointer, Team, Tile, Variable
from .._lanes.values import F32, I8, I16, I32, I64, Lanes, Number, constant, where
from .stages import map_in_stages
from .target import has_fast_masks, has_half_conversions

# Up to this stride, one wide masked access and a shuffle beat a gather.
_SHUFFLED_STRIDES = (1, 2, 3, 4)
# Before AVX-512 a masked store costs some 20 plain ones, and masked bytes go one by one. So masks are tested first.
_PIECE = 8  # lanes in one such test of a store
_LINE = 64  # bytes in a line of the cache


def _are_all(mask: Lanes) -> Lanes:
    return mask.bitcast(ir.IntType(mask.width)) == -1


def _suffix(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


class CpuTeam(Team):
    def member(self) -> Lanes:
        return self.integer(0)

    def across_members(self, value: Lanes, combine: Callable[[Lanes, Lanes], Lanes], apart: int = 1) -> Lanes:
        return value

    def map_blocks(self, first: Lanes, end: Lanes, most: int, stages: BlockStages) -> None:
        map_in_stages(self, first, end, most, stages)

    def prefetch(self, first: Pointer) -> None:
        for_reading, into_every_cache, as_data = I32(0), I32(3), I32(1)
        for offset in range(0, self.width * first.dtype.itemsize, _LINE):
            line = self.pointer(first.address + offset, I8)
            self.call("llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_every_cache, as_data)

    def load(self, first: Pointer, stride: Number, only: Lanes | None) -> Lanes:
        if isinstance(stride, int) and stride == 1 and only is None:
            return self.read(first.address, ir.VectorType(STORED_AS[first.dtype], self.width), align=1)
        slow = isinstance(stride, int) and (stride == 2 or (stride == 1 and first.dtype.itemsize < 4))
        if only is None or has_fast_masks() or not slow:
            return self._masked_load(first, stride, only)
        raw = Variable(self.full(0, STORED_AS[first.dtype]))
        with self.builder.if_else(_are_all(only.spread(self.width)).llvm) as (whole, partial):
            with whole:
                raw.value = self.load(first, 1, None) if stride == 1 else self._every_other(first)
            with partial:
                raw.value = self._masked_load(first, stride, only)
        return raw.value

    def _every_other(self, first: Pointer) -> Lanes:
        """The second half starts one element early, so that nothing past the last lane is read."""
        low, high = self.load(first, 1, None), self.load(first + (self.width - 1), 1, None)
        return low.shuffle([2 * lane + (2 * lane >= self.width) for lane in range(self.width)], high)

    def _masked_load(self, first: Pointer, stride: Number, only: Lanes | None) -> Lanes:
        gathers, where_to, mask = self._masked_access(first, stride, only)
        kind = mask.shaped(STORED_AS[first.dtype])
        name = f"gather.{_suffix(kind)}.v{self.width}p0" if gathers else f"load.{_suffix(kind)}.p0"
        raw = self.call(f"llvm.masked.{name}", kind, where_to, I32(1), mask.llvm, kind(None))
        return raw if gathers else raw.shuffle(range(0, kind.count, stride))

    def store(self, first: Pointer, stride: Number, only: Lanes | None, raw: Lanes) -> None:
        if isinstance(stride, int) and stride == 1 and only is None:
            self.write(first.address, raw, align=1)
            return
        scatters, where_to, mask = self._masked_access(first, stride, only)
        if not scatters:
            raw = raw.shuffle([lane // stride for lane in range(self.width * stride)])
        if not (isinstance(stride, int) and stride == 1) or has_fast_masks() or self.width < _PIECE:
            self._masked_store(scatters, where_to, mask, raw)
            return
        for lane in range(0, self.width, _PIECE):
            address, lanes = (first + lane).address, range(lane, lane + _PIECE)
            piece, wanted = raw.shuffle(lanes), mask.shuffle(lanes)
            with self.builder.if_else(_are_all(wanted).llvm) as (whole, partial):
                with whole:
                    self.write(address, piece, align=1)
                with partial, self.when(~_are_all(~wanted)):
                    self._masked_store(False, self.pointer(address, piece.llvm.type), wanted, piece)

    def _masked_store(self, scatters: bool, where_to: ir.Value, mask: Lanes, raw: Lanes) -> None:
        kind = _suffix(raw.llvm.type)
        name = f"scatter.{kind}.v{self.width}p0" if scatters else f"store.{kind}.p0"
        self.call(f"llvm.masked.{name}", ir.VoidType(), raw.llvm, where_to, I32(1), mask.llvm)

    def _masked_access(self, first: Pointer, stride: Number, only: Lanes | None) -> tuple[bool, ir.Value, Lanes]:
        """Whether the access goes lane by lane, its pointer or pointers, and its mask."""
        element = STORED_AS[first.dtype]
        mask = self.full(True, ir.IntType(1)) if only is None else only.spread(self.width)
        if isinstance(stride, int) and stride in _SHUFFLED_STRIDES:
            picks = [self.width if lane % stride else lane // stride for lane in range(self.width * stride)]
            mask = mask.shuffle(picks, self.full(False, mask.type))
            # Before Numba 0.62, LLVM's pointers have types, and this one's must be the whole vector.
            return False, self.pointer(first.address, mask.shaped(element)), mask
        addresses = (first + constant(self.builder, I64, range(self.width)) * stride).address
        return True, self.builder.inttoptr(addresses.llvm, addresses.shaped(element.as_pointer())), mask

    def store_bits(self, tile: Tile, words: Pointer, bits: Lanes) -> None:
        words[tile.start >> 5] = bits.bitcast(I32)

    def multiply_add(self, factor: Lanes, other: Lanes, term: Lanes) -> Lanes:
        kind = factor.llvm.type
        return self.call(f"llvm.fmuladd.{_suffix(kind)}", kind, factor.llvm, other.llvm, term.llvm)

    def square_root(self, value: Lanes) -> Lanes:
        return self.call(f"llvm.sqrt.{_suffix(value.llvm.type)}", value.llvm.type, value.llvm)

    # Without instructions for `half`, LLVM calls runtime helpers that no one has loaded; so these use integers.

    def from_half(self, raw: Lanes) -> Lanes:
        if has_half_conversions():
            return Lanes(self.builder, self.builder.fpext(raw.reinterpret(ir.HalfType()).llvm, raw.shaped(F32)))
        bits = raw.to(I32)
        size = bits & 0x7FFF
        normal = (size << 13) + where(size >= 0x7C00, size * 0 + (255 - 31 << 23), 127 - 15 << 23)
        subnormal = (size.to(F32) * 2.0**-24).as_integer()
        return (where(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16).reinterpret(F32)

    def to_half(self, value: Lanes) -> Lanes:
        if has_half_conversions():
            return Lanes(self.builder, self.builder.fptrunc(value.llvm, value.shaped(ir.HalfType()))).reinterpret(I16)
        size = abs(value)
        bits = size.as_integer()
        normal = (bits - (127 - 15 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
        subnormal = (size + 0.5).as_integer() & 0x7FF  # beside 0.5, a float32's last place is half's smallest step
        result = where(size < 2.0**-14, subnormal, where(size < 65536, normal, 0x7C00))
        return (where(value != value, 0x7E00, result) | value.as_integer() >> 16 & 0x8000).to(I16)
