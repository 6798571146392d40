"""Priors, guides, NUTS, leave-one-out and the checks, on SHAPES with 21 programs. Each run has one thread."""

import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import torch
from joblib import Parallel, delayed, parallel_config
from kept_runs import cell, load
from measure import machine, print_table

import cbns
from cbns.analysis import arviz_export
from cbns.inference.predictive.marginals import LIKELIHOOD_FLOOR, log_likelihood

_PRIORS = ("normal", "laplace", "student-t", "scale-mixture", "horseshoe")
_SMALL = {"layers": "perception.head.output", "examples": 64}
_NUTS = "nuts:draws=250,warmup=50,max_tree_depth=4"
_FORMS = {
    "right": ".1%",
    "seconds": ".0f",
    "ELBO": ".0f",
    "k above 0.7": ".1%",
    "ArviZ's own": ".1%",
    "r-hat": ".2f",
    "divergent": ".0f",
}

Rows = Iterator[tuple[str, dict[str, Any]]]


def _scores(result: cbns.Result) -> dict[str, float]:
    return {"right": float(result.to_frame()["correct"].mean()), "log score": float(result.log_score())}


def _priors(model: Any, train: Any, val: Any, seed: int) -> Rows:
    yield "the default", _scores(model.predict(val))
    yield "its mean weights", _scores(model.with_mean_weights().predict(val))
    for prior in _PRIORS:
        started = time.process_time()
        new = model.refit(train, prior=prior, guide="mean-field", seed=seed)
        found = {"ELBO": new._state.refit.elbo, "seconds": time.process_time() - started}
        yield prior, _scores(new.predict(val)) | found


def _nuts(model: Any, train: Any, val: Any, seed: int) -> Rows:
    """All else is at its means, so the guides and the chains aim at one density."""
    start, val = (
        model.refit(train, guide="point", layers=["parser", "perception"], steps=1, examples=1),
        val[::16],
    )
    for prior in ("normal:scale=0.1", "laplace:scale=0.1"):
        refits = {
            guide: start.refit(train, prior=prior, guide=guide, seed=seed, **_SMALL)
            for guide in (_NUTS, "mean-field", "low-rank", "variational-dropout", "point")
        }
        chains = refits.pop(_NUTS)
        reference, again = (chains.predict(val, draws=200, seed=number) for number in (0, 1))
        [text] = (found.text for found in cbns.diagnose(reference).findings if "NUTS" in found.topic)
        r_hat, divergent = re.search(r"at most ([\d.]+) .* ([\d,]+) of", text).groups()
        found = {
            "r-hat": float(r_hat),
            "divergent": int(divergent),
            "NUTS again": again.distance_from(reference),
        }
        yield (
            prior,
            found | {n: one.predict(val, draws=200).distance_from(reference) for n, one in refits.items()},
        )


def _loo(model: Any, train: Any, val: Any, seed: int) -> Rows:
    for prior in ("normal", "normal:scale=0.0001", "normal:scale=1"):
        new = model.refit(train, layers="perception", prior=prior, guide="mean-field", seed=seed)
        fitted = train[seed::64][new._state.fitted.has_answer(train[seed::64])]
        values = log_likelihood(new._predictive(draws=200), fitted, gold_scenes=False)
        loo, unspread = (
            arviz_export.loo(values, LIKELIHOOD_FLOOR),
            arviz_export._psis(arviz_export.without_ties(values)),
        )
        found = {
            "loo, for one answer": loo.elpd / len(fitted),
            "k above 0.7": (loo.pareto_k > 0.7).mean(),
            "ArviZ's own": (unspread.pareto_k > 0.7).mean(),
        }
        yield prior, _scores(new.predict(val[::2])) | {name: float(value) for name, value in found.items()}


def _swap(tensor: torch.Tensor, first: int, second: int) -> None:
    tensor[[first, second]] = tensor[[second, first]]


def _swapped_colours(guide: Any) -> None:
    for parameter in guide.model.perception.head.output.parameters():
        _swap(parameter, 1, 2)


def _swapped_words(guide: Any) -> None:
    _swap(
        guide.model.parser.embed_word.weight, *guide.model.vocabulary.encode([("above", "below")])[0].tolist()
    )


def _drops_relations(guide: Any) -> None:
    shifts = [token.operation == "shift" for token in guide.model.domain.tokens]
    guide.model.parser.head.output.bias[1:][shifts] -= 15


_FAULTS: dict[str, Callable[[Any], object]] = {
    "intact": lambda guide: None,
    "two colours are swapped": _swapped_colours,
    "above and below are swapped": _swapped_words,
    "the parser drops relations": _drops_relations,
    "half of the objects are missed": lambda guide: guide.model.perception.head.output.weight[0].zero_(),
    "the parser's weights are noise": lambda guide: guide.posterior("parser").loc.normal_(0, 0.1),
}


def _checks(model: Any, train: Any, val: Any, seed: int) -> Rows:
    for name, fault in _FAULTS.items():
        broken = model._snapshot()()
        with torch.no_grad():
            torch.manual_seed(seed)
            for guide in broken._networks.owners_of("perception" if "colours" in name else "parser"):
                fault(guide)
        checks = broken.posterior_check(val[::2])
        found = {"right": float(checks["baselines"].ours), "caught": bool(checks.failed)}
        yield name, found | {"by": sorted({check.split(" (")[0] for check in checks.failed})}


_TABLES = {"priors": _priors, "nuts": _nuts, "loo": _loo, "checks": _checks}


@click.command()
@click.argument("table", type=click.Choice(list(_TABLES)))
@click.argument("shapes", type=click.Path(exists=True))
@click.option("--seeds", default=3, help="Seeds from 0 to one less than this.")
@click.option("--jobs", default=2, help="Runs at once.")
@click.option(
    "--keep", type=click.Path(path_type=Path), default="runs/priors", help="Scores there are reused."
)
def main(table: str, shapes: str, seeds: int, jobs: int, keep: Path) -> None:
    """Print TABLE on `val`, as the mean and standard deviation over all seeds."""
    with parallel_config("loky", inner_max_num_threads=1):
        runs = Parallel(jobs)(delayed(_rows)(table, shapes, seed, keep) for seed in range(seeds))
    columns = list(dict.fromkeys(name for row in runs[0].values() for name in row))
    click.echo(f"{machine()}\n")
    print_table(
        ["", *columns], ([row, *(_cell([run[row] for run in runs], n) for n in columns)] for row in runs[0])
    )


def _rows(table: str, shapes: str, seed: int, keep: Path) -> dict[str, dict[str, Any]]:
    if not (record := keep / f"{table}-{seed}.json").exists():
        data, run = load(shapes), keep / f"shapes-{seed}"
        model = cbns.CBNS(data.domain, device="cpu").fit(
            data["train"], programs=21, seed=seed, out=run, resume=True
        )
        record.write_text(json.dumps(dict(_TABLES[table](model, data["train"], data["val"], seed))))
    return json.loads(record.read_text())


def _cell(rows: list[dict[str, Any]], name: str) -> str:
    if name == "caught":
        return f"{sum(row[name] for row in rows)} of {len(rows)}"
    if name == "by":
        return ", ".join(sorted({check for row in rows for check in row[name]}))
    return cell(rows, _FORMS.get(name, ".3f"), lambda row: row.get(name))


if __name__ == "__main__":
    main()
