"""GGUF's block types as records, so that a file's own bytes are multiplied where they lie."""

from tilemma.formats.elements import FLOAT16, INT8
from tilemma.formats.records import (
    E8M0_HALVED,
    Factor,
    Field,
    Number,
    Plane,
    Records,
    Scheme,
    bit_offsets,
    small_unsigned,
)

_ACTIVATION_GROUP = 32
_DOUBLED_E2M1 = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 0.0, -1.0, -2.0, -3.0, -4.0, -6.0, -8.0, -12.0)
_16_BYTES, _32_BYTES = bit_offsets((16, 8)), bit_offsets((32, 8))


def _records(nbytes: int, scheme: Scheme, table: tuple[float, ...] = ()) -> Records:
    return Records(scheme, scheme.chunk, nbytes, _ACTIVATION_GROUP, table)


def _half(offset: int) -> Factor:
    return Factor(Number(offset, FLOAT16))


def _nibbles(offset: int) -> Plane:
    """Sixteen bytes: sixteen k in their low halves, then sixteen in their high ones."""
    return Plane(Field(offset, 16), 4, inner=bit_offsets((16, 8), (2, 4)))


def _fifth_bits(offset: int) -> Plane:
    return Plane(Field(offset, 4), 1, 4, inner=bit_offsets((32, 1)))


def _k_nibbles(offset: int) -> Plane:
    """Each 32 bytes hold two groups, one in their low halves and one in their high ones."""
    return Plane(Field(offset, 128), 4, starts=bit_offsets((2, 4), (4, 256)), inner=_32_BYTES)


def _k_factor(index: int) -> Factor:
    """Q4_K's and Q5_K's scale (0) or minimum (1), with a 6-bit multiplier for each of eight groups.

    The first four have a byte each. The last four have a nibble of the third word, and those bytes' spare two bits.
    """
    field, own_bytes = Field(4, 12), [32 * index + 8 * group for group in range(4)]
    low = (*own_bytes, *(64 + 8 * group + 4 * index for group in range(4)))
    high = tuple(start + shift for shift in (4, 6) for start in own_bytes)
    return Factor(Number(2 * index, FLOAT16), (Plane(field, 4, 0, low), Plane(field, 2, 4, high)))


def _k_scheme(*codes: Plane) -> Scheme:
    element = small_unsigned(sum(plane.bits for plane in codes))
    return Scheme(codes, element, _k_factor(0), offset=_k_factor(1), subtracts_offset=True)


_Q6_K = Scheme(
    (
        Plane(Field(0, 128), 4, 0, bit_offsets((4, 128), (2, 4), (2, 512)), _16_BYTES),
        Plane(Field(128, 64), 2, 4, bit_offsets((2, 128), (4, 2), (2, 256)), _16_BYTES),
    ),
    small_unsigned(6),
    Factor(Number(208, FLOAT16), (Plane(Field(192, 16), 8, starts=_16_BYTES),), is_signed=True),
    zero=32,
)

GGUF_RECORDS = {
    "Q8_0": _records(34, Scheme((Plane(Field(2, 32), 8, inner=_32_BYTES),), INT8, _half(0))),
    "Q4_0": _records(18, Scheme((_nibbles(2),), small_unsigned(4), _half(0), zero=8)),
    "Q4_1": _records(20, Scheme((_nibbles(4),), small_unsigned(4), _half(0), offset=_half(2))),
    "Q5_0": _records(22, Scheme((_nibbles(6), _fifth_bits(2)), small_unsigned(5), _half(0), zero=16)),
    "Q5_1": _records(24, Scheme((_nibbles(8), _fifth_bits(4)), small_unsigned(5), _half(0), offset=_half(2))),
    "Q4_K": _records(144, _k_scheme(_k_nibbles(16))),
    "Q5_K": _records(176, _k_scheme(_k_nibbles(48), Plane(Field(16, 32), 1, 4, bit_offsets((8, 1)), _32_BYTES))),
    "Q6_K": _records(210, _Q6_K),
    "MXFP4": _records(
        17, Scheme((_nibbles(1),), small_unsigned(4), Factor(Number(0, E8M0_HALVED)), has_table=True), _DOUBLED_E2M1
    ),
}
