"""Element types, formats, quantisation, atomics and batches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ascend_reference import (
    UNTOUCHED,
    blank,
    block_product,
    bound,
    everything,
    make_config,
    make_tiling,
    make_type,
    operands,
    partial_config,
    product,
    quant_word,
    small_integers,
    to_nz,
    word_scale,
)
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, int4
from numpy.testing import assert_array_equal
from support import guarded

from tilemma import ascend


def run_flat(a_type, b_type, tiling, a, b, transposes=(False, False), c_dtype=np.float32):
    mm = ascend.Matmul(a_type, b_type, c_dtype)
    mm.init(tiling)
    mm.set_tensor_a(guarded(a.ravel()), transposes[0])
    mm.set_tensor_b(guarded(b.ravel()), transposes[1])
    return everything(mm, (tiling.m, tiling.n), c_dtype)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "c_dtype"),
    [
        (np.float64, np.float64, np.float64),
        (np.float32, np.float32, np.float16),
        (bfloat16, bfloat16, bfloat16),
        (float8_e4m3fn, float8_e5m2, np.float32),
        (int4, int4, np.int32),
    ],
)
def test_element_types(a_dtype, b_dtype, c_dtype):
    a, b = small_integers((19, 70), a_dtype), small_integers((70, 22), b_dtype)
    assert_array_equal(everything(bound(a, b, c_dtype), (19, 22), c_dtype), product(a, b).astype(c_dtype))


def test_sums_stay_wide_between_k_blocks():
    ones = np.ones((4, 4096), bfloat16)
    assert_array_equal(everything(bound(ones, ones.T.copy(), bfloat16), (4, 4), bfloat16), np.full((4, 4), 4096))


@pytest.mark.parametrize("transposed_b", [False, True])
def test_packed_int4_has_the_even_index_in_the_low_nibble(transposed_b):
    def packed(values):
        return ((values[:, ::2] & 15) | (values[:, 1::2] & 15) << 4).astype(np.uint8)

    random = np.random.default_rng(0)
    a, b = random.integers(-8, 8, (19, 70)), random.integers(-8, 8, (70, 22))
    stored = packed(a), packed(b.T if transposed_b else b)
    c = run_flat("int4", "int4", make_tiling(19, 22, 70), *stored, (False, transposed_b), np.int32)
    assert_array_equal(c, a @ b)


@pytest.mark.parametrize("transposes", [(False, True), (True, False), (True, True)])
def test_transposed_storage(transposes):
    a, b = operands(21, 35, 18)
    stored = a.T if transposes[0] else a, b.T if transposes[1] else b
    assert_array_equal(run_flat(np.float16, np.float16, make_tiling(21, 35, 18), *stored, transposes), product(a, b))


def test_two_dimensional_arrays_use_their_own_strides():
    a, b = small_integers((42, 40))[::-2, 3:21], small_integers((35, 18)).T
    c = blank((35, 42))
    bound(a, b).iterate_all(c.T[::2])
    assert_array_equal(c.T[::2], product(a, b))
    assert (c.T[1::2] == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("dtype", "c_dtype", "transposed"),
    [(np.float16, np.float32, False), (np.float16, np.float32, True), (np.int8, np.int32, False)],
)
def test_nz_inputs(dtype, c_dtype, transposed):
    a, b = operands(48, 64, 96, dtype)
    nz = make_type(dtype, "NZ", is_trans=transposed)
    stored = (to_nz(matrix.T if transposed else matrix, 32 // a.itemsize) for matrix in (a, b))
    c = run_flat(nz, nz, make_tiling(48, 64, 96, (32, 48, 32)), *stored, (transposed, transposed), c_dtype)
    assert_array_equal(c, product(a, b))


def test_column_major_inputs():
    a, b = operands(21, 35, 18)
    columns = make_type(np.float16, "COLUMN_MAJOR")
    assert_array_equal(run_flat(columns, columns, make_tiling(21, 35, 18), a.T, b.T), product(a, b))


@pytest.mark.parametrize(
    ("format", "in_place", "sequential"),
    [("COLUMN_MAJOR", np.transpose, np.transpose), ("NZ", lambda c: to_nz(c, 16, len(c)), lambda c: to_nz(c, 16))],
)
def test_output_formats(format, in_place, sequential):
    a, b = operands(40, 48, 18)
    mm = bound(a, b, make_type(np.float32, format), (32, 32, 16))
    assert_array_equal(everything(mm, 40 * 48), in_place(product(a, b)).ravel())
    mm.set_tensor_a(a, False)
    for block in [(0, 0), (1, 0), (0, 1), (1, 1)]:
        expected = sequential(block_product(a, b, (32, 32, 16), *block)).ravel()
        slot = guarded(blank(expected.size))
        assert mm.iterate()
        mm.get_tensor_c(slot, False, True)
        assert_array_equal(slot, expected)


def test_channel_split_has_strips_of_eight_and_rounds_m_up():
    a, b = operands(20, 24, 9)
    mm = bound(a, b, make_type(np.float32, "NZ"), config=make_config(is_enable_channel_split=True))
    assert_array_equal(everything(mm, 32 * 24), to_nz(product(a, b), 8))


def test_relu_follows_the_bias():
    (a, b), bias = operands(20, 24, 9), small_integers((24,), np.float32)
    mm = bound(a, b, bias=bias, config=make_config(enable_relu=True))
    assert_array_equal(everything(mm, (20, 24)), np.maximum(product(a, b) + bias, 0))


def test_a_sequential_nd_align_tile_is_not_padded():
    a, b = operands(5, 7, 9)
    mm, slot = bound(a, b, make_type(np.float32, "ND_ALIGN")), blank(35)
    assert mm.iterate()
    mm.get_tensor_c(slot, False, True)
    assert_array_equal(slot, product(a, b).ravel())


@pytest.mark.parametrize(("scale", "acts_as"), [(0.1, np.float32(0.1)), (quant_word(0.1), 0.0999755859375)])
def test_a_float_scale_keeps_the_bits_that_a_word_drops(scale, acts_as):
    (a, b), bias = operands(20, 37, 40, np.int8), small_integers((37,), np.int32)
    mm = bound(a, b, np.float16, bias=bias)
    mm.set_quant_scalar(np.uint64(scale) if isinstance(scale, int) else scale)
    expected = (product(a, b) + bias).astype(np.float32) * np.float32(acts_as)
    assert_array_equal(everything(mm, (20, 37), np.float16), expected.astype(np.float16))


def test_scaled_float16_saturates():
    a, b = np.full((2, 64), 127, np.int8), np.tile(np.int8([127, -128]), (64, 1))
    mm = bound(a, b, np.float16)
    mm.set_quant_scalar(1.0)
    assert_array_equal(everything(mm, (2, 2), np.float16), [[65504, -65504]] * 2)


@pytest.mark.parametrize("c_dtype", [np.int8, np.uint8])
def test_words_round_to_even_then_offset_then_clamp(c_dtype):
    a, b = operands(20, 37, 40, np.int8)
    scales, offsets = np.resize(np.float32([0.5, 0.1, 9.3]), 37), np.linspace(-256, 255, 37).astype(int)
    words = [quant_word(scale, int(offset), c_dtype is np.int8) for scale, offset in zip(scales, offsets, strict=True)]
    mm, c = bound(a, b, c_dtype), np.zeros((20, 37), c_dtype)
    mm.set_quant_vector(np.array(words, np.uint64))
    mm.iterate_all(c)
    rounded = np.rint(np.clip(product(a, b).astype(np.float32) * word_scale(scales), -256, 255))
    assert_array_equal(c, np.clip(rounded + offsets, np.iinfo(c_dtype).min, np.iinfo(c_dtype).max))


@pytest.mark.parametrize("shape", [(37,), (3, 37)])
def test_partial_output_scales_per_column_or_per_k_block(shape):
    a, b = operands(20, 37, 40, np.int8)
    scales = np.random.default_rng(0).uniform(0.1, 2, shape).astype(np.float32)
    mm = bound(a, b, np.float16, config=partial_config())
    mm.set_quant_vector(scales)
    tiles = list(mm.tiles())
    assert len(tiles) == 18
    for tile in tiles:
        sums = block_product(a, b, (16, 16, 16), tile.m, tile.n, tile.k).astype(np.float32)
        assert_array_equal(tile.data, (sums * np.broadcast_to(scales, (3, 37))[tile.k, tile.cols]).astype(np.float16))


@pytest.mark.parametrize(("mode", "combine"), [(1, np.add), (2, np.maximum), (3, np.minimum)])
@pytest.mark.parametrize(("dtype", "c_dtype"), [(np.float16, np.float32), (np.int8, np.int32)])
def test_atomics_combine_with_the_destination(mode, combine, dtype, c_dtype):
    (a, b), old = operands(20, 37, 19, dtype), small_integers((20, 37), c_dtype)
    mm, c = bound(a, b, c_dtype), old.copy()
    assert mm.iterate()
    mm.get_tensor_c(c, mode)
    mm.iterate_all(c, mode)
    assert_array_equal(c, combine(old, product(a, b)))


def test_an_atomic_add_narrows_the_tile_first():
    c = np.ones((1, 1), np.float16)
    bound(np.float16([[2048, 1]]), np.ones((2, 1), np.float16), np.float16).iterate_all(c, 1)
    assert c[0, 0] == 2048  # 2049 rounds to 2048 twice; adding before narrowing would give 2050


def test_atomic_adds_from_many_threads_lose_nothing():
    a, b = operands(128, 128, 16)
    c = np.zeros((128, 128), np.float32)

    def add_repeatedly(_):
        mm = bound(a, b, base=(128, 128, 16))
        for _ in range(150):
            mm.set_tensor_a(a, False)
            mm.iterate_all(c, 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_repeatedly, range(4)))
    assert_array_equal(c, 600 * product(a, b))


def batched(layout, tiling, a, b, transposed_b=False, bias=None):
    mode = ascend.LayoutMode[layout]
    types = make_type(np.float16, layout=mode), make_type(np.float16, is_trans=transposed_b, layout=mode)
    mm = ascend.Matmul(*types, make_type(np.float32, layout=mode), np.float32)
    mm.init(tiling)
    mm.set_tensor_a(guarded(a.ravel()), False)
    mm.set_tensor_b(guarded(b.ravel()), transposed_b)
    if bias is not None:
        mm.set_bias(bias.ravel())
    return mm


@pytest.mark.parametrize(("count_a", "count_b"), [(4, 4), (2, 4), (4, 1)])
def test_normal_batches_repeat_consecutively(count_a, count_b):
    a, b = small_integers((count_a, 20, 9)), small_integers((count_b, 9, 18))
    bias, c = small_integers((4, 1, 18), np.float32), guarded(blank((4, 20, 18)))
    mm = batched("NORMAL", make_tiling(20, 18, 9, batch_num=4, is_bias=1), a, b, bias=bias)
    mm.iterate_batch(c.reshape(-1), count_a, count_b, False)
    assert_array_equal(c, product(a.repeat(4 // count_a, 0), b.repeat(4 // count_b, 0)) + bias)


@pytest.mark.parametrize(
    ("layout", "axes"), [("BSNGD", (0, 3, 1, 2, 4)), ("SBNGD", (3, 0, 1, 2, 4)), ("BNGS1S2", (0, 1, 2, 3, 4))]
)
@pytest.mark.parametrize(("groups_b", "groups_c"), [(3, 3), (1, 3), (3, 1)])
def test_attention_layouts_broadcast_and_reduce_groups(layout, axes, groups_b, groups_c):
    a, b = small_integers((2, 1, 3, 32, 64)), small_integers((2, 1, groups_b, 256, 64))
    expected = product(a, b.swapaxes(-1, -2))
    if groups_c == 1:
        expected = expected.sum(2, keepdims=True)
    info = {}
    for name, letters, array in [("a", "b n g s d", a), ("b", "b n g s d", b), ("c", "b n g s1 s2", expected)]:
        info |= {f"{name}_layout_info_{x}": size for x, size in zip(letters.split(), array.shape, strict=True)}
    tiling = make_tiling(32, 256, 64, (32, 32, 64), batch_num=6, **info)
    c = guarded(np.zeros(expected.size, np.float32))
    batched(layout, tiling, a.transpose(axes), b.transpose(axes), True).iterate_batch(c, 6, 2 * groups_b, False)
    assert_array_equal(c, expected.transpose(axes).ravel())
