"""The commands that make runs, and that say what would make them better."""

import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import cbns
from cbns.cli import options as shared
from cbns.executors.errors import InputError

_PARTS = ("parser", "perception")
_HELP = {
    "prior": "log-uniform, normal, laplace, student-t, scale-mixture, horseshoe, or in a refit posterior. "
    "Settings are as in student-t:scale=0.1,df=3.",
    "guide": "mixture, variational-dropout, mean-field, low-rank, point, an autoguide such as auto-normal, "
    "or in a refit nuts. Settings are as in mixture:components=2,guide=low-rank:rank=4.",
}


def _priors_and_guides(command: Callable) -> Callable:
    for kind, text in reversed(_HELP.items()):
        any_layer = "For the layers that a name or pattern matches. May be repeated."
        command = click.option(f"--layer-{kind}", multiple=True, metavar="LAYER=NAME", help=any_layer)(
            command
        )
        for part in reversed(_PARTS):
            command = click.option(f"--{part}-{kind}", metavar="NAME", help=f"For the {part} layer alone.")(
                command
            )
        command = click.option(f"--{kind}", metavar="NAME", help=text)(command)
    return command


def _by_layer(options: dict[str, Any]) -> dict[str, Any]:
    """Folds --parser-prior, --layer-prior and their like into `prior` and `guide`."""
    options = dict(options)
    for kind in _HELP:
        named = {part: name for part in _PARTS if (name := options.pop(f"{part}_{kind}", None)) is not None}
        for given in options.pop(f"layer_{kind}", ()):
            layer, equals, named[layer] = given.partition("=")
            if not equals:
                raise InputError(f"--layer-{kind} takes LAYER=NAME, not {given!r}")
        if named:
            options[kind] = (dict.fromkeys(_PARTS, options[kind]) if options.get(kind) else {}) | named
    return options


def _parts(settings: tuple[str, ...]) -> dict[str, str]:
    """A name alone switches its part on."""
    named = (setting.partition("=") for given in settings for setting in given.split(",") if setting.strip())
    return {name: value if equals else "on" for name, equals, value in named}


