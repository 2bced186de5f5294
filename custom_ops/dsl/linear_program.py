"""Linear maps as straight-line code.

A map is written as a plain function on lists of `Term`s. Tracing it records a `Program`, in which each step is one
multiply-add and common subexpressions are shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from custom_ops.dsl.jit import INT64, Emitter, intrinsic
from custom_ops.dsl.memory import CACHE_LINE_BYTES, FLOAT_BYTES, View4D
from ortnorm.planning.arithmetic import LANES, Triple

_FACTOR_DIGITS = 12
"""Factors are rounded to this, so that equal steps compare equal."""

_ElementPointers = Callable[[int], ir.Value]


class Step(NamedTuple):
    """`first + factor * second`. Both are value numbers, which count the inputs and then the steps."""

    first: int
    second: int
    factor: float


@dataclass
class _Tape:
    input_count: int
    steps: dict[Step, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Term:
    """A multiple of a value. The multiplication is deferred, so that the next addition can absorb it."""

    factor: float = 0.0
    value: int = 0
    tape: _Tape | None = field(default=None, compare=False)

    def __mul__(self, factor: float) -> "Term":
        return Term(self.factor * round(float(factor), 15), self.value, self.tape)

    def __neg__(self) -> "Term":
        return self * -1

    def __sub__(self, other: "Term") -> "Term":
        return self + -other

    def __add__(self, other: "Term") -> "Term":
        if not (self.factor and other.factor and self.tape):
            return self if self.factor else other
        if self.value == other.value:
            return Term(self.factor + other.factor, self.value, self.tape)
        steps = self.tape.steps

        def create_step(first: Term, second: Term) -> Step:
            return Step(first.value, second.value, round(second.factor / first.factor, _FACTOR_DIGITS))

        def rank_operands(operands: tuple[Term, Term]) -> tuple[bool, bool, float]:
            """Prefer an existing step, and then one whose result needs no further multiplication."""
            return create_step(*operands) not in steps, abs(operands[0].factor) != 1, -operands[0].factor

        first, second = min((self, other), (other, self), key=rank_operands)
        value = steps.setdefault(create_step(first, second), self.tape.input_count + len(steps))
        return Term(first.factor, value, self.tape)


class Program(NamedTuple):
    input_count: int
    steps: tuple[Step, ...]
    outputs: tuple[Term, ...]


def trace_program(function: Callable[[list[Term]], Sequence[Term]], input_count: int) -> Program:
    tape = _Tape(input_count)
    outputs = function([Term(1.0, index, tape) for index in range(input_count)])
    return Program(input_count, tuple(tape.steps), tuple(outputs))


def apply_transpose(program: Program, terms: list[Term]) -> list[Term]:
    """Multiply `terms` by the transpose of the program's matrix, by running its steps in reverse."""
    sums = [Term()] * (program.input_count + len(program.steps))
    for output, term in zip(program.outputs, terms, strict=True):
        sums[output.value] += term * output.factor
    for value, step in reversed(list(enumerate(program.steps, program.input_count))):
        sums[step.first] += sums[value]
        sums[step.second] += sums[value] * step.factor
    return sums[: program.input_count]


def _find_live_values(program: Program) -> set[int]:
    live_values = {output.value for output in program.outputs}
    for value, step in reversed(list(enumerate(program.steps, program.input_count))):
        if value in live_values:
            live_values |= {step.first, step.second}
    return live_values


def _emit_program(builder: ir.IRBuilder, program: Program, source: _ElementPointers, target: _ElementPointers) -> None:
    """Load each input as late, and store each output as early, as possible. That reduces register pressure."""
    vector_type = ir.VectorType(ir.FloatType(), LANES)
    signature = ir.FunctionType(vector_type, [vector_type] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
    registers: dict[int, ir.Value] = {}

    def get_value(value: int) -> ir.Value:
        if value not in registers:
            pointer = builder.bitcast(source(value), vector_type.as_pointer())
            registers[value] = builder.load(pointer, align=FLOAT_BYTES)
        return registers[value]

    for value in sorted(_find_live_values(program)):
        if value >= program.input_count:
            step = program.steps[value - program.input_count]
            operands = [get_value(step.second), vector_type([step.factor] * LANES), get_value(step.first)]
            registers[value] = builder.call(multiply_add, operands)
        for index, output in enumerate(program.outputs):
            if output.value == value:
                result = builder.fmul(get_value(value), vector_type([output.factor] * LANES))
                builder.store(result, builder.bitcast(target(index), vector_type.as_pointer()), align=FLOAT_BYTES)


def _hide_from_optimizer(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Otherwise LLVM would keep a pointer for each element, and increment all of them in every loop."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def _emit_loop_nest(module: ir.Module, program: Program, argument_type: ir.Type) -> ir.Function:
    signature = ir.FunctionType(ir.VoidType(), [argument_type])
    function = ir.Function(module, signature, module.get_unique_name("linear_program"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.attributes.alignstack = CACHE_LINE_BYTES  # Otherwise spilled vectors could straddle cache lines.
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = cgutils.unpack_tuple(builder, builder.load(function.args[0]))
    source, target, (row_count, column_count, length) = (cgutils.unpack_tuple(builder, value) for value in arguments)
    with (
        cgutils.for_range(builder, row_count) as row,
        cgutils.for_range(builder, column_count) as column,
        cgutils.for_range_slice(builder, INT64(0), length, INT64(LANES)) as (lane, _),
    ):

        def locate_elements(view: list[ir.Value]) -> _ElementPointers:
            pointer, row_stride, column_stride, element_stride = view
            offset = builder.add(builder.mul(row.index, row_stride), builder.mul(column.index, column_stride))
            first = _hide_from_optimizer(builder, builder.gep(pointer, [builder.add(offset, lane)]))
            return lambda element: builder.gep(first, [builder.mul(INT64(element), element_stride)])

        _emit_program(builder, program, locate_elements(source), locate_elements(target))
    builder.ret_void()
    return function


def compile_programs(programs: Sequence[Program]) -> Callable[[int, View4D, View4D, Triple], None]:
    """Return the kernel function `run_program(index, source, target, (row_count, column_count, length))`.

    for row, column:
        for lane in range(0, length, LANES):
            target[row][column][:][lane] = programs[index](source[row][column][:][lane])
    """

    @intrinsic(types.none)
    def run_program(emitter: Emitter, index: int, source: View4D, target: View4D, counts: Triple) -> None:
        builder = emitter.builder
        exit_block = builder.append_basic_block()
        arguments = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [source, target, counts]))
        switch = builder.switch(index, exit_block)
        blocks: dict[Program, ir.Block] = {}
        for case, program in enumerate(programs):
            if program not in blocks:
                blocks[program] = builder.append_basic_block()
                builder.position_at_end(blocks[program])
                builder.call(_emit_loop_nest(builder.module, program, arguments.type), [arguments])
                builder.branch(exit_block)
            switch.add_case(INT64(case), blocks[program])
        builder.position_at_end(exit_block)

    return run_program
