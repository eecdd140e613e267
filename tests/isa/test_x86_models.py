"""Whole products on the x86 sets that this CPU lacks, through a model of their instructions."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_product, guarded, random_array
from x86_model import modelled

import tilemma as tm

CASES = [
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
    rng = np.random.default_rng(0)
    with modelled(name):
        for m, n, k in [(47, 119, 2101), (41, 97, 131)]:
            a, b = guarded(random_array(rng, (m, k), a_dtype)), guarded(random_array(rng, (k, n), b_dtype))
            assert tm.explain(a, b).isa == name
            assert_product(tm.matmul(a, b), a, b)
