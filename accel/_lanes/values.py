"""Values of a kernel: a scalar, or a vector with one lane for each element in flight.

Operators on them emit instructions, so a rule reads as scalar maths. A Python number takes the type of the value
that it meets, which keeps float64 out of float32 kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

# A kernel's value or a Python number. Rules that use no method of `Lanes` take torch tensors as well.
Number = Any
Rule = Callable[..., Number]  # scalar maths on values; it may return several


def _arithmetic(on_floats: str, on_integers: str, swap: bool = False) -> Callable[[Lanes, Number], Lanes]:
    def operator(self: Lanes, other: Number) -> Lanes:
        left, right = _matched(other, self) if swap else _matched(self, other)
        emit = getattr(self.builder, on_floats if left.is_float else on_integers)
        return Lanes(self.builder, emit(left.llvm, right.llvm))

    return operator


def _comparison(symbol: str) -> Callable[[Lanes, Number], Any]:
    def operator(self: Lanes, other: Number) -> Lanes:
        left, right = _matched(self, other)
        emit = self.builder.icmp_signed
        if left.is_float:  # NaN differs from everything, and is neither above nor below anything
            emit = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return Lanes(self.builder, emit(symbol, left.llvm, right.llvm))

    return operator


class Lanes:
    """An LLVM value. `//`, `%` and `>>` treat integers as unsigned; comparisons treat them as signed."""

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder, self.llvm = builder, llvm
        self.width: int | None = getattr(llvm.type, "count", None)
        self.type: ir.Type = llvm.type.element if self.width else llvm.type
        self.is_float = not isinstance(self.type, ir.IntType)
        # The half type that holds this value exactly, and its bits there: storing it then needs no rounding.
        self.exact: tuple[torch.dtype, Lanes] | None = None

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", swap=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", swap=True)
    __rshift__ = _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it compiles: use `where`, `&`, `|` or `team.when`")

    def __invert__(self) -> Lanes:
        return self ^ (True if self.type == BOOL else -1)

    def __neg__(self) -> Lanes:
        return (-0.0 if self.is_float else 0) - self

    def __abs__(self) -> Lanes:
        bits = self.as_integer()
        return (bits & (1 << bits.type.width - 1) - 1).reinterpret(self.type)

    def __getitem__(self, lane: int) -> Lanes:
        return Lanes(self.builder, self.builder.extract_element(self.llvm, I32(lane)))

    def shaped(self, kind: ir.Type) -> ir.Type:
        return ir.VectorType(kind, self.width) if self.width else kind

    def to(self, kind: ir.Type) -> Lanes:
        """Converts the value. Integers widen with zeros."""
        if kind == self.type:
            return self
        if not isinstance(kind, ir.IntType):
            name = ("fpext" if kind == F64 else "fptrunc") if self.is_float else "sitofp"
            if self.type == BOOL:
                name = "uitofp"
        else:
            name = "fptosi" if self.is_float else "zext" if kind.width > self.type.width else "trunc"
        return Lanes(self.builder, getattr(self.builder, name)(self.llvm, self.shaped(kind)))

    def reinterpret(self, kind: ir.Type) -> Lanes:
        return self.bitcast(self.shaped(kind))

    def bitcast(self, whole: ir.Type) -> Lanes:
        return Lanes(self.builder, self.builder.bitcast(self.llvm, whole))

    def as_integer(self) -> Lanes:
        return self.reinterpret(I64 if self.type == F64 else I32)

    def spread(self, width: int | None) -> Lanes:
        """A scalar, repeated in every lane."""
        if self.width == width:
            return self
        return vector([self]).shuffle([0] * (width or 1))

    def shuffle(self, lanes: Sequence[int], other: Lanes | None = None) -> Lanes:
        """Picks lanes from this vector followed by `other`."""
        picks = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Lanes(
            self.builder, self.builder.shuffle_vector(self.llvm, (self if other is None else other).llvm, picks)
        )

    def fold(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Combines this thread's lanes into a scalar."""
        return self.fold_to(1, combine)[0]

    def fold_to(self, width: int, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        lanes = self
        while (half := (lanes.width or 1) // 2) >= width:
            lanes = combine(lanes.shuffle(range(half)), lanes.shuffle(range(half, 2 * half)))
        return lanes


def constant(builder: ir.IRBuilder, kind: ir.Type, number: float | Sequence[float]) -> Lanes:
    if isinstance(number, Sequence):
        return Lanes(builder, ir.Constant(ir.VectorType(kind, len(number)), list(number)))
    if not isinstance(kind, ir.IntType):
        return Lanes(builder, kind(float(number)))
    if number != int(number):
        raise TypeError(f"{number} is no {kind}")
    return Lanes(builder, kind(int(number)))


def vector(scalars: Sequence[Lanes]) -> Lanes:
    builder = scalars[0].builder
    result = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        result = builder.insert_element(result, scalar.llvm, I32(lane))
    return Lanes(builder, result)


def _matched(*values: Number) -> list[Lanes]:
    """The values in one type and one width."""
    known = [value for value in values if isinstance(value, Lanes)]
    kinds = [value.type for value in known]
    kind = F64 if F64 in kinds else F32 if F32 in kinds else max(kinds, key=lambda integer: integer.width)
    width = max(value.width or 0 for value in known) or None
    lanes = [value if isinstance(value, Lanes) else constant(known[0].builder, kind, value) for value in values]
    return [value.to(kind).spread(width) for value in lanes]


def where(condition: Number, chosen: Number, other: Number) -> Number:
    """Selects, so a NaN on the side not taken does no harm. At least one side must not be a Python number."""
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, chosen, other)
    if isinstance(condition, bool):
        return chosen if condition else other
    first, second = _matched(chosen, other)
    width = first.width or condition.width
    picked = first.builder.select(condition.spread(width).llvm, first.spread(width).llvm, second.spread(width).llvm)
    result = Lanes(first.builder, picked)
    forms = [form for form in map(_exact_form, (chosen, other)) if form]
    if len(forms) == 2 and len(dtypes := {dtype for dtype, _ in forms} - {None}) == 1:
        result.exact = dtypes.pop(), where(condition, forms[0][1], forms[1][1])
    return result


def _exact_form(value: Number) -> tuple[Any, Number] | None:
    if isinstance(value, Lanes):
        return value.exact
    return (None, 0) if isinstance(value, int) and value == 0 else None  # zero has the same bits in every type


def smaller(first: Number, second: Number) -> Number:
    """`second` if either is NaN."""
    return where(first < second, first, second)


def larger(first: Number, second: Number) -> Number:
    """`second` if either is NaN."""
    return where(first > second, first, second)


def fma(factor: Number, other: Number, term: Number) -> Number:
    """factor * other + term, in one instruction where the device has one."""
    if not any(isinstance(value, Lanes) for value in (factor, other, term)):
        return term + factor * other  # torch adds sparse to dense, not dense to sparse
    first, second, third = _matched(factor, other, term)
    return first.builder.team.multiply_add(first, second, third)


def sqrt(value: Number) -> Number:
    return value.builder.team.square_root(value) if isinstance(value, Lanes) else value.sqrt()


def single(value: Number) -> Number:
    """As a float32."""
    if isinstance(value, torch.Tensor):
        return value.float()
    return value.to(F32) if isinstance(value, Lanes) else float(value)


def truncated(value: Number) -> Number:
    """As a 32-bit integer, which it must fit."""
    return value.to(I32) if isinstance(value, Lanes) else value.int()


def halved(integer: Number, times: Number) -> Number:
    """A shift that keeps the sign."""
    return _arithmetic("", "ashr")(integer, times) if isinstance(integer, Lanes) else integer >> times


def bits_of(value: Number) -> Number:
    """Those of the nearest float32."""
    return value.to(F32).as_integer() if isinstance(value, Lanes) else value.float().view(torch.int32)


def from_bits(bits: Number) -> Number:
    return bits.reinterpret(F32) if isinstance(bits, Lanes) else bits.view(torch.float32)


def rounded(value: Number, dtype: torch.dtype) -> Number:
    """The value as it would read after being stored in `dtype`."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype).to(value.dtype)
    team = value.builder.team
    return team.decode(team.encode(value, dtype), dtype).to(value.type)
