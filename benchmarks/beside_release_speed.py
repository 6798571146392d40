"""`predict` and `ask` beside a release's own code, in turns and at equal threads.

CLEVR is a folder in that layout. Each side is a process that runs `serve`, through the public interface.
"""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import measure
import numpy as np

_ROOT = Path(__file__).parents[1]
_RELEASE, _RUN = "4beef59", _ROOT / "tests" / "stored" / "format-5-shipped"
_PACKAGES = ("inference", "guides", "models", "domains", "executors")
_EACH, _DRAWS = 10, 100  # questions about an image, as in the full CLEVR
_SIDES = {
    "release": "the release, with its model",
    "run": "now, with that model",
    "shipped": "now, with today's",
}


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("clevr", type=click.Path(exists=True, path_type=Path))
@click.option("--images", default=120, help="Each gets 10 questions.")
@click.option("--repeats", default=3)
@click.option("--asks", default=12, help="The images that `ask` is timed on.")
@click.option("--threads", default=os.cpu_count(), help="Of each side.")
def compare(clevr: Path, images: int, repeats: int, asks: int, threads: int) -> None:
    """The run of 4beef59 under that release's code and today's, and today's shipped model."""
    os.environ |= {"OMP_NUM_THREADS": str(threads), "TQDM_DISABLE": "1"}
    click.echo(f"{measure.machine()}\n")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        data, site = _sample(clevr, images, Path(scratch, "data")), _released(Path(scratch, "site"))
        sides = {
            "release": _side(stack, data, _RUN, site),
            "run": _side(stack, data, _RUN),
            "shipped": _side(stack, data, "shipped"),
        }
        asked = {name: sides[name]("ask", asks) for name in ("run", "shipped")}
        for side in sides.values():
            side("warm", 0)
        runs = [{name: side("predict", seed) for name, side in sides.items()} for seed in range(repeats)]
        other_seed = runs[1]["release"] if runs[1:] else sides["release"]("predict", 1)

    click.echo(
        f"| `predict` of {len(other_seed['answers']):,} questions | s | core s | speed-up | right, % |"
    )
    click.echo("| --- " * 5 + "|")
    for name, title in _SIDES.items():
        times = (measure.spread([run[name][clock] for run in runs]) for clock in ("wall", "core"))
        ratio = measure.spread([run["release"]["wall"] / run[name]["wall"] for run in runs])
        click.echo(f"| {title} | {' | '.join(times)} | {ratio} | {100 * runs[0][name]['right']:.1f} |")

    click.echo(
        f"\n| `ask` | second question, ms | {' | '.join(f'share of the first {one}' for one in _FIRSTS)} |"
    )
    click.echo("| --- " * (2 + len(_FIRSTS)) + "|")
    for name, times in asked.items():
        second, firsts = (
            statistics.median(times["second"]),
            (statistics.median(times[one]) for one in _FIRSTS),
        )
        shares = " | ".join(f"{second / first:.2f} (of {1000 * first:.0f} ms)" for first in firsts)
        click.echo(f"| {_SIDES[name]} | {1000 * second:.0f} | {shares} |")

    ours, noise = (_apart(runs[0]["release"], one) for one in (runs[0]["run"], other_seed))
    click.echo(
        "\n| the release's results, against | other answers | mean difference of `p_valid` and probability |"
    )
    click.echo("| --- " * 3 + "|")
    for title, (answers, chances) in (("now, with that model", ours), ("its own with another seed", noise)):
        click.echo(f"| {title} | {answers} | {chances:.5f} |")
    if ours[0] > noise[0] + 3 * (noise[0] + 1) ** 0.5 or ours[1] > 1.5 * noise[1] + 1e-3:
        sys.exit("The results differ by more than Monte Carlo error.")
    if not all(times["same"] for times in asked.values()):
        sys.exit("A second question got another result than it does as the first.")


_FIRSTS = ("in a process", "of a model just loaded", "about a new image")


