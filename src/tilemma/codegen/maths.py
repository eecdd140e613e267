"""Elementary functions of float32 and float64 vectors, made of plain arithmetic: no tables and no library calls."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilemma.ir import Type, Value, maximum, minimum
from tilemma.isa.base import VectorUnit


class _Precision(NamedTuple):
    mantissa_bits: int
    bias: int
    ln2: tuple[float, float]  # a head so short that its product with any exponent is exact, and the rest
    exp_terms: int  # of Taylor's series; on |r| ≤ ln 2 / 2 the next one is under a tenth of an ulp
    pole: float
    # With s = a / (a + pole), the coefficients of (a + pole) Φ(-a) exp(a² / 2) in rising powers of s - 1/2.
    # They are mpmath.chebyfit's, for a from 0 to NORMAL_TAIL_END.
    normal_tail: tuple[float, ...]


NORMAL_TAIL_END = {32: 15.0, 64: 39.0}
"""By a float's bits, a point beyond which a Φ(-a) rounds to zero."""

# fmt: off
_PRECISIONS = {
    32: _Precision(23, 127, (0.693145751953125, 1.4286068203094173e-06), 8, 4.0, (
        0.755285139, -1.21579319, 1.54854673, -1.49218645, 0.966498968,
        -0.240812877, -0.225342261, 0.200560856, 0.048383109, -0.0642858934,
    )),
    64: _Precision(52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 14, 5.0, (
        0.769193049750063, -1.3307650057801135, 1.9812224638798965, -2.508265253370377, 2.640325858728011,
        -2.211796438607354, 1.3308842750444707, -0.3831522264440925, -0.2042545599721455, 0.27898832010027624,
        -0.060800886955377366, -0.10191432328198172, 0.0683282579856289, 0.03261384901863487, -0.04538893834890367,
        -0.011059085978909514, 0.02847139906438076, 0.005735503099704869, -0.017478528111024724,
        -0.005567033730263614, 0.00800106523433179, 0.004666034786594074,
    )),
}
# fmt: on


class Exponential(NamedTuple):
    """A number near 1 times two powers of two, kept apart so that nothing underflows before a product does."""

    fraction: Value
    scales: tuple[Value, Value]

    @property
    def value(self) -> Value:
        return self.fraction * self.scales[0] * self.scales[1]

    def times(self, factor: Value) -> Value:
        return self._replace(fraction=self.fraction * factor).value


def polynomial(unit: VectorUnit, x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with coefficients in rising powers."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = unit.multiply_add(total, x, coefficient)
    return total


def exp(unit: VectorUnit, x: Value, extra: Value | None = None) -> Exponential:
    """exp(x + extra) for any x, where `extra` is below 1 and holds digits that x has no room for.

    The largest error measured is 0.9 ulp with FMA and 1.1 without, in either type.
    """
    precision = _PRECISIONS[x.type.bits]
    # Far past both overflow and underflow, yet half of the exponent is still a normal number's.
    reach = 2 * (precision.bias - 3) * math.log(2)
    x = minimum(maximum(x, -reach), reach)
    # Adding this rounds to a whole n, and leaves n plus two exponent biases in the low bits.
    rounder = 1.5 * 2.0**precision.mantissa_bits + 2 * precision.bias
    rounded = unit.multiply_add(x if extra is None else x + extra, 1 / math.log(2), rounder)
    n = rounded - rounder
    head, rest = precision.ln2
    r = unit.multiply_add(n, -head, x)
    r = unit.multiply_add(n, -rest, r) if extra is None else r + unit.multiply_add(n, -rest, extra)
    fraction = polynomial(unit, r, [1 / math.factorial(power) for power in range(precision.exp_terms)])
    exponents = rounded.view(Type.integer(x.type.bits))
    half = exponents >> 1
    first, second = ((part << precision.mantissa_bits).view(x.type.scalar) for part in (half, exponents - half))
    return Exponential(fraction, (first, second))


def normal_tail(unit: VectorUnit, a: Value, factor: Value) -> Value:
    """factor × Φ(-a), which is factor × erfc(a / √2) / 2, for a from 0 to `NORMAL_TAIL_END`."""
    precision = _PRECISIONS[a.type.bits]
    # Rounding a² would cost a² ulps. The upper half of a's digits has an exact square.
    upper = (a.view(Type.integer(a.type.bits)) & -(1 << (precision.mantissa_bits // 2 + 1))).view(a.type.scalar)
    gaussian = exp(unit, upper * upper * -0.5, (upper - a) * (upper + a) * 0.5)
    reciprocal = 1.0 / (a + precision.pole)
    ratio = polynomial(unit, unit.multiply_add(a, reciprocal, -0.5), precision.normal_tail) * reciprocal
    return gaussian.times(ratio * factor)
