"""Portable vector code that is right on any CPU, and the plain steps that tuned sets build on."""

from tilemma.formats.elements import FLOAT32, FLOAT64, INT32, INT64, Element
from tilemma.isa.base import InstructionSet, Step, Tile, VectorUnit
from tilemma.runtime.compiler import HOST_ARCHITECTURE, Target


def plain_step(instruction: str, unit: VectorUnit, element: Element, rows: int, vectors: int) -> Step:
    """A multiply and add in one type, which LLVM lowers to `instruction` by itself."""
    tile = Tile(rows, vectors * unit.nbytes // element.size)
    return Step(instruction, unit, element, element, element, 1, tile, lambda sums, a, b: unit.multiply_add(a, b, sums))


def generic_for(architecture: str) -> InstructionSet:
    # Sixteen 16-byte registers are the least that any 64-bit CPU has. Unfused products need two to spare.
    is_arm = architecture == "aarch64"
    unit = VectorUnit(Target(architecture), nbytes=16, registers=16, has_fma=is_arm, converts_float16=is_arm)
    steps = (
        plain_step("fmla" if is_arm else "mulps", unit, FLOAT32, 4, 2),
        plain_step("fmla" if is_arm else "mulpd", unit, FLOAT64, 4, 2),
        plain_step("mla" if is_arm else "pmuludq", unit, INT32, 3, 2),
        plain_step("mul" if is_arm else "pmuludq", unit, INT64, 2, 2),
    )
    return InstructionSet("generic", unit, steps)


GENERIC = generic_for(HOST_ARCHITECTURE)
