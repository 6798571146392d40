"""A run on disk: `run.json`, and the safetensors file that it names.

The weights are written first, under a name taken from their contents, and `run.json` is then replaced in one
step. So a folder always holds a whole run, whenever its writer is stopped.
"""

import hashlib
import math
import os
import re
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import safetensors.torch
from msgspec.structs import asdict, replace
from safetensors import SafetensorError
from torch import Tensor

from cbns.domains.data.files import read_json
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, naming_the_file
from cbns.inference.config import (
    Custom,
    FitOptions,
    MACOptions,
    ModelOptions,
    ModularOptions,
    SymbolicOptions,
)
from cbns.inference.predictive.calibration import CalibrationRecord
from cbns.inference.stages.data import Supervision

FORMAT = 5  # a record of an earlier format is one of this with some fields left out
RECORD = "run.json"
_MOST_ROWS = 100_000_000
_WEIGHTS = r"weights-[0-9a-f]{16}\.safetensors"

MethodName = Literal[
    "cbns", "cbns-cl", "mle", "ns-vqa", "ns-cl", "prob-nmn", "nmn", "mac", "mac-pu", "mac-edl"
]


class RandomLayer(msgspec.Struct, frozen=True):
    shape: tuple[int, int]
    examples: int  # the N that the KL was weighed against
    steps: int
    steps_done: int
    point_estimate: bool  # the KL was too light to matter


class StageProgress(msgspec.Struct, frozen=True):
    steps: int
    steps_done: int


class Training(msgspec.Struct, frozen=True):
    options: FitOptions
    supervision: Supervision
    random_layers: dict[str, RandomLayer] = {}  # by site
    finished: bool = False
    stages: dict[str, StageProgress] = {}  # but for CBNS's two that are each one random layer's


class RefittedLayer(msgspec.Struct, frozen=True):
    elbo: float | None = None  # in nats, of the tempered density; None after NUTS
    divergences: int | None = None  # of NUTS


class Refit(msgspec.Struct, frozen=True):
    """The random layers were replaced after `training`, with all other weights frozen."""

    fitted_with: ModelOptions  # as those other weights were
    seed: int
    examples: int | None  # the most that perception was allowed
    layers: dict[str, RefittedLayer]  # by site; none if the weights were only fixed at their means

    @property
    def elbo(self) -> float | None:
        parts = [layer.elbo for layer in self.layers.values()]
        return sum(filter(None, parts)) if parts and None not in parts else None


class Run(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    method: MethodName = "cbns"
    domain: Domain
    # The weights follow the order of the attributes and relations, which a JSON editor need not keep.
    domain_order: tuple[str, ...] = ()
    options: ModelOptions
    modular: ModularOptions | None = None
    symbolic: SymbolicOptions | None = None
    mac: MACOptions | None = None
    vocabulary: tuple[str, ...]
    unlearned_words: tuple[str, ...] = ()
    training: Training | None  # None if the weights were not fitted by `fit`
    # The supervision's program_rows as (first, past the last), which a file has in their place if shorter.
    program_ranges: tuple[tuple[int, int], ...] = ()
    own_priors: dict[str, float] = {}  # by part, the fingerprint of a user's own
    refit: Refit | None = None
    calibration: CalibrationRecord | None = None
    perception_share: float | None = None  # Eq. 14's alpha, if it was tuned
    libraries: dict[str, str] = {}
    weights: Annotated[str, msgspec.Meta(pattern=f"^{_WEIGHTS}$")] | None = None

    @property
    def own_options(self) -> ModularOptions | SymbolicOptions | MACOptions:
        """Those of its kind of method."""
        return self.modular or self.mac or self.symbolic or SymbolicOptions()

    def is_point(self, part: str) -> bool:
        """Whether the layer's weights are no posterior, as they have no noise or their KL no weight."""
        layer = self.training and self.training.random_layers.get(f"{part}.weight")
        return self.options.light_kl or self.options.is_point(part) or bool(layer and layer.point_estimate)

    def same_own_priors(self, others: dict[str, float]) -> bool:
        """A run of format 1 or 2 has no fingerprints to go by."""
        pairs = ((ours, others[part]) for part, ours in self.own_priors.items() if part in others)
        return all(math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-5) for pair in pairs)

    def arguments(self) -> dict[str, Any]:
        """Of the constructor and of `fit`, but for the user's own code."""
        groups = (self.options, self.own_options, self.training and self.training.options)
        stored = {name: value for group in groups if group for name, value in asdict(group).items()}
        return {name: value for name, value in stored.items() if not isinstance(value, Custom)}


class _Header(msgspec.Struct):
    format: int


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


def write_run(folder: Path, run: Run, tensors: dict[str, Tensor]) -> None:
    content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    libraries = {name: version(name) for name in ("cbns", "torch", "pyro-ppl", "numpy")}
    name = _weights_name(content)
    order = (*run.domain.attributes, *run.domain.relations)
    run = _with_ranges(run)
    record = msgspec.json.encode(replace(run, domain_order=order, weights=name, libraries=libraries))
    folder.mkdir(parents=True, exist_ok=True)
    _write_whole(folder / name, content)
    _write_whole(folder / RECORD, msgspec.json.format(record) + b"\n")
    for path in folder.iterdir():
        if path.name != name and re.fullmatch(_WEIGHTS, path.name):
            path.unlink()


def read_record(folder: Path) -> Run:
    path = folder / RECORD
    if not holds_run(folder):
        raise InputError(
            f"{folder}: {f'not a run, as it has no {RECORD}' if folder.exists() else 'no such run'}"
        )
    if (found := read_json(path, _Header).format) > FORMAT:
        raise InputError(f"{path}: format {found} is newer than this release reads ({FORMAT}); upgrade cbns")
    run = read_json(path, Run)
    kind = ModularOptions if "nmn" in run.method else MACOptions if "mac" in run.method else SymbolicOptions
    if not isinstance(run.own_options, kind):
        raise InputError(f"{path}: the options are not those of the method {run.method}")
    fields: dict[str, dict] = {"attributes": run.domain.attributes, "relations": run.domain.relations}
    ordered = {
        field: {n: names[n] for n in run.domain_order if n in names} for field, names in fields.items()
    }
    if ordered != fields:
        raise InputError(f"{path}: domain_order does not list the domain's attributes and relations")
    return _with_rows(path, replace(run, domain=replace(run.domain, **ordered)))


def read_weights(folder: Path, run: Run) -> dict[str, Tensor]:
    path = folder / str(run.weights)
    try:
        content = path.read_bytes()
        if _weights_name(content) != run.weights:
            raise InputError(f"{path}: the weights are damaged")
        return safetensors.torch.load(content)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except SafetensorError:
        raise InputError(f"{path}: not a safetensors file") from None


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


def _weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(".partial")
    try:
        with naming_the_file(path), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
