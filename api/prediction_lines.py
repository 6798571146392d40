"""What `cbns predict` writes for each question."""

from collections.abc import Iterator
from typing import Any

from cbns.domains.dataset import Split
from cbns.inference.calibration import required
from cbns.method import Method


def prediction_lines(
    model: Method,
    split: Split,
    coverage: float | None,
    max_error: float | None,
    draws: int,
    seed: int,
    gold_scenes: bool,
) -> Iterator[dict[str, Any]]:
    """Any mistake is raised by this call, before a file is opened for the lines."""
    selected = answer_set = None
    if max_error is not None:
        selected = required(model._calibration, draws, gold_scenes).selective(max_error)
    if coverage is not None:
        answer_set = required(model._calibration, draws, gold_scenes).answer_sets(model.domain, coverage)
    predictions = model.stream(split, draws=draws, seed=seed, gold_scenes=gold_scenes)
    return (
        prediction.to_dict() | ({"answer_set": answer_set(prediction)} if answer_set else {})
        for prediction in (map(selected, predictions) if selected else predictions)
    )
