"""Every size in a range, in search of cliffs between the suite's rows."""

from collections.abc import Iterator, Sequence
from itertools import product

from tilemma.bench import suite
from tilemma.bench.suite import Row

_FLOOR = 0.9
_USUAL_DTYPES = ("f32", "f64")


def _rows(dtypes: Sequence[str], step: int) -> Iterator[Row]:
    groups = (
        ("rows", [(m, 1024, 1024) for m in range(1, 65, step)], 2048),
        ("square", [(size, size, size) for size in range(1, 301, step)], 1024),
    )
    for dtype, (group, shapes, power_of_two) in product(dtypes, groups):
        storages = [(a, b, None) for a, b in product((False, True), repeat=2)]
        for (a, b, leading), shape in product([*storages, (False, False, power_of_two)], shapes):
            yield Row(group, dtype, shape, _FLOOR, _FLOOR, transposed_a=a, transposed_b=b, leading=leading)


def select(filters: Sequence[str], step: int = 1) -> list[Row]:
    """The points that match some filter, series by series. A filter that names no dtype means the usual ones."""
    chosen: set[Row] = set()
    for text in filters or [""]:
        named = [word for word in text.lower().split() if word in suite.DTYPE_NAMES]
        chosen.update(suite.select([text], list(_rows(named or _USUAL_DTYPES, step))))
    return [row for row in _rows(list(suite.DTYPE_NAMES), step) if row in chosen]
