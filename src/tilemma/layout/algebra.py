"""Coalescing, composition, complement and inverses. Each obeys the law in its docstring or raises `ValueError`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tilemma.layout.layout import Layout, size
from tilemma.layout.slicing import Leaf, Mode, merged_leaves
from tilemma.layout.tuples import MAX_DEPTH, IntTuple, checked_int, checked_tuple, leaves, modes

Tiler: TypeAlias = "Layout | int | Sequence[Tiler]"
CheckedTiler: TypeAlias = "Layout | tuple[CheckedTiler, ...]"


def coalesce(layout: Layout, profile: Any = None) -> Layout:
    """Return the flat layout with the fewest modes such that `result(i) == layout(i)`.

    With a tuple as `profile`, such as `(1, 1)`, each mode that it names is coalesced alone. Only its nesting counts.
    """
    require_layout(layout)
    if profile is not None and isinstance(profile := checked_tuple(profile, "profile"), tuple):
        return by_mode(coalesce, layout, profile, "profile")
    if size(layout) == 0:
        return Layout(0, 0)
    return Layout(*_as_mode(merged_leaves(layout.shape, layout.stride)))


def composition(layout: Layout, tiler: Tiler) -> Layout:
    """Return the layout with `result(c) == layout(tiler(c))` for every coordinate `c` of `tiler`.

    An integer `n` stands for `n:1`, and a tuple composes mode by mode. Past its size, `layout` carries on along its
    last mode that is longer than 1.
    """
    require_layout(layout)
    inner = checked_tiler(tiler)
    if isinstance(inner, tuple):
        return by_mode(composition, layout, inner)
    if size(inner) == 0:
        return Layout(inner.shape, _zeros_like(inner.shape))
    try:
        return Layout(*_Composer(layout).compose(inner.shape, inner.stride))
    except ValueError as error:
        raise ValueError(f"cannot compose {layout} with {inner}: {error}") from None


def complement(layout: Layout, bound: int = 1) -> Layout:
    """Return the increasing layout whose offsets, added to those of `layout`, give each of 0 … n − 1 once.

    n is the least such count that is at least `bound`. Modes of stride 0 are ignored.
    """
    require_layout(layout)
    if (bound := checked_int(bound, "bound")) < 0:
        raise ValueError(f"bound must be 0 or more, got {bound}")
    holes, span = gaps(layout, exact=True)
    return coalesce(flat_layout([*holes, (-(-bound // span), span)]))


def right_inverse(layout: Layout) -> Layout:
    """Return a layout with `layout(result(i)) == i`, covering the run of offsets 0, 1, 2 … that whole modes make."""
    require_layout(layout)
    if size(layout) == 0:
        return Layout(0, 0)
    found, covered = [], 1
    for stride, extent, weight in _by_stride(layout):
        if stride == covered:
            found.append((extent, weight))
            covered *= extent
    return coalesce(flat_layout(found))


def left_inverse(layout: Layout) -> Layout:
    """Return a layout with `result(layout(i)) == i`. Its value at an offset that `layout` skips means nothing."""
    require_layout(layout)
    if size(layout) == 0:
        return Layout(0, 0)
    found, below, last_extent, last_weight = [], 1, 1, 0
    for stride, extent, weight in _by_stride(layout):
        if stride < below * last_extent or stride % below:
            raise ValueError(
                f"cannot find a left inverse of {layout}: in rising order, each stride must be a multiple of the one "
                f"before and step past that whole mode, but {stride} is not a multiple of {below} "
                f"that is at least {below * last_extent}"
            )
        found.append((stride // below, last_weight))
        below, last_extent, last_weight = stride, extent, weight
    return coalesce(flat_layout([*found, (last_extent, last_weight)]))


def gaps(layout: Layout, *, exact: bool) -> tuple[list[Leaf], int]:
    """Return the modes that fit between those of `layout`, and the span of both; `exact` ones leave nothing over."""
    if size(layout) == 0:
        raise ValueError(f"{layout} is empty, so it has no complement and cannot be a tile")
    holes, span = [], 1
    for stride, extent, _ in _by_stride(layout):
        if stride == 0:
            continue
        if stride < span or (exact and stride % span):
            raise ValueError(
                f"{layout} has no complement, so it cannot be a tile: the stride of {extent}:{stride} must be "
                f"{'a positive multiple of' if exact else 'at least'} {span}, the span of the modes with lower strides"
            )
        holes.append((stride // span, span))
        span = extent * stride
    return holes, span


def require_layout(value: object) -> None:
    if not isinstance(value, Layout):
        raise TypeError(f"layout must be a Layout from make_layout or a tensor's .layout, got {type(value).__name__}")


def checked_tiler(tiler: Any, depth: int = 0) -> CheckedTiler:
    """Return a user's tiler as a layout or nested tuples of layouts."""
    if isinstance(tiler, Layout):
        return tiler
    if not isinstance(tiler, tuple | list):
        return Layout(checked_int(tiler, "a tiler that is not a Layout or a tuple"), 1)
    if depth == MAX_DEPTH:
        raise ValueError(f"tiler is nested too deeply; at most {MAX_DEPTH} levels are allowed")
    return tuple(checked_tiler(mode, depth + 1) for mode in tiler)


