"""Writes the questions that teach a parser about boxes, from the grammar in `wordings.txt`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cbns.domains.augment.questions import Pair
from cbns.domains.boxes.photos import COLOR, NOTICE
from cbns.domains.clevr.questions import Phrase
from cbns.domains.clevr.wordings import WordingWriter
from cbns.domains.data.naming import Sort, mentions, names_of
from cbns.domains.data.text import question_words
from cbns.executors.domain import Domain
from cbns.executors.programs import SET

_INTRUDED = 0.2  # of the questions that a program could answer
_HOMONYMS = 5  # how many times as often a class is drawn whose name is also a colour
FOREIGN = "zzz"  # stands for any word that the parser will not know


class BoxWriter(WordingWriter):
    package = __package__

    def pair(self) -> Pair:
        """Where people's notice is an attribute, they count only what they notice."""
        tokens, text = self.question()
        if "unexpressed" not in tokens and self.random.random() < _INTRUDED:
            tokens, text = self._intruded(tokens, text)
        noticed = [f"filter_{NOTICE}[{value}]" for value in self.domain.attributes.get(NOTICE, ())[:1]]
        steps: list[str] = []
        for token in tokens:
            before = len(steps) - (steps[-1:] == ["unexpressed"])
            foreign = steps[before - 1 :] == ["scene", "unexpressed"]
            steps[before:before] = noticed * (token.startswith(("count", "kinds")) and not foreign)
            steps.append(token)
        return Pair(question_words(text), self.domain.program(steps))

    def _intruded(self, tokens: Sequence[str], text: str) -> Phrase:
        """Without such questions, a parser passes over any word that it does not expect."""
        words = text.split()
        words.insert(self.random.randint(min(2, len(words)), len(words)), self.phrase("intrusion").text)
        last = max(step for step, token in enumerate(tokens) if self.domain.token(token).output == SET)
        return Phrase([*tokens[: last + 1], "unexpressed", *tokens[last + 1 :]], " ".join(words))

    @cached_property
    def _classes(self) -> list[str]:
        homonyms = {one.token for one in mentions(self.domain).values() if one.sort == Sort.HOMONYM}
        return [
            *self.domain.classes,
            *[str(self.domain.token(one).argument) for one in sorted(homonyms)] * _HOMONYMS,
        ]

    def _options(self, name: str, context: Any) -> Sequence[str]:
        domain = self.domain
        return {
            "C": self._classes,
            "G": [*domain.groups],
            "K": [*domain.narrower],
            "H": domain.attributes.get(COLOR, ()),
            "R": [*domain.relations],
            "N": domain.numbers,
        }[name]

    def _drawn(self, name: str, options: Sequence[str]) -> dict[str, str]:
        """A setting's lower-case letter stands for a name of what it drew."""
        value, domain = self.random.choice(options), self.domain
        said = (
            domain.narrower[value] if name == "K" else names_of(domain, value)[: 1 if name == "H" else None]
        )
        return {name: value, name.lower(): self.random.choice(said).replace(" ", "-")}


def written_pairs(domain: Domain, count: int, seed: int) -> list[Pair]:
    writer = BoxWriter(domain, seed)
    return [writer.pair() for _ in range(count)]
