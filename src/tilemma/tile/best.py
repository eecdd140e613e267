"""The atom that is one register tile of the instruction set in use."""

from numpy.typing import DTypeLike

from tilemma.formats.elements import FLOAT32, FLOAT64, INT32, INT64, dtype_named, element_of
from tilemma.isa.registry import current_isa
from tilemma.tile.atoms import MmaAtom, mma_atom


def best_atom(a_dtype: DTypeLike, b_dtype: DTypeLike) -> MmaAtom:
    """Return this CPU's native tile for operands of these types, which are widened, if need be, as they are read.

    Sums are float32 or int32 where that type holds both operands, and otherwise float64 or int64. Integers wrap.
    """
    a = element_of(dtype_named(a_dtype, "a_dtype"), "a_dtype").native
    b = element_of(dtype_named(b_dtype, "b_dtype"), "b_dtype").native
    narrow, wide = (FLOAT32, FLOAT64) if a.is_float or b.is_float else (INT32, INT64)
    sums = narrow if all(narrow.holds(element) and element.name != "uint32" for element in (a, b)) else wide
    step = current_isa().step_for(a, b, sums)
    return mma_atom(*step.tile, step.group, a, b, sums)
