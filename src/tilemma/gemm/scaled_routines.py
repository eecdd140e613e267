"""The bodies of a block-scaled product's packers, and the fold that scales its sums."""

from tilemma.codegen.copy_records import (
    HEADER_BYTES,
    SCALE,
    START,
    WEIGHTED,
    GroupedView,
    Groups,
    emit_decode,
    emit_expand,
    emit_interleave,
    emit_padded_rows,
    emit_quantized_rows,
    emit_record_rows,
)
from tilemma.codegen.mma import Block, Combine, Fold
from tilemma.codegen.records import RecordView
from tilemma.codegen.view import View
from tilemma.formats.elements import FLOAT32, Element
from tilemma.formats.records import Scheme
from tilemma.ir import F32, I32, Index, Value
from tilemma.ir.record import Fields
from tilemma.isa.base import Step


def grouped(panels: View, call: Fields, *, has_header: bool) -> GroupedView:
    header, panel = HEADER_BYTES * has_header, panels.outer.group
    group_bytes = (call["padded_depth"] * panels.element.size + header) * panel
    base = panels.base + header * panel
    return GroupedView(panels.unit, base, panels.element, panels.outer, panels.k, True, group_bytes, has_header)


def emit_a_packer(
    target: GroupedView, source: View | RecordView, call: Fields, rows: Value, depth: Value, block: Value, zero: int
) -> None:
    """The source is at the start of K, and `block` says which block of it to pack."""
    padded = call["padded_depth"]
    groups = Groups(
        block * call["block_depth"] // padded, depth // padded, call["group_depth"], padded, call["true_depth"]
    )
    if isinstance(source, RecordView):
        emit_record_rows(target, source, rows, groups, zero)
    elif target.has_header:
        emit_quantized_rows(target, source, rows, groups, call["activation_group"], zero)
    else:
        emit_padded_rows(target, source, rows, groups)


def emit_b_packer(target: View | RecordView, source: RecordView, call: Fields, columns: Value, depth: Value) -> None:
    groups = depth // call["padded_depth"]
    if isinstance(target, RecordView) and target.scheme != source.scheme:
        emit_expand(target, source, columns, groups, call["padded_depth"])
    elif isinstance(target, RecordView):
        emit_interleave(target, source, columns, groups // source.scheme.groups)
    else:
        emit_decode(target, source, columns, groups, call["padded_depth"])


def stored_zero(scheme: Scheme, step: Step) -> int:
    """What an integer step's B holds for a value of zero, leaving aside zeros that vary."""
    return 0 if step.sums.is_float else step.b.zero_point + (scheme.zero if isinstance(scheme.zero, int) else 0)


def scaling_fold(scheme: Scheme, step: Step, call: Fields, *, scales_sums: bool) -> Fold:
    """Walk B a group at a time. Unless the sums are scaled, B is scaled as it is read and they simply run on."""
    depth: Index = call["padded_depth"] if scheme.repeats else scheme.chunk
    total: Element = FLOAT32 if scales_sums else step.sums

    zero = stored_zero(scheme, step)
    starts_there = step.stored_group == step.group  # other steps keep short sums, and add them to nothing at the end

    def operands(block: Block) -> tuple[GroupedView, RecordView]:
        assert isinstance(block.a, GroupedView) and isinstance(block.b, RecordView)
        return block.a, block.b

    def start(block: Block, row: Index) -> Value:
        return operands(block)[0].header(START, row).load(I32).splat(step.lanes)

    def combiner(block: Block) -> Combine:
        (a, b), columns = operands(block), range(0, block.width, step.lanes)
        scales = {column: b.scale(column, step.lanes) for column in columns}
        offsets = {} if scheme.is_symmetric else {column: b.offset(column, step.lanes) for column in columns}

        def combine(total: Value, sums: Value, row: Index, column: int) -> Value:
            if zero and not starts_there:
                sums = sums + start(block, row)
            # The two scales meet first: each may be extreme where their product is not.
            total = step.unit.multiply_add(sums.cast(F32), scales[column] * a.header(SCALE, row).load(F32), total)
            if offsets:
                total = step.unit.multiply_add(offsets[column], a.header(WEIGHTED, row).load(F32), total)
            return total

        return combine

    if not scales_sums:
        return Fold(depth, total, None, is_whole=True)
    return Fold(depth, total, combiner, start if zero and starts_there else None, is_whole=True)
