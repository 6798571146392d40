"""Time and memory as the data grows. Larger data is made of copies of CLEVR, a folder in that layout."""

import json
import os
import sys
import tempfile
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import click
import measure

from cbns.models.perception.proposals import CACHE

_CLEVR = click.argument("clevr", type=click.Path(exists=True, path_type=Path))
_FILE = "questions/CLEVR_val_questions.json"
_READERS = {
    "json.load": (
        "import json",
        f"json.load(open(sys.argv[1] + '/{_FILE}'))['questions']",
    ),
    "cbns.load": ("from cbns import load", "load(sys.argv[1])['val']"),
}
_TIMED = "import sys, time; {}; t = time.perf_counter(); read = {}; print(time.perf_counter() - t, len(read))"


@click.group()
def main() -> None:
    click.echo(f"{measure.machine()}\n")


@main.command()
@_CLEVR
@click.option("--questions", default=700_000)
def reading(clevr: Path, questions: int) -> None:
    """val's questions over and over, in the release's format. Seconds leave out imports; memory does not."""
    records = json.loads((clevr / "questions/CLEVR_val_questions.json").read_bytes())["questions"]
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, _FILE)).parent.mkdir()
        with path.open("w") as file:
            for number, record in enumerate(islice(cycle(records), questions)):
                repeats = {
                    "question_index": number,
                    "image_index": number // 10,
                    "image_filename": f"{number // 10}.png",
                }
                file.write((", " if number else '{"questions": [') + json.dumps(record | repeats))
            file.write("]}")
        click.echo(f"{questions:,} questions in {path.stat().st_size / 1e6:,.0f} MB")
        for name, code in _READERS.items():
            found = [measure.run(sys.executable, "-c", _TIMED.format(*code), scratch) for _ in range(2)]
            assert {measured.output.split()[1] for measured in found} == {str(questions)}
            times = measure.spread([float(measured.output.split()[0]) for measured in found])
            click.echo(f"{name}: {times} s, {found[0].gigabytes:.2f} GB")


@main.command()
@_CLEVR
def tenfold(clevr: Path) -> None:
    """Whole processes: `predict` on val, and `train` for one pass over its programs and its images."""
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            images = {split: _copy(clevr, Path(scratch), split, copies) for split in ("train", "val")}
            steps = ("--programs", 640 * copies, "--parser-steps", 20 * copies, "--joint-steps", 2 * copies)
            commands = {
                "predict": ("--split", "val", "--out", os.devnull),
                "train": (*steps, "--perception-steps", images["train"] // 8, "--out", Path(scratch, "run")),
            }
            for name, options in commands.items():
                _report(
                    f"{name}, {copies} times the data", name, *["cbns"] * (name == "train"), scratch, *options
                )


@main.command()
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.option("--images", default=30, help="The usual size. Past those of `train`, images come again.")
@click.option("--cached", is_flag=True, help="Use the detector's kept features, and not an empty cache.")
def photographs(photos: Path, images: int, cached: bool) -> None:
    """As `tenfold`, on COCO's layout with VQA's questions. Only `predict` runs the detector."""
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as scratch:
            data = _photographs(photos, Path(scratch, "data"), count)
            os.environ |= {} if cached else {CACHE: f"{scratch}/cache"}
            steps = ("--parser-steps", 20, "--perception-steps", count // 8)
            commands = {
                "predict": (data, "--split", "train", "--model", "photos", "--out", os.devnull),
                "train": ("cbns", data, *steps, "--out", Path(scratch, "run")),
            }
            for name, options in commands.items():
                _report(f"{name}, {count:,} photographs", name, *options)


def _report(title: str, *arguments: object) -> None:
    found = measure.cbns(*arguments, "--device", "cpu")
    click.echo(f"{title}: {found.seconds:.1f} s, {found.core_seconds:.1f} core s, {found.gigabytes:.2f} GB")


def _photographs(photos: Path, root: Path, count: int) -> Path:
    files = (
        "annotations/instances_train",
        "questions/vqa_train_questions",
        "questions/vqa_train_annotations",
    )
    boxes, asked, answered = (json.loads((photos / f"{file}.json").read_bytes()) for file in files)
    (folder := root / "images" / "train").mkdir(parents=True)
    images, numbers = [], defaultdict(list)
    for number, image in enumerate(islice(cycle(boxes["images"]), count)):
        images.append(image | {"id": number, "file_name": (name := f"{number:012}.jpg")})
        numbers[image["id"]].append(number)
        (folder / name).symlink_to((photos / "images" / "train" / image["file_name"]).resolve())

    def copied(rows: list[dict], key: str) -> list[dict]:
        return [
            row | {"image_id": number, key: row[key] * count + number}
            for row in rows
            for number in numbers[row["image_id"]]
        ]

    boxes |= {"images": images, "annotations": copied(boxes["annotations"], "id")}
    asked["questions"] = copied(asked["questions"], "question_id")
    answered["annotations"] = copied(answered["annotations"], "question_id")
    for file, content in zip(files, (boxes, asked, answered), strict=True):
        (root / file).parent.mkdir(exist_ok=True)
        (root / f"{file}.json").write_text(json.dumps(content))
    return root


def _copy(clevr: Path, root: Path, split: str, copies: int) -> int:
    """Gives the number of images."""
    for kind in ("questions", "scenes"):
        records = json.loads((clevr / kind / f"CLEVR_{split}_{kind}.json").read_bytes())[kind]
        (root / kind).mkdir(exist_ok=True)
        with (root / kind / f"CLEVR_{split}_{kind}.json").open("w") as file:
            for number, record in enumerate(records * copies):
                copied = record | {"image_filename": f"{number // len(records)}-{record['image_filename']}"}
                file.write((", " if number else "[") + json.dumps(copied))
            file.write("]")
    (folder := root / "images" / split).mkdir(parents=True)
    for image in (clevr / "images" / split).iterdir():
        for copy in range(copies):
            (folder / f"{copy}-{image.name}").symlink_to(image.resolve())
    return len(list(folder.iterdir()))


if __name__ == "__main__":
    main()
