"""Copy and prefetch atoms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilemma as tm
from tilemma import atoms

ATOMS = [
    atoms.MMA_32x16x1_F64F64F64,
    atoms.MMA_16x64x2_BF16BF16F32,
    atoms.MMA_16x64x1_BF16BF16F32,
    atoms.MMA_16x64x4_INT8INT8INT32,
    atoms.MMA_32x32x4_INT8INT8INT32,
]
ARRANGEMENTS = [np.ascontiguousarray, np.asfortranarray, lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2]]


def check_packing(atom, is_b, panels, k, arrange):
    tiled = tm.make_tiled_mma(atom, (panels, panels, k))
    layout = tiled.layout_b if is_b else tiled.layout_a
    copy = tm.make_tiled_copy(tiled.copy_b, (k, panels)) if is_b else tm.make_tiled_copy(tiled.copy_a, (panels, k))
    dtype, count = atom.dtypes[is_b], tm.size(layout)
    source = np.random.default_rng(k).integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype).reshape(copy.shape)
    memory = np.full(count + 128, 7, dtype)
    packed = tm.make_tensor(memory[64 : 64 + count], layout)
    tm.copy(copy, packed, tm.make_tensor(arrange(source)))
    assert np.asarray(packed).tobytes() == source.tobytes()
    assert np.all(memory[:64] == 7)
    assert np.all(memory[-64:] == 7)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(ATOMS), st.booleans(), st.integers(1, 3), st.integers(0, 37), st.sampled_from(ARRANGEMENTS))
def test_copies_move_every_bit_for_any_depth_and_strides(atom, is_b, panels, k, arrange):
    check_packing(atom, is_b, panels, k, arrange)


@pytest.mark.every_set
def test_native_atoms_pack_both_operands(isa):
    check_packing(tm.best_atom(np.int8, np.int8), False, 2, 19, np.ascontiguousarray)
    check_packing(tm.best_atom(np.int8, np.int8), True, 2, 19, np.ascontiguousarray)


def test_a_copy_may_overlap_its_source_or_unpack():
    tiled = tm.make_tiled_copy(atoms.COPY_32x1_F64_RM2CM, (1, 9))
    for shift in (0, 5, 287, 288):
        memory = np.arange(600.0)
        source = memory[:288].reshape(32, 9)
        expected, packed = source.copy(), tm.make_tensor(memory[shift:], tm.make_layout((32, 9), (1, 32)))
        tm.copy(tiled, packed, tm.make_tensor(source))
        assert_array_equal(packed, expected)
    plain = np.empty((32, 9))
    tm.copy(tiled, tm.make_tensor(plain), packed)
    assert_array_equal(plain, expected)


def test_a_copy_pads_an_edge_tile_and_leaves_the_accumulator_alone():
    tiled = tm.make_tiled_mma(atoms.MMA_32x16x1_F64F64F64, (1, 1, 2))
    a, b, c = (tm.make_tensor(np.ones(shape)) for shape in ((32, 2), (2, 16), (32, 16)))
    packed, copy = tm.make_tensor(np.ones(64), tiled.layout_a), tm.make_tiled_copy(tiled.copy_a, (1, 2))
    tm.mma(tiled, c, a, b, c)
    tm.copy(copy, packed, a)
    tm.copy(copy, packed, tm.local_tile(a[:5], (32, 2), (0, 0)))
    tm.store(tm.make_tiled_store(tiled.store, (1, 1)), c)
    assert np.asarray(packed).sum() == 10
    assert_array_equal(c, np.full((32, 16), 3))


@pytest.mark.parametrize("atom", [atoms.KP36_PREFETCH_L1STRM, atoms.KP36_PREFETCH_L2KEEP])
def test_a_prefetch_takes_one_tensor_and_changes_nothing(atom):
    tiled, tensor = tm.make_tiled_copy(tm.Ops(atom), (64,)), tm.make_tensor(np.arange(5, dtype=np.int16))
    tm.copy(tiled, tensor)
    assert_array_equal(tensor, range(5))
    with pytest.raises(TypeError, match="takes one tensor"):
        tm.copy(tiled, tensor, tensor)


@pytest.mark.parametrize(
    ("dst", "src", "error", "message"),
    [
        (np.zeros((32, 2)), np.ones((32, 3)), ValueError, "src has shape"),
        (np.zeros((32, 2), np.float32), np.ones((32, 2)), TypeError, "dst has dtype"),
        (np.broadcast_to(0.0, (32, 2)), np.ones((32, 2)), ValueError, "dst is read-only"),
        (np.zeros((32, 2)), None, TypeError, "src is missing"),
    ],
)
def test_bad_copies_are_refused(dst, src, error, message):
    tiled = tm.make_tiled_copy(atoms.COPY_32x1_F64_RM2CM, (1, 2))
    with pytest.raises(error, match=message):
        tm.copy(tiled, tm.make_tensor(dst), src if src is None else tm.make_tensor(src))
    assert not dst.any()
