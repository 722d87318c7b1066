"""Float32 vectors: arithmetic, and conversion from and to the storage types. None calls a library."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from haloconv._backends.cpu.routines.code import F16, F32, I16, I32, Code, Int, Value, vector
from haloconv._core.problem import DType

_SIGN_BIT = -(1 << 31)
_INFINITY_BITS = 0x7F800000
_FLOAT16_REBIAS = (127 - 15) << 23  # the difference of the exponents' biases, in float32's exponent field
_FLOAT16_DROPPED_BITS = 13


def _binary(instruction: str) -> Callable[["Floats", "Floats | float"], "Floats"]:
    def apply(left: "Floats", right: "Floats | float") -> "Floats":
        return Floats(left.code, getattr(left.code.builder, instruction)(left.value, left.like(right).value))

    return apply


def _bitwise(instruction: str) -> Callable[["_Bits", "_Bits | int"], "_Bits"]:
    def apply(left: "_Bits", right: "_Bits | int") -> "_Bits":
        return _Bits(left.code, getattr(left.code.builder, instruction)(left.value, left.like(right).value))

    return apply


class _Bits:
    """A vector of unsigned 32-bit integers."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    __add__, __sub__, __and__, __or__ = _bitwise("add"), _bitwise("sub"), _bitwise("and_"), _bitwise("or_")
    __lshift__, __rshift__ = _bitwise("shl"), _bitwise("lshr")

    def like(self, other: "_Bits | int") -> "_Bits":
        kind = self.value.type
        return other if isinstance(other, _Bits) else _Bits(self.code, ir.Constant(kind, [other] * kind.count))

    def if_below(self, bound: int, then: "_Bits | int", otherwise: "_Bits | int") -> "_Bits":
        below = self.code.builder.icmp_unsigned("<", self.value, self.like(bound).value)
        return _Bits(self.code, self.code.builder.select(below, self.like(then).value, self.like(otherwise).value))

    def rounded_shift(self, bits: int) -> "_Bits":
        """To nearest, ties to even."""
        return (self + ((1 << bits - 1) - 1) + (self >> bits & 1)) >> bits

    def as_floats(self) -> "Floats":
        return Floats(self.code, self.code.builder.bitcast(self.value, vector(F32, self.value.type.count)))


