"""Whole products on the x86 sets that this CPU lacks, through a model of their instructions."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_product, guarded, random_array
from x86_model import AVX512_VNNI_256, modelled, vnni_through_avx512

import tilemma as tm
from tilemma.runtime.cpu import host_cpu

VNNI_DTYPES = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8"), ("int16", "int8")]
CASES = [
    *(("avx2-vnni", *dtypes) for dtypes in VNNI_DTYPES),
    ("avx512", "float32", "float32"),
    ("avx512", "int8", "int8"),
    ("avx512-vnni", "int8", "int8"),
    ("avx512-vnni", "uint8", "int8"),
    ("avx512-vnni", "uint8", "uint8"),
    ("avx512-vnni", "int16", "int8"),
    ("avx512-bf16", bfloat16, bfloat16),
]


@pytest.mark.parametrize(("name", "a_dtype", "b_dtype"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_products_match_numpy(name, a_dtype, b_dtype):
    if name in tm.available_isas():
        pytest.skip(f"this CPU runs {name} itself")
    if "avx2" not in tm.available_isas():
        pytest.skip("the model needs AVX2")
    if name == "avx2-vnni" and host_cpu().features >= AVX512_VNNI_256:
        pytest.skip("this CPU runs the real instructions, and would reuse the model's compiled kernels")
    with modelled(name):
        check_products(name, a_dtype, b_dtype)


@pytest.mark.parametrize(("a_dtype", "b_dtype"), VNNI_DTYPES)
def test_avx2_vnni_in_its_avx512_encoding(a_dtype, b_dtype):
    if "avx2-vnni" in tm.available_isas():
        pytest.skip("this CPU runs avx2-vnni itself")
    if not host_cpu().features >= AVX512_VNNI_256:
        pytest.skip("this CPU lacks AVX512-VNNI or AVX512-VL")
    with vnni_through_avx512():
        check_products("avx2-vnni", a_dtype, b_dtype)


def check_products(name, a_dtype, b_dtype):
    rng = np.random.default_rng(0)
    for m, n, k in [(47, 119, 2101), (41, 97, 131)]:
        a, b = guarded(random_array(rng, (m, k), a_dtype)), guarded(random_array(rng, (k, n), b_dtype))
        assert tm.explain(a, b).isa == name
        assert_product(tm.matmul(a, b), a, b)
