"""`tilemma bench`: the suite, raced against every installed peer."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import tilemma as tm
from tilemma.bench import suite
from tilemma.bench.timing import MIN_ROUNDS
from tilemma.cli.files import replacing
from tilemma.cli.options import IsaOption, forced_isa


def bench(
    context: typer.Context,
    filters: Annotated[
        list[str] | None,
        typer.Option(
            "--filter", "-k", metavar="WORDS", help="Rows whose name has all these words. Repeat to add rows."
        ),
    ] = None,
    threads: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Thread counts. By default, those at which a row has a floor."),
    ] = None,
    peer_names: Annotated[
        list[str] | None,
        typer.Option("--peer", metavar="NAME", help="Race only numpy, torch, onnxruntime or numkong. Repeatable."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=MIN_ROUNDS, metavar="N", help="The least number of rounds.")] = MIN_ROUNDS,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="PATH", help="Write every figure here.")] = None,
    isa: IsaOption = None,
    openblas_coretype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Hold NumPy to these kernels, such as Haswell.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every peer's fate under each row.")] = False,
    list_rows: Annotated[bool, typer.Option("--list", help="Show the rows' names and run nothing.")] = False,
) -> None:
    """Race tilemma against NumPy, PyTorch, ONNX Runtime and NumKong."""
    rows = suite.select(filters or [])
    counts = _parse_thread_counts(threads or [])
    if list_rows:
        print("\n".join(row.name for row in rows))
        return
    # These import ml_dtypes, which is too slow to load for every command.
    from tilemma.bench.peers import choose_peers
    from tilemma.cli import racing, report

    racing.ensure_fair_process(context, openblas_coretype)
    peers, missing = choose_peers(peer_names or [])
    runs = [(row, count) for row in rows for count in counts or _default_thread_counts(row)]
    results = []
    with forced_isa(isa), nullcontext() if json_path is None else replacing(json_path) as file:
        setting = report.describe_setting(peers, missing)
        report.print_heading(setting)
        for result in racing.run_rows(runs, peers, rounds):
            report.print_result(result, verbose=verbose)
            results.append(result)
        report.print_summary(results)
        if file is not None:
            file.write(json.dumps(report.as_document(setting, results), indent=2).encode() + b"\n")
    racing.raise_for_errors(results)


def _parse_thread_counts(values: Sequence[str]) -> list[int]:
    words = [word.strip() for value in values for word in value.split(",")]
    for word in words:
        if not word.isdecimal() or int(word) < 1:
            raise typer.BadParameter(f"{word!r} is not a positive whole number", param_hint="--threads")
    return list(dict.fromkeys(map(int, words)))


def _default_thread_counts(row: suite.Row) -> list[int]:
    on_two = row.floor_at(2) is not None or row is suite.SELF_RACE
    return [1, 2] if on_two and tm.get_num_threads() >= 2 else [1]