@main.command(hidden=True)
@click.argument("data", type=Path)
@click.argument("run")
def serve(data: Path, run: str) -> None:
    """Does each task on its standard input, and prints what it found."""
    import cbns  # whichever this process was given

    def load() -> Any:
        return cbns.CBNS.pretrained(device="cpu") if run == "shipped" else cbns.CBNS.load(run, device="cpu")

    model, split = load(), cbns.load(data)["val"]
    tasks = {
        "warm": lambda _: len(model.predict(split[: 4 * _EACH], draws=_DRAWS)),
        "predict": lambda seed: _predicted(model, split, seed),
        "ask": lambda count: _asked(model, load, split, data / "images" / "val", count),
    }
    print(json.dumps(cbns.__file__), flush=True)
    for task, number in map(json.loads, sys.stdin):
        print(json.dumps(tasks[task](number)), flush=True)


def _predicted(model: Any, split: Any, seed: int) -> dict[str, Any]:
    wall, core = time.perf_counter(), time.process_time()
    result = model.predict(split, draws=_DRAWS, seed=seed)
    return {
        "wall": time.perf_counter() - wall,
        "core": time.process_time() - core,
        "answers": [one.answer for one in result],
        "chances": [[one.p_valid, one.probabilities.get(one.answer, 0)] for one in result],
        "right": statistics.mean(
            p.answer == q.answer for p, q in zip(result, split, strict=True) if q.answer
        ),
    }


def _asked(model: Any, load: Callable[[], Any], split: Any, folder: Path, count: int) -> dict[str, Any]:
    """A model in use keeps its draws of the weights, so its first question about an image is quicker."""
    times, same = defaultdict(list), True

    def ask(who: Any, question: Any, kind: str) -> Any:
        started = time.perf_counter()
        prediction = who.ask(folder / question.image, question.text, draws=_DRAWS)
        times[kind].append(time.perf_counter() - started)
        return prediction

    ask(model, split[-1], _FIRSTS[0])
    for row in range(0, min(count * _EACH, len(split)), _EACH):
        ask(model, split[row], _FIRSTS[2])
        second, first = ask(model, split[row + 1], "second"), ask(load(), split[row + 1], _FIRSTS[1])
        same &= second.to_dict() == first.to_dict()
    return {**times, "same": same}


def _apart(one: dict[str, Any], other: dict[str, Any]) -> tuple[int, float]:
    answers = sum(a != b for a, b in zip(one["answers"], other["answers"], strict=True))
    return answers, float(np.abs(np.subtract(one["chances"], other["chances"])).mean())


def _side(stack: ExitStack, data: Path, run: object, site: Path | None = None) -> Callable[[str, int], Any]:
    command = [sys.executable, __file__, "serve", str(data), str(run)]
    variables = os.environ | ({"PYTHONPATH": str(site)} if site else {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(command, env=variables, text=True, **pipes))
    source = json.loads(process.stdout.readline())
    assert source.startswith(str(site or "")), f"the release's side runs {source}"

    def do(task: str, number: int) -> Any:
        print(json.dumps([task, number]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return do


def _released(site: Path) -> Path:
    """The release as a folder to import from."""
    archive = subprocess.check_output(["git", "-C", _ROOT, "archive", _RELEASE, "api", *_PACKAGES])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(site, filter="data")
    (site / "api").rename(site / "cbns")
    for package in _PACKAGES:
        (site / package).rename(site / "cbns" / package)
    return site


def _sample(clevr: Path, images: int, folder: Path) -> Path:
    """In CLEVR's layout. An image with too few questions borrows some, which then have no answer."""
    by_image = defaultdict(list)
    for split in ("val", "train"):
        for row in json.loads((clevr / "questions" / f"CLEVR_{split}_questions.json").read_text())[
            "questions"
        ]:
            by_image[clevr / "images" / split / row["image_filename"]].append(row)
        if len(files := [file for file in by_image if file.exists()][:images]) == images:
            break
    spare = cycle({"question": row["question"]} for rows in reversed(by_image.values()) for row in rows)
    for part in ("images/val", "questions"):
        (folder / part).mkdir(parents=True)
    rows = []
    for file in files:
        shutil.copyfile(file, folder / "images" / "val" / file.name)
        own = [{key: row[key] for key in ("question", "answer")} for row in by_image[file][:_EACH]]
        rows += [row | {"image_filename": file.name} for row in (*own, *islice(spare, _EACH - len(own)))]
    (folder / "questions" / "CLEVR_val_questions.json").write_text(json.dumps({"questions": rows}))
    return folder


if __name__ == "__main__":
    main()
