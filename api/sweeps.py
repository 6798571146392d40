"""One fit for each prior, guide and seed, each in one of joblib's workers."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from tqdm.auto import tqdm

from cbns.domains.dataset import Split
from cbns.executors.errors import InputError
from cbns.layer_options import GuideChoice, PriorChoice
from cbns.method import Method
from cbns.options import require_jobs
from cbns.runs import holds_run


def sweep(
    method: Callable[..., Method],
    split: Split,
    *,
    seeds: int | Iterable[int] = 1,
    priors: Iterable[PriorChoice] = (),
    guides: Iterable[GuideChoice] = (),
    jobs: int = -1,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, list[Method]]:
    """By name, a model for each seed. `method` is a class such as `CBNS`, and `options` go to its `fit`.

    With `out`, each run has a folder there, and a sweep that was stopped goes on when it is called again.
    `jobs` is joblib's `n_jobs`, so under `joblib.parallel_config("dask")` a cluster does the work.
    """
    require_jobs(jobs)
    numbers = list(dict.fromkeys(seeds if isinstance(seeds, Iterable) else range(seeds)))
    if not numbers:
        raise InputError("a sweep needs at least one seed")
    choices = [
        [{kind: one} for one in _several(own)] or [{}] for kind, own in (("prior", priors), ("guide", guides))
    ]
    # All are made first, so that a pair which cannot be trained is refused before any work is done.
    models = [method(split.domain, **prior, **guide) for prior, guide in product(*choices)]
    named = {_name(model): model for model in models}
    if len(named) < len(models):
        raise InputError("two of the priors, or two of the guides, have the same name")
    root, split = Path(out).expanduser() if out else None, replace(split, read_scenes=dict(split.scenes).copy)
    work = [
        delayed(_fitted)(model, split, seed, root / _folder(name, seed) if root else None, options)
        for name, model in named.items()
        for seed in numbers
    ]
    fitted = list(tqdm(Parallel(jobs, return_as="generator")(work), "sweeping", len(work), unit="run"))
    return {name: fitted[row * len(numbers) :][: len(numbers)] for row, name in enumerate(named)}


def _several(choices: Any) -> list[Any]:
    return (
        list(choices) if isinstance(choices, Iterable) and not isinstance(choices, str | dict) else [choices]
    )


def _name(model: Method) -> str:
    options = model._options
    return f"{options.prior or 'flat'}, {options.guide}" if options.guide else model.name


def _folder(name: str, seed: int) -> str:
    return "-".join([*re.findall(r"[a-z0-9.]+", name.lower()), "seed", str(seed)])


def _fitted(unfitted: Any, split: Split, seed: int, folder: Path | None, options: dict[str, Any]) -> Method:
    resume = folder is not None and holds_run(folder)
    return copy.copy(unfitted).fit(split, seed=seed, out=folder, resume=resume, **options)
