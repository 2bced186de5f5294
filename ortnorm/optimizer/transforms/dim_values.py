"""Emits the nodes that compute a symbolic dim at run time, from the earliest tensor that has it."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, get_broadcast_operands, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.polynomial import Polynomial, create_atom, get_atoms, get_terms, is_integral
from ortnorm.optimizer.replacement import ReplacementSubgraph, ValueCache


class _Origin(NamedTuple):
    value: ir.Value
    axis: int
    order: int


def _list_factors(term: Dim) -> list[Dim]:
    [(monomial, coefficient)] = get_terms(term).items()
    factors = [create_atom(atom) for atom, power in monomial for _ in range(int(power))]
    return factors if coefficient == 1 else [int(coefficient), *factors]


class DimEmitter:
    """It reuses what it has emitted, so the replacements must be committed in the order of one graph's nodes."""

    def __init__(self, analysis: GraphAnalysis, parent: "DimEmitter | None" = None) -> None:
        """`parent` is the emitter of the enclosing graph."""
        self._analysis = analysis
        self._origins: dict[Dim, _Origin] = dict(parent._origins) if parent else {}
        self._cache = ValueCache()

    def add_origins(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            for axis, dim in enumerate(self._analysis.get_shape(value) or () if value.name else ()):
                if not is_static(dim) and not self._has_origin(dim):
                    self._origins[dim] = _Origin(value, axis, len(self._origins))

    def get_sort_key(self, dim: Dim) -> tuple[list[int], float]:
        """Sets of dims have no reproducible order, and the optimized model must have one. Constants come first."""
        return sorted(origin.order for origin in self._find_origins(dim)), sum(get_terms(dim).values())

    def _has_origin(self, dim: Dim) -> bool:
        return dim in self._origins and self._origins[dim].value.graph is not None

    def _can_broadcast(self, dim: Dim) -> bool:
        """A broadcast is computed from its operands, because its own origin is often a tensor that fusion removes."""
        operands = get_broadcast_operands(dim)
        return len(operands) > 1 and all(map(self.can_emit, operands))

    def can_emit(self, dim: Dim) -> bool:
        if dim is None:
            return False
        if is_static(dim) or self._has_origin(dim) or self._can_broadcast(dim):
            return True
        atoms = [create_atom(atom) for atom in get_atoms(dim)]
        return is_integral(dim) and bool(atoms) and atoms != [dim] and all(map(self.can_emit, atoms))

    def _find_origins(self, dim: Dim) -> set[_Origin]:
        if self._can_broadcast(dim):
            return set().union(*map(self._find_origins, get_broadcast_operands(dim)))
        if self._has_origin(dim):
            return {self._origins[dim]}
        return set().union(*(self._find_origins(create_atom(atom)) for atom in get_atoms(dim)))

    def find_sources(self, dims: Iterable[Dim]) -> set[ir.Value]:
        """Return the tensors whose shapes `emit_dims` reads."""
        return {origin.value for dim in dims for origin in self._find_origins(dim)}

    def _emit_broadcast(self, replacement: ReplacementSubgraph, left: ir.Value, right: ir.Value) -> ir.Value:
        return replacement.add_op("Where", replacement.add_op("Equal", left, np.array([1])), right, left)

    def _emit_symbolic_dim(self, replacement: ReplacementSubgraph, dim: Dim) -> ir.Value:
        if self._can_broadcast(dim):
            vectors = (self.emit_dims(replacement, [operand]) for operand in get_broadcast_operands(dim))
            return reduce(partial(self._emit_broadcast, replacement), vectors)
        if self._has_origin(dim):
            value, axis, _ = self._origins[dim]
            shape = self._cache.get_value(replacement, value, lambda: replacement.add_op("Shape", value))
            return replacement.add_op("Gather", shape, np.array([axis]))
        terms = [Polynomial({term: count}) if term else int(count) for term, count in get_terms(dim).items()]
        op_type, operands = ("Add", terms) if len(terms) > 1 else ("Mul", _list_factors(dim))
        values = (self.emit_dims(replacement, [operand]) for operand in sorted(operands, key=self.get_sort_key))
        return reduce(partial(replacement.add_op, op_type), values)

    def emit_dims(self, replacement: ReplacementSubgraph, dims: Sequence[Dim]) -> ir.Value:
        """Return an int64 vector. `can_emit` must be true for each of `dims`."""
        if is_static(*dims):
            return replacement.add_constant(np.array(dims, np.int64), "dims")

        def create_value() -> ir.Value:
            if len(dims) == 1:
                return self._emit_symbolic_dim(replacement, dims[0])
            return replacement.add_op("Concat", *(self.emit_dims(replacement, [dim]) for dim in dims), axis=0)

        return self._cache.get_value(replacement, tuple(dims), create_value)
