"""What the prior, the guide and the KL weight do to CBNS's answers on `val`. Each run has one thread."""

import json
import multiprocessing
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from measure import machine
from sklearn.metrics import roc_auc_score

import cbns
from cbns.inference.predictive.prediction import answer_table
from cbns.inference.scoring import metrics

_PRIORS = ("log-uniform", "normal", "laplace", "student-t", "scale-mixture", "horseshoe")
_GUIDES = ("variational-dropout", "variational-dropout:per=layer", "mean-field", "low-rank", "point")
_SWEEP = [
    *(("log-uniform", "variational-dropout", weight) for weight in (1, 0.01)),
    *((f"normal:scale={scale}", "mean-field", weight) for scale in (0.1, 1) for weight in (1, 0.01)),
]
_NUTS = "nuts:draws=50,warmup=40"
_NUTS_EXAMPLES = 256
_LITTLE = {"shapes": 11, "clevr": 90}  # programs
_PERCEPTION_STEPS = {"shapes": 300, "clevr": 500}
_COLUMNS = {
    "accuracy": ".1%",
    "log score": ".3f",
    "calibration error": ".3f",
    "AUROC": ".3f",
    "errors": ".0f",
}

Row = tuple[tuple[str, ...], dict[str, float]]
_load = cache(cbns.load)


class Job(NamedTuple):
    data: str
    folder: Path
    seed: int

    @property
    def train(self) -> Any:
        return _load(self.data)["train"]

    def fitted(self, programs: int | None, prior: str, guide: str, kl_weight: float) -> cbns.CBNS:
        domain = self.train.domain
        name = f"{domain.name} {programs} {prior} {guide} {kl_weight} {self.seed}"
        model = cbns.CBNS(
            domain, prior=prior, guide=guide, kl_weight=kl_weight, parts={"answer_loss": False}, device="cpu"
        )
        run, steps = self.folder / name.replace(" ", "_").replace(":", "_"), _PERCEPTION_STEPS[domain.name]
        if not (run / "run.json").exists():
            model.fit(self.train, programs=programs, seed=self.seed, perception_steps=steps).save(run)
        return cbns.CBNS.load(run, device="cpu")

    def default(self) -> cbns.CBNS:
        return self.fitted(_LITTLE[self.train.domain.name], *_SWEEP[0])

    def small_refit(self, prior: str, guide: str) -> cbns.CBNS:
        """On few enough examples for NUTS."""
        run = self.folder / f"{self.train.domain.name}_refit_{prior}_{guide}_{self.seed}".replace(":", "_")
        if not (run / "run.json").exists():
            options = {"prior": prior, "guide": guide, "examples": _NUTS_EXAMPLES, "seed": self.seed}
            self.default().refit(self.train, **options).save(run)
        return cbns.CBNS.load(run, device="cpu")

    def predict(self, model: cbns.CBNS, seed: int = 0) -> cbns.Result:
        result = model.predict(_load(self.data)["val"], seed=seed)
        return result[[answer is not None for answer in result.answer]]


def _pairs(prior: str, job: Job) -> Iterator[Row]:
    for guide in _guides_for(prior):
        if job.train.domain.name == "shapes" or guide in ("variational-dropout", "mean-field"):
            yield (prior, guide), _scores(job.predict(job.small_refit(prior, guide)))


def _distances(prior: str, job: Job) -> Iterator[Row]:
    """NUTS's own draws, under another seed, show how much of a distance is sampling noise."""
    chains = job.small_refit(prior, _NUTS)
    reference = job.predict(chains)
    others = {"NUTS again": job.predict(chains, seed=1)}
    others |= {guide: job.predict(job.small_refit(prior, guide)) for guide in _guides_for(prior)}
    r_hats = re.findall(r"r-hat is at most ([\d.]+)", str(cbns.diagnose(reference).findings))
    distances = {name: result.distance_from(reference) for name, result in others.items()}
    yield (prior,), _scores(reference) | {"r-hat": max(map(float, r_hats))} | distances


def _guides_for(prior: str) -> list[str]:
    return [guide for guide in _GUIDES if guide != "point" or prior not in ("log-uniform", "horseshoe")]


