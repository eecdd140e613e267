import ctypes

import pytest

from tilemma.ir import I64, Module, concatenate, maximum, minimum
from tilemma.runtime.compiler import Routine, Target


def routine_of(body, *target):
    module = Module()
    function = module.function("body", I64, I64, I64)
    function.return_(body(function, *function.arguments))
    return Routine(module, *target)


def compiled(body):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(routine_of(body).address)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: 3 - x * y + 0 - x * 1 + y * 0,
        lambda x, y: (x & 255) // 7 + (y & 255) % 7,
        lambda x, y: (x >> 1) ^ (~y << 2) | -x,
        lambda x, y: minimum(x, y) * 100 + maximum(2, y),
    ],
)
def test_integer_operators_agree_with_python(formula):
    native = compiled(lambda _, x, y: formula(x, y))
    for x, y in [(0, 0), (5, -3), (-17, 40)]:
        assert native(x, y) == formula(x, y)


def test_loops_and_branches():
    def body(function, start, stop):
        total = function.variable(0)
        with function.loop(start, stop, 3) as i, function.either(i < 0) as (then, otherwise):
            with then:
                total.value -= i
            with otherwise:
                total.value += i
        return total.value

    native = compiled(body)
    for start, stop in [(0, 0), (4, 1), (-7, 8), (0, 1)]:
        assert native(start, stop) == sum(map(abs, range(start, stop, 3)))


def test_vectors_of_unequal_lengths_concatenate():
    parts = [[10], [11, 12, 13], [14, 15]]
    native = compiled(lambda function, i, _: concatenate([function.vector(I64, part) for part in parts]).lane(i))
    assert [native(i, 0) for i in range(6)] == list(range(10, 16))


def test_a_value_has_no_truth_while_compiling():
    with pytest.raises(TypeError, match="only known at run time"):
        routine_of(lambda _, x, y: x if x < y else y)


def test_other_architectures_compile():
    assert "madd" in routine_of(lambda _, x, y: x * y + x, Target("aarch64")).assembly
