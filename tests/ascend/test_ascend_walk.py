"""Which tiles come out, in what order, and where they land."""

import numpy as np
import pytest
from ascend_reference import (
    assert_sequential_tiles,
    blank,
    block_product,
    bound,
    everything,
    make_config,
    make_tiling,
    operands,
    partial_config,
    product,
    small_integers,
    walk,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import guarded

from tilemma import ascend

ORDER_M, ORDER_N = ascend.IterateOrder.ORDER_M, ascend.IterateOrder.ORDER_N
BASE = (16, 16, 16)


def blocks(text):
    return [tuple(map(int, word)) for word in text.split()]


@pytest.mark.parametrize("mode", ["CONFIG_NORM", "CONFIG_MDL"])
@pytest.mark.parametrize(
    ("order", "steps", "sequence"),
    [
        (ORDER_M, {}, "00 10 01 11 02 12"),
        (ORDER_M, {"step_m": 2}, "00 10 01 11 02 12"),
        (ORDER_N, {"step_m": 2}, "00 10 01 11 02 12"),
        (ORDER_M, {"step_n": 2}, "00 01 10 11 02 12"),
        (ORDER_N, {}, "00 01 02 10 11 12"),
        (ORDER_N, {"step_n": 2}, "00 01 02 10 11 12"),
        (ORDER_M, {"step_n": 3}, "00 01 02 10 11 12"),
    ],
)
def test_visiting_order(mode, order, steps, sequence):
    a, b = operands(32, 40, 24)
    mm = bound(a, b, config=make_config(mode), iterate_order=order, **steps)
    assert_sequential_tiles(mm, a, b, BASE, blocks(sequence))


@pytest.mark.parametrize(
    ("order", "steps", "sequence"),
    [
        (ORDER_M, {}, "000 001 100 101 010 011 110 111 020 021 120 121"),
        (ORDER_M, {"step_n": 2}, "000 001 010 011 100 101 110 111 020 021 120 121"),
        (ORDER_N, {}, "000 001 010 011 020 021 100 101 110 111 120 121"),
    ],
)
def test_partial_output_visiting_order(order, steps, sequence):
    a, b = operands(32, 40, 24)
    mm = bound(a, b, config=partial_config(), iterate_order=order, **steps)
    assert_sequential_tiles(mm, a, b, BASE, blocks(sequence))


@pytest.mark.parametrize(
    ("params", "in_tiling", "sequence"),
    [
        (ascend.MatmulFuncParams(iterate_order=ORDER_N), ORDER_M, "00 01 10 11"),
        (ascend.MatmulFuncParams(), ORDER_N, "00 10 01 11"),
        (ascend.MatmulBiasParams(), ORDER_N, "00 01 10 11"),
    ],
)
def test_the_configs_order_wins_unless_undefined(params, in_tiling, sequence):
    a, b = operands(32, 32, 16)
    config = ascend.get_mm_config(ascend.MatmulConfigMode.CONFIG_NORM, params)
    assert_sequential_tiles(bound(a, b, config=config, iterate_order=in_tiling), a, b, BASE, blocks(sequence))


def test_a_short_last_k_block(isa):
    mm = bound(
        np.ones((16, 200), np.float16), np.ones((200, 16), np.float16), base=(16, 16, 128), config=partial_config()
    )
    assert_array_equal([tile.data for tile in mm.tiles()], [np.full((16, 16), 128), np.full((16, 16), 72)])


@settings(max_examples=120)
@given(
    shape=st.tuples(*[st.integers(1, 45)] * 3),
    base=st.tuples(*[st.integers(3, 34)] * 3),
    steps=st.tuples(*[st.integers(1, 4)] * 2),
    order=st.sampled_from([ORDER_M, ORDER_N]),
    types=st.sampled_from([(np.float16, np.float32), (np.int8, np.int32)]),
    partial=st.booleans(),
    side=st.sampled_from(["start", "end"]),
)
def test_any_tiling_beside_guard_pages(shape, base, steps, order, types, partial, side):
    a, b = (guarded(operand, side) for operand in operands(*shape, types[0]))
    config = make_config(is_partial_output=partial)
    mm = bound(a, b, types[1], base, config=config, iterate_order=order, step_m=steps[0], step_n=steps[1])
    counts = [-(-extent // size) for extent, size in zip(shape, base, strict=True)]
    expected = walk(*counts[:2], order, *steps)
    if partial:
        expected = [(m, n, k) for m, n in expected for k in range(counts[2])]
    assert_sequential_tiles(mm, a, b, base, expected, types[1])

    mm.set_tensor_a(a.reshape(-1), False)
    total = np.zeros(shape[:2])
    for tile, block in zip(list(mm.tiles()), expected, strict=True):
        assert (tile.m, tile.n, tile.k)[: len(block)] == block
        total[tile.rows, tile.cols] += tile.data
    assert_array_equal(total, product(a, b))

    mm.set_tensor_b(b.reshape(-1), False)
    if partial:
        mm.iterate()
        first = block_product(a, b, base, 0, 0, 0).ravel()
        c = guarded(blank(first.size, types[1]), side)
        mm.get_tensor_c(c, False, True)
        assert_array_equal(c, first)
    else:
        c = guarded(blank(total.size, types[1]), side)
        mm.iterate_all(c)
        assert_array_equal(c, total.ravel())


def test_an_in_place_write_touches_only_its_tile(isa):
    a, b = operands(20, 37, 19)
    mm, c, expected = bound(a, b), blank((20, 37)), blank((20, 37))
    for m, n in walk(2, 3, ORDER_M):
        assert mm.iterate()
        mm.get_tensor_c(c.reshape(-1))
        expected[m * 16 : m * 16 + 16, n * 16 : n * 16 + 16] = block_product(a, b, BASE, m, n)
        assert_array_equal(c, expected)


def test_iterate_all_does_only_the_remaining_tiles():
    a, b = operands(32, 40, 24)
    mm = bound(a, b)
    assert mm.iterate()
    expected = product(a, b)
    expected[:16, :16] = blank((16, 16))
    assert_array_equal(everything(mm, (32, 40)), expected)


def test_a_sequential_iterate_all_gives_each_tile_a_full_slot():
    a, b = operands(20, 24, 8)
    slots, expected = blank((4, 256)), blank((4, 256))
    bound(a, b).iterate_all(slots.reshape(-1), 0, True)
    for slot, block in zip(expected, walk(2, 2, ORDER_M), strict=True):
        tile = block_product(a, b, BASE, *block)
        slot[: tile.size] = tile.ravel()
    assert_array_equal(slots, expected)


def test_binding_rewinds_and_sees_edits():
    a, b = operands(32, 40, 24)
    mm = bound(a, b)
    assert mm.iterate()
    a[...] = small_integers(a.shape, seed=5)
    mm.set_tensor_a(a, False)
    assert_array_equal(everything(mm, (32, 40)), product(a, b))
    b[...] = small_integers(b.shape, seed=6)
    mm.set_tensor_b(b, False)
    assert_sequential_tiles(mm, a, b, BASE, walk(2, 3, ORDER_M))


def test_end_keeps_the_position():
    a, b = operands(32, 40, 24)
    mm = bound(a, b)
    assert mm.iterate()
    mm.end()
    assert_sequential_tiles(mm, a, b, BASE, walk(2, 3, ORDER_M)[1:])


def test_tail_sizes_persist_and_may_grow():
    a, b = operands(32, 40, 24)
    mm = bound(a, b)
    for change, (m, n, k) in [((20, -1, 9), (20, 40, 9)), ((-1, 17, -1), (20, 17, 9)), ((32, 40, 24), (32, 40, 24))]:
        mm.set_tail(*change)
        expected = blank((32, 40))
        expected[:m, :n] = product(a[:m, :k], b[:k, :n])
        mm.set_tensor_a(a.reshape(-1), False)
        assert_array_equal(everything(mm, (32, 40)), expected)


def test_a_new_shape_is_honoured_without_rebinding():
    a, b = operands(32, 16, 24)
    mm = bound(a, b)
    assert mm.iterate()
    mm.set_single_shape(30, 16, 5)
    assert_sequential_tiles(mm, a[:30, :5], b[:5], BASE, [(1, 0)])


def test_org_shape_sets_the_pitches_only():
    a, b, c = small_integers((20, 31)), small_integers((29, 50)), blank((20, 60))
    mm = ascend.Matmul(np.float16, np.float16, np.float32)
    mm.init(make_tiling(20, 18, 17))
    mm.set_org_shape(20, 50, 31, 29, 60)
    mm.set_tensor_a(a.reshape(-1), False)
    mm.set_tensor_b(b.reshape(-1), False)
    expected = c.copy()
    expected[:, :18] = product(a[:, :17], b[:17, :18])
    mm.iterate_all(c.reshape(-1))
    assert_array_equal(c, expected)


def test_bias_is_added_once_until_disabled():
    (a, b), bias = operands(20, 37, 40), small_integers((37,), np.float32)
    mm = bound(a, b, bias=bias)
    assert_array_equal(everything(mm, (20, 37)), product(a, b) + bias)
    mm.set_bias(bias)
    assert mm.iterate()
    mm.disable_bias()
    assert_sequential_tiles(mm, a, b, BASE, walk(2, 3, ORDER_M)[1:])


def test_partial_sums_chain_over_k_and_keep_one_bias():
    (a, b), bias = operands(16, 16, 72), small_integers((16,), np.float32)
    mm = bound(a[:, :24], b[:24], bias=bias)
    assert mm.iterate()
    for start in (24, 48):
        mm.set_tensor_a(a[:, start : start + 24], False)
        mm.set_tensor_b(b[start : start + 24], False)
        assert mm.iterate(True)
    c = blank((16, 16))
    mm.get_tensor_c(c)
    assert_array_equal(c, product(a, b) + bias)
    mm.set_tensor_a(a[:, 48:], False)
    assert_array_equal(everything(mm, (16, 16)), product(a[:, 48:], b[48:]))


@pytest.mark.parametrize(("policy", "keeps"), [("TRIAN_UPPER", np.less_equal), ("TRIAN_LOWER", np.greater_equal)])
def test_triangles_go_by_tile_index_and_skip_without_zeroing(policy, keeps):
    a, b = operands(50, 45, 9)
    mm = bound(a, b, base=(16, 8, 16), policy=ascend.MatmulPolicy[policy])
    expected = np.where(keeps.outer(np.arange(50) // 16, np.arange(45) // 8), product(a, b), blank((50, 45)))
    assert_array_equal(everything(mm, (50, 45)), expected)
    mm.set_tensor_a(a, False)
    c, calls = blank((50, 45)), 0
    while mm.iterate():
        mm.get_tensor_c(c.reshape(-1))
        calls += 1
    assert calls == 4 * 6
    assert_array_equal(c, expected)
