"""The accumulator whose lanes run along K, for a B that is stored by columns and read only once."""

from tilemma.ir import Function, Value, Variable, concatenate
from tilemma.isa.base import Operand, RowSink, RowSource, Step, Tile


class DotGrid:
    """One vector of partial sums for each element of the tile, reduced when read. A step is a whole vector deep."""

    def __init__(self, function: Function, step: Step, tile: Tile) -> None:
        self.function, self.kind = function, step
        self.rows, self.columns = range(tile.rows), range(tile.columns)
        self.cells = {(row, column): Variable(function, step.sums_type) for row in self.rows for column in self.columns}

    def zero(self) -> None:
        for cell in self.cells.values():
            cell.value = self.function.constant(self.kind.sums_type, 0)

    def load(self, source: RowSource) -> None:
        zeros = self.function.constant(self.kind.sums_type.vector(len(self.columns)), 0)
        for row in self.rows:
            sums = source(row, 0)
            for column in self.columns:
                self.cells[row, column].value = sums.shuffle(
                    [column] + [len(self.columns)] * (self.kind.lanes - 1), zeros
                )

    def step(self, a: Operand, b: Operand, k: int) -> None:
        kind = self.kind
        assert kind.multiply
        depth = kind.lanes * kind.group
        factors = [a.block(row, 1, k, depth, kind.a) for row in self.rows]
        for column in self.columns:
            vector = b.block(column, 1, k, depth, kind.b)
            for row, factor in enumerate(factors):
                cell = self.cells[row, column]
                cell.value = kind.multiply(cell.value, factor, vector)

    def read_rows(self, sink: RowSink) -> None:
        """Each row is one vector, as wide as the tile."""
        for row in self.rows:
            sink(row, 0, concatenate([sum_lanes(self.cells[row, column].value) for column in self.columns]))


def sum_lanes(vector: Value) -> Value:
    """A vector of one lane, summed in a fixed order."""
    while (half := vector.type.lanes // 2) > 0:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector
