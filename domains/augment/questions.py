"""New labelled pairs, made by changing a question and its program together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from cbns.domains.data.text import Words
from cbns.executors.domain import Domain
from cbns.executors.programs import Program, Token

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


_CHANGE = 0.8  # the chance of each possible change
_NOUN_SHARE = 0.9

Item = TypeVar("Item")
Values = tuple[str, ...]
Spans = dict[Values, list[tuple[int, int]]]  # by the values that they name


class QuestionAugmenter:
    """Redraws noun phrases, and swaps relations and attributes. What it cannot align, it leaves alone."""

    def __init__(self, domain: Domain, pairs: Sequence[Pair]) -> None:
        self.domain = domain
        self.lexicon = induce_lexicon(pairs)
        counts = Counter(word for pair in pairs for word in pair.words)
        self.names: dict[str, list[str]] = defaultdict(list)  # the most common first
        for word in sorted(self.lexicon, key=lambda word: (-counts[word], word)):
            self.names[self.lexicon[word]].append(word)
        self.tokens = {(token.operation, token.argument): token for token in domain.tokens}
        self.rank = {
            value: list(domain.attributes).index(name) for value, name in domain.attribute_of.items()
        }
        self.nouns = self._generic_nouns(pairs)
        self.particles = _particles(
            pairs, {w for w, name in self.lexicon.items() if name in domain.relations}
        )
        # The shapes that noun phrases take, by the operation that they start with and their number.
        self.patterns: dict[tuple[str, bool], list[Words]] = defaultdict(list)
        for pair in pairs:
            for spans, chains in self._aligned(pair):
                phrase = pair.words[slice(*spans[0])]
                self.patterns[pair.program[chains[0][0]].operation, _plural(phrase[-1])].append(phrase)
            for before, word in pairwise(pair.words):
                if word in self.nouns and self._value(before) is None:
                    self.patterns["filter", _plural(word)].append((word,))

    def __call__(self, pair: Pair, rng: np.random.Generator) -> Pair:
        changed = self._redraw_phrases(pair, rng)
        # Two relations may become one, as in "above above". Two attributes would ask what is already said.
        for concepts, may_merge in ((self.domain.relations, True), (self.domain.attributes, False)):
            if rng.random() < _CHANGE:
                changed = self._swap(changed, list(concepts), may_merge, rng)
        return changed if len(changed.program) <= self.domain.max_steps else pair

    def _redraw_phrases(self, pair: Pair, rng: np.random.Generator) -> Pair:
        new_words: list[tuple[tuple[int, int], Sequence[str]]] = []
        new_tokens: list[tuple[tuple[int, int], Sequence[Token]]] = []
        for spans, chains in self._aligned(pair):
            if rng.random() >= _CHANGE:
                continue
            first = pair.program[chains[0][0]].operation
            pattern = _pick(rng, self.patterns[first, _plural(pair.words[spans[0][1] - 1])])
            phrase = [self._another_value(word, rng) for word in pattern]
            values = [value for word in phrase if (value := self._value(word))]
            chain = [self.tokens["filter" if place else first, value] for place, value in enumerate(values)]
            new_words += [(span, phrase) for span in spans]
            new_tokens += [(span, chain) for span in chains]
        return Pair(tuple(_spliced(pair.words, new_words)), Program(_spliced(pair.program, new_tokens)))

    def _another_value(self, word: str, rng: np.random.Generator) -> str:
        if (value := self._value(word)) is None:
            return word
        siblings = [v for v in self.domain.attributes[self.domain.attribute_of[value]] if self.names.get(v)]
        names = self.names[_pick(rng, siblings)]
        return _pick(rng, [name for name in names if _plural(name) == _plural(word)] or names)

    def _swap(self, pair: Pair, concepts: list[str], may_merge: bool, rng: np.random.Generator) -> Pair:
        """Only among concepts whose usual word is in the question exactly when the program uses them."""
        used = {token.argument for token in pair.program}
        said = [word for word in pair.words if word in self.lexicon]
        free = [
            concept
            for concept in concepts
            if (names := self.names.get(concept))
            and {word for word in said if word in names} == ({names[0]} if concept in used else set())
        ]
        swap = dict(zip(free, rng.choice(free, len(free), replace=may_merge).tolist(), strict=True))
        words = {self.names[old][0]: self.names[new][0] for old, new in swap.items()}
        swapped: list[str] = []
        for before, word in pairwise(("", *pair.words)):
            if word in words:
                swapped += (words[word], *self.particles.get(words[word], ()))
            elif before not in words or (word,) != self.particles.get(before):
                swapped.append(word)
        return Pair(
            tuple(swapped),
            Program(
                self.tokens[t.operation, swap[t.argument]] if t.argument in swap else t for t in pair.program
            ),
        )

    def _aligned(self, pair: Pair) -> list[tuple[list[tuple[int, int]], list[tuple[int, int]]]]:
        """Noun phrases with the chains of filters that have the same values, where they are equally many."""
        phrases, chains = self._phrases(pair.words), _chains(pair.program)
        return [
            (spans, chains[values])
            for values, spans in phrases.items()
            if len(spans) == len(chains.get(values, ()))
            and len({pair.program[start].operation for start, _ in chains[values]}) == 1
        ]

    def _phrases(self, words: Words) -> Spans:
        """Runs of value words in the order of the domain's attributes, with any generic noun after them."""
        phrases: Spans = defaultdict(list)
        start = 0
        while start < len(words):
            values: list[str] = []
            for word in words[start:]:
                value = self._value(word)
                if value is None or (values and self.rank[value] <= self.rank[values[-1]]):
                    break
                values.append(value)
            end = start + len(values)
            if values:
                end += end < len(words) and words[end] in self.nouns
                phrases[tuple(values)].append((start, end))
            start = max(end, start + 1)
        return phrases

    def _generic_nouns(self, pairs: Sequence[Pair]) -> set[str]:
        """Words such as "thing": the few that follow an adjective whenever no other value does."""
        followers: dict[str, Counter[str]] = defaultdict(Counter)
        for pair in pairs:
            for word, after in pairwise(pair.words):
                if (value := self._value(word)) and self._value(after) is None:
                    followers[self.domain.attribute_of[value]][after] += 1
        nouns = set()
        for attribute in list(self.domain.attributes)[:-1]:
            common = followers[attribute].most_common(4)
            if sum(count for _, count in common) >= _NOUN_SHARE * followers[attribute].total():
                nouns |= {word for word, _ in common if word not in self.lexicon}
        return nouns

    def _value(self, word: str) -> str | None:
        concept = self.lexicon.get(word)
        return concept if concept in self.rank else None


