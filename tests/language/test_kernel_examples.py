"""The example kernels, on ragged shapes."""

import runpy
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_product, guarded, random_array

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, interpreted=False):
    function = runpy.run_path(str(EXAMPLES / f"kernel_{name}.py"))[{"dequantize": "grouped"}.get(name, name)]
    if interpreted:
        kernel = f"{function.__name__}_kernel"
        function.__globals__[kernel] = function.__globals__[kernel].interpret
    return function


both_ways = pytest.mark.parametrize("interpreted", [False, True])


@both_ways
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.every_set), "bfloat16", "int8"])
def test_gemm(isa, dtype, interpreted):
    rng = np.random.default_rng(0)
    a, b = guarded(random_array(rng, (75, 531), dtype)), guarded(random_array(rng, (531, 141), dtype))
    assert_product(example("gemm", interpreted)(a, b), a, b)


def test_the_gemm_example_is_short():
    assert len((EXAMPLES / "kernel_gemm.py").read_text().splitlines()) <= 50


@both_ways
def test_dequantising_each_block(isa, interpreted):
    rng = np.random.default_rng(0)
    a, b = guarded(random_array(rng, (150, 300), "int8")), guarded(random_array(rng, (300, 141), "int8"))
    scales = guarded(rng.random((3, 141), np.float32))
    expected = a @ (b * scales.astype(float).repeat(128, axis=0)[:300])
    assert_allclose(example("dequantize", interpreted)(a, b, scales), expected, atol=0.1)


@both_ways
def test_attention(isa, interpreted):
    rng = np.random.default_rng(0)
    q, k, v = (guarded(random_array(rng, shape, "float32")) for shape in [(2, 270, 24), (2, 301, 24), (2, 301, 20)])
    weights = np.exp(q.astype(float) @ k.mT / 24**0.5)
    assert_allclose(example("attention", interpreted)(q, k, v), weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
