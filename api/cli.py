"""The command line. Anything that needs torch is imported inside a command, so that help is quick."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import cbns
from cbns.executors.errors import InputError

_PATH = click.Path(path_type=Path, readable=False)
_COUNT = click.IntRange(min=1)
_PREDICTIONS_START = b'{"question_index"'
_PRIORS = {"log-uniform": "LogUniform", "normal": "Normal"}
_GUIDES = {"variational-dropout": "VariationalDropout", "mean-field": "MeanField"}

_METHODS = {"cbns": "CBNS", "prob-nmn": "ProbNMN", "nmn": "NMN"}

_data = click.argument("data", type=_PATH)
_split = click.option("--split", required=True, metavar="NAME", help="Such as val.")
_questions = click.option(
    "--questions",
    type=_PATH,
    metavar="FILE",
    help="Replace the split's questions; keep its images and scenes.",
)
_domain = click.option("--domain", type=_PATH, metavar="FILE", help="A domain file to use for DATA.")
_model = click.option(
    "--model", "run", type=_PATH, required=True, metavar="RUN", help="A folder made by train."
)
_gold_scenes = click.option("--gold-scenes", is_flag=True, help="Use the data's own scenes, and no images.")
_draws = click.option("--draws", type=_COUNT, default=100, help="Posterior draws for each question.")
_seed = click.option("--seed", type=int, default=0, help="The same seed gives the same result.")
_device = click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: the GPU, if any]")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def _one_of(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(cbns.__version__, prog_name="cbns")
def commands() -> None:
    """Visual question answering that knows when it is wrong.

    DATA is a folder with a questions.csv, or in the layout of CLEVR or SHAPES. Start with: cbns demo
    """


@commands.command()
@click.option("--out", type=_PATH, metavar="DIR", help="Keep the data, the runs and the report here.")
@click.option("--force", is_flag=True, help="Replace what an earlier demo left in DIR.")
@_seed
@_device
def demo(out: Path | None, force: bool, seed: int, device: str | None) -> None:
    """Generate SHAPES, train CBNS and Prob-NMN on it, show some answers, and write a report."""
    from cbns.demo import demo as paragraphs

    for paragraph in paragraphs(out, seed, force, device):
        click.echo(f"{paragraph}\n")


@commands.command()
@click.argument("name", type=_one_of("shapes"))
@click.option("--out", type=_PATH, required=True, metavar="DIR", help="The folder to write.")
@click.option("--images", type=_COUNT, default=8192, help="In train; val and test get an eighth as many.")
@click.option("--force", is_flag=True, help="Write into a folder that is not empty.")
@_seed
def generate(name: str, out: Path, images: int, force: bool, seed: int) -> None:
    """Write images, questions, programs and answers."""
    data = cbns.generate(name, images=images, seed=seed, out=out, force=force)
    click.echo(
        f"Wrote {out}: {', '.join(f'{len(split):,} in {split_name}' for split_name, split in data.items())}."
    )


@commands.command()
@click.argument("method", type=_one_of(*_METHODS))
@_data
@click.option("--out", type=_PATH, required=True, metavar="RUN", help="The folder for the run.")
@click.option("--split", default="train", metavar="NAME", help="The split to learn from.")
@_questions
@_domain
@click.option("--programs", type=_COUNT, help="How many questions' programs to learn from.  [default: all]")
@click.option("--prior", type=_one_of(*_PRIORS), help="On weights.  [default: log-uniform; for an NMN, none]")
@click.option("--guide", type=_one_of(*_GUIDES), help="[default: variational-dropout; for an NMN, none]")
@click.option("--kl-weight", default=1.0, help="Below 0.001, the fit counts as a point estimate.")
@click.option("--backbone", metavar="NAME", help="A pretrained ResNet, such as timm/resnet18.a1_in1k.")
@click.option("--parser-steps", type=_COUNT, help="For an NMN, of question coding.  [default: by the data]")
@click.option(
    "--perception-steps", type=_COUNT, help="For an NMN, of module training.  [default: by the data]"
)
@click.option("--joint-steps", type=_COUNT, help="NMNs only.  [default: by the data]")
@click.option(
    "--stage",
    metavar="STAGE",
    help="NMNs: run only 1 or question-coding, 2 or module-training, 3 or joint-training.",
)
@click.option(
    "--preset", type=_one_of("default", "paper"), default="default", help="NMNs: sizes and settings."
)
@click.option("--beta", default=0.1, help="Prob-NMN: the weight of the program's KL.")
@click.option(
    "--program-prior", type=_one_of("syntactic", "empirical"), default="syntactic", help="Prob-NMN."
)
@click.option(
    "--modules", type=_one_of("token", "operation"), default="token", help="NMNs: one module for each."
)
@click.option("--supervision-weight", type=float, help="NMNs: the paper's alpha.  [default: by the preset]")
@click.option("--answer-weight", type=float, help="NMNs: the paper's gamma.  [default: by the preset]")
@click.option(
    "--baseline", type=_one_of("leave-one-out", "moving-average"), help="NMNs.  [default: by the preset]"
)
@click.option("--samples", type=_COUNT, help="NMNs: programs drawn for a question.  [default: by the preset]")
@click.option(
    "--length-normalised/--no-length-normalised", default=None, help="NMNs.  [default: by the preset]"
)
@click.option(
    "--calibration-images", type=_COUNT, help="Keep so many images out of training, and calibrate on them."
)
@click.option("--resume", is_flag=True, help="Go on with RUN, with its options. Name the same data again.")
@click.option("--force", is_flag=True, help="Replace the run that is in RUN.")
@_seed
@_device
def train(
    method: str,
    data: Path,
    out: Path,
    split: str,
    questions: Path | None,
    domain: Path | None,
    resume: bool,
    force: bool,
    **options: Any,
) -> None:
    """Fit a model to DATA, and save it as it goes. The NMNs are prob-nmn and nmn."""
    from inspect import signature

    from cbns import runs

    out = out.expanduser()
    kind, source = getattr(cbns, _METHODS[method]), click.get_current_context().get_parameter_source
    given = {name: value for name, value in options.items() if source(name) is not ParameterSource.DEFAULT}
    making, fitting = signature(kind).parameters, signature(kind.fit).parameters
    for name in given:
        if name not in making and name not in fitting:
            raise InputError(f"--{name.replace('_', '-')} is not an option of the method {method}")
    for name, family, names in (("prior", cbns.priors, _PRIORS), ("guide", cbns.guides, _GUIDES)):
        if name in given:
            given[name] = getattr(family, names[given[name]])()
    if "stage" in given:
        from cbns.modular_method import goes_on

        resume = resume or goes_on(given["stage"])
    if resume and runs.holds_run(out):
        given = runs.read_record(out).arguments() | given
    dataset = cbns.load(data, questions=questions, domain=domain)
    model = kind(dataset.domain, **{name: value for name, value in given.items() if name in making})
    try:
        own = {name: value for name, value in given.items() if name in fitting}
        model.fit(dataset[split], **own, out=out, resume=resume, force=force)
    except KeyboardInterrupt:
        if model.supervision and runs.holds_run(out):
            stage = f" --stage {given['stage']}" if "stage" in given else ""
            click.echo(f"The work so far is in {out}. Go on with --resume{stage}.", err=True)
        raise
    facts = (model.supervision, model.calibration, f"Saved the run in {out}.")
    click.echo("\n".join(str(fact) for fact in facts if fact))


@commands.command()
@_data
@_split
@_model
@click.option("--out", type=_PATH, required=True, metavar="FILE", help="JSON lines; - for standard output.")
@click.option("--coverage", type=float, metavar="P", help="Add answer sets that hold the truth so often.")
@click.option("--max-error", type=float, metavar="P", help="Abstain until at most this share is wrong.")
@_questions
@_domain
@_gold_scenes
@_draws
@_seed
@_device
def predict(
    data: Path,
    split: str,
    run: Path,
    out: Path,
    questions: Path | None,
    domain: Path | None,
    device: str | None,
    **options: Any,
) -> None:
    """Answer every question of a split, one line each, in order.

    --coverage and --max-error need a run that was trained with --calibration-images.
    """
    from cbns.prediction_lines import prediction_lines

    model, asked = _open(run, device), cbns.load(data, questions=questions, domain=domain)[split]
    lines, unanswered = prediction_lines(model, asked, **options), 0
    _spare_inputs(out, data, run, Path(asked.source), domain or data)
    out.parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(out, "w", encoding="utf-8") as file:
        for line in lines:
            click.echo(json.dumps(line), file)
            unanswered += line["answer"] is None
    nulls = f" {unanswered:,} have a null answer, and say why." if unanswered else ""
    click.echo(f"Wrote {len(asked):,} predictions to {out}.{nulls}", err=True)


@commands.command()
@_data
@_split
@_model
@_questions
@_domain
@_gold_scenes
@click.option("--coding", is_flag=True, help="NMNs: score only programs and questions. Needs no images.")
@_json
@_draws
@_seed
@_device
def evaluate(
    data: Path,
    split: str,
    run: Path,
    questions: Path | None,
    domain: Path | None,
    coding: bool,
    as_json: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Score answers, programs, scenes and confidences on a split."""
    model = _open(run, device)
    if coding and model.name == "cbns":
        raise InputError("--coding is not an option of the method cbns")
    asked = cbns.load(data, questions=questions, domain=domain)[split]
    scores = (
        model.evaluate_coding(asked, seed=options["seed"]) if coding else model.evaluate(asked, **options)
    )
    click.echo(json.dumps(scores.to_dict()) if as_json else repr(scores))


