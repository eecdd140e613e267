"""What a kernel's names can hold besides constants: numbers, tensors and tile expressions.

A number is Python's when it is known, which in the interpreter is always, and otherwise an IR value.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilemma.formats.elements import FLOAT32, FLOAT64, INT32, INT64, Element
from tilemma.ir import Index, Value
from tilemma.language.source import Refusal

Number: TypeAlias = bool | int | float | Value
BOOLEAN = Element("bool", "unsigned", 8)


@dataclass(frozen=True, eq=False)
class Mode:
    """One dimension, `(group, rest):(inner, stride)` in bytes. Positions from `valid` on read 0 and are not written."""

    extent: Index
    stride: Index
    valid: Index | None = None
    group: int = 1
    inner: int = 0

    @property
    def inside(self) -> Index:
        return self.extent if self.valid is None else self.valid


@dataclass(frozen=True, eq=False)
class Ref:
    """A tensor. `root` is the parameter that it views, or the number of a piece of scratch memory."""

    address: Index
    element: Element
    modes: tuple[Mode, ...]
    root: str | int
    is_tile: bool = False  # a value that assignment copies, rather than a view

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(mode.extent for mode in self.modes)

    @property
    def is_packed(self) -> bool:
        return any(mode.group > 1 for mode in self.modes)

    @property
    def transposed(self) -> Ref:
        return replace(self, modes=self.modes[::-1], is_tile=False)

    def may_overlap(self, other: Ref) -> bool:
        return self.root == other.root or (isinstance(self.root, str) and isinstance(other.root, str))

    def as_matrix(self) -> Ref:
        """With two modes of constant extent, as tile operations need."""
        if len(self.modes) > 2 or not all(isinstance(extent, int) for extent in self.shape):
            raise Refusal("a tile has one or two constant extents; cut one from this tensor with tm.local_tile")
        return (
            self if len(self.modes) == 2 else replace(self, modes=(*[Mode(1, 0)] * (2 - len(self.modes)), *self.modes))
        )


@dataclass(frozen=True, eq=False)
class Expression:
    """Element-wise work that has not been done yet, so that a whole statement becomes one loop."""

    operation: str
    operands: tuple[Term, ...]
    element: Element
    shape: tuple[int, int]
    operand_element: Element | None = None  # what the operands are converted to first
    table: Ref | None = None


Term: TypeAlias = Number | Ref | Expression


def working(element: Element) -> Element:
    """The type in which an element takes part in arithmetic."""
    if element == BOOLEAN:
        return element
    if element.is_float:
        return FLOAT64 if element.bits == 64 else FLOAT32
    return INT32 if element.bits < 32 or element.native == INT32 else INT64


def tile_shape(term: Term) -> tuple[int, int]:
    if isinstance(term, Ref):
        rows, columns = term.as_matrix().shape
        assert isinstance(rows, int) and isinstance(columns, int)
        return rows, columns
    return term.shape if isinstance(term, Expression) else (1, 1)


def tensors_in(term: Term) -> list[Ref]:
    if isinstance(term, Expression):
        return [ref for operand in (*term.operands, term.table or 0) for ref in tensors_in(operand)]
    return [term] if isinstance(term, Ref) else []


def is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float | Value)


def described(value: Any) -> str:
    if isinstance(value, Ref | Expression):
        extents = ", ".join(str(extent) if isinstance(extent, int) else "?" for extent in value.shape)
        return f"a {value.element} {'tensor' if isinstance(value, Ref) and not value.is_tile else 'tile'} ({extents})"
    if isinstance(value, Value):
        return f"a run-time {'float' if value.type.is_float else 'bool' if value.type.bits == 1 else 'int'}"
    return f"{type(value).__name__} {value!r}"
