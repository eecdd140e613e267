"""Kernels give what NumPy and Python would, compiled and interpreted alike."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from support import guarded, random_array, run_python

import tilemma as tm

int64s = st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9)


@pytest.fixture(params=["compiled", "interpreted"])
def run(request):
    return lambda kernel, *args, **kwargs: (kernel if request.param == "compiled" else kernel.interpret)(
        *args, **kwargs
    )


@tm.kernel
def integer_arithmetic(x, y, out):
    out[0], out[1], out[2] = x + y, x - y, x * y
    out[3], out[4], out[5] = x // y, x % y, tm.ceil_div(x, 7)
    out[6], out[7] = x << (y & 127), x >> (y & 127)
    out[8], out[9], out[10] = -x, abs(x), x**3
    out[11], out[12] = min(x, y) ^ ~y, int(x / y)
    out[-1] = (x < y <= 0 or not x) + (1 if x and y > 3 else 2)


@given(x=int64s, y=int64s.filter(bool))
@example(x=-(2**63) + 1, y=-1)
@example(x=-7, y=2)
def test_integers_wrap_and_round_down(run, x, y):
    out = np.zeros(14, np.int64)
    run(integer_arithmetic, x, y, out)
    quotient = min(int(float(x) / float(y)), 2**63 - 1)
    ceiling = -(((-x + 2**63) % 2**64 - 2**63) // 7)
    expected = [x + y, x - y, x * y, x // y, x % y, ceiling, x << (y & 127), x >> (y & 127), -x, abs(x), x**3]
    expected += [min(x, y) ^ ~y, quotient, (x < y <= 0 or not x) + (1 if x and y > 3 else 2)]
    assert out.tolist() == [(value + 2**63) % 2**64 - 2**63 for value in expected]


def test_the_divisions_that_trap_in_hardware(run):
    out = np.zeros(14, np.int64)
    run(integer_arithmetic, -(2**63), -1, out)
    assert out[3:5].tolist() == [-(2**63), 0]
    with pytest.raises(ZeroDivisionError, match=r"x // y"):
        run(integer_arithmetic, 1, 0, out)


def clamp(x, low=0.0, *, high):
    result = x
    if x < low:
        result = low
    elif x > high:
        result = high
    return result


@tm.kernel
def control_flow(values, out, start):
    total, count = 0.0, 0
    for i in range(len(values) - 1, start, -2):
        if values[i] < -1:
            sign = -1
        elif values[i] < 1:
            sign = 0
        else:
            sign = 1
        count += sign
        total += clamp(values[i], high=1.5)
    out[0], out[1] = total, count


@pytest.mark.parametrize("start", [-1, 3, 99])
def test_loops_branches_and_helpers(run, start):
    values, out = np.random.default_rng(0).standard_normal(21) * 2, np.zeros(2)
    run(control_flow, values, out, start=start)
    seen = values[list(range(20, start, -2))]
    assert_allclose(out, [seen.clip(0, 1.5).sum(), np.trunc(seen).clip(-1, 1).sum()])


@tm.kernel
def elementwise(x, bias, out, rows: tm.Constant, columns: tm.Constant):
    for i, j in tm.parallel(tm.ceil_div(x.shape[0], rows), tm.ceil_div(x.shape[1], columns)):
        tile = tm.local_tile(x, (rows, columns), (i, j)) + tm.local_tile(bias, columns, j)
        tile = tm.where(tile > 0, tm.exp(-tile), tm.maximum(tile, -1) * (tm.arange(rows).T + i * rows))
        tm.local_tile(out, (rows, columns), (i, j))[...] = tile


@pytest.mark.parametrize(
    ("tile", "dtype", "order"), [((8, 16), "float32", "C"), ((5, 11), bfloat16, "F"), ((3, 1), ">f8", "C")]
)
@settings(max_examples=8)
@given(m=st.integers(1, 30), n=st.integers(2, 40), side=st.sampled_from(["start", "end"]))
def test_edge_tiles_are_masked(run, isa, tile, dtype, order, m, n, side):
    rng = np.random.default_rng([m, n])
    x, out = (guarded(random_array(rng, (m, n) if order == "C" else (n, m), dtype), side) for _ in "xo")
    x, out, bias = *((x, out) if order == "C" else (x.T, out.T)), guarded(random_array(rng, n, "float32"), side)
    run(elementwise, x, bias, out, *tile)
    sums = x.astype(float) + bias
    expected = np.where(sums > 0, np.exp(-sums), np.maximum(sums, -1) * np.arange(m)[:, None])
    assert_allclose(out.astype(float), expected, rtol=1e-2 if dtype is bfloat16 else 1e-5)


@tm.kernel
def reductions(x, by_rows, by_columns):
    tile = tm.local_tile(x, (7, 37), (0, 0))
    tm.local_tile(by_rows, (7, 1), (0, 0))[...] = tile.sum(axis=1)
    tm.local_tile(by_rows, (7, 1), (0, 1))[...] = tile.max(axis=-1)
    tm.local_tile(by_columns[0], 37, 0)[...] = tile.min(axis=0)
    tm.local_tile(by_columns[1], 37, 0)[...] = (tile < 0).sum(axis=0)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
@pytest.mark.parametrize("shape", [(7, 37), (4, 9)], ids=str)
def test_reductions_count_an_edge_as_zeros(run, dtype, shape):
    x = np.random.default_rng(0).integers(-99, 9, shape).astype(dtype)
    if dtype == "float32":
        x[1, 2] = np.nan
    by_rows, by_columns, padded = np.zeros((7, 2)), np.zeros((2, 37)), np.zeros((7, 37))
    padded[: shape[0], : shape[1]] = x
    run(reductions, guarded(x), by_rows, by_columns)
    assert_array_equal(by_rows.T, [padded.sum(1), padded.max(1)])
    assert_array_equal(by_columns, [padded.min(0), (padded < 0).sum(0)])


@tm.kernel
def casts(x, codes, table, out):
    tile, code = tm.local_tile(x, 8, 0), tm.local_tile(codes, 8, 0)
    tm.local_tile(out[0], 8, 0)[...] = tile.astype(np.int8)
    tm.local_tile(out[1], 8, 0)[...] = tile.astype(np.int32)
    tm.local_tile(out[2], 8, 0)[...] = tile.astype(np.float16)
    tm.local_tile(out[3], 8, 0)[...] = tm.take(table, code >> 4) - tm.take(table, code & 15)


def test_casts_saturate_and_tables_are_checked(run):
    x = np.float32([np.nan, np.inf, -np.inf, 1e10, -200.7, 127.9, -0.9, 2049])
    codes, table, out = np.uint8([0, 1, 16, 255, 77, 200, 31, 8]), np.arange(16.0) ** 2, np.zeros((4, 8))
    run(casts, x, codes, guarded(table), out)
    assert out[0].tolist() == [0, 127, -128, 127, -128, 127, 0, 127]
    assert out[1].tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -200, 127, 0, 2049]
    with np.errstate(over="ignore"):
        assert_array_equal(out[2], x.astype(np.float16))
    assert_array_equal(out[3], table[codes >> 4] - table[codes & 15])
    with pytest.raises(IndexError, match="table index"):
        run(casts, x, codes, guarded(table[:15]), out)


def doubled(tile, times):
    for _ in range(times):
        tile = tile * 2
    return tile


@tm.kernel
def aliasing(x, out):
    square = tm.local_tile(x, (4, 4), (0, 0))
    square[...] = square.T + square[0]
    a, b = square + 0, square * 0
    kept = a
    a, b = b, a
    a += doubled(kept, x.shape[0]) + kept
    tm.local_tile(out, (4, 4), (0, 0))[...] = a + b


def test_tiles_are_values_and_overlapping_views_are_safe(run):
    x, out = np.arange(16, dtype=np.int32).reshape(4, 4), np.zeros((4, 4), np.int32)
    expected = x.T + x[0]
    run(aliasing, x, out)
    assert_array_equal(x, expected)
    assert_array_equal(out, 18 * expected)


@tm.kernel
def one_product(a, b, c, tiled_mma, tiled_store):
    m, n, k = tiled_mma.shape
    tile = tm.local_tile(c, (m, n), (0, 0))
    tm.mma(tiled_mma, tile, tm.local_tile(a, (m, k), (0, 0)), tm.local_tile(b, (k, n), (0, 0)), tile)
    tm.store(tiled_store, tile)


@pytest.mark.parametrize("name", ["MMA_32x16x1_F64F64F64", "MMA_16x64x2_BF16BF16F32", "MMA_32x32x4_INT8INT8INT32"])
@pytest.mark.parametrize("missing", [0, 3])
def test_kupl_atoms_in_a_kernel(run, isa, name, missing):
    atom, rng = getattr(tm.atoms, name), np.random.default_rng(0)
    tiled = tm.make_tiled_mma(atom, (1, 1, 5))
    m, n, k = (extent - missing for extent in tiled.shape)
    a, b, c = (
        guarded(rng.integers(-9, 9, s).astype(t)) for s, t in zip([(m, k), (k, n), (m, n)], atom.dtypes, strict=True)
    )
    expected = c + a.astype(float) @ b.astype(float)
    run(one_product, a, b, c, tiled, tm.make_tiled_store(atom.store, (1, 1)))
    assert_array_equal(c, expected)


@tm.kernel
def on_tensors(a, b, c, tiled_mma, tiled_store):
    tm.mma(tiled_mma, c, a, b, c)
    tm.store(tiled_store, c)


def test_packed_tensors_as_arguments(run):
    atom, rng = tm.atoms.MMA_16x64x4_INT8INT8INT32, np.random.default_rng(0)
    tiled = tm.make_tiled_mma(atom, (2, 1, 3))
    a, b = (tm.make_tensor(random_array(rng, 768, "int8"), layout) for layout in (tiled.layout_a, tiled.layout_b))
    c = np.zeros((32, 64), np.int32)
    run(on_tensors, a, b, tm.make_tensor(c), tiled, tm.make_tiled_store(atom.store, (2, 1)))
    assert_array_equal(c, np.asarray(a, np.int32) @ np.asarray(b))


FACTOR, SETTINGS = 2, SimpleNamespace(offset=1)


def scaled(x):
    return x * FACTOR


def test_a_changed_global_attribute_or_closure_is_never_stale(monkeypatch):
    power = 1

    @tm.kernel
    def compute(out):
        out[0] = scaled(10**power) + SETTINGS.offset

    def result():
        compute(out := np.zeros(1))
        return out[0]

    assert [result(), result()] == [21, 21]
    monkeypatch.setitem(globals(), "FACTOR", 0.5)
    assert result() == 6
    monkeypatch.setattr(SETTINGS, "offset", math.inf)
    assert result() == math.inf
    monkeypatch.undo()
    power = 2
    assert result() == 201


def test_print_shows_tiles_when_interpreted(capsys):
    @tm.kernel
    def show(x):
        for i in range(2):
            print(f"tile {i}:", tm.local_tile(x, 2, i) * 2)

    show(np.arange(3))
    show.interpret(np.arange(3))
    assert capsys.readouterr().out == "tile 0: [[0 2]]\ntile 1: [[4 0]]\n"
    assert "ret" in show.assembly(np.arange(3))


def test_a_signal_stops_an_endless_kernel(tmp_path):
    (tmp_path / "endless.py").write_text(
        "import tilemma as tm\n@tm.kernel\ndef spin(x, n):\n"
        "    for i in tm.parallel(n):\n        for j in range(2**62):\n            x[i] += 1\n"
    )
    printed = run_python(f"""
        import signal, sys, numpy as np
        sys.path.insert(0, {str(tmp_path)!r})
        from endless import spin
        spin(x := np.zeros(2), 0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            spin(x, 2)
        except KeyboardInterrupt:
            print(x[0] > 0)
    """)
    assert printed == "True"
