"""Answers to CLEVR-Humans' questions, which no run was trained on, by the number of programs drawn."""

import statistics
from collections import defaultdict
from pathlib import Path

import click
from measure import machine

import cbns
from cbns.runs.record import read_record

_DRAWS = (1, 2, 5, 10, 20)
_METHODS = {"nmn": cbns.NMN, "prob-nmn": cbns.ProbNMN}


@click.command()
@click.argument("data", type=click.Path(exists=True))
@click.argument("questions", type=click.Path(exists=True))
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", default=5, help="Prediction seeds for each run.")
def main(data: str, questions: str, runs: tuple[Path, ...], seeds: int) -> None:
    """Score RUNS on the val images of DATA with QUESTIONS. The spread is over runs and prediction seeds."""
    split = cbns.load(data, questions=questions)["val"]
    split = split[[question.image in split.images for question in split]]
    right = defaultdict(list)
    for run in runs:
        method = read_record(run).method
        model = _METHODS[method].load(run, device="cpu")
        for draws in _DRAWS:
            results = (model.predict(split, draws=draws, seed=seed) for seed in range(seeds))
            right[method, draws] += [result.to_frame()["correct"].mean() for result in results]
    click.echo(f"{machine()}; {len(split)} questions\n")
    click.echo(f"| programs drawn | {' | '.join(map(str, _DRAWS))} |\n{'| --- ' * (1 + len(_DRAWS))}|")
    for method in dict.fromkeys(method for method, _ in right):
        cells = (f"{statistics.mean(v := right[method, n]):.1%} ± {statistics.pstdev(v):.1%}" for n in _DRAWS)
        click.echo(f"| {method} | {' | '.join(cells)} |")
    for name, score in model.evaluate(split, draws=1).baselines.items():
        click.echo(f"| {name.replace('_', '-')} {f'| {score.value:.1%} ' * len(_DRAWS)}|")


if __name__ == "__main__":
    main()