def _particles(pairs: Sequence[Pair], names: set[str]) -> dict[str, Words]:
    """Words such as the "of" in "left of", if they always follow their name and follow nothing but names."""
    bigrams = {bigram for pair in pairs for bigram in pairwise(("", *pair.words, ""))}
    free = {after for word, after in bigrams if word not in names} | names
    followers = {name: tuple(after for word, after in bigrams if word == name) for name in names}
    return {name: words for name, words in followers.items() if len(words) == 1 and words[0] not in free}


def _chains(program: Program) -> Spans:
    runs: list[list[int]] = []
    for step, token in enumerate(program):
        if token.operation == "filter" and runs and runs[-1][1] == step:
            runs[-1][1] += 1
        elif token.operation in ("find", "filter"):
            runs.append([step, step + 1])
    chains: Spans = defaultdict(list)
    for start, end in runs:
        chains[tuple(token.argument or "" for token in program[start:end])].append((start, end))
    return chains


def _spliced(items: Sequence[Item], changes: list[tuple[tuple[int, int], Sequence[Item]]]) -> list[Item]:
    spliced = list(items)
    for (start, end), new in sorted(changes, key=lambda change: change[0], reverse=True):
        spliced[start:end] = new
    return spliced


def _pick(rng: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.random() * len(items))]


def _plural(word: str) -> bool:
    return word.endswith("s")
