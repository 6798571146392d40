"""A result on disk: `result.json`, and the safetensors file of its draws."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import structs

from cbns.domains.data.files import read_json
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.writing import sole_writer
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located
from cbns.inference.predictive.prediction import Prediction
from cbns.runs.files import TensorFile, ordered, read_tensors, write_pair
from cbns.runs.origin import Origin
from cbns.runs.record import as_run
from cbns.runs.state import FitState

RESULT_FORMAT = 1
_RECORD = "result.json"


class _Header(msgspec.Struct):
    format: int


class _SavedResult(msgspec.Struct, kw_only=True):
    format: int = RESULT_FORMAT
    domain: Domain
    domain_order: tuple[str, ...]
    source: str
    method: str
    training_seed: int
    draws: int
    seed: int
    gold_scenes: bool
    run: dict[str, Any] | None  # a run's record, in its own format
    aids: dict[str, str | int | None]
    true_answers: list[str | None]
    predictions: list[dict[str, Any]]  # as the lines of `cbns predict`
    tensors: TensorFile | None = None


class Contents(NamedTuple):
    domain: Domain
    predictions: Sequence[Prediction]
    observed: Sequence[str | None]
    weight_sizes: Mapping[str, np.ndarray]
    origin: Origin


def write_result(folder: Path, contents: Contents, force: bool) -> None:
    domain, predictions, observed, sizes, origin = contents
    record = _SavedResult(
        domain=domain,
        domain_order=(*domain.attributes, *domain.relations),
        source=origin.split.source,
        **{
            name: getattr(origin, name)
            for name in ("method", "training_seed", "draws", "seed", "gold_scenes")
        },
        run=msgspec.to_builtins(origin.record, enc_hook=lambda function: None),
        aids=dict(origin.aids),
        true_answers=list(observed),
        predictions=[prediction.to_dict() for prediction in predictions],
    )
    drawn = [prediction.draws for prediction in predictions if prediction.draws is not None]
    arrays = {"draws": np.array(drawn, np.int16), **{f"sizes.{site}": size for site, size in sizes.items()}}
    tensors = origin.state.tensors() | {name: torch.from_numpy(array) for name, array in arrays.items()}
    with sole_writer(folder):
        if (folder / _RECORD).exists() and not force:
            raise InputError(f"{folder}: already holds a result; use force=True to replace it")
        write_pair(folder / _RECORD, "draws", tensors, lambda name: structs.replace(record, tensors=name))


def read_result(folder: Path) -> Contents:
    path = folder / _RECORD
    if not path.exists():
        raise InputError(
            f"{folder}: {f'not a result, as it has no {_RECORD}' if folder.exists() else 'no such result'}"
        )
    if (found := read_json(path, _Header).format) > RESULT_FORMAT:
        raise InputError(
            f"{path}: format {found} is newer than this release reads ({RESULT_FORMAT}); upgrade cbns"
        )
    saved = read_json(path, _SavedResult)
    tensors = read_tensors(folder / str(saved.tensors))
    with located(path):
        domain, run = ordered(saved.domain, saved.domain_order), as_run(saved.run) if saved.run else None
        drawn = iter(tensors.pop("draws").numpy().astype(np.min_scalar_type(len(domain.answers))))
        predictions = [
            Prediction.from_dict(line, next(drawn, None) if line.get("answer") else None)
            for line in saved.predictions
        ]
        if len(predictions) != len(saved.true_answers):
            raise InputError(
                f"it has {len(predictions):,} predictions, but {len(saved.true_answers):,} true answers"
            )
    asked = zip(predictions, saved.true_answers, strict=True)
    questions = [Question(one.question_index, one.question, one.image, truth) for one, truth in asked]
    state = FitState.taken_from(run, tensors) if run else FitState()
    origin = Origin(
        split=Split(domain, saved.source, questions, GivenImages({})),
        **{
            name: getattr(saved, name)
            for name in ("method", "training_seed", "draws", "seed", "gold_scenes", "aids")
        },
        record=run,
        state=state,
    )
    sizes = {name.removeprefix("sizes."): size.numpy() for name, size in tensors.items()}
    return Contents(domain, predictions, saved.true_answers, sizes, origin)
