"""Programs back to questions, and how well both directions of the code work on a split."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from cbns.domains.data.splits import Split
from cbns.domains.data.text import Words
from cbns.domains.data.vocabulary import UNKNOWN
from cbns.executors.programs import Program
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.prob_nmn import ProbNMNPredictive
from cbns.inference.predictive.programs import BEAM_WIDTH
from cbns.inference.scoring import metrics
from cbns.models.parsers.reconstructors import as_source
from cbns.models.prob_nmn import ProbNMNModel

_AT_ONCE = 256


class Coding(msgspec.Struct, frozen=True):
    """How well questions become programs, and programs become questions again.

    Neither score needs an image, so both cover the whole split.

    Attributes:
        programs: The share of questions whose likeliest program is the data's own. It is None if the data has
            no programs.
        reconstruction: The share for which that program's likeliest question is the one that was asked, word
            for word. It is None for the NMN, which has no reconstructor.

    Example:
        ```python
        print(model.evaluate_coding(data["val"]).programs.value)
        ```
    """

    programs: metrics.Estimate | None  # the likeliest program is the data's own
    reconstruction: metrics.Estimate | None  # its likeliest question is the one that was asked, word for word

    def to_dict(self) -> dict[str, Any]:
        """Both scores, ready for JSON.

        Example:
            ```python
            print(json.dumps(model.evaluate_coding(data["val"]).to_dict()))
            ```
        """
        return msgspec.to_builtins(self)

    def named(self) -> dict[str, metrics.Estimate]:
        """The scores that there are, under the names with which they are printed."""
        scores = {"likeliest program right": self.programs, "question reconstructed": self.reconstruction}
        return {name: estimate for name, estimate in scores.items() if estimate}

    def __repr__(self) -> str:
        lines = (metrics.table_line(name, e, "7.2%", f"of {e.count:,}") for name, e in self.named().items())
        return "\n".join(lines) or "The split has no programs to score against."


def reconstruct(model: ProbNMNModel, programs: Sequence[Program]) -> list[Words]:
    """Each program's likeliest question, in known words."""
    network, distinct, found = model.reconstructor, list(dict.fromkeys(programs)), dict[Program, Words]()
    assert network is not None
    network = network.writing_by(network.grammar.without(UNKNOWN))
    for start in range(0, len(distinct), _AT_ONCE):
        some = distinct[start : start + _AT_ONCE]
        source = as_source(model.domain.encode(some).to(network.weight.device))
        best = beam_search(network, source, network.weight[None], BEAM_WIDTH)[0][:, 0]
        found |= dict(zip(some, map(model.vocabulary.decode, best.tolist()), strict=True))
    return [found[program] for program in programs]


@torch.no_grad()
def coding_scores(predictive: ProbNMNPredictive, split: Split) -> Coding:
    split, _ = split.with_readable_programs()
    asked = [question.words for question in split]
    parsed = [beam[0][0] for beam in predictive.parse(asked)]
    clusters = metrics.clusters_of(split.domain, split)
    given = [question.program for question in split]
    labelled = np.array([program is not None for program in given])
    exact = np.array([ours == theirs for ours, theirs in zip(parsed, given, strict=True)])
    programs = metrics.proportion(exact[labelled], clusters[labelled]) if labelled.any() else None
    if predictive.model.reconstructor is None:
        return Coding(programs, None)
    again = zip(reconstruct(predictive.model, parsed), asked, strict=True)
    return Coding(
        programs, metrics.proportion(np.array([ours == theirs for ours, theirs in again]), clusters)
    )
