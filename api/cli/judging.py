"""The commands that judge runs."""

import json
from pathlib import Path
from typing import Any

import click

import cbns
from cbns.cli import options as shared
from cbns.executors.errors import InputError

_runs = click.argument("folders", nargs=-1, required=True, type=shared.PATH, metavar="RUN...")
_data = click.option("--data", type=shared.PATH, required=True, metavar="DATA", help="The questions' folder.")


@click.command()
@shared.data
@shared.split
@shared.any_model
@shared.questions
@shared.domain
@shared.gold_scenes
@click.option("--coding", is_flag=True, help="NMNs: score only programs and questions. Needs no images.")
@shared.as_json
@shared.draws
@shared.seed
@shared.device
def evaluate(
    data: Path,
    split: str,
    run: Path | None,
    questions: Path | None,
    domain: Path | None,
    coding: bool,
    as_json: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Score answers, programs, scenes and confidences on a split."""
    model = shared.open_run(run, device)
    if coding and not hasattr(model, "evaluate_coding"):
        raise InputError(f"--coding is not an option of the method {model.name}")
    asked = shared.open_split(model, data, split, questions, domain)
    scores = (
        model.evaluate_coding(asked, seed=options["seed"]) if coding else model.evaluate(asked, **options)
    )
    click.echo(json.dumps(scores.to_dict()) if as_json else repr(scores))


@click.command()
@_runs
@_data
@shared.split
@click.option(
    "--out", type=shared.PATH, required=True, metavar="DIR", help="For report.html, table.csv and draws."
)
@shared.questions
@shared.domain
@shared.gold_scenes
@shared.draws
@shared.seed
@shared.device
def compare(
    folders: tuple[Path, ...],
    data: Path,
    split: str,
    out: Path,
    questions: Path | None,
    domain: Path | None,
    device: str | None,
    **options: Any,
) -> None:
    """Score runs on the same questions. Those that differ only in their seed count as one method."""
    from cbns.analysis import report
    from cbns.cli.run_groups import predict_in_groups
    from cbns.domains.data.writing import sole_writer

    with sole_writer(out := out.expanduser()):
        report.claim(out)
        models = [(folder.expanduser(), shared.open_run(folder, device)) for folder in folders]
        asked = shared.open_split(models[0][1], data, split, questions, domain)
        comparison = cbns.compare(predict_in_groups(models, asked, **options))
        click.echo(f"{comparison}\n\nThe report is {comparison._write(out)}")


@click.command()
@_runs
@_data
@shared.split
@shared.questions
@shared.domain
@shared.gold_scenes
@shared.as_json
@shared.draws
@shared.seed
@shared.device
def diagnose(
    folders: tuple[Path, ...],
    data: Path,
    split: str,
    questions: Path | None,
    domain: Path | None,
    as_json: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Say how far a fit can be trusted. Give one RUN, or one for each seed."""
    models = [shared.open_run(folder, device) for folder in folders]
    asked = shared.open_split(models[0], data, split, questions, domain)
    found = cbns.diagnose([model.predict(asked, **options) for model in models])
    click.echo(json.dumps(found.to_dict()) if as_json else repr(found))
