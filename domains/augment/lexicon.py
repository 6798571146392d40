"""Finds which words name which values, attributes and relations, from labelled pairs alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cbns.domains.data.text import Words
from cbns.executors.programs import Program

_RELIABLE = 0.8  # not 1, because "big" is a value in "the big cube" but not in "how big"
_CHANCE = 1e-3


class Pair(NamedTuple):
    words: Words
    program: Program


def induce_lexicon(pairs: Sequence[Pair]) -> dict[str, str]:
    """A word names a token's argument if it seldom occurs without it, and chance would not explain that."""
    from scipy.stats import binom  # slow to import

    word_counts: Counter[str] = Counter()
    concept_counts: Counter[str] = Counter()
    together: dict[str, Counter[str]] = defaultdict(Counter)
    for words, program in pairs:
        concepts = list(dict.fromkeys(token.argument for token in program if token.argument))
        concept_counts.update(concepts)
        for word in dict.fromkeys(words):
            word_counts[word] += 1
            together[word].update(concepts)

    lexicon = {}
    for word, count in word_counts.items():
        candidates = [
            (binom.sf(both - 1, count, concept_counts[concept] / len(pairs)), -both, concept)
            for concept, both in together[word].items()
            if both >= _RELIABLE * count
        ]
        if candidates and min(candidates)[0] < _CHANCE:
            lexicon[word] = min(candidates)[-1]
        elif count > 1:
            # Few pairs cannot rule chance out, but a word may still occur in just the pairs of one concept.
            twins = [name for name, both in together[word].items() if both == count == concept_counts[name]]
            if len(twins) == 1 and count < len(pairs):
                lexicon[word] = twins[0]
    return lexicon
