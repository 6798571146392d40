"""Tables that set methods, or a method's options, side by side on `val`. Each run has one thread."""

import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from measure import machine

import cbns


class Row(NamedTuple):
    method: str
    programs: int
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        return ", ".join([self.method, *(f"{name}={value}" for name, value in self.options)])


_METHODS = {
    "NMN": cbns.NMN,
    "Prob-NMN": cbns.ProbNMN,
    "CBNS": partial(cbns.CBNS, parts={"answer_loss": False}),
}
_CHANGES = [
    (),
    (("beta", 0),),
    (("beta", 1),),
    (("program_prior", "empirical"),),
    (("modules", "operation"),),
]
_TABLES = {
    # 5, 10, 15 and 20% of the 212 distinct training questions.
    "shapes": [Row(method, programs) for programs in (11, 21, 32, 42) for method in _METHODS],
    "matched": [
        Row("CBNS", 11),
        Row("Prob-NMN", 11),
        Row("Prob-NMN", 11, (("guide", "variational-dropout"),)),
    ],
    "ablations": [Row("Prob-NMN", 11, change) for change in _CHANGES],
    "clevr": [Row("NMN", 1000), Row("Prob-NMN", 1000)],
}
_COLUMNS: dict[str, tuple[str, Callable[[dict], float]]] = {
    "programs after question coding": (".1%", lambda run: run["coded"]["programs"]["value"]),
    "questions reconstructed then": (".1%", lambda run: run["coded"]["reconstruction"]["value"]),
    "programs at the end": (
        ".1%",
        lambda run: ((run["coding"] or {}).get("programs") or run["program_exact_match"])["value"],
    ),
    "answers": (".1%", lambda run: run["accuracy"]["value"]),
    "Brier score": (".3f", lambda run: run["brier"]["value"]),
    "of a constant": (".3f", lambda run: run["brier_of_constant"]),
    "seconds": (".0f", lambda run: run["seconds"]),
}

_load = cache(cbns.load)


@click.command()
@click.argument("table", type=click.Choice(list(_TABLES)))
@click.argument("data", type=click.Path(exists=True))
@click.option("--seeds", default=5, help="Seeds from 0 to one less than this.")
@click.option("--jobs", default=2, help="Runs at once.")
@click.option("--only", multiple=True, help="Only the rows of this method.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep runs here. Their scores are reused.")
def main(table: str, data: str, seeds: int, jobs: int, only: tuple[str, ...], keep: Path | None) -> None:
    """Train every row of TABLE on DATA, and print the mean and standard deviation over all seeds."""
    rows = [row for row in _TABLES[table] if not only or row.method in only]
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    with tempfile.TemporaryDirectory() as scratch, pool:
        folder = keep or Path(scratch)
        started = [[pool.submit(_scores, data, row, seed, folder) for seed in range(seeds)] for row in rows]
        scores = [[run.result() for run in runs] for runs in started]
    click.echo(f"{machine()}\n\n| programs | method | {' | '.join(_COLUMNS)} |")
    click.echo("| --- " * (2 + len(_COLUMNS)) + "|")
    for row, runs in zip(rows, scores, strict=True):
        filled = " | ".join(_cell(runs, *column) for column in _COLUMNS.values())
        click.echo(f"| {row.programs:,} | {row.label} | {filled} |")
    for name, score in scores[0][0]["baselines"].items():
        cells = (f"{score['value']:.1%}" if column == "answers" else "" for column in _COLUMNS)
        click.echo(f"| | {name.replace('_', '-')} | {' | '.join(cells)} |")


def _scores(path: str, row: Row, seed: int, folder: Path) -> dict[str, Any]:
    run = folder / f"{row.label}, {row.programs} programs, seed {seed}".replace(", ", "_").replace(" ", "-")
    if not (record := run / "scores.json").exists():
        data, coded, seconds = _load(path), None, 0.0
        model = _METHODS[row.method](data.domain, **dict(row.options), device="cpu")
        for part in [{}] if row.method == "CBNS" else [{"stage": 1}, {"resume": True}]:
            start = time.perf_counter()
            model.fit(data["train"], programs=row.programs, seed=seed, **part)
            seconds += time.perf_counter() - start
            if "stage" in part:
                coded = model.evaluate_coding(data["val"]).to_dict()
        model.save(run, force=True)
        scores = model.evaluate(data["val"]).to_dict()
        record.write_text(json.dumps(scores | {"coded": coded, "seconds": seconds}))
    return json.loads(record.read_text())


def _cell(runs: Sequence[dict], form: str, read: Callable[[dict], float]) -> str:
    try:
        values = [read(run) for run in runs]
    except TypeError:  # the method has no such score
        return ""
    spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{spread}"


if __name__ == "__main__":
    main()
