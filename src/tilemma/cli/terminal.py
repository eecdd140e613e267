"""Text that reads the same on a terminal and in a pipe."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def one_line(text: str) -> str:
    """Spell out line breaks and control characters, which a file's name may hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text.strip())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, numeric: Sequence[str] = ()) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numeric else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    # Wider than any of our tables, so that a narrow window never cuts a figure short.
    Console(width=200).print(table)


def figure(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
