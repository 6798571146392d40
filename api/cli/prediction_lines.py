"""What `cbns predict` writes for each question, and how it goes on from a file that was cut short."""

import json
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from cbns.domains.data.splits import Split
from cbns.estimator import Estimator
from cbns.executors.errors import InputError
from cbns.inference.predictive import batches
from cbns.inference.predictive.calibration import required
from cbns.inference.predictive.prediction import Prediction

_FEWEST_CHECKED = 50  # lines that are predicted again, before any is added
_NUMBER, _ROUNDING = re.compile(r"\d+\.\d+(?:e-\d+)?|\d+e-\d+"), 1e-6


def prediction_lines(
    model: Estimator,
    split: Split,
    answers_only: bool,
    coverage: float | None,
    max_error: float | None,
    **options: Any,
) -> Iterator[str]:
    """Any mistake is raised by this call, before a file is opened for the lines."""
    selected = answer_set = None
    made_with = (model._state.calibration, options["draws"], options["gold_scenes"])
    if max_error is not None:
        selected = required(*made_with).selective(max_error)
    if coverage is not None:
        answer_set = required(*made_with).answer_sets(model.domain, coverage)
    predictions = model.stream(split, **options)

    def line(prediction: Prediction) -> str:
        if answers_only:
            return f"{prediction.answer or ''}\n"
        with_set = {"answer_set": answer_set(prediction)} if answer_set else {}
        return f"{json.dumps(prediction.to_dict() | with_set)}\n"

    return map(line, map(selected, predictions) if selected else predictions)


def lines_after(path: Path, split: Split, lines_of: Callable[[Split], Iterator[str]]) -> Iterator[str]:
    """What the file lacks. Its last lines are checked first, and one that was cut short is taken off."""
    shard, count, last = batches.SHARD, 0, deque[bytes](maxlen=batches.SHARD + _FEWEST_CHECKED)
    with path.open("rb") as file:
        for line in file:
            last.append(line)
            count += 1
    if count > len(split):
        raise InputError(f"{path}: it has {count:,} lines, but there are only {len(split):,} questions")
    start = max(count - _FEWEST_CHECKED, 0) // shard * shard
    lines, cut = lines_of(split[start:]), list[str]()
    for number, kept in enumerate(list(last)[len(last) - (count - start) :], start + 1):
        ours, theirs = next(lines), kept.decode(errors="replace").replace("\r\n", "\n")
        if not _begins_alike(ours, theirs):
            raise InputError(
                f"{path}: line {number:,} is from other questions, options or weights, or another machine; "
                "leave out --resume to start again"
            )
        if not theirs.endswith("\n"):
            os.truncate(path, path.stat().st_size - len(kept))
            cut.append(ours)
    return chain(cut, lines)


def _begins_alike(ours: str, theirs: str) -> bool:
    """Another release, or another processor, may round a probability otherwise."""
    if not theirs.endswith("\n"):  # it may be cut within a number
        theirs = theirs.rstrip("0123456789.e-")
    pairs = zip(_NUMBER.findall(ours), _NUMBER.findall(theirs), strict=False)
    return _NUMBER.sub("#", ours).startswith(_NUMBER.sub("#", theirs)) and all(
        math.isclose(float(one), float(other), abs_tol=_ROUNDING) for one, other in pairs
    )
