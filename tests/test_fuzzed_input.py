"""Seeded damage to layout text and saved files: each is read sensibly or refused with a ValueError."""

import random
from pathlib import Path

import numpy as np

import tilemma as tm

LAYOUTS = ["(16,(2,8)):(2,(1,32))", "8:-1", "():()", "((3,),(_4,0)):((7,),(_1,2))"]
PIECES = [*"(),:_- 019\n\0.e+٣²", "", "((", "()", "9" * 18, "9" * 19, "9" * 1500, "(" * 15, "\ud800"]


def test_any_layout_text_reads_back_or_is_refused():
    rng, accepted = random.Random(0), 0
    for _ in range(10_000):
        text = rng.choice(LAYOUTS)
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(PIECES) + text[at + rng.randint(0, 2) :]
        try:
            layout = tm.parse_layout(text)
        except ValueError as error:
            assert any(word in str(error) for word in ("layout", "shape", "stride")), text
            continue
        accepted += 1
        assert tm.parse_layout(str(layout)) == layout
        assert tm.size(layout) == 0 or abs(layout(tm.size(layout) - 1)) < 2**63
    assert 200 < accepted < 9000


def test_a_damaged_file_loads_as_usable_matrices_or_is_refused(tmp_path):
    whole, path = (Path(__file__).parent / "quant/version1.safetensors").read_bytes(), tmp_path / "damaged"
    header_end = 8 + int.from_bytes(whole[:8], "little")
    digits = [at for at in range(header_end) if whole[at : at + 1].isdigit()]
    rng, loaded = random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 2)):
            # A changed digit, or changed data, gets past the JSON parser to the checks behind it.
            at = rng.choice([rng.choice(digits), rng.randrange(header_end), rng.randrange(header_end, len(whole))])
            damaged[at] = rng.choice(b"0123456789" if at in digits else [0, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        path.write_bytes(damaged)
        try:
            matrices = tm.load(path)
        except ValueError as error:
            assert str(error).startswith(f"cannot read {path}: ")
            continue
        loaded += 1
        for matrix in matrices.values():
            assert (matrix if isinstance(matrix, np.ndarray) else matrix.dequantize()).shape == matrix.shape
    assert 20 < loaded < 380
