import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

A = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
B = np.arange(20, dtype=np.float32).reshape(4, 5)
PRODUCT = ("matmul", "a.npy", "b.npy", "-o", "c.npy")


@pytest.fixture(autouse=True)
def operands(tmp_path):
    np.save(tmp_path / "a.npy", A)
    np.save(tmp_path / "b.npy", B)


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_writes_the_product(tilemma):
    done = tilemma(*PRODUCT)
    assert (done.status, done.out, done.err) == (0, "c.npy: float32 (3, 5)\n", "")
    np.testing.assert_array_equal(np.load("c.npy"), A @ B, strict=True)
    assert set(folder()) == {"a.npy", "b.npy", "c.npy"}


def test_epilogue_and_machine_options(tilemma):
    bias = np.arange(5, dtype=np.float32)
    np.save("bias.npy", bias)
    options = "--alpha -0.5 --bias bias.npy --activation relu --dtype float16 --threads 1 --isa generic"
    assert tilemma(*PRODUCT, *options.split()).status == 0
    expected = np.maximum(-0.5 * (A @ B) + bias, 0).astype(np.float16)
    np.testing.assert_array_equal(np.load("c.npy"), expected, strict=True)


def test_a_whole_alpha_keeps_an_integer_product_exact(tilemma):
    np.save("a.npy", A.astype(np.int8))
    np.save("b.npy", B.astype(np.int8))
    assert tilemma(*PRODUCT, "--alpha", "-3").status == 0
    np.testing.assert_array_equal(np.load("c.npy"), (-3 * (A @ B)).astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.asfortranarray(A), B.astype(">f4")),
        (A[0], B[:, 0]),
        (np.stack([A, -A]), B),
        (A[:, :0], B[:0]),
    ],
    ids=["order and byte order", "vectors", "stack", "empty"],
)
def test_any_file_numpy_writes(tilemma, a, b):
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert tilemma(*PRODUCT).status == 0
    np.testing.assert_array_equal(np.load("c.npy"), a @ b, strict=True)


def test_output_may_be_an_input_and_keeps_its_mode(tilemma):
    Path("a.npy").chmod(0o640)
    assert tilemma("matmul", "a.npy", "b.npy", "-o", "a.npy").status == 0
    np.testing.assert_array_equal(np.load("a.npy"), A @ B)
    assert Path("a.npy").stat().st_mode & 0o777 == 0o640


def test_output_goes_through_a_link(tilemma):
    Path("c.npy").symlink_to("real")
    assert tilemma(*PRODUCT).status == 0
    assert Path("c.npy").is_symlink()
    np.testing.assert_array_equal(np.load("real"), A @ B)


def test_bfloat16_is_named_and_never_guessed(tilemma, refused):
    np.save("a.npy", A.astype(ml_dtypes.bfloat16))
    assert "--raw-dtype" in refused(*PRODUCT)
    assert "2-byte" in refused(*PRODUCT, "--raw-dtype", "float32")
    assert tilemma(*PRODUCT, "--raw-dtype", "bfloat16").status == 0
    np.testing.assert_array_equal(np.load("c.npy"), A @ B, strict=True)


class LeavesATrace:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def with_header(path, header):
    path.write_bytes(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header)


UNREADABLE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("1 2 3\n4 5 6\n"),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "folder": lambda path: (path.unlink(), path.mkdir()),
    "pickle": lambda path: path.write_bytes(pickle.dumps(LeavesATrace())),
    "objects": lambda path: np.save(path, np.array([LeavesATrace()]), allow_pickle=True),
    "broken header": lambda path: with_header(path, b"{'descr': ("),
    "absurd shape": lambda path: with_header(
        path, str({"descr": "<f4", "fortran_order": False, "shape": (2**62, 2**62)}).encode()
    ),
}


@pytest.mark.parametrize("spoil", UNREADABLE.values(), ids=UNREADABLE)
def test_unreadable_input(refused, spoil):
    Path("c.npy").write_bytes(b"precious")
    spoil(Path("a.npy"))
    before = folder()
    assert "cannot read a.npy" in refused(*PRODUCT)
    assert folder() == before
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("b", "options", "cause"),
    [
        (B.T, "", "(5, 4)"),
        (B.astype(complex), "", "complex"),
        (B, "--activation swish", "swish"),
        (B, "--dtype int32", "int32"),
        (B, "--dtype real", "--dtype"),
        (B, "--alpha half", "--alpha"),
        (B, "--threads 0", "--threads"),
        (B, "--isa z80", "z80"),
        (B, "--bias a.npy", "bias"),
    ],
)
def test_a_refused_product_leaves_the_output_alone(refused, b, options, cause):
    np.save("b.npy", b)
    Path("c.npy").write_bytes(b"precious")
    before = folder()
    assert cause in refused(*PRODUCT, *options.split())
    assert folder() == before


@pytest.mark.parametrize("output", ["nowhere/c.npy", ".", "pipe"])
def test_unwritable_output(refused, output):
    os.mkfifo("pipe")
    assert f"cannot write {output}" in refused("matmul", "a.npy", "b.npy", "-o", output)
    assert Path("pipe").is_fifo()


def test_file_names_are_plain_text(tilemma, refused):
    assert "[/bold]:smile:\\n.npy" in refused("matmul", "[/bold]:smile:\n.npy", "b.npy", "-o", "c.npy")
    assert tilemma("matmul", "a.npy", "b.npy", "-o", "[red]c").out.startswith("[red]c: ")