@click.command()
@click.argument("method", type=shared.one_of(*shared.METHODS))
@shared.data
@click.option("--out", type=shared.PATH, required=True, metavar="RUN", help="The folder for the run.")
@click.option("--split", default="train", metavar="NAME", help="The split to learn from.")
@shared.questions
@shared.domain
@click.option(
    "--programs", type=shared.COUNT, help="How many questions' programs to learn from.  [default: all]"
)
@_priors_and_guides
@click.option("--kl-weight", default=1.0, help="Below 0.001, the fit counts as a point estimate.")
@click.option("--backbone", metavar="NAME", help="A pretrained ResNet, such as timm/resnet18.a1_in1k.")
@click.option("--encoder", metavar="NAME", help="CBNS: a pretrained text encoder, to read unseen words by.")
@click.option(
    "--detector", metavar="NAME", help="For boxes: a pretrained detector.  [default: by the classes]"
)
@click.option(
    "--parser-steps", type=shared.COUNT, help="For an NMN, of question coding.  [default: by the data]"
)
@click.option(
    "--perception-steps",
    type=shared.COUNT,
    help="For an NMN, of module training; for MAC, all.  [default: by the data]",
)
@click.option(
    "--joint-steps",
    type=shared.COUNT,
    help="Of the last stage, in which answers teach the parser.  [default: by the data]",
)
@click.option(
    "--stage",
    metavar="STAGE",
    help="NMNs: run only 1 or question-coding, 2 or module-training, 3 or joint-training.",
)
@click.option(
    "--preset", type=shared.one_of("default", "paper"), default="default", help="Sizes and settings."
)
@click.option(
    "--part",
    "parts",
    multiple=True,
    metavar="NAME=VALUE",
    help="CBNS and its symbolic baselines: change a part, as in agreement=off or beam=5. May be repeated.",
)
@click.option("--beta", default=0.1, help="Prob-NMN: the weight of the program's KL.")
@click.option(
    "--program-prior", type=shared.one_of("syntactic", "empirical"), default="syntactic", help="Prob-NMN."
)
@click.option(
    "--modules", type=shared.one_of("token", "operation"), default="token", help="NMNs: one module for each."
)
@click.option("--supervision-weight", type=float, help="NMNs: the paper's alpha.  [default: by the preset]")
@click.option("--answer-weight", type=float, help="NMNs: the paper's gamma.  [default: by the preset]")
@click.option(
    "--baseline",
    type=shared.one_of("leave-one-out", "moving-average"),
    help="NMNs.  [default: by the preset]",
)
@click.option(
    "--samples", type=shared.COUNT, help="NMNs: programs drawn for a question.  [default: by the preset]"
)
@click.option(
    "--length-normalised/--no-length-normalised", default=None, help="NMNs.  [default: by the preset]"
)
@click.option("--augmentation/--no-augmentation", default=None, help="NMNs.  [default: by the preset]")
@click.option("--grammar/--no-grammar", default=None, help="NMNs.  [default: by the preset]")
@click.option(
    "--calibration-images",
    type=shared.COUNT,
    help="Keep so many images out of training, and calibrate on them.  [default: for boxes, an eighth]",
)
@click.option("--resume", is_flag=True, help="Go on with RUN, with its options. Name the same data again.")
@click.option("--force", is_flag=True, help="Replace the run that is in RUN.")
@shared.seed
@shared.device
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
    """Fit a model to DATA, and save it as it goes. The NMNs are prob-nmn and nmn.

    By default cbns and cbns-cl have the log-uniform prior and a mixture of variational dropout, and the
    others have point weights. Under torchrun, the processes share the work.

    For cbns and mle, DATA may hold only images and their boxes, in the layout of COCO, Pascal VOC or YOLO.
    """
    from cbns.inference.layer_choices import per_layer
    from cbns.inference.layer_names import Layers
    from cbns.runs.record import holds_run, read_record

    out = out.expanduser()
    kind, source = getattr(cbns, shared.METHODS[method]), click.get_current_context().get_parameter_source
    given = {name: value for name, value in options.items() if source(name) is not ParameterSource.DEFAULT}
    given = _by_layer(given)
    making, fitting = signature(kind).parameters, kind.fit_arguments()
    _require_options(method, given)
    if "parts" in given:
        given["parts"] = _parts(given["parts"])
    if "stage" in given:
        resume = resume or kind._stage_named(given["stage"]) != kind.stage_names[0]
    if resume and holds_run(out):
        stored = (run := read_record(out)).arguments(kind.config_class)
        for name in ("prior", "guide"):
            if isinstance(given.get(name), dict):
                given[name] = (
                    per_layer(Layers(kind.layer_names, lambda: run.layers), name, stored.get(name))
                    | given[name]
                )
        if "parts" in given and "parts" in stored:
            given["parts"] = stored["parts"].changed(given["parts"])
        given = stored | given
    dataset = cbns.load(data, questions=questions, domain=domain)
    model = kind(dataset.domain, **{name: value for name, value in given.items() if name in making})
    try:
        of_fit = {name: value for name, value in given.items() if name in fitting}
        model.fit(
            dataset[split],
            **of_fit,
            out=out,
            resume=resume,
            force=force,
            distributed="TORCHELASTIC_RUN_ID" in os.environ,
        )
    except KeyboardInterrupt:
        if model.supervision and holds_run(out):
            stage = f" --stage {given['stage']}" if "stage" in given else ""
            click.echo(f"The work so far is in {out}. Go on with --resume{stage}.", err=True)
        raise
    facts = (model.supervision, model.calibration, f"Saved the run in {out}.")
    if os.environ.get("RANK", "0") == "0":
        click.echo("\n".join(str(fact) for fact in facts if fact))


