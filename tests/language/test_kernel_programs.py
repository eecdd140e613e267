"""Unusual but reasonable programs, compiled and interpreted."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import guarded, random_array

import tilemma as tm

HEADER = """\
import collections, math
import numpy as np
import tilemma as tm
QUEUE = collections.deque([1])
MMA = tm.make_tiled_mma(tm.atoms.MMA_32x16x1_F64F64F64, (1, 1, 16))
STORE, COPY = tm.make_tiled_store(MMA.atom.store, (1, 1)), tm.make_tiled_copy(MMA.atom.copy_a, (1, 16))
def plus(x, by=1):
    return x + by
@tm.kernel
def body(x, out, n=2):
    t, o = tm.local_tile(x, (8, 8), (0, 0)), tm.local_tile(out, (8, 8), (0, 0))
"""
X = np.arange(1.0, 36).reshape(5, 7)


def program(tmp_path, text):
    path = tmp_path / "user.py"
    path.write_text(HEADER + "".join(f"    {line}\n" for line in text.split("; ")))
    return runpy.run_path(str(path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("o[...] = (x.shape == out.shape) + 2 * (x.shape != (5, n)) + 4 * (x.shape == (5,))", 3),
        ("o[...] = t + tm.local_tile(x, (8, 1), (0, n))", X + X[:, 2:3]),
        ("o[...] = t * tm.local_tile(x, (1, 8), (n, 0))", X * X[2]),
        ("o[...] = t - t[:, 1:2] + t[:, 7:] + t[6] + t[1:2, 3:4]", X - X[:, 1:2] + X[1, 3]),
        ("o[...] = (t * 0 + t[:, 1:2]).sum(axis=1)", 8 * X[:, 1:2]),
        ("o[...] = (t * 0 + t[1:2, :].T).max(axis=0)", X[1].max()),
        ("o[...] = t; o[7, 7] = 9; o[6] = 9", X),
        ("o[...] = t; o[1:, 4:] = o[:-1, :4]", np.block([[X[:1]], [X[1:, :4], X[:-1, :3]]])),
        ("o[...] = t; o[:, n] = t[:, 0]", np.column_stack([X[:, :2], X[:, 0], X[:, 3:]])),
        ("if n: y = 1; for i in tm.parallel(1):;     y = 2;     o[...] = y", 2),
        ("if n: y = 1; for i in range(2):;     for y in range(3): o += 1", 6),
        ("if n: y = t[:2] + 1; for i in range(3):;     y = t + i;     z = t * 0;     o += y + z", 3 * X + 3),
        ("s = 1; for i in range(n):;     s *= 3;     for j in tm.parallel(5): o[j] += s", 12),
        ("s = t + 0; for i in range(n):;     row = s[0];     s = s + row; o[...] = s", X + 3 * X[0]),
        ("s = t + 0; for i in range(4):;     if i % 2: s = plus(s, by=i);     else: s = s * 2; o[...] = s", 4 * X + 5),
    ],
)
def test_both_runs_give_what_numpy_would(tmp_path, text, expected):
    kernel = program(tmp_path, text)["body"]
    for call in (kernel, kernel.interpret):
        call(guarded(X), out=(out := guarded(np.zeros_like(X))))
        assert_array_equal(out, np.broadcast_to(expected, X.shape))


PRODUCT = "tm.mma(MMA, c, c, c[:16], c)"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("y = QUEUE[0]", "could change"),
        ("y = len(QUEUE)", "len takes"),
        ("y = math.exp(1000)", "range"),
        ("y = f'{1.5:d}'", "format"),
        ("y = t[2:2].sum(axis=0)", "empty"),
        ("y = t[:, 2:2] + 1", "empty"),
        ("o[:, 3:1] = 1", "empty"),
        ("s = t + 0; row = s[0]; s = s * 2; o[0] = row", "keep a copy"),
        ("s = t + 0; pair = (s, 1); for i in range(n): s = s + pair[0]", "keep a copy"),
        ("tm.copy(COPY, o, t)", r"needs float64 \(32, 16\)"),
        ("tm.copy(COPY, o)", "dst and src"),
        (f"c = tm.local_tile(x, (32, 16), (0, 0)); {PRODUCT}; if n: {PRODUCT}; tm.store(STORE, c)", "same block"),
    ],
)
def test_more_mistakes_are_named_with_their_line(tmp_path, text, advice):
    with pytest.raises(tm.KernelError, match=advice) as caught:
        program(tmp_path, text)["body"](X.copy(), X.copy())
    assert text.split("; ")[-1] in str(caught.value)


def test_a_helper_changed_in_place_is_never_stale(tmp_path):
    names, out = program(tmp_path, "o[...] = plus(t)"), np.zeros_like(X)
    for by in (1, 5):
        names["plus"].__defaults__ = (by,)
        names["body"](X, out, 2)
        assert_array_equal(out, X + by)


def test_concurrent_callers(tmp_path):
    kernel = program(tmp_path, "for i in tm.parallel(5): o[i] = plus(t[i] * 2, n)")["body"]

    def call(n):
        kernel(X, out := np.zeros(X.shape, "fd"[n % 2]), n)
        return out - n

    with ThreadPoolExecutor(4) as callers:
        assert_array_equal(list(callers.map(call, range(100))), [2 * X] * 100)


@tm.kernel
def packing(a, b, c, tiled_mma, copy_a, copy_b):
    m, n, k = tiled_mma.shape
    packed_a, packed_b = tm.scratch(tiled_mma.layout_a, a.dtype), tm.scratch(tiled_mma.layout_b, b.dtype)
    total = tm.make_accumulator(tiled_mma)
    for g in range(tm.ceil_div(a.shape[1], k)):
        tm.copy(copy_b, packed_b, tm.local_tile(b, (k, n), (g, 0)))
        tm.copy(copy_a, packed_a, tm.local_tile(a, (m, k), (0, g)))
        tm.mma(tiled_mma, total, packed_a, packed_b, total)
    tm.local_tile(c, (m, n), (0, 0))[...] = total


@pytest.mark.parametrize("name", ["MMA_32x16x1_F64F64F64", "MMA_16x64x2_BF16BF16F32", "MMA_32x32x4_INT8INT8INT32"])
@pytest.mark.parametrize(("missing", "order"), [(0, "C"), (3, "F")])
def test_copy_atoms_pack_into_scratch(name, missing, order):
    atom, rng = getattr(tm.atoms, name), np.random.default_rng(0)
    tiled = tm.make_tiled_mma(atom, (1, 1, 3))
    copies = tm.make_tiled_copy(atom.copy_a, (1, 3)), tm.make_tiled_copy(atom.copy_b, (3, 1))
    m, n, k = tiled.shape[0] - missing, tiled.shape[1] - missing, 2 * tiled.shape[2] + 1
    a, b = (guarded(rng.integers(-9, 9, shape).astype(atom.dtypes[0], order)) for shape in [(m, k), (k, n)])
    for call in (packing, packing.interpret):
        call(a, b, c := guarded(np.zeros((m, n), atom.dtypes[2])), tiled, *copies)
        assert_array_equal(c, a.astype(float) @ b.astype(float))


tiled_mma = tm.make_tiled_mma(tm.atoms.MMA_16x64x4_INT8INT8INT32, (1, 1, 32))
tiled_store = tm.make_tiled_store(tm.atoms.STORE_16x64_F32, (1, 1))


@tm.kernel
def grouped(a, b, scales, c):
    for i, j in tm.parallel(tm.ceil_div(c.shape[0], 16), tm.ceil_div(c.shape[1], 64)):
        total = tm.zeros((16, 64), np.float32)
        for g in range(scales.shape[0]):
            part = tm.make_accumulator(tiled_mma)
            tm.mma(tiled_mma, part, tm.local_tile(a, (16, 128), (i, g)), tm.local_tile(b, (128, 64), (g, j)), part)
            total += part.astype(np.float32) * tm.local_tile(scales, (1, 64), (g, j))
        tm.store(tiled_store, tm.local_tile(c, (16, 64), (i, j)), total)


@pytest.mark.parametrize("is_packed", [False, True])
def test_grouped_scales_on_plain_and_packed_weights(is_packed):
    rng = np.random.default_rng(0)
    a, b = guarded(random_array(rng, (21, 200), "int8")), guarded(random_array(rng, (200, 128), "int8"))
    scales = guarded(rng.random((2, 128), np.float32))
    if is_packed:
        b = tm.make_tensor(guarded(b.ravel()), tm.make_tiled_mma(tiled_mma.atom, (1, 2, 50)).layout_b)
    for call in (grouped, grouped.interpret):
        call(a, b, scales, c := guarded(np.zeros((21, 99), np.float32)))
        assert_allclose(c, (a @ (np.asarray(b) * scales.astype(float).repeat(128, axis=0)[:200]))[:, :99], atol=0.1)


@tm.kernel
def outer_product(a, b, c, tiled_mma):
    m, n, _ = tiled_mma.shape
    total = tm.make_accumulator(tiled_mma)
    tm.mma(tiled_mma, total, tm.local_tile(a, (m, 1), (0, 0)), tm.local_tile(b, (1, n), (0, 0)), total)
    tm.local_tile(c, (m, n), (0, 0))[...] = total


def test_a_product_one_deep(isa):
    a, b, c = guarded(X[:, :1].copy()), guarded(X[:1]), guarded(np.zeros_like(X))
    outer_product(a, b, c, tm.make_tiled_mma(tm.atoms.MMA_32x16x1_F64F64F64, (1, 1, 1)))
    assert_array_equal(c, a @ b)


def test_packing_in_groups_of_three(tmp_path):
    text = "s = tm.scratch(tm.make_layout((8, (3, 2)), (3, (1, 24))), x.dtype); s[...] = t[:, :6]; o[:, :6] = s"
    program(tmp_path, text)["body"](x := X.astype(np.int16), out := np.zeros_like(x))
    assert_array_equal(out, x * (np.arange(7) < 6))


def test_an_argument_without_a_hash_is_named(tmp_path):
    with pytest.raises(TypeError, match="n is a SimpleNamespace"):
        program(tmp_path, "pass")["body"](X, X, SimpleNamespace())
