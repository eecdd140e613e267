"""The store emitter: rows of sums pass through the epilogue's steps and are written in the result's type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilemma.codegen.activations import ACTIVATIONS
from tilemma.codegen.view import View
from tilemma.formats.elements import Element
from tilemma.ir import Index, Value


@dataclass(frozen=True)
class Place:
    """Where one vector of the result lies, and the type in which the epilogue works."""

    row: Index
    column: Index
    lanes: int
    valid: Index | None
    element: Element

    def locate(self, matrix: View) -> View:
        return matrix.moved(self.column, self.row).bounded(outer=self.valid)

    def read(self, matrix: View) -> Value:
        return self.locate(matrix).block(0, self.lanes, 0, 1, self.element)


class EpilogueStep(Protocol):
    def apply(self, vector: Value, place: Place) -> Value: ...


@dataclass(frozen=True)
class Scale:
    factor: Value

    def apply(self, vector: Value, place: Place) -> Value:
        return vector * self.factor


@dataclass(frozen=True)
class Add:
    """Add a matrix, or a multiple of one: a bias, or the old result."""

    matrix: View
    factor: Value | None = None

    def apply(self, vector: Value, place: Place) -> Value:
        term = place.read(self.matrix)
        return vector + (term if self.factor is None else term * self.factor)


@dataclass(frozen=True)
class Activate:
    name: str
    target: View

    def apply(self, vector: Value, place: Place) -> Value:
        return ACTIVATIONS[self.name](self.target.unit, vector)


def emit_store(
    target: View, sums: View, rows: Index, columns: Index, working: Element, steps: Sequence[EpilogueStep] = ()
) -> None:
    """Both views are addressed (column, row), and may be the same memory. Steps compute in `working`."""
    function = target.base.function
    lanes = target.unit.nbytes // working.size
    whole = columns // lanes * lanes

    def finish(place: Place) -> None:
        vector = place.read(sums)
        for step in steps:
            vector = step.apply(vector, place)
        place.locate(target).write(0, 0, vector, working)

    with function.loop(0, rows) as row:
        with function.loop(0, whole, lanes) as column:
            finish(Place(row, column, lanes, None, working))
        if not isinstance(columns, int) or columns % lanes:
            with function.when(whole < columns):
                finish(Place(row, whole, lanes, columns - whole, working))
