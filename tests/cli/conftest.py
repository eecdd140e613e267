from types import SimpleNamespace

import pytest

from tilemma.cli import main


@pytest.fixture
def tilemma(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(*words):
        status = main(words)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def refused(tilemma):
    """Runs a command line that must fail with one line on stderr, and returns that line."""

    def run(*words):
        done = tilemma(*words)
        assert done.status != 0
        assert done.out == ""
        [line] = done.err.splitlines()
        assert line.startswith("tilemma: error: ")
        return line

    return run
