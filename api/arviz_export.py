"""The only module that imports ArviZ, whose releases 0.23 and 1 differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz
import numpy as np
from jaxtyping import Float, Int

from cbns.domains.dataset import UNLABELLED
from cbns.executors.errors import InputError


def to_arviz(
    weight_sizes: Mapping[str, Float[np.ndarray, "draws"]],
    rows: Sequence[int],
    answers: Int[np.ndarray, "questions draws"],
    observed: Int[np.ndarray, "questions"],
    labels: Sequence[str],
) -> Any:
    if not rows:
        raise InputError("no question was answered, so there are no draws")
    groups = {
        "posterior": {f"{site.replace('.', '_')}_rms": sizes[None] for site, sizes in weight_sizes.items()},
        "posterior_predictive": {
            "answer": answers.T[None],
            "valid": (answers.T[None] < len(labels) - 1).astype(np.int8),
        },
    }
    if (observed != UNLABELLED).any():
        groups["observed_data"] = {"answer": observed}
    axes = {"coords": {"question": list(rows)}, "dims": {"answer": ["question"], "valid": ["question"]}}
    # Given a nested dictionary, ArviZ 0.23 makes nonsense without complaint.
    data = (
        arviz.from_dict(**groups, **axes)
        if arviz.__version__.startswith("0.")
        else arviz.from_dict(groups, **axes)
    )
    for group in groups.keys() - {"posterior"}:
        data[group]["answer"].attrs["labels"] = list(labels)
    return data
