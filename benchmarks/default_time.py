"""How long `cbns train cbns` takes on CLEVR with its defaults, and how well the run answers."""

import json
import tempfile
from pathlib import Path

import click
import measure


@click.command()
@click.argument("clevr", type=click.Path(exists=True, path_type=Path))
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder for the run.")
def main(clevr: Path, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = keep or scratch
        trained = measure.cbns("train", "cbns", clevr, "--programs", 630, "--out", run, "--device", "cpu")
        click.echo(f"{measure.machine()}\n{trained.seconds:.0f} s, {trained.core_seconds:.0f} core-seconds")
        scores = json.loads(
            measure.cbns("evaluate", clevr, "--split", "val", "--model", run, "--json").output
        )
    click.echo({name: scores[name] for name in ("accuracy", "errors", "log_score", "calibration_error")})


if __name__ == "__main__":
    main()