def _sweep(programs: int | None, setting: tuple[str, str, float], job: Job) -> Iterator[Row]:
    prior, guide, weight = setting
    quick = job.fitted(programs, *_SWEEP[0]).refit(
        job.train, prior=prior, guide=guide, kl_weight=weight, seed=job.seed
    )
    for how, model in {"refit": quick, "full": job.fitted(programs, *setting)}.items():
        yield (str(programs or "all"), prior, guide, str(weight), how), _scores(job.predict(model))


def _uncertainty(job: Job) -> Iterator[Row]:
    base = job.default()
    models = {
        "the default: KL weight 1": base,
        "its weights at their means": base.with_mean_weights(),
        "refitted at KL weight 1": base.refit(job.train, seed=job.seed),
        "refitted at KL weight 0.01": base.refit(job.train, kl_weight=0.01, seed=job.seed),
        "refitted as a point": base.refit(job.train, guide="point", seed=job.seed),
    }
    for name, model in models.items():
        yield (name,), _scores(job.predict(model))


_TABLES: dict[str, tuple[Sequence[str], list[Callable[[Job], Iterator[Row]]]]] = {
    "pairs": (("prior", "guide"), [partial(_pairs, prior) for prior in _PRIORS]),
    "nuts": (("prior",), [partial(_distances, prior) for prior in _PRIORS[1:]]),
    "sweep": (
        ("programs", "prior", "guide", "KL weight", "fit"),
        [partial(_sweep, programs, setting) for programs in (_LITTLE["shapes"], None) for setting in _SWEEP],
    ),
    "uncertainty": (("weights",), [_uncertainty]),
}


@click.command()
@click.argument("table", type=click.Choice(list(_TABLES)))
@click.argument("data", type=click.Path(exists=True))
@click.option("--seeds", default=3, help="Seeds from 0 to one less than this.")
@click.option("--jobs", default=2, help="Runs at once.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep runs here. Their scores are reused.")
def main(table: str, data: str, seeds: int, jobs: int, keep: Path | None) -> None:
    """Print TABLE for DATA, as the mean and standard deviation over all seeds."""
    titles, parts = _TABLES[table]
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    rows: dict[tuple[str, ...], list[dict[str, float]]] = {}
    with tempfile.TemporaryDirectory() as scratch, pool:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for number in range(len(parts)):
            for found in pool.map(
                partial(_rows, table, number), (Job(data, folder, s) for s in range(seeds))
            ):
                for names, scores in found:
                    rows.setdefault(tuple(names), []).append(scores)
    found_names = (name for runs in rows.values() for name in runs[0])
    columns = _COLUMNS | {name: ".3f" for name in found_names if name not in _COLUMNS}
    click.echo(f"{machine()}\n\n| {' | '.join([*titles, *columns])} |")
    click.echo("| --- " * (len(titles) + len(columns)) + "|")
    for names, runs in rows.items():
        cells = (_cell([run[name] for run in runs if name in run], form) for name, form in columns.items())
        click.echo(f"| {' | '.join([*names, *cells])} |")


def _rows(table: str, number: int, job: Job) -> list[Row]:
    record = job.folder / f"{table}_{job.train.domain.name}_{number}_{job.seed}.json"
    if not record.exists():
        record.write_text(json.dumps(list(_TABLES[table][1][number](job))))
    return json.loads(record.read_text())


def _scores(result: cbns.Result) -> dict[str, float]:
    frame, answers = result.to_frame(), result.domain.answers
    correct, confidence = frame["correct"].to_numpy(bool), result.confidence
    truth = [answers.index(answer) for answer in frame["true_answer"]]
    scores = {
        "accuracy": correct.mean(),
        "log score": np.log(answer_table(result.domain, result)[np.arange(len(truth)), truth]).mean(),
        "calibration error": metrics.calibration_error(correct, confidence, np.zeros(len(truth))).value,
        "errors": (~correct).sum(),
    }
    ranked = {"AUROC": roc_auc_score(correct, confidence)} if 0 < correct.mean() < 1 else {}
    return {name: float(value) for name, value in (scores | ranked).items()}


def _cell(values: Sequence[float], form: str) -> str:
    spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{spread}" if values else ""


if __name__ == "__main__":
    main()
