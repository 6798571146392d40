"""One fit for each prior, guide and seed, each in one of joblib's workers."""

import copy
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from tqdm.auto import tqdm

from cbns.domains.data.splits import Split
from cbns.estimator import Estimator, constructor_options
from cbns.executors.errors import InputError, unknown
from cbns.inference.config import require_jobs
from cbns.inference.layer_choices import GuideChoice, PriorChoice, label, several
from cbns.inference.predictive.shards import ONE_TASK_AT_A_TIME
from cbns.runs.record import holds_run


def sweep(
    method: Callable[..., Estimator],
    split: Split,
    *,
    seeds: int | Iterable[int] = 1,
    priors: Iterable[PriorChoice] = (),
    guides: Iterable[GuideChoice] = (),
    jobs: int = -1,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, list[Estimator]]:
    """Fit one model for each prior, guide and seed, several at a time.

    Args:
        method: A class such as `cbns.CBNS`, or a `functools.partial` of one that sets its other arguments.
        split: What to learn from, such as `data["train"]`.
        seeds: A list of seeds, or how many to use, counted from 0.
        priors: The priors to try. By default, only the method's own.
        guides: The guides to try, each with every prior. By default, only the method's own.
        jobs: joblib's `n_jobs`, by default one worker for each core. Under `joblib.parallel_config("dask")`,
            a cluster does the work.
        out: A folder in which each run is saved. A sweep that was stopped then goes on when it is called
            again.
        options: Further arguments of `fit`, such as `programs`.

    Returns:
        A list of fitted models, one for each seed, under the name of each pair of a prior and a guide.

    Example:
        ```python
        fits = cbns.sweep(cbns.CBNS, data["train"], seeds=2, priors=["normal", "laplace"], programs=42)
        cbns.compare({name: [fit.predict(data["val"]) for fit in runs] for name, runs in fits.items()})
        ```
    """
    require_jobs(jobs)
    numbers = list(dict.fromkeys(seeds if isinstance(seeds, Iterable) else range(seeds)))
    if not numbers or not isinstance(split, Split):
        raise InputError("a sweep needs a split, such as data['train'], and at least one seed")
    varied = {
        kind: choices for kind, given in (("prior", priors), ("guide", guides)) if (choices := several(given))
    }
    _require_known(varied, constructor_options(method))
    # All are made first, so that a pair which cannot be trained is refused before any work is done.
    models: list[Any] = [
        method(split.domain, **dict(zip(varied, pair, strict=True))) for pair in product(*varied.values())
    ]
    _require_known(options, models[0].fit_arguments() - {"split", "seed", "resume"})
    named = {_name(model, "guide" in varied): model for model in models}
    if len({_folder(name) for name in named}) < len(models):
        raise InputError("two of the priors, or two of the guides, have the same name")
    root = Path(out).expanduser().absolute() if out else None
    split = replace(split, read_scenes=dict(split.scenes).copy)
    work = [
        delayed(_fitted)(model, split, seed, root and root / f"{_folder(name)}-seed-{seed}", options)
        for name, model in named.items()
        for seed in numbers
    ]
    # Finished runs return at once, after which joblib would hand one worker several of the others.
    workers = Parallel(jobs, return_as="generator", batch_size=1)
    fitted = list(tqdm(workers(work), "sweeping", len(work), unit="run"))
    return {name: fitted[row * len(numbers) :][: len(numbers)] for row, name in enumerate(named)}


def _require_known(names: Iterable[str], known: Collection[str]) -> None:
    if wrong := [name for name in names if name not in known]:
        raise unknown("option of this method in a sweep", wrong[0], sorted(known))


def _name(model: Estimator, guide_given: bool) -> str:
    """A method's own guide is named as the single one that it once was, so that no folder is renamed."""
    options = model.config
    guide = options.guide if guide_given else model._choices.as_released().stored(options.kl_weight)["guide"]
    return f"{label(options.prior)}, {label(guide)}" if options.guide else model.name


def _folder(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", name.lower()))


def _fitted(
    unfitted: Any, split: Split, seed: int, folder: Path | None, options: dict[str, Any]
) -> Estimator:
    with ONE_TASK_AT_A_TIME:
        resume = folder is not None and holds_run(folder)
        return copy.copy(unfitted).fit(split, seed=seed, out=folder, resume=resume, **options)
