"""Time and peak memory of `cbns predict` as the number of questions grows."""

import json
import os
import tempfile
from itertools import cycle, islice
from pathlib import Path

import click
from measure import cbns, machine


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("run", type=click.Path(exists=True))
def main(data: Path, run: str) -> None:
    """Ask RUN the questions of CLEVR's `train` in DATA that have an image, over and over."""
    records = json.loads((data / "questions/CLEVR_train_questions.json").read_bytes())["questions"]
    questions = [
        {key: record[key] for key in ("question", "image_filename")}
        for record in records
        if (data / "images/train" / record["image_filename"]).exists()
    ]
    click.echo(f"{machine()}\n\n| questions | seconds | peak GB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "questions.json"
        for count in (1_000, 10_000):
            file.write_text(json.dumps(list(islice(cycle(questions), count))))
            options = ("--split", "train", "--questions", file, "--model", run, "--device", "cpu")
            measured = cbns("predict", data, *options, "--out", os.devnull)
            click.echo(f"| {count:,} | {measured.seconds:.0f} | {measured.gigabytes:.2f} |")


if __name__ == "__main__":
    main()
