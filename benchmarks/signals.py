"""Notes what a model's draws show of each held-out answer, and fits the model of correctness to that."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from measure import print_table

from cbns.domains.data.splits import Split
from cbns.inference.predictive.correctness import Correctness, Signals
from cbns.inference.scoring.weighted_scores import calibration_error


def noted_signals(predictive: Any, cases: Iterable[tuple[str, Split, bool]], record: Path) -> list:
    """For each answer: its case, probability, rightness and signals. `record` keeps them."""
    rows, noted = json.loads(record.read_text()) if record.exists() else [], []
    predictive = replace(predictive, rule=lambda *given: noted.append(given) or len(noted) - 1)
    for name, split, gold_scenes in cases:
        if name not in {row[0] for row in rows}:
            for question, one in zip(split, predictive.predict(split, gold_scenes), strict=True):
                probability, signals = noted[one.confidence]
                rows.append((name, probability, one.answer == question.answer, signals))
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(rows))
    return rows


def fitted_rule(rows: list, counts: Mapping[str, float]) -> Correctness:
    """An answer counts once, unless its case has one of the words in `counts`."""
    case, probability, right, signals = zip(*rows, strict=True)
    case, probability, right = np.array(case), np.array(probability), np.array(right)
    signals = [Signals(*one) for one in signals]
    each = np.array([next((count for word, count in counts.items() if word in name), 1) for name in case])
    rule = Correctness.fit(probability, signals, right, each)
    stated = np.array(list(map(rule, probability, signals)))
    click.echo(f"{rule}\n")
    lines = (
        [name, f"{some.sum():,}", *(f"{column[some].mean():.3f}" for column in (right, probability, stated))]
        for name in dict.fromkeys(case)
        for some in [case == name]
    )
    print_table(["questions", "answers", "right", "mean probability", "mean confidence"], lines)
    return rule


def limit_of_chance(confidence: np.ndarray) -> float:
    """0.02 over the 95th percentile of the calibration error that these confidences have if true."""
    rng = np.random.default_rng(0)
    errors = [
        calibration_error(rng.random(len(confidence)) < confidence, confidence).value for _ in range(200)
    ]
    return float(np.percentile(errors, 95)) + 0.02
