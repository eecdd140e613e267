import itertools
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilemma.layout import Int, Underscore, cosize, make_coord, make_layout, make_shape, make_stride, size
from tilemma.layout.layout import overlaps_itself
from tilemma.layout.offsets import offset

ZZ = make_layout((16, (2, 8)), (2, (1, 32)))


def test_kupl_spelling_makes_the_same_layout():
    shape = make_shape(Int(16), make_shape(Int(2), Int(8)))
    layout = make_layout(shape, make_stride(Int(2), make_stride(Int(1), Int(32))))
    assert {ZZ: 1}[layout] == 1
    assert layout == make_layout([np.int8(16), [2, 8]], ZZ.stride) == pickle.loads(pickle.dumps(layout))
    assert layout != make_layout(shape, (2, (1, 33)))
    assert str(layout) == "(16,(2,8)):(2,(1,32))"
    assert (layout.shape[1][0].val, len(layout.shape), Underscore.val) == (2, 2, -1)
    assert make_coord(1, Underscore()) == (1, Underscore)


def test_every_form_of_coordinate():
    assert ZZ(3, 5) == ZZ((3, 5)) == ZZ(3, (1, 2)) == ZZ(3 + 16 * 5) == ZZ(-13, -11) == 6 + 1 + 64


@pytest.mark.parametrize("coord", [256, -257, (16, 0), (0, 16), (0, (2, 0)), (0,), (0, 0, 0), ((0, 0), 0)])
def test_coordinates_outside_the_shape(coord):
    with pytest.raises(IndexError):
        ZZ(coord)


@pytest.mark.parametrize("coord", [1.0, True, None, (Underscore, 0)])
def test_coordinates_that_are_not_integers(coord):
    with pytest.raises(TypeError, match="integer"):
        ZZ(coord)


def test_bad_layouts():
    endless = []
    endless.append(endless)
    for shape, stride, cause in [
        ((2, 3), (1,), "match"),
        ((2,), 1, "match"),
        (-1, 1, "negative"),
        (endless, 1, "deep"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_layout(shape, stride)
    with pytest.raises(TypeError, match="stride must be an integer, got float"):
        make_layout(2, 1.0)
    with pytest.raises(AttributeError, match="immutable"):
        ZZ.shape = 1


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), min_size=3, max_size=3))
def test_layouts_agree_with_enumeration(pairs):
    (a, x), (b, y), (c, z) = pairs
    layout = make_layout(((a, b), c), ((x, y), z))
    expected = [i * x + j * y + k * z for k, j, i in itertools.product(range(c), range(b), range(a))]
    assert [layout(index) for index in range(size(layout))] == expected
    assert cosize(layout) == (max(expected) - min(expected) + 1 if expected else 0)
    assert overlaps_itself(layout) == (len(set(expected)) < len(expected))


def test_offset_takes_any_arithmetic_value_and_never_reads_the_last_extent():
    k = np.arange(40)
    np.testing.assert_array_equal(offset((3, k), (None, (2, None)), (2, (1, 32))), 6 + k % 2 + k // 2 * 32)


@pytest.mark.skipif(not os.environ.get("TILEMMA_CONFORMANCE_DATA"), reason="TILEMMA_CONFORMANCE_DATA is not set")
def test_evaluation_conforms_to_cute():
    def as_tuples(value):
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    cases = json.loads(Path(os.environ["TILEMMA_CONFORMANCE_DATA"], "layout_public.json").read_text())["cases"]
    evaluations = [(*case["args"], case["result"]) for case in cases if case["op"] == "eval"]
    assert evaluations
    for layout, coord, expected in evaluations:
        assert make_layout(**layout)(as_tuples(coord)) == expected