def by_mode(
    operation: Callable[[Layout, Any], Layout], layout: Layout, arguments: tuple[Any, ...], name: str = "tiler"
) -> Layout:
    """Apply `operation` to each leading mode and its argument, and keep the other modes."""
    parts = split_modes(layout)
    if len(arguments) > len(parts):
        raise ValueError(f"{name} {arguments} has {len(arguments)} modes, but {layout} allows at most {len(parts)}")
    return join_modes([*map(operation, parts, arguments), *parts[len(arguments) :]])


def split_modes(layout: Layout) -> list[Layout]:
    return list(map(Layout, modes(layout.shape), modes(layout.stride)))


def join_modes(parts: Sequence[Layout]) -> Layout:
    return Layout([part.shape for part in parts], [part.stride for part in parts])


def flat_layout(pairs: Iterable[Leaf]) -> Layout:
    return Layout(*_as_mode(list(pairs)))


class _Composer:
    """Reads indices of the outer layout as numbers with one digit per mode.

    The outer layout is linear over sums of indices that carry from no digit into the next. So each inner mode is cut
    into runs that do not carry, and all the runs draw on one allowance per digit.
    """

    def __init__(self, outer: Layout) -> None:
        if size(outer) == 0:
            raise ValueError("the first layout is empty, so the second must be too")
        *self._bounded, (_, self._last_stride) = merged_leaves(outer.shape, outer.stride) or [(1, 0)]
        self._room = [extent - 1 for extent, _ in self._bounded]

    def compose(self, shape: Any, stride: Any) -> Mode:
        if isinstance(shape, tuple):
            parts = list(map(self.compose, shape, stride))
            return tuple(part[0] for part in parts), tuple(part[1] for part in parts)
        if stride < 0 and shape > 1:
            raise ValueError(f"mode {shape}:{stride} gives negative indices; the second layout needs strides from 0 up")
        runs, left, step = [], shape, stride
        while left > 1:
            digits, offset = self._digits(step)
            fits = (-(-extent // digit) for (extent, _), digit in zip(self._bounded, digits, strict=True) if digit)
            count = min([left, *fits])
            if left % count:
                raise ValueError(
                    f"mode {shape}:{stride} crosses a mode boundary of the first layout after {shape // left * count} "
                    f"elements, which does not divide {shape}; choose an extent and stride that divide its modes"
                )
            self._spend(digits, count - 1)
            runs.append((count, offset))
            left, step = left // count, step * count
        return _as_mode(runs)

    def _digits(self, index: int) -> tuple[list[int], int]:
        """Return the bounded digits of `index`, and its offset."""
        digits, offset = [], 0
        for extent, stride in self._bounded:
            index, digit = divmod(index, extent)
            digits.append(digit)
            offset += digit * stride
        return digits, offset + index * self._last_stride

    def _spend(self, digits: list[int], times: int) -> None:
        for place, digit in enumerate(digits):
            self._room[place] -= digit * times
            if self._room[place] < 0:
                extent, stride = self._bounded[place]
                raise ValueError(
                    f"the second layout's steps add up past the end of mode {extent}:{stride} and carry into the "
                    "next; choose steps that together stay within each mode"
                )


def _by_stride(layout: Layout) -> list[tuple[int, int, int]]:
    """Return (stride, extent, weight in the index) of each leaf longer than 1, by rising stride."""
    found, weight = [], 1
    for extent, stride in zip(leaves(layout.shape), leaves(layout.stride), strict=True):
        if extent > 1:
            found.append((stride, extent, weight))
        weight *= extent
    return sorted(found)


def _as_mode(pairs: list[Leaf]) -> Mode:
    if len(pairs) <= 1:
        return pairs[0] if pairs else (1, 0)
    return tuple(extent for extent, _ in pairs), tuple(stride for _, stride in pairs)


def _zeros_like(shape: IntTuple) -> IntTuple:
    return tuple(map(_zeros_like, shape)) if isinstance(shape, tuple) else 0
