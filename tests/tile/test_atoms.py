import pickle

import ml_dtypes
import numpy as np
import pytest

from tilemma import atoms, kupl
from tilemma.tile import Int, Ops, make_shape, make_tiled_mma, make_tiled_store

F64, BF16, INT8 = (np.float64,) * 3, (ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32), (np.int8, np.int8, np.int32)


@pytest.mark.parametrize(
    ("name", "dtypes", "layout_a", "layout_b", "store"),
    [
        ("32x16x1_F64F64F64", F64, "(32,3):(1,32)", "(3,16):(16,1)", "32x16_F64"),
        ("32x16x512_F64F64F64", F64, "(32,1536):(1,32)", "(1536,16):(16,1)", "32x16_F64"),
        ("16x64x2_BF16BF16F32", BF16, "(16,(2,3)):(2,(1,32))", "((2,3),64):((1,128),2)", "16x64_F32"),
        ("16x64x1_BF16BF16F32", BF16, "(16,3):(1,16)", "(3,64):(64,1)", "16x64_F32"),
        ("16x64x4_INT8INT8INT32", INT8, "(16,(4,3)):(4,(1,64))", "((4,3),64):((1,256),4)", "16x64_INT32"),
        ("32x32x4_INT8INT8INT32", INT8, "(32,(4,3)):(4,(1,128))", "((4,3),32):((1,128),4)", "32x32_INT32"),
    ],
)
def test_atoms_describe_themselves(name, dtypes, layout_a, layout_b, store):
    atom = getattr(kupl, f"MMA_{name}")
    m, n, k = map(int, name.partition("_")[0].split("x"))
    assert atom is getattr(kupl, f"KP36_{name}") is getattr(atoms, f"KP36_{name}")
    assert atom.store is getattr(kupl, f"STORE_{store}") is getattr(kupl, f"KP36_{store}_STORE")
    assert (atom.shape, atom.dtypes, atom.store.shape, atom.store.dtypes) == ((m, n, k), dtypes, (m, n), dtypes[2:])
    tiled, single = make_tiled_mma(atom, (1, 1, 3)), make_tiled_mma(atom, (1, 1, 1))
    assert (tiled.shape, tiled.dtypes, tiled.store) == ((m, n, 3 * k), dtypes, atom.store)
    assert (str(tiled.layout_a), str(tiled.layout_b)) == (layout_a, layout_b)
    assert (atom.layout_a, atom.layout_b) == (single.layout_a, single.layout_b)


def test_several_atoms_lie_in_consecutive_panels():
    tiled = make_tiled_mma(atoms.MMA_16x64x2_BF16BF16F32, (3, 2, 5))
    assert str(tiled.layout_a) == "((16,3),(2,5)):((2,160),(1,32))"
    assert str(tiled.layout_b) == "((2,5),(64,2)):((1,128),(2,640))"
    assert make_tiled_store(tiled.store, (3, 2)).shape == tiled.shape[:2] == (48, 128)


def test_tiled_objects_are_frozen_values():
    tiled = make_tiled_mma(Ops(atoms.MMA_32x16x1_F64F64F64), make_shape(Int(1), Int(1), Int(2)))
    assert {tiled, pickle.loads(pickle.dumps(tiled))} == {make_tiled_mma(tiled.atom, [1, 1, np.int8(2)])}
    for value, attribute in ((tiled, "atom_shape"), (tiled.atom, "shape"), (tiled.store, "shape")):
        with pytest.raises(AttributeError):
            setattr(value, attribute, (1, 1, 1))


@pytest.mark.parametrize(
    ("make", "atom", "atom_shape", "error", "message"),
    [
        (make_tiled_mma, atoms.STORE_32x16_F64, (1, 1, 1), TypeError, "an MMA atom"),
        (make_tiled_store, Ops(atoms.MMA_32x16x1_F64F64F64), (1, 1), TypeError, "a store atom"),
        (make_tiled_mma, atoms.MMA_32x16x1_F64F64F64, (1, 1), ValueError, "3 entries"),
        (make_tiled_mma, atoms.MMA_32x16x1_F64F64F64, 4, TypeError, "must be a tuple"),
        (make_tiled_mma, atoms.MMA_32x16x1_F64F64F64, (1, 1, 2.0), TypeError, "must be an integer"),
        (make_tiled_mma, atoms.MMA_32x16x1_F64F64F64, (1, 1, -1), ValueError, "k must be 0 or more"),
        (make_tiled_store, atoms.STORE_32x16_F64, (0, 1), ValueError, "m and n must be 1 or more"),
    ],
)
def test_bad_tiled_objects_are_refused(make, atom, atom_shape, error, message):
    with pytest.raises(error, match=message):
        make(atom, atom_shape)


def test_ops_holds_only_atoms():
    with pytest.raises(TypeError, match="takes an atom"):
        Ops("MMA_32x16x1_F64F64F64")


def test_both_spellings_of_the_operations():
    assert (kupl.tensor_tiled_mma, kupl.tensor_tiled_store) == (kupl.mma, kupl.store)
