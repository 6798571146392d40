"""The statistics of a predictive check, each of the observed data and of every replicate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cbns.analysis.evaluation import question_type
from cbns.domains.data.splits import UNLABELLED, Split
from cbns.inference.predictive.replicates import Replicates

LEVEL = 0.01  # a check fails below this tail probability


class Frequencies(NamedTuple):
    labels: list[str]
    observed: Float[np.ndarray, "labels"]
    replicated: Float[np.ndarray, "draws labels"]


@dataclass(frozen=True, eq=False)
class Check:
    """One statistic of the data, beside the same statistic of each replicate that the model made.

    Attributes:
        name: What is checked.
        unit: What the statistic measures.
        observed: Its value for the real data.
        replicated: Its value for each replicate.
        frequencies: If the statistic is a distance between frequencies, those frequencies.
    """

    name: str
    unit: str
    observed: float
    replicated: Float[np.ndarray, "draws"] = field(repr=False)
    frequencies: Frequencies | None = field(default=None, repr=False)  # of which it is a distance

    @property
    def tail_probability(self) -> float:
        """How often a replicate is at least as extreme, with the data counted as one more replicate.

        A distance is extreme only when it is large. Anything else is two-sided.
        """
        tied, draws = np.isclose(self.replicated, self.observed, rtol=0, atol=1e-9), len(self.replicated)
        above, below = (
            (1 + (tied | side(self.replicated, self.observed)).sum()) / (1 + draws)
            for side in (np.greater, np.less)
        )
        return float(above if self.frequencies else min(2 * min(above, below), 1))

    @property
    def fails(self) -> bool:
        """Whether the tail probability is below 0.01."""
        return self.tail_probability < LEVEL


class Skipped(NamedTuple):
    name: str
    why: str


def statistics(split: Split, made: Replicates, gold_scenes: bool) -> Iterator[Check | Skipped]:
    split, _ = split.with_readable_programs()
    domain, invalid = split.domain, len(split.domain.answers)
    truth = np.array(
        [domain.answers.index(q.answer) if q.answer in domain.answers else UNLABELLED for q in split]
    )
    known, programs = truth != UNLABELLED, [question.program for question in split]
    if known.any():
        types = np.array(
            [question_type(domain, z, q.answer or "") for q, z in zip(split, programs, strict=True)]
        )
        for kind in np.unique(types[known]):
            rows = known & (types == kind)
            yield _frequencies(f"answers ({kind})", domain.answers, truth[rows], made.answers[:, rows])
        yield _counts(domain.answers, truth[known], made.answers[:, known])
        yield Check("invalid programs", "share", 0.0, (made.answers[:, known] == invalid).mean(1))
        yield _agreement(truth[known], made.answers[:, known], invalid + 1)
    else:
        yield Skipped("answers", "the questions have no answers")

    if rows := [row for row, program in enumerate(programs) if program]:
        length = np.mean([len(program) for program in programs if program])
        yield Check("program length", "mean steps", float(length), made.lengths[:, rows].mean(1))
    else:
        yield Skipped("program length", "the questions have no programs")
    yield _objects(split, made, gold_scenes)


def _frequencies(
    name: str, answers: tuple[str, ...], truth: Int[np.ndarray, "rows"], drawn: Int[np.ndarray, "draws rows"]
) -> Check:
    """Among the programs that ran. The centre includes the data, so that it favours no data set."""
    counts = np.stack(
        [np.bincount(replicate, minlength=len(answers) + 1)[:-1] for replicate in (truth, *drawn)]
    )
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    distance, seen = np.abs(shares - shares.mean(0)).sum(1) / 2, np.flatnonzero(counts.any(0))
    table = Frequencies([answers[answer] for answer in seen], shares[0, seen], shares[1:, seen])
    return Check(name, "distance from the usual frequencies", float(distance[0]), distance[1:], table)


def _counts(
    answers: tuple[str, ...], truth: Int[np.ndarray, "rows"], drawn: Int[np.ndarray, "draws rows"]
) -> Check | Skipped:
    number = np.array([float(answer) if answer.isdecimal() else np.nan for answer in (*answers, "")])
    if not (rows := ~np.isnan(number[truth])).any():
        return Skipped("counts", "no answer is a count")
    counted = number[drawn[:, rows]]
    means = np.nansum(counted, 1) / np.maximum((~np.isnan(counted)).sum(1), 1)
    return Check("counts", "mean count", float(number[truth[rows]].mean()), means)


def _agreement(truth: Int[np.ndarray, "rows"], drawn: Int[np.ndarray, "draws rows"], outcomes: int) -> Check:
    """Frequencies cannot see right answers that are given to the wrong questions. This can."""
    every = np.vstack([truth, drawn])
    votes = np.stack([np.bincount(column, minlength=outcomes) for column in every.T])
    shared = (votes[np.arange(len(truth)), every] - 1).mean(1) / len(drawn)
    return Check("agreement", "share of answers that another data set repeats", float(shared[0]), shared[1:])


def _objects(split: Split, made: Replicates, gold_scenes: bool) -> Check | Skipped:
    name = "objects per scene"
    scenes: Mapping = split.scenes
    first = {q.image: row for row, q in reversed(list(enumerate(split))) if q.image in scenes}
    if gold_scenes or not first:
        return Skipped(name, "the scenes were given" if gold_scenes else "the images have no scene labels")
    if made.objects is None:
        return Skipped(name, "the modules cannot count a whole scene in this domain")
    observed = np.mean([len(scenes[image].attributes) for image in first])
    return Check(name, "mean objects", float(observed), made.objects[:, list(first.values())].mean(1))
