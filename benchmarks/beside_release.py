"""`cbns train cbns` and `cbns predict` of two commits, at the same moment and on one thread each."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import measure

import cbns

_ROOT = Path(__file__).parents[1]
_FORMS = {
    "right, %": ".2f",
    "train, s": ".0f",
    "predict, s": ".1f",
    "predict with the shipped model, s": ".1f",
}


@click.command()
@click.argument("clevr", type=click.Path(exists=True, path_type=Path))
@click.argument("release")
@click.option("--commit", default="HEAD", help="What to set beside the release.")
@click.option("--seeds", default=3)
def main(clevr: Path, release: str, commit: str, seeds: int) -> None:
    """Times are those that each process had a core for, so other work on the machine matters little."""
    os.environ["OMP_NUM_THREADS"] = "1"
    click.echo(f"{measure.machine()}\n")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        sides = [_installed(one, Path(scratch, str(side))) for side, one in enumerate((release, commit))]
        found = []
        for seed in range(seeds):
            found.append(list(pool.map(partial(_measured, clevr.resolve(), seed), sides)))
            click.echo(f"seed {seed}: {found[-1]}", err=True)
    click.echo(f"| | {release} | {commit} | ratio of the means |\n{'| --- ' * 4}|")
    for name, form in _FORMS.items():
        columns = [[both[side][name] for both in found] for side in (0, 1)]
        cells = (", ".join(f"{value:{form}}" for value in column) for column in columns)
        ratio = statistics.mean(columns[1]) / statistics.mean(columns[0])
        click.echo(f"| {name} | {' | '.join(cells)} | {ratio:.3f} |")


def _installed(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", _ROOT, folder / "source"], check=True)
    subprocess.run(["git", "-C", folder / "source", "checkout", "--quiet", commit], check=True)
    install = ["install", "--quiet", "--no-deps", "--target", folder / "site", folder / "source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


def _measured(clevr: Path, seed: int, folder: Path) -> dict[str, float]:
    command = partial(measure.run, "env", f"PYTHONPATH={folder / 'site'}", sys.executable)
    assert command("-c", "import cbns; print(cbns.__file__)").output.startswith(str(folder))
    run, on_cpu = folder / f"seed-{seed}", ("--device", "cpu")
    trained = command(
        "-m", "cbns", "train", "cbns", clevr, "--programs", 630, "--seed", seed, "--out", run, *on_cpu
    )
    predict = partial(command, "-m", "cbns", "predict", clevr, "--split", "val", "--out", "-", *on_cpu)
    predicted, shipped = predict("--model", run), predict()
    pairs = zip(map(json.loads, predicted.output.splitlines()), cbns.load(clevr)["val"], strict=True)
    right = 100 * statistics.mean(
        line["answer"] == question.answer for line, question in pairs if line["answer"]
    )
    return dict(
        zip(_FORMS, (right, *(one.core_seconds for one in (trained, predicted, shipped))), strict=True)
    )


if __name__ == "__main__":
    main()
