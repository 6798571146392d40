"""The words that a parser knows, and what it does with the others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from cbns.domains.data.spelling import meant
from cbns.domains.data.text import Words

PAD, UNKNOWN = 0, 1

# Words that change no answer. One that the parser never saw is skipped, where any other makes it abstain.
FILLERS = frozenset(
    """a an the is are was be do does did can could would will you i we me us please tell say see seen shown
    show there here this that these those it its they them their which of in on at any some image picture
    photo scene visible present exactly just also really total altogether kindly thanks hey hi ok okay so
    well um know has have""".split()  # noqa: SIM905
)
_CONTRACTIONS = {f"{word}s": (word, "is") for word in ("what", "there", "that", "how", "where")} | {
    f"{word}nt": (word, "not") for word in ("is", "are", "do", "does")
}


class StandIn(NamedTuple):
    word: str  # a known one
    likeness: float  # up to 1


class Vocabulary:
    def __init__(
        self,
        words: Iterable[str],
        unlearned: Iterable[str] = (),
        stand_ins: Mapping[str, StandIn] | None = None,
    ) -> None:
        """An `unlearned` word has an embedding, but the parser has not shown that it can read it."""
        self.words, self.unlearned = tuple(sorted(set(words))), frozenset(unlearned)
        self.stand_ins = dict(stand_ins or {})
        self._ids = {word: number for number, word in enumerate(self.words, UNKNOWN + 1)}

    def __len__(self) -> int:
        return UNKNOWN + 1 + len(self.words)

    def unresolved(self, question: Words) -> list[str]:
        """The content words that the parser cannot read, or all the words if each is skipped."""
        if not any(map(self._resolve, question)):
            return list(dict.fromkeys(question))
        doubtful = [
            word for word in dict.fromkeys(question) if word not in self._ids or word in self.unlearned
        ]
        return [word for word in doubtful if any(map(self._unread, self._resolve(word)))]

    def unlikeness(self, question: Words) -> float:
        """Of its words to their stand-ins, in sum."""
        return sum(1 - self.stand_ins[word].likeness for word in question if word in self.stand_ins)

    def as_read(self, question: Words) -> list[str]:
        """For each id that `encode` gives, the word that it comes from."""
        return [word for word in question for _ in self._resolve(word)]

    def encode(self, questions: Sequence[Words]) -> Int[Tensor, "questions words"]:
        rows = [
            [number for word in words for number in self._resolve(word)] or [UNKNOWN] for words in questions
        ]
        width = max(map(len, rows))
        return torch.tensor([row + [PAD] * (width - len(row)) for row in rows])

    def decode(self, ids: Iterable[int]) -> Words:
        return tuple(
            "…" if number == UNKNOWN else self.words[number - UNKNOWN - 1] for number in ids if number != PAD
        )

    def _unread(self, number: int) -> bool:
        return number == UNKNOWN or self.words[number - UNKNOWN - 1] in self.unlearned

    def _resolve(self, word: str) -> list[int]:
        if (numbers := self.as_spelled(word)) != [UNKNOWN]:
            return numbers
        if word in self.stand_ins:
            return [self._ids.get(self.stand_ins[word].word, UNKNOWN)]
        return [self._ids.get(meant(word, self._ids) or "", UNKNOWN)]

    def as_spelled(self, word: str) -> list[int]:
        if word in self._ids:
            return [self._ids[word]]
        if word in FILLERS:
            return []
        if word in _CONTRACTIONS:
            return [number for part in _CONTRACTIONS[word] for number in self.as_spelled(part)]
        other_numbers = (word.removesuffix("s"), word.removesuffix("es"), word + "s")
        known = [self._ids[form] for form in other_numbers if form in self._ids and len(form) > 3]
        return known[:1] or [UNKNOWN]


FEW_WORDS = Vocabulary(("how", "many", "things"))  # to build a network with, before there is any data
