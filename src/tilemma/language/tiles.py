"""Build tile expressions, checking their shapes and types."""

from dataclasses import replace
from typing import Any

from tilemma.formats.elements import FLOAT32, FLOAT64, INT32, INT64, Element
from tilemma.language.numbers import BITWISE, COMPARISONS, kind_of
from tilemma.language.source import Refusal
from tilemma.language.values import BOOLEAN, Expression, Ref, Term, described, is_number, tile_shape, working

_RANKS = (BOOLEAN, INT32, INT64, FLOAT32, FLOAT64)


def term_of(value: Any) -> Term:
    if isinstance(value, Ref):
        if value.is_packed:
            raise Refusal("a packed tensor only serves tm.copy, tm.mma and tm.local_tile; compute on a plain tile")
        if 0 in tile_shape(value):
            raise Refusal(f"{described(value)} is empty; a tile has at least one element")
        return value.as_matrix()
    if isinstance(value, Expression) or is_number(value):
        return value  # type: ignore[no-any-return]
    raise Refusal(f"a number or a tile is needed here, not {described(value)}")


def broadcast(*terms: Term) -> tuple[int, int]:
    shapes = [tile_shape(term) for term in terms]
    rows, columns = ({shape[axis] for shape in shapes} - {1} or {1} for axis in (0, 1))
    if len(rows) > 1 or len(columns) > 1:
        raise Refusal(f"the shapes {' and '.join(map(str, shapes))} do not broadcast; extents must be equal, or 1")
    return rows.pop(), columns.pop()


def _promoted(*terms: Term, least: Element = BOOLEAN) -> Element:
    """A number takes a tile's type if that is of its kind, and otherwise asks only for 32 bits."""
    weak = {bool: BOOLEAN, int: INT32, float: FLOAT32}
    elements = [working(term.element) if isinstance(term, Ref | Expression) else weak[kind_of(term)] for term in terms]
    return max([least, *elements], key=_RANKS.index)


def apply(operation: str, *values: Any) -> Expression:
    terms = tuple(map(term_of, values))
    if operation in ("//", "%", "**"):
        raise Refusal(f"tiles have no {operation}; use *, /, shifts and &")
    is_logical = operation in (*BITWISE, "~", *COMPARISONS)
    element = _promoted(*terms, least=FLOAT32 if operation in ("/", "exp", "sqrt") else INT32)
    if operation in (*BITWISE, "~"):
        element = _promoted(*terms)
    if element.is_float and operation in (*BITWISE, "~", "<<", ">>"):
        raise Refusal(f"{operation} takes integers or comparisons; convert with .astype(np.int32)")
    result = BOOLEAN if is_logical and operation in COMPARISONS else element
    return Expression(operation, terms, result, broadcast(*terms), element)


def where(condition: Any, a: Any, b: Any) -> Expression:
    terms = term_of(condition), term_of(a), term_of(b)
    if _promoted(terms[0]) != BOOLEAN:
        raise Refusal(f"the condition is {described(condition)}; write a comparison, such as x != 0")
    element = _promoted(*terms[1:])
    return Expression("where", terms, element, broadcast(*terms), element)


def cast(value: Any, element: Element, shape: tuple[int, int] | None = None) -> Expression:
    term = term_of(value)
    return Expression("astype", (term,), element, shape or tile_shape(term))


def fitted(value: Any, target: Ref) -> Term:
    """A value as it is stored in `target`."""
    term, shape = term_of(value), tile_shape(target if target.is_packed else term_of(target))
    if broadcast(term, target) != shape:
        raise Refusal(f"{described(term)} does not fit {described(target)}")
    if _promoted(term).is_float and not target.element.is_float:
        raise Refusal(f"floats cannot be stored in {described(target)}; convert with .astype or int(...)")
    return replace(cast(term, target.element), shape=shape)
