import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilemma as tm

COMMAND = ("quantize", "model.safetensors", "-o", "out.safetensors")


def weight(shape=(24, 80), dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def test_weights_are_quantised_and_the_rest_kept(tilemma):
    safetensors = pytest.importorskip("safetensors")
    w = weight(dtype=ml_dtypes.bfloat16)
    kept = {"norm": w[0], "ids": np.eye(3, dtype=np.int64), "conv": w.reshape(2, 12, 80), "embed.weight": w}
    pytest.importorskip("safetensors.numpy").save_file({"w": w, **kept}, "model.safetensors", {"licence": "MIT"})
    done = tilemma(*COMMAND, "--format", "int4", "--group", "32", "--keep", "embed*")
    assert (done.status, done.err) == (0, "")
    loaded = tm.load("out.safetensors")
    q = loaded.pop("w")
    assert (q.shape, q.format, q.group, q.axis) == ((24, 80), "int4", 32, 1)
    np.testing.assert_array_equal(q.dequantize(), tm.quantize(w, "int4", axis=1).dequantize())
    assert {name: a.tobytes() for name, a in loaded.items()} == {name: a.tobytes() for name, a in kept.items()}
    exact = w.astype(np.float64)
    error = np.linalg.norm(exact - q.dequantize()) / np.linalg.norm(exact)
    lines = [line.split() for line in done.out.splitlines()]
    assert ["24x80", "bf16", "int4", "3,840", "1,248", f"{error:.2%}", "w"] in lines
    assert ["80", "bf16", "kept", "160", "160", "-", "norm"] in lines
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert file.metadata()["licence"] == "MIT"


@pytest.mark.parametrize(("format", "text", "group"), [("uint4", "-1", 80), ("fp8_e4m3", "16x32", (16, 32))])
def test_groups_and_writing_over_the_input(tilemma, format, text, group):
    tm.save("model.safetensors", {"w": weight(), "done": tm.quantize(weight(), "int8")})
    assert tilemma(*COMMAND[:3], "model.safetensors", "--format", format, "--group", text).status == 0
    loaded = tm.load("model.safetensors")
    assert (loaded["w"].group, loaded["done"].format) == (group, "int8")
    expected = tm.quantize(weight(), format, group=group, axis=1)
    np.testing.assert_array_equal(loaded["w"].dequantize(), expected.dequantize())


def test_names_print_as_plain_text(tilemma):
    tm.save("model.safetensors", {"[bold]a[/red]\x1b[2J\n:smile:": weight()})
    assert "  [bold]a[/red]\\x1b[2J\\n:smile:\n" in tilemma(*COMMAND).out


def test_the_model_is_never_all_in_memory(tilemma):
    w = weight((256, 512))
    tm.save("model.safetensors", {str(i): w for i in range(40)})
    tm.quantize(w, "int4", axis=1).dequantize()  # compiles
    tracemalloc.start()
    try:
        assert tilemma(*COMMAND).status == 0
        assert tracemalloc.get_traced_memory()[1] < 12 * w.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "cannot quantise 'bad'"),
        (("--format", "int3"), "format is 'int3'"),
        (("--group", "big"), "'big' is not a size"),
        (("--group", "0"), "group is 0"),
        (("--format", "mxfp4", "--group", "64"), "groups of 32"),
        (("--keep", "typo*"), "matches 'typo*'"),
    ],
)
def test_an_error_leaves_the_output_alone(refused, options, message):
    tm.save("model.safetensors", {"good": weight(), "bad": np.full((2, 2), np.nan, np.float32)})
    Path("out.safetensors").write_bytes(b"old")
    assert message in refused(*COMMAND, *options)
    assert Path("out.safetensors").read_bytes() == b"old"
    assert len(list(Path().iterdir())) == 2


def test_unreadable_input(refused):
    assert "model.safetensors" in refused(*COMMAND)
    Path("model.safetensors").write_bytes(b"PK\x03\x04 not safetensors")
    assert "not a safetensors file" in refused(*COMMAND)
