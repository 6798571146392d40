"""A run on disk: the record `run.json`, and the weights that it names."""

import math
import os
from collections.abc import Mapping
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict, replace
from torch import Tensor

from cbns.domains.data.files import read_json
from cbns.domains.data.vocabulary import StandIn
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located
from cbns.inference.config import Config, FitOptions
from cbns.inference.predictive.calibration import CalibrationRecord
from cbns.inference.predictive.correctness import Correctness
from cbns.inference.stages.supervision import Supervision
from cbns.models.bayesian import weight_site
from cbns.models.named import Custom
from cbns.runs.files import TensorFile, ordered, read_tensors, write_pair
from cbns.runs.migrate import FORMAT, migrate, migrate_weights

RECORD = "run.json"
_MOST_ROWS = 100_000_000
_LEAST_FIT_KEPT = 0.5


class RandomLayer(msgspec.Struct, frozen=True):
    shape: tuple[int, int]
    examples: int  # the N that the KL was weighed against
    steps: int
    steps_done: int
    point_estimate: bool  # the KL was too light to matter


class StageProgress(msgspec.Struct, frozen=True):
    steps: int  # 0 for a component that has borrowed all that the stage trains
    steps_done: int
    component: int = 0

    @property
    def done(self) -> bool:
        return self.steps_done == self.steps


class Training(msgspec.Struct, frozen=True):
    options: FitOptions
    supervision: Supervision
    random_layers: dict[str, RandomLayer] = {}  # by site
    finished: bool = False
    stages: dict[str, StageProgress] = {}  # those that have begun, in order
    components: int = 1


class RefittedLayer(msgspec.Struct, frozen=True):
    elbo: float | None = None  # in nats, of the tempered density; None after NUTS
    divergences: int | None = None  # of NUTS
    settled: bool | None = None  # whether its ELBO had stopped rising; None if that was not judged
    fit_kept: float | None = None  # the share of the log likelihood that its earlier means had gained

    def overwhelmed(self, network: str) -> str | None:
        if self.fit_kept is None or self.fit_kept >= _LEAST_FIT_KEPT:
            return None
        return (
            f"The prior has overwhelmed the data in {network}, which keeps {max(self.fit_kept, 0):.0%} of "
            "its earlier fit to them. Choose a wider or a sparser prior, or give more examples."
        )


class Refit(msgspec.Struct, frozen=True):
    """The random layers were fitted again after `training`, on frozen feature networks."""

    fitted_with: Config  # as those other weights were
    seed: int
    examples: int | None  # the most that perception was allowed
    layers: dict[
        str, RefittedLayer
    ]  # by each network's head's site; none if the weights were fixed at their means
    steps: int | None = None  # for each network, unless it ran until its ELBO had settled
    new_data: Supervision | None = None  # if it was not that of `training`
    chosen: tuple[str, ...] = ()  # the layers that were refitted, if not all

    @property
    def elbo(self) -> float | None:
        parts = [layer.elbo for layer in self.layers.values()]
        return sum(filter(None, parts)) if parts and None not in parts else None


