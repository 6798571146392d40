"""Algorithm 1: the parser's own programs that are safe to learn concepts from."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cbns.domains.data.text import Words
from cbns.inference.predictive.paper_scores import Candidate
from cbns.models.cbns import CBNSModel

SELECTED, PAST_THE_LIMIT = "selected", "the calibrated probability is too low"
DISAGREE, ILL_TYPED = "the two rankings disagree", "no candidate is a valid program"
UNKNOWN_WORD = "the parser does not know a word"


class Choice(NamedTuple):
    best: Candidate
    verdict: str


def select_programs(
    model: CBNSModel,
    questions: Sequence[Words],
    beams: Sequence[Sequence[Candidate]],
    count: int | None = None,
) -> list[Choice]:
    """Keeps the best `count` of those on which the rankings agree. By default, the model's share of them."""
    choices = [_consensus(model, words, beam) for words, beam in zip(questions, beams, strict=True)]
    agreed = [row for row, choice in enumerate(choices) if choice.verdict == SELECTED]
    count = math.ceil((model.parts.selection or 1) * len(agreed)) if count is None else count
    for row in sorted(agreed, key=lambda row: -choices[row].best.log_calibrated)[count:]:
        choices[row] = Choice(choices[row].best, PAST_THE_LIMIT)
    return choices


def why_none(choices: Sequence[Choice]) -> str:
    counts = Counter(choice.verdict for choice in choices).most_common()
    return ", ".join(f"for {count:,} {verdict}" for verdict, count in counts)


def _consensus(model: CBNSModel, words: Words, beam: Sequence[Candidate]) -> Choice:
    valid = [candidate for candidate in beam if candidate.program.well_typed]
    if not valid:
        return Choice(beam[0], ILL_TYPED)
    if model.vocabulary.unresolved(words):
        return Choice(valid[0], UNKNOWN_WORD)
    rivals = [valid[0], *(rival for rival in valid[1:] if rival.probability >= model.parts.least_rival)]
    # An agreement loss that was never trained would rank at random.
    agreed = not model.parts.agreement or min(rivals, key=lambda rival: rival.agreement_loss) is valid[0]
    return Choice(valid[0], SELECTED if agreed else DISAGREE)
