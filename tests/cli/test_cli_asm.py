import pytest

import tilemma as tm


@pytest.mark.parametrize(
    ("isa", "dtype", "instruction"),
    [("sme", "bf16", "bfmopa"), ("neon-dot", "int8", "sdot"), ("avx2-vnni", "uint8", "vpdpbusd")],
)
def test_any_set_is_printed_on_any_host(tilemma, isa, dtype, instruction):
    done = tilemma("asm", "--isa", isa, "--dtype", dtype)
    assert (done.status, done.err) == (0, "")
    assert f"\t{instruction}" in done.out


def test_the_default_is_float32_on_the_set_in_use(tilemma):
    with tm.use_isa("generic"):
        default = tilemma("asm").out
    assert "kernel:" in default
    assert default == tilemma("asm", "--isa", "generic", "--dtype", "f32").out


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("--isa z80", ["z80", "sme", "avx2"]),
        ("--dtype real", ["real"]),
        ("--dtype complex64", ["--dtype", "complex64"]),
    ],
)
def test_bad_names_are_refused(refused, words, causes):
    line = refused("asm", *words.split())
    assert all(cause in line for cause in causes)
