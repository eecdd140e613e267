"""Checked indexing and slicing of `shape:stride` pairs."""

from typing import Any, TypeAlias

from tilemma.layout.offsets import offset, product
from tilemma.layout.tuples import IntTuple, Underscore, checked_int, leaves, modes, tuple_text

Mode: TypeAlias = tuple[IntTuple, IntTuple]
Leaf: TypeAlias = tuple[int, int]


def select(coord: Any, shape: IntTuple, stride: IntTuple) -> tuple[int, list[Mode]]:
    """Return the offset at which `coord` starts, and the shape and stride of each mode that it keeps.

    An integer fixes a mode, and counts from the end if negative. `Underscore` or a slice keeps it.
    """
    if coord is Underscore:
        return 0, [(shape, stride)]
    if isinstance(coord, slice):
        return _select_range(coord, shape, stride)
    if isinstance(coord, tuple):
        return _select_by_mode(coord, shape, stride)
    index, extent = checked_int(coord, "an index that is not a slice, Underscore or tuple"), product(shape)
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of range for shape {tuple_text(shape)}, which has {extent} elements")
    return offset(index % extent, shape, stride), []


def joined(kept: list[Mode]) -> Mode:
    """Return the shape and stride that have `kept` as their modes."""
    return tuple(shape for shape, _ in kept), tuple(stride for _, stride in kept)


def split_strides(shape: IntTuple, stride: IntTuple, group: int) -> tuple[int, int] | None:
    """Return the strides of a mode of whole groups when written as `(group, rest)`; None if it cannot be.

    A stride that no index multiplies is given as 0.
    """
    if product(shape) == 0:
        return 0, 0
    match merged_leaves(shape, stride):
        case []:
            return 0, 0
        case [(extent, step)]:
            return step if group > 1 else 0, step * group if extent > group else 0
        case [(extent, inner), (_, outer)] if extent == group:
            return inner, outer
    return None


def _as_one_mode(kept: list[Mode]) -> Mode:
    return kept[0] if len(kept) == 1 else joined(kept)


def _select_by_mode(coord: tuple[Any, ...], shape: IntTuple, stride: IntTuple) -> tuple[int, list[Mode]]:
    rank = len(modes(shape))
    if len(coord) != rank:
        raise IndexError(f"coordinate {coord} has {len(coord)} modes, but shape {tuple_text(shape)} needs {rank}")
    total, kept = 0, []
    for part in zip(coord, modes(shape), modes(stride), strict=True):
        start, inner = select(*part)
        total += start
        if inner:
            kept.append(_as_one_mode(inner))
    return total, kept


def _select_range(cut: slice, shape: IntTuple, stride: IntTuple) -> tuple[int, list[Mode]]:
    whole = range(product(shape))
    chosen = whole[cut]
    if chosen == whole:
        return 0, [(shape, stride)]
    if not chosen:
        return 0, [(0, 0)]
    rising = chosen if chosen.step > 0 else chosen[::-1]
    found = _leaves_of_range(rising.start, rising.step, len(rising), merged_leaves(shape, stride))
    if found is None:
        raise ValueError(
            f"slice {chosen.start}:{chosen.stop}:{chosen.step} cuts across the groups of mode "
            f"{tuple_text(shape)}:{tuple_text(stride)}, so no layout describes it; "
            "take whole groups, or slice numpy.asarray(tensor)"
        )
    direction = 1 if chosen.step > 0 else -1
    return offset(chosen.start, shape, stride), [_as_one_mode([(extent, direction * step) for extent, step in found])]


def merged_leaves(shape: IntTuple, stride: IntTuple) -> list[Leaf]:
    """Return the fewest (extent, stride) pairs that give the same offsets."""
    merged: list[Leaf] = []
    for extent, step in zip(leaves(shape), leaves(stride), strict=True):
        if merged and step == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        elif extent != 1:
            merged.append((extent, step))
    return merged


def _leaves_of_range(start: int, step: int, count: int, mode: list[Leaf]) -> list[Leaf] | None:
    """Return leaves that visit `count` indices of `mode`, from `start` by `step` > 0; None if they straddle groups."""
    (extent, stride), *outer = mode
    group, within = divmod(start, extent)
    if count == 1:
        return [(1, stride)]
    if within + (count - 1) * step < extent:
        return [(count, stride * step)]
    if step % extent == 0:
        return _leaves_of_range(group, step // extent, count, outer)
    per_group = extent // step
    if extent % step or within >= step or count % per_group:
        return None
    groups = _leaves_of_range(group, 1, count // per_group, outer)
    return None if groups is None else [(per_group, stride * step), *groups]
