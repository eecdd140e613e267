"""The accumulators of lane-wise and scalar instructions: grids of registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilemma.ir import I64, Function, Value, Variable, concatenate

if TYPE_CHECKING:
    from tilemma.isa.base import Operand, RowSink, RowSource, Step, Tile


class VectorGrid:
    """Lanes run along the columns: each step multiplies one value of A per row by vectors of B."""

    def __init__(self, function: Function, step: Step, tile: Tile) -> None:
        self.function, self.kind = function, step
        self.rows, self.columns = range(tile.rows), range(0, tile.columns, step.lanes)
        self.cells = {(row, column): Variable(function, step.sums_type) for row in self.rows for column in self.columns}

    def zero(self) -> None:
        self.load(lambda _row, _column: self.function.constant(self.kind.sums_type, 0))

    def load(self, source: RowSource) -> None:
        for (row, column), cell in self.cells.items():
            cell.value = source(row, column)

    def step(self, a: Operand, b: Operand, k: int) -> None:
        kind = self.kind
        assert kind.multiply
        vectors = {column: b.block(column, kind.lanes, k, kind.group, kind.b) for column in self.columns}
        for row in self.rows:
            factor = self.row_factor(a, row, k)
            for column, vector in vectors.items():
                cell = self.cells[row, column]
                cell.value = kind.multiply(cell.value, factor, vector)

    def row_factor(self, a: Operand, row: int, k: int) -> Value:
        return a.splat(row, self.kind.lanes, k, self.kind.group, self.kind.a)

    def read_rows(self, sink: RowSink) -> None:
        for (row, column), cell in self.cells.items():
            sink(row, column, cell.value)


class ScalarGrid:
    """int64 sums that stay in general registers until they are read, two to a vector."""

    def __init__(self, function: Function, step: Step, tile: Tile) -> None:
        self.function, self.kind = function, step
        self.rows, self.columns = range(tile.rows), range(tile.columns)
        self.cells = {(row, column): Variable(function, I64) for row in self.rows for column in self.columns}

    def zero(self) -> None:
        for cell in self.cells.values():
            cell.value = self.function.index(0)

    def load(self, source: RowSource) -> None:
        for row in self.rows:
            for column in self.columns[::2]:
                pair = source(row, column)
                self.cells[row, column].value, self.cells[row, column + 1].value = pair.lane(0), pair.lane(1)

    def step(self, a: Operand, b: Operand, k: int) -> None:
        factors = [b.block(column, 1, k, 1, self.kind.sums).lane(0) for column in self.columns]
        for row in self.rows:
            factor = a.block(row, 1, k, 1, self.kind.sums).lane(0)
            for column in self.columns:
                self.cells[row, column].value += factor * factors[column]

    def read_rows(self, sink: RowSink) -> None:
        for row in self.rows:
            for column in self.columns[::2]:
                sink(row, column, concatenate([self.cells[row, column + lane].value.splat(1) for lane in (0, 1)]))