@click.command()
@click.argument("method", type=shared.one_of(*shared.METHODS))
@shared.data
@click.option("--out", type=shared.PATH, required=True, metavar="DIR", help="Each run gets a folder here.")
@click.option("--split", default="train", metavar="NAME", help="The split to learn from.")
@shared.questions
@shared.domain
@click.option("--seeds", type=shared.COUNT, default=1, help="How many, from 0.")
@click.option("--prior", "priors", multiple=True, metavar="NAME", help="As for train. May be repeated.")
@click.option("--guide", "guides", multiple=True, metavar="NAME", help="As for train. May be repeated.")
@click.option("--programs", type=shared.COUNT, help="As for train.")
@click.option("--parser-steps", type=shared.COUNT, help="As for train.")
@click.option("--perception-steps", type=shared.COUNT, help="As for train.")
@click.option("--joint-steps", type=shared.COUNT, help="As for train.")
@click.option("--jobs", type=int, default=-1, help="Runs at a time; -1 is one for each core.")
@shared.device
def sweep(
    method: str,
    data: Path,
    out: Path,
    split: str,
    questions: Path | None,
    domain: Path | None,
    device: str | None,
    **options: Any,
) -> None:
    """Train a run for each prior, guide and seed, side by side. Called again, it goes on where it stopped."""
    kind = getattr(cbns, shared.METHODS[method])
    given = {n: value for n, value in options.items() if value not in (None, ())}
    _require_options(
        method,
        [
            name.removesuffix("s") if name in ("priors", "guides") else name
            for name in given
            if name not in ("seeds", "jobs")
        ],
    )
    asked = cbns.load(data, questions=questions, domain=domain)[split]
    for models in cbns.sweep(partial(kind, device=device), asked, out=out, **given).values():
        click.echo(f"{models[0]}: {len(models):,} {'run' if len(models) == 1 else 'runs'}")
    click.echo(f"Saved the runs in {out}.")


def _require_options(method: str, names: Iterable[str]) -> None:
    kind = getattr(cbns, shared.METHODS[method])
    for name in names:
        if name not in signature(kind).parameters and name not in kind.fit_arguments():
            flag = "part" if name == "parts" else name.replace("_", "-")
            raise InputError(f"--{flag} is not an option of the method {method}")


@click.command()
@click.argument("run", type=shared.PATH)
@shared.data
@click.option("--out", type=shared.PATH, required=True, metavar="RUN", help="The folder for the new run.")
@click.option(
    "--split", default="train", metavar="NAME", help="The split that RUN learned from, or new data."
)
@shared.questions
@shared.domain
@_priors_and_guides
@click.option("--layers", multiple=True, metavar="LAYER", help="Fit only these, by name or pattern.")
@click.option("--kl-weight", type=float, help="[default: RUN's]")
@click.option("--steps", type=shared.COUNT, help="For each network.  [default: until the ELBO settles]")
@click.option("--examples", type=shared.COUNT, help="The most that perception learns from.  [default: all]")
@click.option("--force", is_flag=True, help="Replace the run that is in --out.")
@shared.seed
@shared.device
def refit(
    run: Path,
    data: Path,
    out: Path,
    split: str,
    questions: Path | None,
    domain: Path | None,
    force: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Fit RUN's random layers again, under another prior or on new data.

    Its feature networks are kept.
    """
    from cbns.domains.data.writing import sole_writer
    from cbns.runs.record import claim_run

    model = shared.open_run(run, device)
    with sole_writer(out := out.expanduser()):
        claim_run(out, force)
        model = model.refit(shared.open_split(model, data, split, questions, domain), **_by_layer(options))
        model._write(out)
    layers = model.layers().loc[list(model._choices.priors)]
    click.echo(f"{layers.T.to_string(float_format='{:.3g}'.format)}\nSaved the run in {out}.")


@click.command()
@shared.data
@shared.model
@click.option("--split", default="train", metavar="NAME", help="The questions to choose from.")
@click.option("--count", type=shared.COUNT, default=10, help="How many to suggest.")
@shared.questions
@shared.domain
@shared.as_json
@shared.seed
@shared.device
def suggest(
    data: Path,
    run: Path,
    split: str,
    questions: Path | None,
    domain: Path | None,
    as_json: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Say which questions should be given a program next.

    Each comes with the parser's guess.
    """
    model = shared.open_run(run, device)
    if not hasattr(model, "suggest"):
        raise InputError(f"{run}: suggest needs CBNS or one of its symbolic baselines, not {model.name}")
    table = model.suggest(shared.open_split(model, data, split, questions, domain), **options)
    rows = table.reset_index().to_dict("records")
    lines = (
        f"{r['question_index']}: {r['question']}\n    {r['doubt']:.0%} doubt in {r['program']}" for r in rows
    )
    click.echo(
        json.dumps({"suggestions": rows}) if as_json else "\n".join(lines) or "All have a program already."
    )
