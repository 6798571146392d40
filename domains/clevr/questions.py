"""Questions about an arrangement of solids: programs and their wording, built together."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cbns.domains.clevr.reader import CLEVR

Choice = TypeVar("Choice")

_WORDS = {
    "small": ("small", "little", "tiny"),
    "large": ("large", "big"),
    "gray": ("gray", "grey"),
    "rubber": ("rubber", "matte"),
    "metal": ("metal", "metallic", "shiny"),
    "cube": ("cube", "block"),
    "sphere": ("sphere", "ball"),
    "color": ("color", "colour"),
    "left": ("left of", "to the left of"),
    "right": ("right of", "to the right of"),
    "front": ("in front of", "nearer than"),
    "behind": ("behind", "further back than"),
}
_ANY_SHAPE = ("thing", "object", "item")
_FRAMES = {
    "count": (
        "How many {} are there?",
        "Count the {}.",
        "How many {} can you see?",
        "Give the number of {}.",
    ),
    "exist": ("Are there any {}?", "Can you find any {}?", "Does the picture show any {}?"),
    "query": ("What {} is the {}?", "Which {} does the {} have?", "Name the {} of the {}."),
    "equal": ("Do the {1} and the {2} share their {0}?", "Does the {1} match the {2} in {0}?"),
    "equal_integer": ("Are there just as many {} as {}?", "Does the number of {} equal the number of {}?"),
    "less_than": ("Are there fewer {} than {}?", "Is the number of {} lower than the number of {}?"),
    "greater_than": ("Are there more {} than {}?", "Is the number of {} higher than the number of {}?"),
}
# How a set or an object is picked out: by its attributes alone, or through others.
_WAYS = ("plain", "related", "related twice", "same", "both")
FAMILIES = (
    *(("count", way) for way in (*_WAYS, "either")),
    *(("exist", way) for way in _WAYS),
    *((f"query_{attribute}", way) for attribute in CLEVR.attributes for way in _WAYS),
    *((f"equal_{attribute}", way) for attribute in CLEVR.attributes for way in _WAYS[:2]),
    *((name, way) for name in ("equal_integer", "less_than", "greater_than") for way in _WAYS[:2]),
)


class Phrase(NamedTuple):
    tokens: list[str]  # in running order
    text: str


def kind_of(family: int) -> str:
    """One of count, exist, query, equal (of attributes) and compare (of numbers)."""
    ending = FAMILIES[family][0]
    return "compare" if ending.endswith(("integer", "than")) else ending.partition("_")[0]


_PER_KIND = Counter(map(kind_of, range(len(FAMILIES))))
_CHANCES = [1 / _PER_KIND[kind_of(family)] / len(_PER_KIND) for family in range(len(FAMILIES))]


class QuestionWriter:
    """Its phrases are aimed at the scene's objects, so most can run. Only the executor can tell which."""

    def __init__(self, scene: dict[str, Any], rng: np.random.Generator) -> None:
        self.things, self.related, self.rng = scene["objects"], scene["relationships"], rng

    def families(self, count: int) -> list[int]:
        """Each kind of question is as likely as another."""
        return self.rng.choice(len(FAMILIES), count, p=_CHANCES).tolist()

    def question(self, family: int) -> Phrase:
        ending, way = FAMILIES[family]
        kind, attribute = kind_of(family), ending.partition("_")[2]
        first, second = self.rng.permutation(len(self.things))[:2].tolist()
        if kind == "query":
            parts = [self._one(first, way, {attribute})]
        elif kind == "equal":
            value = self.things[first][attribute]
            alike = [n for n, thing in enumerate(self.things) if n != first and thing[attribute] == value]
            second = self._pick([second, *alike])  # two colours seldom match by chance
            parts = [
                Phrase([*part.tokens, f"query_{attribute}"], part.text)
                for part in (self._one(first, "plain", {attribute}), self._one(second, way, {attribute}))
            ]
        elif kind == "compare":
            parts = [
                Phrase([*part.tokens, "count"], part.text)
                for part in (self._several(first, "plain"), self._several(second, way))
            ]
            if parts[0].tokens == parts[1].tokens:
                return self.question(family)
        else:
            parts = [self._either(first, second) if way == "either" else self._several(first, way)]
        named = [self._word(attribute)] if kind in ("query", "equal") else []
        text = self._pick(_FRAMES[kind if named else ending]).format(*named, *(part.text for part in parts))
        return Phrase([*(token for part in parts for token in part.tokens), ending], text)

    def _one(self, target: int, way: str, unsaid: Collection[str] = ()) -> Phrase:
        """The fewest attributes, in a random order, that tell the target from the others in its group."""
        group, members, unsaid = self._group(target, way, "is", unsaid)
        values = []
        for name in self.rng.permutation([name for name in CLEVR.attributes if name not in unsaid]):
            if len(members) > 1 or self.rng.random() < 0.3:
                values.append(value := self.things[target][name])
                members = [other for other in members if self.things[other][name] == value]
        noun = self._noun(values, "")
        return Phrase([*group.tokens, *noun.tokens, "unique"], noun.text + group.text)

    def _several(self, target: int, way: str) -> Phrase:
        group, _, unsaid = self._group(target, way, "are", ())
        noun = self._noun(self._some_values(target, unsaid), "s")
        return Phrase([*group.tokens, *noun.tokens], noun.text + group.text)

    def _either(self, first: int, second: int) -> Phrase:
        one, other = (self._noun(self._some_values(side, (), 1), "s") for side in (first, second))
        tokens = ["scene", *one.tokens, "scene", *other.tokens, "union"]
        return Phrase(tokens, f"{self._pick(_ANY_SHAPE)}s that are either {one.text} or {other.text}")

    def _some_values(self, target: int, unsaid: Collection[str], least: int = 0) -> list[str]:
        """Most are the target's. The others make sets that may be empty."""
        names = self.rng.permutation([name for name in CLEVR.attributes if name not in unsaid])
        choose: Callable[[str], str] = (
            self.things[target].get
            if self.rng.random() < 0.7
            else lambda name: self._pick(CLEVR.attributes[name])
        )
        return [choose(name) for name in names[: max(self._pick((0, 1, 1, 1, 2, 2, 3)), least)]]

    def _group(
        self, target: int, way: str, verb: str, unsaid: Collection[str]
    ) -> tuple[Phrase, Collection[int], Collection[str]]:
        """A set to filter, with the words after its noun; its members; and the attributes to leave unsaid."""
        if way == "plain":
            return Phrase(["scene"], ""), range(len(self.things)), unsaid
        if way == "same":
            name = self._pick([name for name in CLEVR.attributes if name not in unsaid])
            alike = [n for n, thing in enumerate(self.things) if thing[name] == self.things[target][name]]
            anchor = self._pick([other for other in alike if other != target] or [target])
            phrase = self._one(anchor, "plain", {name})
            text = f" of the same {self._word(name)} as the {phrase.text}"
            members = [other for other in alike if other != anchor]
            return Phrase([*phrase.tokens, f"same_{name}"], text), members, {*unsaid, name}
        first, members = self._beside(target, "related" if way == "related twice" else "plain")
        if way != "both":
            return Phrase(first.tokens, f"{self._pick(('', f' that {verb}'))} {first.text}"), members, unsaid
        second, others = self._beside(target, "plain")
        text = f" that {verb} both {first.text} and {second.text}"
        return Phrase([*first.tokens, *second.tokens, "intersect"], text), {*members} & {*others}, unsaid

    def _beside(self, target: int, way: str) -> tuple[Phrase, list[int]]:
        anchor = self._pick([other for other in range(len(self.things)) if other != target])
        relation = self._pick([name for name, table in self.related.items() if target in table[anchor]])
        phrase = self._one(anchor, way)
        tokens = [*phrase.tokens, f"relate[{relation}]"]
        return Phrase(tokens, f"{self._word(relation)} the {phrase.text}"), self.related[relation][anchor]

    def _noun(self, values: Collection[str], ending: str) -> Phrase:
        ordered = [value for value in CLEVR.values if value in values]
        words = [self._word(value) for value in ordered]
        if not ordered or CLEVR.attribute_of[ordered[-1]] != "shape":
            words.append(self._pick(_ANY_SHAPE))
        return Phrase(
            [f"filter_{CLEVR.attribute_of[value]}[{value}]" for value in ordered], " ".join(words) + ending
        )

    def _word(self, name: str) -> str:
        return self._pick(_WORDS.get(name, (name,)))

    def _pick(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self.rng.integers(len(choices)))]
