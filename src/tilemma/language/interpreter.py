"""The slow, obvious back end: NumPy on gathered elements. Errors are raised where they happen."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tilemma.formats.dense import Array
from tilemma.formats.elements import Element, dtype_named
from tilemma.ir import Index
from tilemma.language.machine import Body, Machine
from tilemma.language.numbers import wrapped
from tilemma.language.values import BOOLEAN, Expression, Number, Ref, Term, tile_shape, working
from tilemma.tile.atoms import MmaAtom

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "negative": np.negative,
    "abs": np.abs,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "~": np.invert,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "exp": np.exp,
    "sqrt": np.sqrt,
}


def dtype_of(element: Element) -> np.dtype[Any]:
    dtype = dtype_named(element)
    return dtype.newbyteorder() if element.swapped else dtype


class _Cells:
    """Elements that begin at every byte of a range of memory."""

    def __init__(self, address: int, count: int, size: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (count,),
            "strides": (1,),
            "typestr": f"|V{size}",
        }


class Interpreter(Machine):
    is_compiling = False

    def __init__(self) -> None:
        super().__init__()
        self._memory: list[Array] = []

    def require(self, condition: Number, error: type[Exception], message: str) -> None:
        if not condition:
            raise error(f"{message}\n  {self.where}")

    def loop(self, start: Index, stop: Index, step: int, body: Body) -> None:
        for position in range(cast(int, start), cast(int, stop), step):
            held = len(self._memory)
            body(position)
            del self._memory[held:]  # no name outlives the iteration that made it

    def parallel(self, tasks: Index, shared: Any, body: Callable[[Index, Any], None]) -> None:
        self.loop(0, tasks, 1, lambda task: body(task, shared))

    def reserve(self, nbytes: int) -> Index:
        self._memory.append(np.zeros(nbytes, np.uint8))
        return int(self._memory[-1].ctypes.data)

    def read_number(self, cell: Ref) -> Number:
        number: Number = self.read(cell).astype(dtype_of(working(cell.element))).item()
        return number

    def write(self, target: Ref, value: Term) -> None:
        self._put(target, self._value(value, target.element))

    def reduce(self, target: Ref, operation: str, value: Expression, axis: int) -> None:
        values = np.broadcast_to(self._value(value, target.element), value.shape)
        with np.errstate(all="ignore"):
            self._put(target, _FUNCTIONS[operation].reduce(values, axis, values.dtype, keepdims=True))  # type: ignore[attr-defined]

    def rearrange(self, target: Ref, source: Ref) -> None:
        self.write(target, source)

    def multiply(self, atom: MmaAtom, sums: Ref, a: Ref, b: Ref) -> None:
        wide = np.float64 if sums.element.is_float else np.int64
        with np.errstate(all="ignore"):
            total = self.read(sums).astype(wide) + self.read(a).astype(wide) @ self.read(b).astype(wide)
        self._put(sums, _converted(total, sums.element))

    def read(self, tensor: Ref) -> Array:
        """A copy, with zeros beyond the edges."""
        result = np.zeros(cast(tuple[int, ...], tensor.shape), dtype_of(tensor.element))
        cells, offsets = _locate(tensor)
        result[tuple(map(slice, offsets.shape))] = cells[offsets]
        return result

    def _put(self, tensor: Ref, values: Array) -> None:
        cells, offsets = _locate(tensor)
        cells[offsets] = np.broadcast_to(values, tile_shape(tensor))[tuple(map(slice, offsets.shape))]

    def _value(self, term: Term, element: Element) -> Array:
        if isinstance(term, Ref):
            return _converted(self.read(term), element)
        if not isinstance(term, Expression):
            return _converted(np.array(wrapped(term) if type(term) is int else term), element)
        operation, operands = term.operation, term.operands
        if operation == "astype":
            result = self._value(operands[0], term.element)
        elif operation == "arange":
            result = np.arange(term.shape[1], dtype=np.int32)[None]
        elif term.table:
            result = self.read(term.table)[self._value(operands[0], working(cast(Ref, operands[0]).element))]
        else:
            assert term.operand_element
            values = [self._value(operand, term.operand_element) for operand in operands]
            with np.errstate(all="ignore"):
                is_choice = operation == "where"
                result = (
                    np.where(self._value(operands[0], BOOLEAN), *values[1:])
                    if is_choice
                    else _FUNCTIONS[operation](*values)
                )
        return _converted(np.asarray(result), element)


def _converted(values: Array, element: Element) -> Array:
    """Integers wrap. Floats become integers by truncation, saturating, with 0 for NaN."""
    dtype = dtype_of(element)
    with np.errstate(all="ignore"):
        if dtype.kind in "iu" and values.dtype.kind not in "iub":
            wide, limits = np.nan_to_num(values.astype(np.float64)), np.iinfo(dtype)
            inside = np.clip(wide, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
            return np.where(wide >= limits.max, np.array(limits.max, dtype), inside).astype(dtype)
        return values.astype(dtype)


def _locate(tensor: Ref) -> tuple[Array, Array]:
    """Memory, and the offsets in it of the tensor's elements inside its edges."""
    offsets = np.zeros((), np.int64)
    for mode in tensor.modes:
        positions = np.arange(cast(int, mode.inside))
        offsets = np.add.outer(
            offsets, positions % mode.group * mode.inner + positions // mode.group * cast(int, mode.stride)
        )
    low, high = (int(offsets.min()), int(offsets.max())) if offsets.size else (0, 0)
    cells = np.asarray(_Cells(cast(int, tensor.address) + low, high - low + 1, tensor.element.size))
    return cells.view(dtype_of(tensor.element)), offsets - low
