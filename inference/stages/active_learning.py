"""Which questions should be given a program next."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cbns.domains.data.text import Words
from cbns.executors.programs import Program
from cbns.inference.predictive.cbns import CBNSPredictive

# These spell noun phrases, and say little of a question's form.
_NAMED = ("scene", "find", "filter", "unique")


class Suggestion(NamedTuple):
    words: Words
    program: Program
    doubt: float  # the chance that the program is wrong
    unknown_words: list[str]


def suggestions(predictive: CBNSPredictive, questions: Sequence[Words], count: int) -> list[Suggestion]:
    """Each form of program gets places in proportion to its summed doubt, and fills them with its worst."""
    vocabulary, forms = predictive.model.vocabulary, defaultdict[Hashable, list[Suggestion]](list)
    for words, [(program, probability)] in zip(questions, predictive.parse(questions, 1), strict=True):
        unknown = vocabulary.unresolved(words)
        doubt = 1.0 if unknown or not program.well_typed else max(1 - probability, 0)
        forms[tuple(t.operation for t in program if t.operation not in _NAMED)].append(
            Suggestion(words, program, doubt, unknown)
        )
    ranked = (sorted(form, key=lambda row: -row.doubt) for form in forms.values())
    # Sainte-Laguë's divisors. Doubt alone would choose the rarest questions, which teach little of the rest.
    claims = [
        (total / (2 * place + 1), row)
        for form in ranked
        for total in [sum(row.doubt for row in form)]
        for place, row in enumerate(form)
    ]
    chosen = [row for _, row in sorted(claims, key=lambda pair: -pair[0])[:count]]
    return sorted(chosen, key=lambda row: -row.doubt)
