"""A function's syntax tree, and errors that point into it."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any


class KernelError(TypeError):
    """A kernel is outside the language, or mistakes a type or shape. The message gives the file, line and text."""


KernelError.__module__ = "tilemma"


class Refusal(Exception):
    """What is wrong and what to write instead. The front end adds where."""


@dataclass(frozen=True)
class Source:
    function: Any
    tree: ast.FunctionDef
    lines: list[str]
    first_line: int

    def where(self, node: ast.AST) -> str:
        line = getattr(node, "lineno", 1)
        path, name = self.function.__code__.co_filename, self.function.__name__
        return f'File "{path}", line {self.first_line + line - 1}, in {name}\n    {self.lines[line - 1].strip()}'


def source_of(function: FunctionType) -> Source:
    try:
        lines, first_line = inspect.getsourcelines(function.__code__)
        text = "".join(lines)
        # Dedenting would fail on a comment or string that starts further left, so nest the text instead.
        is_nested = text != textwrap.dedent(lines[0]) + "".join(lines[1:])
        tree: Any = ast.increment_lineno(ast.parse("if 1:\n" + text), -1).body[0] if is_nested else ast.parse(text)
    except (OSError, SyntaxError):
        raise KernelError(
            f"the source of {function.__name__} cannot be read; define it in a file or a notebook"
        ) from None
    definition = tree.body[0]
    if not isinstance(definition, ast.FunctionDef):
        raise KernelError(f"{function.__name__} must be defined with a plain `def`")
    return Source(function, definition, lines, first_line)


def assigned_names(statements: Iterable[ast.stmt]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return list(
        dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )
