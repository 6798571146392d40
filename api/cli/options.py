"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Any

import click

import cbns
from cbns.executors.errors import InputError

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)
METHODS = {
    "cbns": "CBNS",
    "cbns-cl": "CBNSCL",
    "prob-nmn": "ProbNMN",
    "nmn": "NMN",
    "mle": "MLE",
    "ns-vqa": "NSVQA",
    "ns-cl": "NSCL",
    "mac": "MAC",
    "mac-pu": "MACPU",
    "mac-edl": "MACEDL",
}

data = click.argument("data", type=PATH)
split = click.option("--split", required=True, metavar="NAME", help="Such as val.")
questions = click.option(
    "--questions",
    type=PATH,
    metavar="FILE",
    help="Replace the split's questions; keep its images and scenes.",
)
domain = click.option("--domain", type=PATH, metavar="FILE", help="A domain file to use for DATA.")
model = click.option(
    "--model", "run", type=PATH, required=True, metavar="RUN", help="A folder made by train."
)
any_model = click.option(
    "--model",
    "run",
    type=PATH,
    metavar="RUN",
    help="A folder made by train. Or a shipped model: clevr or photos.  [default: clevr]",
)
gold_scenes = click.option("--gold-scenes", is_flag=True, help="Use the data's own scenes, and no images.")
draws = click.option("--draws", type=COUNT, default=100, help="Posterior draws for each question.")
seed = click.option("--seed", type=int, default=0, help="The same seed gives the same result.")
device = click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: the GPU, if any]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def one_of(*names: str) -> click.Choice:
    return click.Choice(names, case_sensitive=False)


def open_run(run: Path | None, place: str | None) -> Any:
    from cbns.methods.cbns import SHIPPED_MODELS
    from cbns.runs.record import holds_run, read_record

    # A run that is called so comes first, but a folder of photographs does not.
    if run is None or (str(run).casefold() in SHIPPED_MODELS and not holds_run(run)):
        return cbns.CBNS.pretrained(str(run or "clevr"), device=place)
    if (method := read_record(run.expanduser()).method) not in METHODS:
        raise InputError(
            f"{run}: the method {method} is not built in; open the run in Python, with its class's load"
        )
    return getattr(cbns, METHODS[method]).load(run, device=place)


def open_split(model: Any, data: Path, split: str, questions: Path | None, domain: Path | None) -> Any:
    """Data that has no domain of its own takes the model's."""
    from cbns.domains.loading import load_for

    return load_for(model.domain, data, questions, domain)[split]
