"""Integer steps that AVX2 and AVX-512 share at their own widths."""

from dataclasses import replace

from tilemma.formats.elements import INT8, INT8_AS_UNSIGNED, INT16, INT32, UINT8, UINT8_AS_SIGNED
from tilemma.ir import I32, Value
from tilemma.isa.base import Step, Tile, VectorUnit
from tilemma.isa.generic import in_order


def word_pair_step(unit: VectorUnit, tile: Tile) -> Step:
    """Exact for every 8-bit and int16 value. vpmaddubsw is twice as fast on bytes, but saturates."""
    name = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}[unit.nbytes]

    def multiply(sums: Value, a: Value, b: Value) -> Value:
        return in_order(sums + sums.function.call(name, sums.type, a, b))

    # AVX2's tile fills all sixteen registers, and LLVM spills one if the loop is any longer.
    most_unroll = 2 if unit.registers == 16 else 8
    return Step("vpmaddwd", unit, INT16, INT16, INT32, 2, tile, multiply, most_unroll=most_unroll)


def vnni_steps(unit: VectorUnit, tile: Tile) -> tuple[Step, ...]:
    """vpdpbusd wants one unsigned and one signed operand, so a B as signed as A has its top bit flipped."""

    def dot(instruction: str, sums: Value, first: Value, second: Value) -> Value:
        # Every supported LLVM accepts the operands as 32-bit lanes; only the newest take bytes and words.
        name = f"llvm.x86.avx512.{instruction}.{8 * unit.nbytes}"
        return sums.function.call(name, sums.type, sums, first.view(I32), second.view(I32))

    def unsigned_a(sums: Value, a: Value, b: Value) -> Value:
        return dot("vpdpbusd", sums, a, b)

    def unsigned_b(sums: Value, a: Value, b: Value) -> Value:
        return dot("vpdpbusd", sums, b, a)

    # Under most tunings LLVM splits vpdpwssd in two, to shorten a latency that the tile already hides.
    unsplit = replace(unit, attributes=(*unit.attributes, '"tune-cpu"="znver4"'))
    return (
        Step("vpdpbusd", unit, UINT8, INT8, INT32, 4, tile, unsigned_a),
        Step("vpdpbusd", unit, INT8, UINT8, INT32, 4, tile, unsigned_b),
        Step("vpdpbusd", unit, INT8, INT8_AS_UNSIGNED, INT32, 4, tile, unsigned_b),
        Step("vpdpbusd", unit, UINT8, UINT8_AS_SIGNED, INT32, 4, tile, unsigned_a),
        Step("vpdpwssd", unsplit, INT16, INT16, INT32, 2, tile, lambda sums, a, b: dot("vpdpwssd", sums, a, b)),
    )
