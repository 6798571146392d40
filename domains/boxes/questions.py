"""Writes questions about an image, with the answers that its labelled boxes give."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from inflection import pluralize, singularize

from cbns.domains.boxes.labels import BoxedImage
from cbns.domains.data.naming import mentions, names_of
from cbns.domains.data.splits import Question
from cbns.domains.data.text import split_words
from cbns.executors.domain import Domain

_MOST_CLASSES = 16  # that are asked about in one image, unless it shows more


class LabelQuestions:
    def __init__(self, domain: Domain, value_of: Sequence[str | None]) -> None:
        """`value_of` has the domain's class for each of the labels', if it has one."""
        self.domain, self.value_of = domain, value_of
        self.known = [value for value in domain.classes if value in value_of]
        self._mentions, self._sayings = mentions(domain), dict[tuple[str, bool], str]()

    def about(self, image: BoxedImage) -> Iterator[Question]:
        """The same ones each time. The count of a crowd is unknown, so that is not asked."""
        rng, crowds = random.Random(Path(image.name).stem), {self.value_of[one] for one in image.crowds}
        objects = [(self.value_of[one], box) for one, box in zip(image.classes, image.boxes, strict=True)]
        counts = Counter(value for value, _ in objects if value)
        absent = [value for value in self.known if value not in counts and value not in crowds]
        left_out = set(rng.sample(absent, min(max(len(self.known) - _MOST_CLASSES, 0), len(absent) * 4 // 5)))
        asked = [value for value in self.known if value not in left_out]
        countable = [value for value in asked if value not in crowds]
        pairs: list[tuple[str, int | bool]] = [
            (f"How many {self._said(v, True)} are there?", counts[v]) for v in countable
        ]
        pairs += [(f"Is there {self._said(v, False)}?", v in counts or v in crowds) for v in asked]
        if not crowds and len(self.known) == len(self.domain.classes):
            pairs.append(("How many objects are there?", counts.total()))
        if len(countable) > 1:
            one, other = rng.sample(countable, 2)
            more = f"Are there more {self._said(one, True)} than {self._said(other, True)}?"
            pairs.append((more, counts[one] > counts[other]))
        alone = [(value, box) for value, box in objects if value in countable and counts[value] == 1]
        if alone and (others := sorted(set(counts) & set(countable) - {(anchor := rng.choice(alone))[0]})):
            value, side = rng.choice(others), rng.choice(["left", "right"])
            offsets = [box[0] + box[2] - anchor[1][0] - anchor[1][2] for one, box in objects if one == value]
            the = self._said(str(anchor[0]), False).partition(" ")[2]
            count = sum(offset < 0 if side == "left" else offset > 0 for offset in offsets)
            pairs.append((f"How many {self._said(value, True)} are {side} of the {the}?", count))
        for text, answer in pairs:
            yield Question(
                0, text, image.name, ("no", "yes")[answer] if isinstance(answer, bool) else str(answer)
            )

    def _said(self, value: str, plural: bool) -> str:
        if (value, plural) not in self._sayings:
            name = names_of(self.domain, value)[0]
            said = (pluralize if plural else singularize)(name)
            if self._mentions.get(split_words(said)) != self._mentions.get(split_words(name)):
                said = name
            self._sayings[value, plural] = said if plural else f"{'an' if said[0] in 'aeiou' else 'a'} {said}"
        return self._sayings[value, plural]
