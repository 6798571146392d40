"""The command line. Anything that needs torch is imported inside a command, so that help is quick."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

import cbns
from cbns.cli import judging, training
from cbns.cli import options as shared
from cbns.executors.errors import InputError, naming_the_file

_PREDICTIONS_START = b'{"question_index"'
_NO_ANSWER = '"answer": null'
_PLOT_FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(cbns.__version__, prog_name="cbns")
def commands() -> None:
    """Visual question answering that knows when it is wrong.

    DATA is a folder with a questions.csv, in the layout of CLEVR or SHAPES, or of photographs with boxes in
    that of COCO, Pascal VOC or YOLO. Start with: cbns demo
    """


for _command in (
    training.train,
    training.sweep,
    training.refit,
    training.suggest,
    judging.evaluate,
    judging.compare,
    judging.diagnose,
):
    commands.add_command(_command)


@commands.command("demo")
@click.option("--out", type=shared.PATH, metavar="DIR", help="Keep the data, the runs and the report here.")
@click.option("--force", is_flag=True, help="Replace what an earlier demo left in DIR.")
@shared.seed
@shared.device
def run_demo(out: Path | None, force: bool, seed: int, device: str | None) -> None:
    """Show what it can do, with no files of your own.

    It asks the shipped model, trains CBNS and Prob-NMN on generated SHAPES, and writes a report.
    """
    from cbns.cli.demo import demo as paragraphs

    for paragraph in paragraphs(out, seed, force, device):
        click.echo(f"{paragraph}\n")


@commands.command()
@click.argument("name", type=shared.one_of("shapes", "clevr", "clevr-plus", "clevr-wide"))
@click.option("--out", type=shared.PATH, required=True, metavar="DIR", help="The folder to write.")
@click.option(
    "--images",
    type=shared.COUNT,
    help="In train; val and test get an eighth as many.  [default: 8192 for shapes, 400 for clevr]",
)
@click.option(
    "--shift",
    type=shared.one_of("pairs", "objects", "occlusion"),
    help="For clevr: give val and test unseen pairs of colour and shape, more objects, or more hidden ones.",
)
@click.option("--force", is_flag=True, help="Write into a folder that is not empty.")
@shared.seed
def generate(name: str, out: Path, **options: Any) -> None:
    """Write images, questions, programs and answers.

    clevr-plus and clevr-wide ask as people do.
    """
    data = cbns.generate(name, out=out, **options)
    click.echo(
        f"Wrote {out}: {', '.join(f'{len(split):,} in {split_name}' for split_name, split in data.items())}."
    )


@commands.command()
@click.argument("name", type=shared.one_of("clevr"))
@click.option(
    "--out", type=shared.PATH, default=".", metavar="DIR", help="CLEVR_v1.0 is made in this folder."
)
def download(name: str, out: Path) -> None:
    """Fetch and verify the published CLEVR v1.0, about 19 GB.

    It is by Johnson et al. (2017), under CC BY 4.0.
    """
    from cbns.domains.clevr.download import ARCHIVE_GB, NAME, UNPACKED_GB, download_clevr

    if (out / NAME).exists():
        raise InputError(f"{out / NAME}: it is there already; remove it to download it again")
    click.echo(f"CLEVR is about {ARCHIVE_GB} GB, and needs {UNPACKED_GB} GB more to unpack.", err=True)
    click.echo(f"Wrote {download_clevr(out)}.")


@commands.command()
@shared.data
@shared.split
@shared.any_model
@click.option(
    "--out", type=shared.PATH, required=True, metavar="FILE", help="JSON lines; - for standard output."
)
@click.option(
    "--answers-only", is_flag=True, help="Write only the answers, as CLEVR's test server took them."
)
@click.option("--coverage", type=float, metavar="P", help="Add answer sets that hold the truth so often.")
@click.option("--max-error", type=float, metavar="P", help="Abstain until at most this share is wrong.")
@click.option("--resume", is_flag=True, help="Keep the lines that FILE has, and add the rest.")
@click.option("--jobs", type=int, default=1, help="Processes that share the work; -1 is one for each core.")
@shared.questions
@shared.domain
@shared.gold_scenes
@shared.draws
@shared.seed
@shared.device
def predict(
    data: Path,
    split: str,
    run: Path | None,
    out: Path,
    resume: bool,
    questions: Path | None,
    domain: Path | None,
    device: str | None,
    **options: Any,
) -> None:
    """Answer every question of a split, one line each, in order.

    --coverage and --max-error need a run that was trained with --calibration-images.
    """
    from cbns.cli.prediction_lines import lines_after, prediction_lines
    from cbns.domains.data.writing import sole_writer

    is_file = str(out) != "-" and (out.is_file() or not out.exists())
    with sole_writer(out, is_folder=False) if is_file else nullcontext():
        model = shared.open_run(run, device)
        asked = shared.open_split(model, data, split, questions, domain)
        lines_of: Callable = partial(prediction_lines, model, **options)
        resume = resume and out.is_file()
        lines, written, unanswered = lines_of(asked), 0, 0
        if resume:
            lines = lines_after(out, asked, lines_of)
        else:
            _spare_inputs(out, data, run or data, Path(asked.source), domain or data)
        with naming_the_file(out), click.open_file(out, "a" if resume else "w", encoding="utf-8") as file:
            for line in lines:
                click.echo(line, file, nl=False)
                written, unanswered = written + 1, unanswered + (line == "\n" or _NO_ANSWER in line)
    lacking = (
        "have no image or scene, and an empty line"
        if options["answers_only"]
        else "have a null answer, and say why"
    )
    nulls = f" {unanswered:,} {lacking}." if unanswered else ""
    click.echo(f"Wrote {written:,}{' more' * resume} predictions to {out}.{nulls}", err=True)


@commands.command()
@click.argument("image", type=shared.PATH)
@click.argument("question", nargs=-1, required=True, metavar="QUESTION")
@shared.any_model
@click.option(
    "--plot", type=shared.PATH, metavar="FILE", help="Draw the steps here, as PNG, JPEG, SVG or PDF."
)
@shared.as_json
@shared.draws
@shared.seed
@shared.device
def ask(
    image: Path,
    question: tuple[str, ...],
    run: Path | None,
    plot: Path | None,
    as_json: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Answer one question about one image, and show each step."""
    from cbns.analysis.readable import readable
    from cbns.domains.data.writing import write_whole

    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise InputError(f"{plot}: a plot's name ends in one of {', '.join(_PLOT_FORMATS)}")
    if plot and plot.exists() and image.exists() and plot.samefile(image):
        raise InputError(f"{plot}: the plot would overwrite the image")
    model, text = shared.open_run(run, device), " ".join(question)
    if plot:
        [prediction] = result = model._result_of(image, text, **options)
        plot.parent.mkdir(parents=True, exist_ok=True)
        picture = result.explain(0).as_bytes(plot.suffix[1:].lower(), dpi=130)
        write_whole(plot.resolve(), picture, by_way_of=f".{plot.name}.partial")
    else:
        prediction = model.ask(image, text, **options)
    click.echo(json.dumps(prediction.to_dict()) if as_json else readable(prediction))