@commands.command()
@click.argument("folders", nargs=-1, required=True, type=_PATH, metavar="RUN...")
@click.option("--data", type=_PATH, required=True, metavar="DATA", help="The questions' folder.")
@_split
@click.option("--out", type=_PATH, required=True, metavar="DIR", help="For report.html, table.csv and draws.")
@_questions
@_gold_scenes
@_draws
@_seed
@_device
def compare(
    folders: tuple[Path, ...],
    data: Path,
    split: str,
    out: Path,
    questions: Path | None,
    device: str | None,
    **options: Any,
) -> None:
    """Score runs on the same questions. Those that differ only in their seed count as one method."""
    from cbns import report
    from cbns.run_groups import predict_in_groups

    report.claim(out.expanduser())
    models = [(folder.expanduser(), _open(folder, device)) for folder in folders]
    asked = cbns.load(data, questions=questions)[split]
    comparison = cbns.compare(predict_in_groups(models, asked, **options))
    click.echo(f"{comparison}\n\nThe report is {comparison.save(out)}")


@commands.command()
@click.argument("image", type=_PATH)
@click.argument("question", nargs=-1, required=True, metavar="QUESTION")
@_model
@_json
@_draws
@_seed
@_device
def ask(
    image: Path, question: tuple[str, ...], run: Path, as_json: bool, device: str | None, **options: Any
) -> None:
    """Answer one question about one image, and show each step."""
    from cbns.readable import readable

    prediction = _open(run, device).ask(image, " ".join(question), **options)
    click.echo(json.dumps(prediction.to_dict()) if as_json else readable(prediction))


@commands.command()
@click.argument("image", type=_PATH)
@click.argument("answers", nargs=-1, metavar="[ANSWER]...")
@_model
@click.option("--draws", type=_COUNT, default=2000, help="Programs to draw from the prior.")
@click.option("--top", type=_COUNT, default=5, help="Programs to show for each answer.")
@_json
@_seed
@_device
def coherence(
    image: Path, answers: tuple[str, ...], run: Path, as_json: bool, device: str | None, **options: Any
) -> None:
    """Show what Prob-NMN would ask of an image to get each answer: by default, yes and no."""
    found = cbns.ProbNMN.load(run, device=device).sensitivity(image, answers or ("yes", "no"), **options)
    click.echo(json.dumps({name: own.to_dict() for name, own in found.items()}) if as_json else repr(found))


def _open(run: Path, device: str | None) -> Any:
    from cbns.runs import read_record

    return getattr(cbns, _METHODS[read_record(run.expanduser()).method]).load(run, device=device)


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
