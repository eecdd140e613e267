import json
import os
from pathlib import Path

import pytest

import tilemma as tm

DATA = os.environ.get("TILEMMA_CONFORMANCE_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="TILEMMA_CONFORMANCE_DATA is not set")


@pytest.fixture(scope="module")
def data():
    return json.loads(Path(DATA, "layout_public.json").read_text())


def decoded(value):
    if isinstance(value, dict):
        return decoded(value["tiler"]) if "tiler" in value else tm.make_layout(**value)
    return tuple(map(decoded, value)) if isinstance(value, list) else value


def offsets(layout):
    return [layout(i) for i in range(tm.size(layout))]


def agrees(case):
    first, *others = decoded(case["args"])
    result = first(*others) if case["op"] == "eval" else getattr(tm, case["op"])(first, *others)
    expected = decoded(case["result"])
    if case["op"] == "left_inverse":
        return [result(offset) for offset in offsets(first)] == list(range(tm.size(first)))
    if isinstance(expected, int):
        return result == expected
    return result.shape == expected.shape and (result == expected or offsets(result) == offsets(expected))


def test_every_case_agrees_with_pycute(data):
    assert len(data["cases"]) >= 300
    assert [case for case in data["cases"] if not agrees(case)] == []


def test_every_inadmissible_case_raises(data):
    assert len(data["inadmissible"]) >= 15
    for case in data["inadmissible"]:
        arguments = decoded(case["args"])
        with pytest.raises(ValueError, match="cannot"):
            getattr(tm, case["op"])(*arguments)
