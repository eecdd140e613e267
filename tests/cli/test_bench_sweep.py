import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest

from tilemma.bench import sweep, timing
from tilemma.bench.problem import Problem
from tilemma.bench.suite import Row

REPORT = str(Path(__file__).parents[2] / "benchmarks" / "report.py")
THIN = ("bench", "--sweep", "--step", "30", "--filter", "rows f32 ld", "--peer", "numpy")


def test_the_sweep_covers_every_size_and_storage():
    rows = sweep.select([])
    assert {row.dtype for row in rows} == {"f32", "f64"}
    assert Counter(Counter(row.series for row in rows).values()) == {64: 10, 300: 10}
    assert {row.dtype for row in sweep.select(["square bf16", "rows int8"], 50)} == {"bf16", "int8"}


def test_views_have_the_leading_dimension():
    problem = Problem(Row("test", "f32", (3, 5, 7), transposed_b=True, leading=64))
    assert (problem.a.strides, problem.b.strides) == ((256, 4), (4, 256))
    assert problem.a.all() and problem.b.all()


def test_b_is_taken_over_only_where_it_fits():
    first = Problem(Row("test", "f32", (3, 5, 7)))
    assert Problem(Row("test", "f32", (4, 5, 7)), first).b is first.b
    assert Problem(Row("test", "f32", (3, 5, 7), transposed_b=True), first).b.flags.f_contiguous


def test_a_sweep_lists_the_points_below_the_floor(tilemma, monkeypatch):
    ratios = [1.5, 0.5, 1.0]
    monkeypatch.setattr(timing, "speed_ratio", lambda *_: ratios.pop())
    done = tilemma(*THIN, "--json", "sweep.json")
    assert (done.status, done.err) == (0, "")
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    assert "rows f32 ld=2048 1 3 1 1.00 0.50 31x1024x1024" in lines
    assert [line.split()[2] for line in lines if "BELOW" in line] == ["31x1024x1024"]
    assert [point["rounds"] for point in json.loads(Path("sweep.json").read_text())["results"]] == [11] * 3


@pytest.mark.parametrize(
    ("words", "name"), [(THIN, "rows f32"), (("bench", "-k", "tiny f32", "--peer", "numpy"), "tiny f32 8x8x8")]
)
def test_a_run_is_drawn_and_reported_again(tilemma, monkeypatch, capsys, words, name):
    pytest.importorskip("matplotlib")
    assert tilemma(*words, "--json", "run.json", "--plot", "run.svg").status == 0
    monkeypatch.setattr(sys, "argv", ["report.py", "run.json", "run.json", "--plot", "again.svg"])
    runpy.run_path(REPORT, run_name="__main__")
    [_, _, line] = capsys.readouterr().out.splitlines()
    worst = min(record["ratio"] for record in json.loads(Path("run.json").read_text())["results"])
    assert name in line and f"{worst:.2f}" in line
    assert all(name in Path(path).read_text() for path in ("run.svg", "again.svg"))


def test_plotting_without_matplotlib_names_it(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in refused("bench", "--plot", "chart.svg")
