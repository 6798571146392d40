"""Trains the rows of a table side by side, each on one thread, and keeps their scores for the next call."""

import json
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from measure import print_table

import cbns
from cbns.cli.options import METHODS

load = cache(cbns.load)

Scores = dict[str, Any]
Column = tuple[str, Callable[[Scores], float | None]]  # a format, and how to read a run's value


class Row(NamedTuple):
    label: str
    method: str | type[cbns.Estimator]
    programs: int | None
    options: Mapping[str, Any] = {}
    steps: Mapping[str, int] = {}
    most_seeds: int = 100

    def fit(self, split: Any, seed: int, folder: Path) -> tuple[Any, float]:
        """The model, and the core-seconds that it took. A finished fit in `folder` is taken as it is."""
        kind = getattr(cbns, METHODS[self.method]) if isinstance(self.method, str) else self.method
        model, timed = kind(split.domain, **self.options, device="cpu"), folder / "seconds.json"
        if timed.exists():
            return kind.load(folder, device="cpu"), json.loads(timed.read_text())
        start = time.process_time()
        model.fit(split, programs=self.programs, seed=seed, **self.steps)
        seconds = time.process_time() - start
        model.save(folder, force=True)
        timed.write_text(json.dumps(seconds))
        return model, seconds


def small_paper(**parts: Any) -> dict[str, Any]:
    return {"preset": "paper", "parts": {"published_size": False, **parts}}


def table_options(command: Callable) -> Callable:
    for option in (
        click.option(
            "--keep",
            type=click.Path(path_type=Path),
            help="Keep runs and reuse their scores. Empty it after a change.",
        ),
        click.option("--only", multiple=True, help="Only the rows with this label."),
        click.option("--jobs", default=2, help="Runs at once."),
        click.option("--seeds", default=3, help="Seeds from 0 to one less than this."),
        click.argument("data", type=click.Path(exists=True)),
    ):
        command = option(command)
    return command


def scores_of(
    score: Callable[[str, Row, int, Path], Scores],
    rows: Iterable[Row],
    data: str,
    seeds: int,
    jobs: int,
    only: Sequence[str],
    keep: Path | None,
) -> list[tuple[Row, list[Scores]]]:
    rows = [row for row in rows if not only or row.label in only]
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _on_one_thread)
    with tempfile.TemporaryDirectory() as scratch, pool:
        folder = keep or Path(scratch)
        started = [
            (row, pool.submit(_kept, score, data, row, seed, folder))
            for seed in range(seeds)
            for row in rows
            if seed < row.most_seeds
        ]
        return [(row, [run.result() for its_row, run in started if its_row is row]) for row in rows]


def _on_one_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # late in a long fit, they would take most of the time


def _kept(
    score: Callable[[str, Row, int, Path], Scores], data: str, row: Row, seed: int, folder: Path
) -> Scores:
    run = folder / re.sub(
        r"\W+", "-", f"{Path(data).name} {score.__name__} {row.label} {row.programs} {seed}"
    )
    if not (record := run / "scores.json").exists():
        record.write_text(json.dumps(score(data, row, seed, run)))
    return json.loads(record.read_text())


def value_at(*keys: str) -> Callable[[Scores], float | None]:
    """Reads a nested score. Of an estimate, it gives the value."""

    def read(run: Scores) -> float | None:
        found: Any = run
        for key in keys:
            found = found and found.get(key)
        return found.get("value") if isinstance(found, dict) else found

    return read


def cell(runs: Sequence[Scores], form: str, read: Callable[[Scores], float | None]) -> str:
    """The mean ± sd over the runs that have the value, and how many those are if not all."""
    values = [value for run in runs if (value := read(run)) is not None]
    if not values:
        return ""
    spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{spread}" + (
        f" ({len(values)})" if len(values) < len(runs) else ""
    )


def print_columns(scored: Sequence[tuple[Row, list[Scores]]], columns: Mapping[str, Column]) -> None:
    lines = (
        [row.label, row.programs or 0, len(runs), *(cell(runs, *column) for column in columns.values())]
        for row, runs in scored
    )
    print_table(["", "programs given", "seeds", *columns], lines)
