"""Pictures of a layout's offsets, as text and as SVG."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilemma.layout.offsets import offset, product
from tilemma.layout.tuples import IntTuple, leaves, modes, tuple_text

MAX_CELLS = 65536
_PREVIEW_SIDE = 64

# Pixels. A monospaced character is about 0.6 of the font size wide.
_FONT, _CHARACTER, _ROW, _MARGIN = 12, 7.3, 22, 12
# Light enough for dark text, and running from cool to warm as offsets rise.
_RAMP = ((132, 176, 240), (150, 222, 205), (250, 243, 165), (250, 188, 130), (240, 140, 150))


class Grid(NamedTuple):
    """Offsets by row and column. A `group` is the length of a nested mode's first part, which is ruled off."""

    title: str
    cells: list[list[int]]
    row_group: int
    column_group: int


def grid_of(shape: IntTuple, stride: IntTuple, label: str = "", *, preview: bool = False) -> Grid:
    """Return the grid that has mode 0 down and the other modes across; one mode alone runs across.

    A `preview` is cut to its top left corner where a full grid would be refused for its size.
    """
    title = f"{label} {tuple_text(shape)}:{tuple_text(stride)}".lstrip()
    if product(shape) == 0:
        return Grid(f"{title} (empty)", [], 1, 1)
    shapes, strides = modes(shape), modes(stride)
    if len(shapes) < 2:
        shapes, strides = (1, *shapes), (0, *strides)
    rows, columns = product(shapes[0]), product(shapes[1:])
    if preview and max(rows, columns) > _PREVIEW_SIDE:
        whole = f"{rows} x {columns}"
        rows, columns = min(rows, _PREVIEW_SIDE), min(columns, _PREVIEW_SIDE)
        title += f" (the first {rows} x {columns} of {whole})"
    if rows * columns > MAX_CELLS:
        raise ValueError(f"{title} has {rows * columns} elements; at most {MAX_CELLS} can be drawn, so draw one tile")
    down = [offset(row, shapes[0], strides[0]) for row in range(rows)]
    across = [offset(column, shapes[1:], strides[1:]) for column in range(columns)]
    return Grid(title, [[start + step for step in across] for start in down], _group(shapes[0]), _group(shapes[1:]))


def grid_text(grid: Grid) -> str:
    """Return the title, then the offsets under their column numbers and beside their row numbers."""
    if not grid.cells:
        return grid.title
    width, side = _digits(grid), len(str(len(grid.cells) - 1))

    def line(values: Sequence[int], bar: str) -> str:
        groups = (values[start : start + grid.column_group] for start in range(0, len(values), grid.column_group))
        return f" {bar} ".join(" ".join(f"{value:>{width}}" for value in group) for group in groups)

    rule = " " * side + " +-" + "".join("+" if mark == "|" else "-" for mark in line(grid.cells[0], "|"))
    lines = [grid.title, " " * (side + 3) + line(range(len(grid.cells[0])), " ")]
    for row, values in enumerate(grid.cells):
        if row % grid.row_group == 0:
            lines.append(rule)
        lines.append(f"{row:>{side}} | {line(values, '|')}")
    return "\n".join(lines)


def grids_svg(grids: Sequence[Grid]) -> str:
    """Return one SVG picture of `grids`, each below the last."""
    parts, width, top = [], 0, _MARGIN
    for grid in grids:
        left, cell = _measure(grid)
        parts += [f'<g transform="translate({_MARGIN} {top})">', *_panel(grid), "</g>"]
        columns = len(grid.cells[0]) if grid.cells else 0
        width = max(width, left + cell * columns, round(len(grid.title) * _CHARACTER))
        top += _ROW * (len(grid.cells) + 2) + _MARGIN
    width += 2 * _MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" viewBox="0 0 {width} {top}" '
        f'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="{_FONT}" text-anchor="middle">'
    )
    return "\n".join([opening, f'<rect width="{width}" height="{top}" fill="#fff"/>', *parts, "</svg>\n"])


def _panel(grid: Grid) -> Iterator[str]:
    title = grid.title.replace("&", "&amp;").replace("<", "&lt;")
    yield f'<text y="{_FONT}" text-anchor="start" font-weight="bold">{title}</text>'
    if not grid.cells:
        return
    (left, cell), top = _measure(grid), 2 * _ROW
    xs = range(left, left + cell * len(grid.cells[0]), cell)
    ys = range(top, top + _ROW * len(grid.cells), _ROW)
    baseline = (_ROW + _FONT) // 2 - 2
    for column, x in enumerate(xs):
        yield f'<text x="{x + cell // 2}" y="{_ROW + baseline}" fill="#666">{column}</text>'
    # Colour by rank, so that padding or one huge stride does not flatten the rest into a single shade.
    distinct = sorted({value for values in grid.cells for value in values})
    colours = {value: _colour(rank / len(distinct)) for rank, value in enumerate(distinct)}
    for row, (y, values) in enumerate(zip(ys, grid.cells, strict=True)):
        yield f'<text x="{left - 6}" y="{y + baseline}" text-anchor="end" fill="#666">{row}</text>'
        for x, value in zip(xs, values, strict=True):
            yield (
                f'<rect x="{x}" y="{y}" width="{cell}" height="{_ROW}" fill="{colours[value]}" stroke="#fff"/>'
                f'<text x="{x + cell // 2}" y="{y + baseline}">{value}</text>'
            )
    rules = [f"M{x} {top}V{ys.stop}" for x in (*xs[:: grid.column_group], xs.stop)]
    rules += [f"M{left} {y}H{xs.stop}" for y in (*ys[:: grid.row_group], ys.stop)]
    yield f'<path d="{"".join(rules)}" fill="none" stroke="#333" stroke-width="1.5" stroke-linecap="square"/>'


def _measure(grid: Grid) -> tuple[int, int]:
    """Return the widths of the row numbers and of a cell."""
    if not grid.cells:
        return 0, 0
    return round(len(str(len(grid.cells) - 1)) * _CHARACTER) + 6, max(_ROW, round(_digits(grid) * _CHARACTER) + 10)


def _digits(grid: Grid) -> int:
    extremes = (min(map(min, grid.cells)), max(map(max, grid.cells)), len(grid.cells[0]) - 1)
    return max(len(str(value)) for value in extremes)


def _group(shape: IntTuple) -> int:
    return next((extent for extent in leaves(shape) if extent > 1), 1)


def _colour(fraction: float) -> str:
    stop, blend = divmod(fraction * (len(_RAMP) - 1), 1)
    channels = zip(_RAMP[int(stop)], _RAMP[int(stop) + 1], strict=True)
    return "#" + "".join(f"{round(low + (high - low) * blend):02x}" for low, high in channels)
