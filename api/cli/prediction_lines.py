"""What `cbns predict` writes for each question, and how it goes on from a file that was cut short."""

import json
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
    """What the file lacks, from the middle of a line if need be. Its last lines are checked first."""
    shard, count, last = batches.SHARD, 0, deque[bytes](maxlen=batches.SHARD + _FEWEST_CHECKED)
    with path.open("rb") as file:
        for line in file:
            last.append(line)
            count += 1
    if count > len(split):
        raise InputError(f"{path}: it has {count:,} lines, but there are only {len(split):,} questions")
    start = max(count - _FEWEST_CHECKED, 0) // shard * shard
    lines, rest = lines_of(split[start:]), ""
    for number, kept in enumerate(list(last)[len(last) - (count - start) :], start + 1):
        ours, theirs = next(lines), kept.decode(errors="replace").replace("\r\n", "\n")
        if not ours.startswith(theirs):
            raise InputError(
                f"{path}: line {number:,} is from other questions, options or weights, or another machine; "
                "leave out --resume to start again"
            )
        rest = ours.removeprefix(theirs)
    return chain([rest] if rest else [], lines)
