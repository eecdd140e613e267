"""Ascend's Matmul as its documentation describes it, in NumPy. Nothing here comes from the implementation."""

import numpy as np

from tilemma import ascend

UNTOUCHED = -77


def small_integers(shape, dtype=np.float16, seed=0):
    """Values whose products are exact in every type, so that results can be compared for equality."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def operands(m, n, k, dtype=np.float16):
    return small_integers((m, k), dtype), small_integers((k, n), dtype, seed=1)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def blank(shape, dtype=np.float32):
    return np.full(shape, UNTOUCHED, dtype)


def make_config(mode="CONFIG_MDL", order=ascend.IterateOrder.UNDEF, **func_params):
    params = ascend.MatmulFuncParams(iterate_order=order, **func_params)
    return ascend.get_mm_config(ascend.MatmulConfigMode[mode], params)


def partial_config():
    return make_config(is_partial_output=True)


def make_type(dtype, format="ND", **fields):
    return ascend.MatmulType(ascend.TPosition.GM, ascend.CubeFormat[format], dtype, **fields)


def make_tiling(m, n, k, base=(16, 16, 16), **fields):
    return ascend.TCubeTiling(m=m, n=n, ka=k, kb=k, base_m=base[0], base_n=base[1], base_k=base[2], **fields)


def bound(a, b, c_type=np.float32, base=(16, 16, 16), *, bias=None, config=None, policy=None, **tiling_fields):
    """An object that is ready to iterate over a @ b."""
    mm = ascend.Matmul(a.dtype, b.dtype, c_type, None if bias is None else bias.dtype, config, policy)
    mm.init(make_tiling(a.shape[0], b.shape[1], a.shape[1], base, is_bias=bias is not None, **tiling_fields))
    mm.set_tensor_a(a, False)
    mm.set_tensor_b(b, False)
    if bias is not None:
        mm.set_bias(bias)
    return mm


def everything(mm, shape, dtype=np.float32):
    c = blank(shape, dtype)
    mm.iterate_all(c.reshape(-1))
    return c


def walk(m_tiles, n_tiles, order, step_m=1, step_n=1):
    """The (m, n) of each tile, in visiting order."""
    tiles = [(m, n) for m in range(m_tiles) for n in range(n_tiles)]
    if order == ascend.IterateOrder.ORDER_M:
        return sorted(tiles, key=lambda tile: (tile[1] // step_n, tile[0], tile[1]))
    return sorted(tiles, key=lambda tile: (tile[0] // step_m, tile[1], tile[0]))


def block_product(a, b, base, m, n, k=None):
    """Tile (m, n) of a @ b, or the part of it that K block k contributes."""
    rows, cols = slice(m * base[0], (m + 1) * base[0]), slice(n * base[1], (n + 1) * base[1])
    depth = slice(None) if k is None else slice(k * base[2], (k + 1) * base[2])
    return product(a[rows, depth], b[depth, cols])


def assert_sequential_tiles(mm, a, b, base, blocks, dtype=np.float32):
    """The object yields these blocks and no more, each packed at its own width with the rest of its slot untouched."""
    for block in blocks:
        assert mm.iterate()
        slot, expected = blank(base[0] * base[1] + 3, dtype), blank(base[0] * base[1] + 3, dtype)
        mm.get_tensor_c(slot, False, True)
        tile = block_product(a, b, base, *block)
        expected[: tile.size] = tile.ravel()
        np.testing.assert_array_equal(slot, expected, err_msg=f"block {block}")
    assert not mm.iterate()


def to_nz(matrix, inner, rows=None):
    """Flat NZ storage: column strips `inner` wide, each of `rows` rows. Padding holds UNTOUCHED."""
    rows = rows or -(-matrix.shape[0] // 16) * 16
    padded = blank((rows, -(-matrix.shape[1] // inner) * inner), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded.reshape(rows, -1, inner).transpose(1, 0, 2).ravel()


def quant_word(scale, offset=0, signed=True):
    return int(np.float32(scale).view(np.uint32)) | (offset & 0x1FF) << 37 | signed << 46


def word_scale(scale):
    """The scale that a word holds: ten mantissa bits."""
    return (np.asarray(scale, np.float32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
