"""Every way in refuses a matrix whose memory is not the whole of its meaning."""

import numpy as np
import pytest

import tilemma as tm
from tilemma import ascend

DENSE = np.ones((32, 32), np.float32)


class Sparse:
    """What NumPy sees of a SciPy sparse matrix: a shape, a dtype and rows, but no length and no buffer."""

    shape, dtype, ndim, data, __array_priority__ = DENSE.shape, DENSE.dtype, 2, DENSE.ravel(), 10.1

    __hash__ = None

    def __len__(self):
        raise TypeError("sparse array length is ambiguous")

    def __getitem__(self, index):
        return self

    def toarray(self):
        return DENSE


def bound():
    mm = ascend.Matmul(np.float32, np.float32, np.float32, np.float32)
    mm.init(ascend.TCubeTiling(m=32, n=32, ka=32, kb=32, base_m=32, base_n=32, base_k=32, is_bias=True))
    mm.set_tensor_a(DENSE)
    mm.set_tensor_b(DENSE)
    return mm


def from_parts(scales=DENSE, zeros=DENSE):
    return tm.QuantizedMatrix.from_parts(DENSE.astype(np.uint8), scales, zeros, format="uint4", group=1)


@tm.kernel
def clear(x):
    x[0, 0] = 0.0


ENTRANCES = {
    "a": lambda x: tm.matmul(x, DENSE),
    "b": lambda x: tm.matmul(DENSE, x),
    "out": lambda x: tm.matmul(DENSE, DENSE, x),
    "bias": lambda x: tm.matmul(DENSE, DENSE, bias=x),
    "explain": lambda x: tm.explain(x, DENSE),
    "against packed": lambda x: tm.matmul(x, tm.pack(DENSE)),
    "quantised @": lambda x: tm.quantize(DENSE, "int8", axis=1) @ x,
    "pack": tm.pack,
    "quantize": lambda x: tm.quantize(x, "int8"),
    "scales": lambda x: from_parts(scales=x),
    "zeros": lambda x: from_parts(zeros=x),
    "codebook": lambda x: tm.Codebook(x[0][:4]),
    "make_tensor": tm.make_tensor,
    "make_tensor with a layout": lambda x: tm.make_tensor(x, tm.make_layout((32, 32), (32, 1))),
    "assignment": lambda x: tm.make_tensor(DENSE.copy()).__setitem__(..., x),
    "kernel": clear,
    "set_tensor_a": lambda x: bound().set_tensor_a(x),
    "set_tensor_b": lambda x: bound().set_tensor_b(x),
    "set_bias": lambda x: bound().set_bias(x[0]),
    "iterate_all": lambda x: bound().iterate_all(x),
}
each_entrance = pytest.mark.parametrize("enter", ENTRANCES.values(), ids=ENTRANCES)


@each_entrance
def test_a_masked_array_is_refused(enter):
    enter(DENSE.copy())  # whatever this remembers must not let the same memory in under a mask
    with pytest.raises(TypeError, match="masked"):
        enter(np.ma.array(DENSE.copy(), mask=np.eye(32)))


@each_entrance
def test_a_sparse_matrix_is_refused(enter):
    with pytest.raises(TypeError, match="Sparse"):
        enter(Sparse())


@pytest.mark.parametrize("entrance", ["a", "bias", "pack", "quantize", "assignment"])
def test_masked_rows_in_a_list_are_refused(entrance):
    rows = list(np.ma.array(DENSE, mask=np.eye(32)))
    for nested in (rows, (rows,)):
        with pytest.raises(TypeError, match="holds masked"):
            ENTRANCES[entrance](nested)