@commands.command()
@click.argument("image", type=shared.PATH)
@click.argument("answers", nargs=-1, metavar="[ANSWER]...")
@shared.model
@click.option("--draws", type=shared.COUNT, default=2000, help="Programs to draw from the prior.")
@click.option("--top", type=shared.COUNT, default=5, help="Programs to show for each answer.")
@shared.as_json
@shared.seed
@shared.device
def coherence(
    image: Path, answers: tuple[str, ...], run: Path, as_json: bool, device: str | None, **options: Any
) -> None:
    """Show what Prob-NMN would ask of an image to get each answer.

    By default, the answers are yes and no.
    """
    found = cbns.ProbNMN.load(run, device=device).sensitivity(image, answers or ("yes", "no"), **options)
    click.echo(
        json.dumps({name: sampled.to_dict() for name, sampled in found.items()}) if as_json else repr(found)
    )


def _spare_inputs(out: Path, *inputs: Path) -> None:
    """Among the data and the run, only earlier predictions may be replaced."""
    # A data folder is often made of links, so the folders on the way to `out` count as well as its target.
    places = (out, *Path(os.path.normpath(out.absolute())).parents, *out.resolve().parents)
    if out.is_file() and any(place.exists() and place.samefile(path) for place in places for path in inputs):
        with out.open("rb") as file:
            if not _PREDICTIONS_START.startswith(file.read(len(_PREDICTIONS_START))):
                raise InputError(f"{out}: the predictions would overwrite a file of the data or the run")


def main(arguments: Sequence[str] | None = None) -> int:
    """A user's mistake gives one line and the status 2."""
    try:
        return commands.main(arguments, "cbns", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.Abort:
        return 130
    except click.ClickException as error:
        cause = " ".join(error.format_message().split())
    except InputError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    print("cbns:", *cause.splitlines(), file=sys.stderr)
    return 2
