"""What the front end asks of a back end, and the part of tile assignment that both share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from typing import Any

from tilemma.formats.elements import Element
from tilemma.ir import Index
from tilemma.language import tiles
from tilemma.language.source import Refusal
from tilemma.language.values import Expression, Mode, Number, Ref, Term, described, tensors_in, tile_shape
from tilemma.runtime.aligned import CACHE_LINE
from tilemma.tile.atoms import MmaAtom

Body = Callable[[Any], None]


class Machine(ABC):
    is_compiling: bool

    def __init__(self) -> None:
        self.where = ""  # the source line being run, for errors
        self.written: set[str | int] = set()
        self._roots = count()

    @abstractmethod
    def require(self, condition: Number, error: type[Exception], message: str) -> None: ...

    @abstractmethod
    def loop(self, start: Index, stop: Index, step: int, body: Body) -> None: ...

    @abstractmethod
    def parallel(self, tasks: Index, shared: Any, body: Callable[[Index, Any], None]) -> None:
        """Call `body(task, shared)`, where `shared` is a nest of tuples and dicts as the task sees it."""

    @abstractmethod
    def reserve(self, nbytes: int) -> Index:
        """The address of scratch memory that lasts as long as the kernel, or the parallel iteration."""

    @abstractmethod
    def read_number(self, cell: Ref) -> Number: ...

    @abstractmethod
    def write(self, target: Ref, value: Term) -> None:
        """Store a value of the target's type and shape that does not overlap it, unless element for element."""

    @abstractmethod
    def reduce(self, target: Ref, operation: str, value: Expression, axis: int) -> None: ...

    @abstractmethod
    def rearrange(self, target: Ref, source: Ref) -> None:
        """`write`, between tensors of the same shape of which either is packed."""

    @abstractmethod
    def multiply(self, atom: MmaAtom, sums: Ref, a: Ref, b: Ref) -> None:
        """Add A·B to a tile that overlaps neither."""

    def allocate(self, modes: tuple[Mode, ...], element: Element, nbytes: int, *, is_tile: bool = False) -> Ref:
        return Ref(self.reserve(nbytes), element, modes, next(self._roots), is_tile)

    def new_tile(self, shape: tuple[int, int], element: Element) -> Ref:
        rows, columns = shape
        pitch = columns * element.size
        pitch += CACHE_LINE * (pitch % (8 * CACHE_LINE) == 0)  # or its rows would share a few cache sets
        return self.allocate((Mode(rows, pitch), Mode(columns, element.size)), element, rows * pitch, is_tile=True)

    def evaluated(self, value: Ref | Expression) -> Ref:
        """A new tile that holds the value."""
        tile = self.new_tile(tile_shape(value), value.element.native)
        self.assign(tile, value)
        return tile

    def assign(self, target: Ref, value: Any) -> None:
        self.written.add(target.root)
        matrix = target.as_matrix()
        if target.is_packed or (isinstance(value, Ref) and value.is_packed):
            self._assign_packed(matrix, value)
            return
        term = tiles.fitted(value, matrix)
        assert isinstance(term, Expression)
        if any(ref.may_overlap(matrix) and not _is_same(ref, matrix) for ref in tensors_in(term)):
            term = tiles.fitted(self.evaluated(term), matrix)
        self.write(matrix, term)

    def _assign_packed(self, target: Ref, value: Any) -> None:
        if not isinstance(value, Ref):
            shape = tile_shape(target)
            value = self.evaluated(
                tiles.cast(tiles.fitted(value, self.new_tile(shape, target.element)), target.element)
            )
        source = value.as_matrix()
        if source.shape != target.shape or (source.element.is_float and not target.element.is_float):
            raise Refusal(f"{described(source)} cannot be copied to {described(target)}")
        self.rearrange(target, self.evaluated(source) if source.may_overlap(target) else source)


def _is_same(a: Ref, b: Ref) -> bool:
    return a.address is b.address and a.modes == b.modes and a.element == b.element
