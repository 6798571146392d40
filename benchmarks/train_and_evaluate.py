"""Training time, memory and every score on `val`, for several seeds."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from measure import cbns, machine

_SCORES = {
    "accuracy": ("answers right", ".2%"),
    "program_exact_match": ("programs right", ".2%"),
    "log_score": ("log score", ".4f"),
    "brier": ("Brier score", ".4f"),
    "calibration_error": ("calibration error", ".4f"),
    "auroc": ("AUROC", ".3f"),
}

Cell = tuple[str, float | None, str, str]  # the row's name, a value, its format, and a remark


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("data", type=click.Path(exists=True))
@click.argument("train_options", nargs=-1, type=click.UNPROCESSED)
@click.option("--method", default="cbns", help="As `cbns train` names it.")
@click.option("--seeds", default=3, help="Seeds from 0 to one less than this.")
@click.option("--gold-scenes", is_flag=True, help="Score on gold scenes too.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the runs in this folder.")
def main(
    data: str, method: str, train_options: tuple[str, ...], seeds: int, gold_scenes: bool, keep: Path | None
) -> None:
    """Train on DATA and print a table. Other options, such as --programs, go to `cbns train`."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = [(keep or Path(scratch)) / f"seed-{seed}" for seed in range(seeds)]
        columns = [
            list(_cells(data, method, train_options, seed, run, gold_scenes)) for seed, run in enumerate(runs)
        ]
    click.echo(f"{machine()}\n")
    click.echo(f"| | {' | '.join(f'seed {seed}' for seed in range(seeds))} | mean ± sd |")
    click.echo("| --- " * (seeds + 2) + "|")
    for row in zip(*columns, strict=True):
        name, _, form, _ = row[0]
        each = ["undefined" if value is None else f"{value:{form}}{remark}" for _, value, _, remark in row]
        values = [value for _, value, _, _ in row if value is not None]
        spread = ""
        if len(values) == seeds > 1:
            spread = f"{statistics.mean(values):{form}} ± {statistics.stdev(values):{form}}"
        click.echo(f"| {' | '.join([name, *each, spread])} |")


def _cells(
    data: str, method: str, options: tuple[str, ...], seed: int, run: Path, gold_scenes: bool
) -> Iterator[Cell]:
    trained = cbns("train", method, data, "--out", run, "--seed", seed, "--device", "cpu", *options)
    yield "training, seconds", trained.seconds, ".0f", ""
    yield "training, peak GB", trained.gigabytes, ".2f", ""
    sources = {"pixels": []} | ({"gold scenes": ["--gold-scenes"]} if gold_scenes else {})
    for source, flags in sources.items():
        evaluated = cbns(
            "evaluate", data, "--split", "val", "--model", run, "--device", "cpu", "--json", *flags
        )
        scores = json.loads(evaluated.output)
        yield f"**{source}**: wrong, of {scores['scored']:,}", scores["errors"], ".3g", ""
        yield "abstained", scores["abstained"], ".3g", ""
        for key, (name, form) in _SCORES.items():
            score = scores[key]
            interval = f" [{score['low']:{form}}, {score['high']:{form}}]" if score else ""
            doubt = " †" if scores["inconclusive"] and key in ("calibration_error", "auroc") else ""
            yield name, score and score["value"], form, interval + doubt
            if key == "brier":
                yield "Brier score of a constant", scores["brier_of_constant"], form, ""
        for name, score in scores["baselines"].items():
            yield f"{name.replace('_', '-')} baseline", score["value"], ".2%", ""
        if objects := scores["objects"]:
            yield "objects found", objects["found"]["value"], ".2%", ""
            for attribute, score in objects["attributes"].items():
                yield f"with the right {attribute}", score["value"], ".2%", ""


if __name__ == "__main__":
    main()
