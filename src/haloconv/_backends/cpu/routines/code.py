"""A thin layer over llvmlite's IR builder, so that generators read like the code that they make."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from llvmlite import ir

from haloconv._backends.cpu.machine import Machine
from haloconv._backends.cpu.records import AXES, WORD_BYTES, is_per_axis

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Value = Any  # an IR value; llvmlite has no annotations
Record = TypeVar("Record")


def vector(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes)


def _binary(instruction: str) -> Callable[["Int", "Int | int"], "Int"]:
    def apply(left: "Int", right: "Int | int") -> "Int":
        return Int(left.code, getattr(left.code.builder, instruction)(left.value, left.code.integer(right).value))

    return apply


def _comparison(operator: str) -> Callable[["Int", "Int | int"], "Int"]:
    def apply(left: "Int", right: "Int | int") -> "Int":
        return Int(left.code, left.code.builder.icmp_signed(operator, left.value, left.code.integer(right).value))

    return apply


class Int:
    """A signed 64-bit value, or a comparison's result. Division rounds towards zero."""

    def __init__(self, code: "Code", value: Value) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __floordiv__, __mod__ = _binary("sub"), _binary("sdiv"), _binary("srem")
    __and__, __or__, __lshift__, __rshift__ = _binary("and_"), _binary("or_"), _binary("shl"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Int":
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("an IR value is known only at run time; branch on it with Code.when")

    def choose(self, if_true: "Int | int", if_false: "Int | int") -> "Int":
        code = self.code
        return Int(code, code.builder.select(self.value, code.integer(if_true).value, code.integer(if_false).value))

    def min(self, other: "Int | int") -> "Int":
        return (self < other).choose(self, other)

    def max(self, other: "Int | int") -> "Int":
        return (self > other).choose(self, other)

    def ceil_div(self, divisor: "Int | int") -> "Int":
        return (self + divisor - 1) // divisor

    def pointer(self, kind: Any, offset: "Int | int" = 0) -> Value:
        builder = self.code.builder
        byte = builder.gep(builder.inttoptr(self.value, I8.as_pointer()), [self.code.integer(offset).value])
        return builder.bitcast(byte, kind.as_pointer())

    def load(self, kind: Any, offset: "Int | int" = 0) -> Value:
        """Reads `offset` bytes past this address, at any alignment."""
        return self.code.builder.load(self.pointer(kind, offset), align=1)

    def store(self, value: Value, offset: "Int | int" = 0) -> None:
        self.code.builder.store(value, self.pointer(value.type, offset), align=1)

    def prefetch(self, offset: "Int | int" = 0, level: int = 1) -> None:
        """Asks for a line to be in that level of the cache, at any address: it cannot fault."""
        module, signature = self.code.module, ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        function = module.globals.get("llvm.prefetch.p0") or ir.Function(module, signature, "llvm.prefetch.p0")
        self.code.builder.call(function, [self.pointer(I8, offset), I32(0), I32(4 - level), I32(1)])

    def word(self, index: "Int | int") -> "Int":
        return Int(self.code, self.load(I64, index * WORD_BYTES))

    def call(self, *arguments: "Int | int") -> None:
        """Calls the routine at this address."""
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        function = self.code.builder.inttoptr(self.value, signature.as_pointer())
        self.code.builder.call(function, [self.code.integer(argument).value for argument in arguments])


def dot(indices: Sequence[Int], steps: Sequence[Int]) -> Int:
    first, *others = (index * step for index, step in zip(indices, steps, strict=True))
    return sum(others, first)


def unravel(index: Int, sizes: Sequence[Int]) -> list[Int]:
    """The coordinates of a flat index; the last varies fastest."""
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(index % size)
        index = index // size
    return coordinates[::-1]


class Variable:
    """A mutable value. LLVM keeps it in a register."""

    def __init__(self, code: "Code", initial: Value) -> None:
        self._builder, self._slot = code.builder, code.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._builder.load(self._slot)

    def set(self, value: Value) -> None:
        self._builder.store(value, self._slot)


class Code:
    """One routine under construction."""

    ENTRY = "routine"

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.module = ir.Module()
        self.module.triple = machine.triple

    def arguments(self, count: int) -> list[Int]:
        """Declares the routine. A generator calls this first."""
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64] * count), self.ENTRY)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        return [Int(self, argument) for argument in function.args]

    def finish(self) -> str:
        self.builder.ret_void()
        # Without this attribute, which llvmlite cannot spell, LLVM turns short loops into calls of memset and memcpy.
        return str(self.module).replace("nounwind", 'nounwind "no-builtins"')

    def read(self, record: type[Record], address: Int) -> Record:
        """The inverse of `records.pack`. Fields that a routine does not use cost nothing."""
        values: list[Any] = []
        word = 0
        for field in dataclasses.fields(record):  # type: ignore[arg-type]
            loaded = tuple(address.word(word + i) for i in range(AXES if is_per_axis(field) else 1))
            values.append(loaded if is_per_axis(field) else loaded[0])
            word += len(loaded)
        return record(*values)

    def allocate(self, kind: Any) -> Value:
        current = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        slot = self.builder.alloca(kind)
        self.builder.position_at_end(current)
        return slot

    def stack(self, kind: Any) -> Int:
        """The address of room for one value."""
        return Int(self, self.builder.ptrtoint(self.allocate(kind), I64))

    @contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        builder, before = self.builder, self.builder.block
        head, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        index = Int(self, builder.phi(I64))
        index.value.add_incoming(self.integer(start).value, before)
        builder.cbranch((index < stop).value, body, done)
        builder.position_at_end(body)
        yield index
        index.value.add_incoming((index + step).value, builder.block)
        builder.branch(head)
        builder.position_at_end(done)

    @contextmanager
    def loops(self, stops: Sequence[Int], steps: Sequence[Int | int] | None = None) -> Iterator[list[Int]]:
        """A nest of loops from zero, the outermost first."""
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(0, stop, steps[i] if steps else 1)) for i, stop in enumerate(stops)]

    @contextmanager
    def spans(self, stop: Int, length_at: Callable[[Int], Int]) -> Iterator[tuple[Int, Int]]:
        """A loop over the (start, length) of pieces that cover 0 to `stop`, and may differ in length."""
        start = Variable(self, I64(0))
        head, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        first = Int(self, start.get())
        self.builder.cbranch((first < stop).value, body, done)
        self.builder.position_at_end(body)
        length = length_at(first).min(stop - first)
        yield first, length
        start.set((first + length).value)
        self.builder.branch(head)
        self.builder.position_at_end(done)

    @contextmanager
    def section(self) -> Iterator[Callable[[Int], None]]:
        """Gives a function that leaves the body, from within any loops, where a condition holds."""
        done = self.builder.append_basic_block()

        def leave_if(condition: Int) -> None:
            with self.when(condition):
                self.builder.branch(done)

        yield leave_if
        self.builder.branch(done)
        self.builder.position_at_end(done)

    def when(self, condition: Int) -> Any:
        return self.builder.if_then(condition.value)

    def either(self, condition: Int) -> Any:
        """Use as `with code.either(condition) as (then, otherwise):`."""
        return self.builder.if_else(condition.value)

    @contextmanager
    def case(self, condition: Int) -> Iterator[None]:
        """Where the condition holds, runs the body and returns from the routine."""
        with self.when(condition):
            yield
            self.builder.ret_void()

    def return_if(self, condition: Int) -> None:
        with self.when(condition):
            self.builder.ret_void()

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.Constant(vector(I32, len(lanes)), list(lanes)))

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Swaps the off-diagonal quarters of the square, then those of each quarter, and so on.

        Longer rows hold several squares side by side, and each is transposed where it lies.
        """
        lanes, rows, half = rows[0].type.count, list(rows), len(rows) // 2
        while half:
            upper_lanes = [lanes + lane - half if lane & half else lane for lane in range(lanes)]
            lower_lanes = [lane + half for lane in upper_lanes]
            for i in (i for i in range(len(rows)) if not i & half):
                pair = rows[i], rows[i + half]
                rows[i], rows[i + half] = self.shuffle(*pair, upper_lanes), self.shuffle(*pair, lower_lanes)
            half //= 2
        return rows

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.builder.insert_element(ir.Constant(vector(scalar.type, 1), None), scalar, I32(0))
        return self.shuffle(single, single, [0] * lanes)

    def integer(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self, I64(value))
