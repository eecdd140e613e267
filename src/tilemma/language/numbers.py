"""Arithmetic on single numbers, the same whether they are known or not.

Integers have 64 bits and wrap, floats are IEEE doubles, and `//` and `%` round down as Python's do.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemma.ir import BOOL, F64, I64, Function, Value, select
from tilemma.language.source import Refusal
from tilemma.language.values import Number

Require = Callable[[Number, type[Exception], str], None]
COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
PLAIN = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, **BITWISE}


def kind_of(number: Number) -> type:
    if isinstance(number, Value):
        return float if number.type.is_float else bool if number.type == BOOL else int
    return type(number)


def wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def as_value(function: Function, number: Number) -> Value:
    return (
        number
        if isinstance(number, Value)
        else function.constant({bool: BOOL, int: I64}.get(type(number), F64), number)
    )


def converted(number: Number, kind: type) -> Number:
    """A float becomes an integer by truncation, saturating, with 0 for NaN."""
    if kind_of(number) is kind:
        return number
    if kind is bool:
        return compare("!=", number, 0)
    if not isinstance(number, Value):
        if kind is int and isinstance(number, float):
            return int(min(max(number, -(2**63)), 2**63 - 1)) if number == number else 0
        return kind(number)  # type: ignore[no-any-return]
    if kind is int and number.type.is_float:
        return number.function.call("llvm.fptosi.sat.i64.f64", I64, number)
    return number.cast(F64 if kind is float else I64)


def _alike(a: Number, b: Number, least: type = int) -> tuple[Any, Any, type]:
    kind = float if float in (kind_of(a), kind_of(b), least) else int
    a, b = converted(a, kind), converted(b, kind)
    for either in (a, b):
        if isinstance(either, Value):
            return as_value(either.function, a), as_value(either.function, b), kind
    return a, b, kind


def compare(symbol: str, a: Number, b: Number) -> Number:
    x, y, _ = _alike(a, b)
    name = COMPARISONS[symbol]
    result: Number = (
        getattr(x, name)(y) if isinstance(x, Value) and name in ("eq", "ne") else getattr(operator, name)(x, y)
    )
    return result


def choose(condition: Number, a: Number, b: Number) -> Number:
    x, y, _ = (a, b, bool) if kind_of(a) is kind_of(b) is bool else _alike(a, b)
    if not isinstance(condition, Value):
        return x if condition else y
    return select(condition, as_value(condition.function, x), as_value(condition.function, y))


def both(a: Number, b: Number) -> Number:
    if not isinstance(a, Value):
        return b if a else False
    return a & b if isinstance(b, Value) else a if b else False


def extreme(symbol: str, a: Number, b: Number) -> Number:
    """`b` if `b symbol a`, as Python's `min` and `max` choose."""
    return choose(compare(symbol, b, a), b, a)


def arithmetic(symbol: str, a: Number, b: Number, require: Require) -> Number:
    if symbol in BITWISE and kind_of(a) is kind_of(b) is bool:
        return compare("!=", arithmetic(symbol, converted(a, int), b, require), 0)
    x, y, kind = _alike(a, b, float if symbol == "/" else int)
    if symbol == "**":
        return _power(a, b, require)
    if kind is float:
        if symbol not in ("+", "-", "*", "/"):
            raise Refusal(f"{symbol} takes integers; convert with int(...)")
        with np.errstate(all="ignore"):
            return PLAIN[symbol](x, y) if isinstance(x, Value) else float(PLAIN[symbol](np.float64(x), y))
    if symbol in PLAIN:
        result = PLAIN[symbol](x, y)
    elif symbol in ("//", "%"):
        require(compare("!=", b, 0), ZeroDivisionError, "integer division or modulo by zero")
        result = (divmod(x, y or 1) if isinstance(x, int) else _divide(x, y))[symbol == "%"]
    else:
        require(compare(">=", b, 0), ValueError, "negative shift count")
        result = (
            shifted(symbol, x, y) if isinstance(x, Value) else x << min(abs(y), 64) if symbol == "<<" else x >> abs(y)
        )
    return result if isinstance(result, Value) else wrapped(result)


def shifted(symbol: str, x: Value, count: Value) -> Value:
    """A count beyond the width, or below 0, shifts everything out."""
    last = x.type.bits - 1
    fits = (count >= 0) & (count <= last)
    count = select(fits, count, last)
    return select(fits, x << count, 0) if symbol == "<<" else x >> count


def _divide(x: Value, y: Value) -> tuple[Value, Value]:
    # The hardware traps on the least integer over -1.
    truncated = select(y.eq(-1), -x, x.function.instruction(I64, f"sdiv {x}, {select(y.eq(-1), 1, y).text}"))
    quotient = truncated - ((truncated * y).ne(x) & ((x ^ y) < 0)).cast(I64)
    return quotient, x - quotient * y


def _power(base: Number, exponent: Number, require: Require) -> Number:
    if type(exponent) is not int or not 0 <= exponent <= 64:
        raise Refusal("** takes a constant exponent from 0 to 64; use tm.sqrt, division, or a constant set outside")
    result = converted(1, float if kind_of(base) is float else int)
    for _ in range(exponent):
        result = arithmetic("*", result, base, require)
    return result