class Run(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT  # that it was written in
    method: str
    domain: Domain
    domain_order: tuple[str, ...] = ()
    options: Config  # what every method has
    settings: dict[str, Any]  # the rest of this method's config
    layers: tuple[str, ...]  # the names of the random ones
    vocabulary: tuple[str, ...]
    unlearned_words: tuple[str, ...] = ()
    stand_ins: dict[str, StandIn] = {}
    training: Training | None  # None if the weights were not fitted by `fit`
    # The supervision's program_rows as (first, past the last), which a file has in their place if shorter.
    program_ranges: tuple[tuple[int, int], ...] = ()
    own_priors: dict[str, float] = {}  # by layer, the fingerprint of a user's own
    improper: bool = True  # whether a refitted layer's prior is, or may be
    refit: Refit | None = None
    calibration: CalibrationRecord | None = None
    perception_share: float | None = None  # Eq. 14's alpha, if it was tuned
    correctness: Correctness | None = None  # None for the rule of formats 1 to 5
    libraries: dict[str, str] = {}
    weights: TensorFile | None = None

    def config(self, kind: type[Config]) -> Any:
        try:
            return msgspec.convert(msgspec.to_builtins(self.options) | self.settings, kind, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"the options are not those of the method {self.method} ({error})") from None

    def arguments(self, kind: type[Config]) -> dict[str, Any]:
        """Of the constructor and of `fit`, but for the user's own code."""
        stored = asdict(self.config(kind)) | (asdict(self.training.options) if self.training else {})
        return {name: value for name, value in stored.items() if not isinstance(value, Custom)}

    def is_point(self, part: str) -> bool:
        """Whether the layer's weights are no posterior, as they have no noise or their KL no weight."""
        layer = self.training and self.training.random_layers.get(weight_site(part))
        return self.options.light_kl or self.options.is_point(part) or bool(layer and layer.point_estimate)

    def same_own_priors(self, others: dict[str, float]) -> bool:
        """A run of format 1 or 2 has no fingerprints to go by."""
        pairs = ((ours, others[part]) for part, ours in self.own_priors.items() if part in others)
        return all(math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-5) for pair in pairs)


def holds_run(folder: Path) -> bool:
    return (folder / RECORD).exists()


def claim_run(folder: Path, force: bool) -> None:
    """Check before any work is done that a run may be written here."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    if holds_run(folder) and not force:
        raise InputError(
            f"{folder}: already holds a run; use --force to replace it, or --resume to go on training"
        )
    if not os.access(next(path for path in (folder, *folder.absolute().parents) if path.exists()), os.W_OK):
        raise InputError(f"{folder}: Permission denied")


def write_run(folder: Path, run: Run, tensors: Mapping[str, Tensor]) -> None:
    libraries = {name: version(name) for name in ("cbns", "torch", "pyro-ppl", "numpy")}
    order = (*run.domain.attributes, *run.domain.relations)
    run = replace(_with_ranges(run), format=FORMAT, domain_order=order, libraries=libraries)
    write_pair(folder / RECORD, "weights", tensors, lambda name: replace(run, weights=name))


def read_record(folder: Path) -> Run:
    path = folder / RECORD
    if not holds_run(folder):
        raise InputError(
            f"{folder}: {f'not a run, as it has no {RECORD}' if folder.exists() else 'no such run'}"
        )
    fields = read_json(path, dict[str, Any])
    with located(path):
        run = as_run(fields)
        run = replace(run, domain=ordered(run.domain, run.domain_order))
    return _with_rows(path, run)


def as_run(fields: dict[str, Any]) -> Run:
    """From a record of any format."""
    try:
        return msgspec.convert(migrate(fields), Run, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def read_weights(folder: Path, run: Run) -> dict[str, Tensor]:
    return migrate_weights(run.format, run.method, read_tensors(folder / str(run.weights)))


def _with_ranges(run: Run) -> Run:
    rows = np.array(run.training.supervision.program_rows if run.training else (), int)
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    if not run.training or 4 * len(starts) >= len(rows):
        return run
    ranges = zip(rows[starts].tolist(), (rows[np.roll(starts, -1) - 1] + 1).tolist(), strict=True)
    training = replace(run.training, supervision=replace(run.training.supervision, program_rows=()))
    return replace(run, training=training, program_ranges=tuple(ranges))


def _with_rows(path: Path, run: Run) -> Run:
    if not (run.training and run.program_ranges):
        return run
    given = run.training.supervision
    if sum(max(stop - start, 0) for start, stop in run.program_ranges) > min(given.questions, _MOST_ROWS):
        raise InputError(f"{path}: program_ranges names more rows than there were questions")
    rows = tuple(chain.from_iterable(range(*ends) for ends in run.program_ranges))
    training = replace(run.training, supervision=replace(given, program_rows=rows))
    return replace(run, training=training, program_ranges=())
