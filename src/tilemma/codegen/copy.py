"""The copy emitter: rearrange a matrix, decoding it on the way, into the layout that a step reads."""

from math import gcd, lcm

from tilemma.codegen.view import View
from tilemma.ir import Index, Type, Value
from tilemma.runtime.aligned import CACHE_LINE

_LEAST_LOAD = 8  # bytes; narrower loads reach a vector one lane at a time
_PREFETCH_ROWS = 8  # far enough ahead to cover a miss to memory; hardware prefetchers do not follow large strides


def emit_copy(target: View, source: View, extent: Index, depth: Index) -> None:
    """Copy `extent` outer positions, `depth` deep.

    The target's outer positions must be contiguous. It is written in whole vectors and whole groups of k, with
    zeros beyond the source's edges; a target that ends at a whole panel and group is therefore never overrun.
    The source is never read beyond its edges.
    """
    _Copy(target, source, extent, depth).emit()


def copy_lanes(target: View) -> int:
    """The outer positions in one vector of `target`."""
    lanes = max(target.unit.nbytes // (target.stored_group * target.element.size), 1)
    return gcd(lanes, target.outer.group) if target.outer.group > 1 else lanes


class _Copy:
    def __init__(self, target: View, source: View, extent: Index, depth: Index) -> None:
        assert target.is_dense(target.stored_group)
        self.function = target.base.function
        self.target, self.source = target, source
        self.extent, self.depth = self.function.index(extent), self.function.index(depth)
        self.group = target.stored_group
        self.lanes = gcd(copy_lanes(target), source.outer.group) if source.outer.group > 1 else copy_lanes(target)
        transposing_steps = source.transposing_steps(self.lanes, self.group, target.element)
        self.transposes = transposing_steps > 0
        self.steps = transposing_steps or lcm(self.group, source.k.group) // self.group
        self.chunk = self.steps * self.group

    def emit(self) -> None:
        """Either order reads the source along its own rows."""
        function, lanes = self.function, self.lanes
        whole_extent, whole_depth = self.extent // lanes * lanes, self.depth // self.chunk * self.chunk
        if self.transposes or self.source.outer.group > 1:
            with function.loop(0, whole_extent, lanes) as outer:
                self._walk_k(self.target.moved(outer), self.source.moved(outer), prefetch=self.transposes)
        else:
            with function.loop(0, whole_depth, self.chunk) as k:
                self._walk_outer(self.target.moved(k=k), self.source.moved(k=k), whole_extent)
            if self.chunk > 1:
                with function.when(whole_depth < self.depth), function.loop(0, whole_extent, lanes) as outer:
                    self._last_chunk(self.target.moved(outer), self.source.moved(outer))
        with function.when(whole_extent < self.extent):
            edge = self.source.bounded(outer=self.extent).moved(whole_extent)
            self._walk_k(self.target.moved(whole_extent), edge, prefetch=False)

    def _walk_outer(self, target: View, source: View, extent: Value) -> None:
        panel = target.outer.group if target.outer.group > 1 else 2 * self.lanes
        width = _LEAST_LOAD // source.element.size
        interleaves = self.group > 1 and source.is_dense(1) and width > self.lanes and width % self.lanes == 0
        if interleaves:
            panel = lcm(panel, width)
        with self.function.loop(0, extent // panel) as index:
            target_panel = target.transposed.advanced(index, panel).transposed
            source_panel = source.transposed.advanced(index, panel).transposed
            for outer in range(0, panel, width if interleaves else self.lanes):
                if interleaves:
                    self._interleaved_chunk(target_panel, source_panel, outer, width)
                else:
                    self._chunk(target_panel, source_panel, outer)
            if source.is_dense(1):
                for k in range(self.chunk):
                    for offset in range(0, panel * source.element.size, CACHE_LINE):
                        (source_panel.address(0, k + _PREFETCH_ROWS) + offset).prefetch()
        with self.function.loop(extent // panel * panel, extent, self.lanes) as position:
            self._chunk(target.moved(position), source.moved(position), 0)

    def _walk_k(self, target: View, source: View, *, prefetch: bool) -> None:
        with self.function.loop(0, self.depth // self.chunk) as index:
            inside_group = source.k.group > self.chunk
            here = source.moved(k=index * self.chunk) if inside_group else source.advanced(index, self.chunk)
            self._chunk(target.advanced(index, self.chunk), here, 0)
            if prefetch:
                self._prefetch_next_rows(source, index)
        if self.chunk > 1:
            with self.function.when((self.depth % self.chunk).ne(0)):
                self._last_chunk(target, source)

    def _prefetch_next_rows(self, source: View, index: Value) -> None:
        """Fetch the following vector's rows at the pace at which these are read."""
        lines = max(self.lanes * self.chunk * source.element.size // CACHE_LINE, 1)
        if source.outer.group == 1 and source.k.group == 1:
            first = index * lines
            line = source.address(first % self.lanes + self.lanes, 0) + first // self.lanes * CACHE_LINE
            for row in range(lines):
                (line + source.outer.offset(row)).prefetch()

    def _chunk(self, target: View, source: View, outer: int) -> None:
        for step, vector in enumerate(source.blocks(outer, self.lanes, self.steps, self.group, target.element)):
            target.write(outer, step * self.group, vector, target.element)

    def _interleaved_chunk(self, target: View, source: View, outer: int, width: int) -> None:
        """Several of the target's vectors at once, from one load of `width` positions at each k."""
        size = self.lanes * self.group
        for k in range(0, self.chunk, self.group):
            rows = [source.block(outer, width, k + inner, 1, target.element) for inner in range(self.group)]
            groups = _interleave(rows)
            for first in range(0, width, self.lanes):
                vector = groups.shuffle(range(first * self.group, first * self.group + size))
                target.write(outer + first, k, vector, target.element)

    def _last_chunk(self, target: View, source: View) -> None:
        start = self.depth // self.chunk * self.chunk
        source, target = source.read_in_steps(self.chunk).bounded(k=self.depth).moved(k=start), target.moved(k=start)
        for step, vector in enumerate(source.blocks(0, self.lanes, self.steps, self.group, target.element)):
            with self.function.when(start + step * self.group < self.depth):
                target.write(0, step * self.group, vector, target.element)


def _interleave(rows: list[Value]) -> Value:
    """The first lane of every row, then the second, and so on, by zipping pairs of ever wider lanes."""
    scalar, lanes = rows[0].type.scalar, rows[0].type.lanes
    zipped = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
    while len(rows) > 1:
        wider = Type.integer(2 * rows[0].type.bits)
        rows = [first.shuffle(zipped, second).view(wider) for first, second in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0].view(scalar)
