"""Reading a layout from the text that it prints as."""

import re
from collections import deque
from typing import NoReturn

from tilemma.layout.layout import Layout, cosize, size
from tilemma.layout.tuples import MAX_DEPTH, IntTuple

MAX_CHARACTERS = 4096
MAX_VALUE = 2**63 - 1

# CuTe's C++ prints a compile-time integer with a leading underscore.
_TOKEN = re.compile(r"_?(?P<number>-?[0-9]+)|\S")


def parse_layout(text: str) -> Layout:
    """Return the layout that prints as `text`, such as `"(16,(2,4)):(2,(1,32))"`. Spaces may surround any part.

    The limits are 4096 characters, 16 levels of nesting, and 2**63 − 1 for each number, the size and the cosize.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a str such as '(4,8):(8,1)', got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"layout text has {len(text)} characters; at most {MAX_CHARACTERS} are allowed")
    reader = _Reader(text)
    shape = reader.value(0)
    if not reader.take(":"):
        reader.refuse("':' and a stride")
    stride = reader.value(0)
    if reader.tokens:
        reader.refuse("the end")
    layout = Layout(shape, stride)
    if max(size(layout), cosize(layout)) > MAX_VALUE:
        raise ValueError("layout is too large; its size and cosize must each be at most 2**63 - 1")
    return layout


class _Reader:
    def __init__(self, text: str) -> None:
        self.tokens = deque(_TOKEN.finditer(text))

    def value(self, depth: int) -> IntTuple:
        if not self.take("("):
            return self._number()
        if depth == MAX_DEPTH:
            raise ValueError(f"layout text is nested too deeply; at most {MAX_DEPTH} levels are allowed")
        items = []
        while not self.take(")"):
            items.append(self.value(depth + 1))
            if self.take(")"):
                break
            if not self.take(","):
                self.refuse("',' or ')'")
        return tuple(items)

    def take(self, mark: str) -> bool:
        if found := bool(self.tokens) and self.tokens[0][0] == mark:
            self.tokens.popleft()
        return found

    def refuse(self, wanted: str) -> NoReturn:
        found = f"{self.tokens[0][0][:24]!r} at character {self.tokens[0].start() + 1}" if self.tokens else "the end"
        raise ValueError(f"layout text needs {wanted}, but has {found}; write shape:stride, as in (4,(2,3)):(2,(1,8))")

    def _number(self) -> int:
        if not self.tokens or self.tokens[0]["number"] is None:
            self.refuse("an integer or '('")
        if abs(number := int(self.tokens[0]["number"])) > MAX_VALUE:
            self.refuse("an integer of magnitude at most 2**63 - 1")
        self.tokens.popleft()
        return number