class Floats:
    """A vector of float32 values. Python numbers stand for vectors of equal lanes."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    __add__, __sub__, __mul__, __truediv__ = _binary("fadd"), _binary("fsub"), _binary("fmul"), _binary("fdiv")

    @classmethod
    def zeros(cls, code: Code, lanes: int) -> "Floats":
        return cls(code, ir.Constant(vector(F32, lanes), None))

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    def like(self, other: "Floats | float") -> "Floats":
        if isinstance(other, Floats):
            return other
        return Floats(self.code, ir.Constant(self.value.type, [float(other)] * self.lanes))

    def __abs__(self) -> "Floats":
        return (self.bits() & ~_SIGN_BIT).as_floats()

    def bits(self) -> _Bits:
        return _Bits(self.code, self.code.builder.bitcast(self.value, vector(I32, self.lanes)))

    def _intrinsic(self, name: str, *others: "Floats | float") -> "Floats":
        module, kind, name = self.code.module, self.value.type, f"llvm.{name}.v{self.lanes}f32"
        operands = [self.value, *(self.like(other).value for other in others)]
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(kind, [kind] * len(operands)), name)
        return Floats(self.code, self.code.builder.call(function, operands))

    def multiply_add(self, factor: "Floats | float", addend: "Floats | float") -> "Floats":
        """Fused wherever the processor can."""
        return self._intrinsic("fmuladd", factor, addend)

    def has_nan(self) -> Int:
        builder, kind = self.code.builder, ir.IntType(self.lanes)
        lanes = builder.bitcast(builder.fcmp_unordered("uno", self.value, self.value), kind)
        return Int(self.code, builder.icmp_unsigned("!=", lanes, kind(0)))

    def sqrt(self) -> "Floats":
        return self._intrinsic("sqrt")

    def where(
        self, operator: str, bound: "Floats | float", then: "Floats | float", otherwise: "Floats | float"
    ) -> "Floats":
        """A NaN takes `otherwise`, unless the operator is "uno", which asks for one."""
        holds = self.code.builder.fcmp_ordered(operator, self.value, self.like(bound).value)
        return Floats(self.code, self.code.builder.select(holds, self.like(then).value, self.like(otherwise).value))


def stored_type(dtype: DType) -> Any:
    """16-bit values travel as integers."""
    return F32 if dtype == "float32" else I16


def widen(code: Code, stored: Value, dtype: DType) -> Floats:
    builder, lanes = code.builder, stored.type.count
    if dtype == "float32":
        return Floats(code, stored)
    if dtype == "float16" and code.machine.converts_float16:
        return Floats(code, builder.fpext(builder.bitcast(stored, vector(F16, lanes)), vector(F32, lanes)))
    bits = _Bits(code, builder.zext(stored, vector(I32, lanes)))
    if dtype == "bfloat16":
        return (bits << 16).as_floats()
    magnitude = bits & 0x7FFF
    normal = (magnitude << _FLOAT16_DROPPED_BITS) + _FLOAT16_REBIAS
    subnormal = ((normal + (1 << 23)).as_floats() - 2.0**-14).bits()  # adds an implicit one, then takes it away
    unsigned = magnitude.if_below(0x0400, subnormal, magnitude.if_below(0x7C00, normal, normal | _INFINITY_BITS))
    return (unsigned | (bits & 0x8000) << 16).as_floats()


def narrow(values: Floats, dtype: DType) -> Value:
    """Rounds to nearest, ties to even."""
    builder, halves = values.code.builder, vector(I16, values.lanes)
    if dtype == "float32":
        return values.value
    if dtype == "float16" and values.code.machine.converts_float16:
        return builder.bitcast(builder.fptrunc(values.value, vector(F16, values.lanes)), halves)
    bits, magnitude = values.bits(), abs(values).bits()
    if dtype == "bfloat16":
        return builder.trunc(magnitude.if_below(_INFINITY_BITS + 1, bits.rounded_shift(16), 0x7FC0).value, halves)
    subnormal = (abs(values) + 0.5).bits() - 0x3F000000  # float32 steps by 2**-24 past 0.5, as subnormals do
    normal = (magnitude - _FLOAT16_REBIAS).rounded_shift(_FLOAT16_DROPPED_BITS)
    not_finite = magnitude.if_below(_INFINITY_BITS + 1, 0x7C00, 0x7E00)
    least_normal, overflow = (127 - 14) << 23, (127 + 16) << 23
    unsigned = magnitude.if_below(least_normal, subnormal, magnitude.if_below(overflow, normal, not_finite))
    return builder.trunc((unsigned | bits >> 16 & 0x8000).value, halves)


def load(address: Int, dtype: DType, lanes: int, offset: Int | int = 0) -> Floats:
    return widen(address.code, address.load(vector(stored_type(dtype), lanes), offset), dtype)


def broadcast(address: Int, lanes: int, offset: Int | int = 0) -> Floats:
    """One float32 from memory, in every lane."""
    return Floats(address.code, address.code.splat(address.load(F32, offset), lanes))


def rounded(x: Floats) -> Floats:
    """From 2**23 on, every float32 is an integer."""
    signed = ((x.bits() & _SIGN_BIT) | x.like(2**23).bits()).as_floats()
    return abs(x).where("<", 2**23, x + signed - signed, x)


def exp(x: Floats) -> Floats:
    """As 2**n * exp(rest). Results under float32's normal range become zero."""
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    ln2_high = 0.693359375  # few enough bits that its product with n is exact
    shifted = x.multiply_add(1 / math.log(2), rounder)
    n = shifted - rounder
    rest = n.multiply_add(ln2_high - math.log(2), n.multiply_add(-ln2_high, x))
    doubled = x.like(2 / math.factorial(7))  # as n may be 128. The series is within 1e-8, as |rest| <= ln(2) / 2.
    for power in reversed(range(7)):
        doubled = doubled.multiply_add(rest, 2 / math.factorial(power))
    result = doubled * ((shifted.bits() + 126) << 23).as_floats()
    return x.where("<", -87.0, 0.0, x.where(">", 89.0, math.inf, result))
