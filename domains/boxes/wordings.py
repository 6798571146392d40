"""Writes the questions that teach a parser about boxes, from the grammar in `wordings.txt`."""

from collections.abc import Sequence
from typing import Any

from cbns.domains.augment.questions import Pair
from cbns.domains.boxes.photos import COLOR, NOTICE
from cbns.domains.clevr.wordings import WordingWriter
from cbns.domains.data.naming import names_of
from cbns.domains.data.text import question_words
from cbns.executors.domain import Domain

FOREIGN = "zzz"  # stands for any word that the parser will not know


class BoxWriter(WordingWriter):
    package = __package__

    def pair(self) -> Pair:
        """Where people's notice is an attribute, they count only what they notice."""
        tokens, text = self.question()
        noticed = [f"filter_{NOTICE}[{value}]" for value in self.domain.attributes.get(NOTICE, ())[:1]]
        steps = []
        for token in tokens:
            before = len(steps) - (steps[-1:] == ["unexpressed"])
            foreign = steps[before - 1 :] == ["scene", "unexpressed"]
            steps[before:before] = noticed * (token.startswith(("count", "kinds")) and not foreign)
            steps.append(token)
        return Pair(question_words(text), self.domain.program(steps))

    def _options(self, name: str, context: Any) -> Sequence[str]:
        domain = self.domain
        return {
            "C": domain.classes,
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
        return {name: value, name.lower(): self.random.choice(said)}


def written_pairs(domain: Domain, count: int, seed: int) -> list[Pair]:
    writer = BoxWriter(domain, seed)
    return [writer.pair() for _ in range(count)]
