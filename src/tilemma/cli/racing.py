"""What `bench` and `demo` share: a fair process to race in, and a progress bar."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilemma.bench import openblas, runner, timing
from tilemma.bench.peers import Peer
from tilemma.bench.problem import Problem
from tilemma.bench.runner import Result
from tilemma.bench.screening import Screening
from tilemma.bench.suite import Row


def ensure_fair_process(context: typer.Context, core_type: str | None = None) -> None:
    """Return if NumPy was loaded under the right variables; else run the whole command in a child, and exit."""
    environment = openblas.fair_environment(os.environ, core_type)
    if environment != dict(os.environ):
        status = subprocess.call([sys.executable, "-P", "-m", "tilemma", *context.obj], env=environment)
        if status < 0:
            hint = f"; this CPU may be unable to run OpenBLAS's {core_type} kernels" if core_type else ""
            raise RuntimeError(f"the benchmark was ended by signal {-status}{hint}")
        raise typer.Exit(status)
    in_use = openblas.core_type_in_use()
    if core_type and core_type.lower() != (in_use or "").lower():
        raise ValueError(f"--openblas-coretype {core_type} had no effect: NumPy runs {in_use or 'another BLAS'}")


def run_rows(
    runs: Sequence[tuple[Row, int]], peers: Sequence[Peer], rounds: int, *, quick: bool = False
) -> Iterator[Result]:
    """Race each row on its thread count. The bar is off the screen whenever a result is handed over."""
    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,  # A drawing thread would disturb the timings.
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=len(runs))
    problem, screening = None, Screening(peers, timing.QUICK if quick else timing.THOROUGH)
    for done, (row, threads) in enumerate(runs):
        progress.update(task, completed=done, description=row.name)
        with progress:
            if problem is None or problem.row != row:
                problem = Problem(row, problem)
            result = runner.run(problem, threads, screening, rounds)
        yield result


def raise_for_errors(results: Sequence[Result]) -> None:
    if failed := [result for result in results if result.error]:
        raise RuntimeError(f"{len(failed)} of {len(results)} rows failed; {failed[0].row.name}: {failed[0].error}")
