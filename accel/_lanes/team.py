"""What a kernel's body works with: loops, pointers, and tiles of elements.

A kernel covers a grid of rows x columns, cut into items. A team does one item: a SIMD vector on the CPU; a thread, a
warp or a block on CUDA. The devices supply the few primitives that differ.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from .kernel import PER_SCALE, KernelSpec
from .values import BOOL, F32, F64, I8, I16, I32, I64, Lanes, Number, constant, larger, smaller, where

STORED_AS = {
    torch.float64: F64, torch.float32: F32, torch.bfloat16: I16, torch.float16: I16,
    torch.bool: I8, torch.uint8: I8, torch.int8: I8, torch.int16: I16, torch.int32: I32, torch.int64: I64,
}  # fmt: skip


@dataclass(eq=False)
class Pointer:
    """Typed memory. Half types read as float32; `+` moves by elements."""

    team: Team
    address: Lanes
    dtype: torch.dtype

    def __add__(self, elements: Number) -> Pointer:
        return Pointer(self.team, self.address + elements * self.dtype.itemsize, self.dtype)

    def __getitem__(self, index: Number) -> Lanes:
        return self.team.decode(self.team.read((self + index).address, STORED_AS[self.dtype]), self.dtype)

    def __setitem__(self, index: Number, value: Number) -> None:
        self.team.write((self + index).address, self.team.encode(value, self.dtype))


class Variable:
    """A value that changes in a loop or a branch."""

    def __init__(self, initial: Lanes) -> None:
        self.builder, self.like = initial.builder, initial
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.builder.block)
            self.slot = self.builder.alloca(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Lanes:
        return Lanes(self.builder, self.builder.load(self.slot))

    @value.setter
    def value(self, value: Lanes) -> None:
        self.builder.store(value.to(self.like.type).spread(self.like.width).llvm, self.slot)


@dataclass(eq=False)
class Tile:
    """The columns in flight: lane k has column `start + k`. Columns from `stop` on are never read or written."""

    team: Team
    start: Lanes
    stop: Lanes | None  # None where every lane is known to be inside

    def between(self, low: Number, high: Number) -> Lanes:
        """Which lanes have low <= column < high."""
        team = self.team
        lane = constant(team.builder, I32, range(team.width))
        first, end = (smaller(larger(edge - self.start, 0), team.width).to(I32) for edge in (low, high))
        return (lane >= first) & (lane < end)

    def inside(self, only: Lanes | None = None) -> Lanes | None:
        if self.stop is None:
            return only
        inside = self.between(self.start, self.stop)
        return inside if only is None else inside & only

    def pad(self, value: Lanes, filler: Number) -> Lanes:
        """`filler` in the lanes past the end, which a reduction must not see."""
        return value if self.stop is None else where(self.inside(), value, filler)

    def load(self, row: Pointer, stride: Number = 1, only: Lanes | None = None) -> Lanes:
        """row[column * stride]. Lanes that are left out read as zero."""
        raw = self.team.load(row + self.start * stride, stride, self.inside(only))
        return self.team.decode(raw, row.dtype)

    def store(self, row: Pointer, value: Number, stride: Number = 1, only: Lanes | None = None) -> None:
        raw = self.team.encode(value, row.dtype).spread(self.team.width)
        self.team.store(row + self.start * stride, stride, self.inside(only), raw)

    def load_bits(self, words: Pointer, offset: Lanes | None = None) -> Lanes:
        """Bit `offset + column` of packed words."""
        first = self.start if offset is None else self.start + offset
        word = words[first >> 5]
        if offset is not None:  # the lanes may straddle two words; the second is read only if a lane needs it
            end = self.start + self.team.width
            last = (end if self.stop is None else smaller(end, self.stop)) + offset - 1
            word = word.to(I64) | words[last >> 5].to(I64) << 32
        if offset is not None or self.team.width < 32:
            word = (word >> (first & 31)).to(I32)
        return self.team.unpack(word)

    def store_bits(self, words: Pointer, bits: Lanes) -> None:
        """Writes whole words, with zeros past the end."""
        self.team.store_bits(self, words, self.pad(bits.spread(self.team.width), False))

    def block(self) -> Lanes:
        """The number of this thread's block."""
        return (self.start // PER_SCALE).to(I32)

    def load_scale(self, scales: Pointer) -> Lanes:
        """That of this thread's block, or of the last block if the thread is past the end."""
        return scales[(self.start if self.stop is None else smaller(self.start, self.stop - 1)) // PER_SCALE]

    def store_scale(self, scales: Pointer, scale: Lanes) -> None:
        is_first = self.start % PER_SCALE == 0 if self.team.width < PER_SCALE else constant(scale.builder, BOOL, True)
        with self.team.when(is_first if self.stop is None else is_first & (self.start < self.stop)):
            scales[self.start // PER_SCALE] = scale


class BlockStages(NamedTuple):
    """Work in which each element needs something of its whole block. Stages hand on dicts of 32-bit values."""

    compute: Callable[[Tile], Any]  # gives the values of a tile
    measure: Callable[[Any], Any]  # gives lists of integers for those
    summarise: Callable[[Lanes, Any], Any]  # takes a block's number, and the largest of each integer in it
    finish: Callable[[Tile, Any, Any], None]  # takes a tile, its values and its block's summary


class Team(abc.ABC):
    """The state of one kernel while it is being emitted."""

    def __init__(
        self, context: Any, builder: ir.IRBuilder, spec: KernelSpec, slots: Sequence[ir.Value], item: ir.Value
    ):
        self.context, self.builder, self.spec, self.width = context, builder, spec, spec.lanes
        self.real = F32 if spec.single else F64
        builder.team = self
        _, pieces, self.columns, *self.slots = (Lanes(builder, slot) for slot in slots)
        self.row, self.first, self.end = Lanes(builder, item), self.integer(0), self.columns
        if spec.span:
            piece = self.row
            self.row = self.integer(0) if spec.kernel.one_row else piece // pieces
            self.first = (piece - self.row * pieces) * spec.span
            self.end = smaller(self.first + spec.span, self.columns)

    def emit(self) -> None:
        arguments = map(self._argument, self.spec.types, self.slots)
        self.spec.kernel.body(self, *self.spec.kernel.statics, *arguments)

    def _argument(self, kind: object, slot: Lanes) -> Pointer | Lanes | None:
        if isinstance(kind, torch.dtype):
            return Pointer(self, slot, kind)
        if kind is float:
            return slot.to(I32 if self.spec.single else I64).reinterpret(self.real)
        return slot if kind is int else None

    def integer(self, number: Number) -> Lanes:
        return number if isinstance(number, Lanes) else constant(self.builder, I64, number)

    def full(self, number: float, kind: ir.Type | None = None) -> Lanes:
        return constant(self.builder, kind or self.real, number).spread(self.width)

    # Control flow. The generators are for `for` statements: the body runs once, to be emitted inside the loop.

    @contextmanager
    def when(self, condition: Lanes) -> Iterator[None]:
        with self.builder.if_then(condition.llvm):
            yield

    def repeat(self, condition: Callable[[], Lanes]) -> Iterator[None]:
        test, body, done = (self.builder.append_basic_block(name) for name in ("test", "body", "done"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    def range(self, start: Number, stop: Number) -> Iterator[Lanes]:
        index = Variable(self.integer(start))
        for _ in self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += 1

    def tiles(self, first: Number = None, end: Number = None) -> Iterator[Tile]:
        """This item's columns, or those given. The body is emitted twice: for full tiles, and for a last part."""
        first, end = (self.first, self.end) if first is None else (self.integer(first), self.integer(end))
        step = self.width * self.spec.threads
        start = Variable(first)
        for _ in self.repeat(lambda: start.value + step <= end):
            yield Tile(self, start.value + self.member() * self.width, None)
            start.value += step
        if step > 1:
            with self.when(start.value < end):
                yield Tile(self, start.value + self.member() * self.width, end)

    def reduce(self, lanes: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Folds all the team's lanes into a scalar that every member gets."""
        return self.across_members(lanes.fold(combine), combine)

    # Stored forms.

    def decode(self, raw: Lanes, dtype: torch.dtype) -> Lanes:
        if dtype == torch.int8:  # `to` would widen it with zeros
            return Lanes(self.builder, self.builder.sext(raw.llvm, raw.shaped(I32)))
        if dtype not in (torch.bfloat16, torch.float16):
            return raw != 0 if dtype == torch.bool else raw
        value = self.from_half(raw) if dtype == torch.float16 else (raw.to(I32) << 16).reinterpret(F32)
        value.exact = dtype, raw
        return value

    def encode(self, value: Number, dtype: torch.dtype) -> Lanes:
        if not isinstance(value, Lanes):
            value = constant(self.builder, self.real if dtype.is_floating_point else STORED_AS[dtype], value)
        if value.exact and value.exact[0] == dtype:
            return value.exact[1]
        if dtype == torch.bfloat16:
            return self.to_bfloat(value.to(F32))
        return self.to_half(value.to(F32)) if dtype == torch.float16 else value.to(STORED_AS[dtype])

    def to_bfloat(self, value: Lanes) -> Lanes:
        bits = value.as_integer()
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return where(value != value, 0x7FC0, nearest_even).to(I16)

    def call(self, name: str, result: ir.Type, *values: ir.Value) -> Lanes:
        """Calls an LLVM intrinsic."""
        module = self.builder.module
        signature = ir.FunctionType(result, [value.type for value in values])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        call = self.builder.call(function, values)
        return Lanes(self.builder, call)

    def read(self, address: Lanes, kind: ir.Type, align: int | None = None) -> Lanes:
        return Lanes(self.builder, self.builder.load(self.pointer(address, kind), align=align))

    def write(self, address: Lanes, value: Lanes, align: int | None = None) -> None:
        self.builder.store(value.llvm, self.pointer(address, value.llvm.type), align=align)

    def add_atomically(self, target: Pointer, integer: Lanes) -> None:
        self.builder.atomic_rmw("add", self.pointer(target.address, integer.type), integer.llvm, "monotonic")

    def pointer(self, address: Lanes, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(address.llvm, kind.as_pointer(self.address_space))

    def unpack(self, word: Lanes) -> Lanes:
        """The low bits of a word, one in each lane."""
        return word.to(ir.IntType(self.width)).bitcast(ir.VectorType(BOOL, self.width))

    # What each device supplies.

    address_space = 0

    def prefetch(self, first: Pointer) -> None:  # noqa: B027 (a GPU hides the wait behind other warps)
        """A hint that a tile will be loaded from here, which may be past the end of the memory."""

    @abc.abstractmethod
    def member(self) -> Lanes:
        """This thread's place in its team."""

    @abc.abstractmethod
    def across_members(self, value: Lanes, combine: Callable[[Lanes, Lanes], Lanes], apart: int = 1) -> Lanes:
        """Folds, lane by lane, the values of the members that are a multiple of `apart` away. All must call it."""

    @abc.abstractmethod
    def map_blocks(self, first: Lanes, end: Lanes, most: int, stages: BlockStages) -> None:
        """Takes each block through the stages. The columns start with a block, and are `most` at most."""

    @abc.abstractmethod
    def load(self, first: Pointer, stride: Number, only: Lanes | None) -> Lanes: ...

    @abc.abstractmethod
    def store(self, first: Pointer, stride: Number, only: Lanes | None, raw: Lanes) -> None: ...

    @abc.abstractmethod
    def store_bits(self, tile: Tile, words: Pointer, bits: Lanes) -> None: ...

    @abc.abstractmethod
    def from_half(self, raw: Lanes) -> Lanes: ...

    @abc.abstractmethod
    def to_half(self, value: Lanes) -> Lanes: ...

    @abc.abstractmethod
    def multiply_add(self, factor: Lanes, other: Lanes, term: Lanes) -> Lanes: ...

    @abc.abstractmethod
    def square_root(self, value: Lanes) -> Lanes: ...
