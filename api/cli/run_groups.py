"""Gathers saved runs into the methods of a comparison, and names them after their folders."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from cbns.analysis.comparison_scores import BASELINES
from cbns.analysis.conditions import apart_from_seed
from cbns.domains.data.splits import Split
from cbns.estimator import Estimator
from cbns.results import Result

_Group = list[tuple[Path, Result]]


def predict_in_groups(
    models: Sequence[tuple[Path, Estimator]], split: Split, **options: Any
) -> dict[str, list[Result]]:
    """Runs that differ only in their seed share a name."""
    for _, model in models:
        model._ready_for(split, **options)  # so that the last run's fault is not found after a long wait
    groups: list[_Group] = []
    for folder, model in models:
        result = model.predict(split, **options)
        if group := next((group for group in groups if _is_another_seed(result, group)), None):
            group.append((folder, result))
        else:
            groups.append([(folder, result)])

    short = Counter(_name(group, depth=1) for group in groups)
    named: dict[str, list[Result]] = {}
    for number, group in enumerate(groups, 1):
        name = _name(group, depth=1 if short[_name(group, depth=1)] == 1 else 2)
        while name in named or name in BASELINES:
            name = f"{name} ({number})"
        named[name] = [result for _, result in group]
    return named


def _is_another_seed(result: Result, group: _Group) -> bool:
    ours, theirs = result._origin, [other._origin for _, other in group]
    alike = apart_from_seed(ours) == apart_from_seed(theirs[0])
    return alike and ours.training_seed not in (other.training_seed for other in theirs)


def _name(group: _Group, depth: int) -> str:
    """What the ends of the folders' paths begin with, as `cbns` for `cbns-0` and `cbns-1`."""
    paths = ["/".join(Path(os.path.normpath(folder.absolute())).parts[-depth:]) for folder, _ in group]
    if len(paths) == 1:
        return paths[0]
    pieces = zip(*(re.findall(r"\d+|[^\W\d_]+|.", path) for path in paths), strict=False)
    shared = "".join(alike[0] for alike in takewhile(lambda alike: len(set(alike)) == 1, pieces))
    return re.sub(r"([\W_]|seed)*$", "", shared) or group[0][1]._origin.method
