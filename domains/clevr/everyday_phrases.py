"""Noun phrases about CLEVR's world as people say them, each built together with its program."""

from collections.abc import Collection, Sequence
from typing import TypeVar

import numpy as np

from cbns.domains.clevr.questions import Phrase
from cbns.domains.clevr.reader import CLEVR

Choice = TypeVar("Choice")

# Alternatives are parted by "|". Earlier ones are commoner.
_ADJECTIVES = {
    "small": "small|tiny|little|smaller|mini|small sized",
    "large": "large|big|larger|bigger|huge|giant|large sized",
    "gray": "gray|grey|silver",
    "red": "red|red|maroon|crimson",
    "blue": "blue|blue|navy|dark blue",
    "green": "green|green|dark green",
    "brown": "brown|brown|brown|bronze|copper|tan|gold",
    "purple": "purple|purple|violet",
    "cyan": "cyan|teal|aqua|turquoise|light blue",
    "yellow": "yellow|gold|gold|golden",
    "rubber": "matte|rubber|dull|non metallic|non shiny|nonmetallic|non reflective|matt|non metal|rubbery",
    "metal": "metallic|shiny|metal|reflective|glossy|polished|non matte|steel|chrome",
    "cube": "cube shaped|square|cubic|cubical|square shaped",
    "sphere": "round|spherical|sphere shaped|circular|ball shaped|spherical shaped",
    "cylinder": "cylindrical|cylinder shaped|cylindrical shaped",
}
_NOUNS = {
    "cube": "cube|block|square|box",
    "sphere": "sphere|ball|ball|circle|orb|globe",
    "cylinder": "cylinder",
    None: "object|thing|item|shape|object|figure|one",
}
_ATTRIBUTES = {
    "size": "size",
    "color": "color|color|colour|color|hue",
    "material": "material|material|finish|texture",
    "shape": "shape",
}
_RELATIONS = {
    "left": "left of|to the left of|on the left side of|on the left of|to the left side of",
    "right": "right of|to the right of|on the right side of|on the right of|to the right side of",
    "front": "in front of|in front of|in front of|ahead of|closer than|nearer than",
    "behind": "behind|behind|behind|in back of|further back than|farther back than|at the back of",
}
_SIDE = "on the {0}|farthest {0}|furthest to the {0}|farthest to the {0}|on the far {0}|to the far {0}|"
_SIDE += "furthest {0}|the farthest {0}|all the way to the {0}|most to the {0}|at the {0}|on the {0} side"
_OUTERMOST_AFTER = {
    "left": _SIDE.format("left"),
    "right": _SIDE.format("right"),
    "front": "in front|in the front|closest to the camera|farthest front|closest|closest to the front|"
    "furthest forward|at the front|farthest in front|in the foreground|nearest to the viewer|the closest|"
    "nearest the camera|up front|the furthest front|closest to us|nearest|furthest to the front",
    "behind": "farthest back|in the back|furthest back|farthest away|farthest from the camera|at the back|"
    "in the background|in the far back|the furthest away|farthest away from the camera|at the rear|"
    "furthest from the viewer|the farthest back|all the way in the back|in back|furthest to the back",
}
_OUTERMOST_BEFORE = {
    "left": "leftmost|left most|far left|left",
    "right": "rightmost|right most|far right|right",
    "front": "closest|front|nearest|frontmost|foremost|front most",
    "behind": "farthest|furthest|rearmost|back|backmost|back most|most distant",
}
_THE_REST = "all of the other objects|all the others|the others|all the rest|the rest|all other objects|"
_THE_REST += "all the other shapes|everything else|the other things|all of the other items"
# These have only words that other phrases need too. A word that is left out makes a parser abstain for sure.
_UNEXPRESSED = "close to each other|next to each other|unique|far away|near the others|the same|different"
NOT_OBJECTS = (
    "picture|image|background|foreground|camera|scene|photo|side|light|viewer|group|number|way|center"
)


class PhraseWriter:
    """It knows no scene, so many of its phrases fit none."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def one(self, unsaid: Collection[str] = (), depth: int = 0) -> Phrase:
        """A set that should have one member, without its article."""
        if self.chance(0.012):
            return self._not_an_object("")
        if self.chance(0.25 / (1 + depth)):
            return self._superlative(unsaid)
        if self.chance(0.25 / (1 + 2 * depth)):
            return self.restricted(self.singling_out(depth), unsaid, False)
        return self.some(unsaid, False, depth, least=1)

    def the(self, unsaid: Collection[str] = (), depth: int = 0) -> Phrase:
        """One object."""
        tokens, text = self.one(unsaid, depth)
        return Phrase([*tokens, "unique"], f"the {'only ' * self.chance(0.02)}{text}")

    def some(
        self, unsaid: Collection[str] = (), plural: bool = True, depth: int = 0, least: int = 0
    ) -> Phrase:
        if self.chance((0.35, 0.2, 0.05, 0)[min(depth, 3)]):
            return self.restricted(self.qualifier(unsaid, plural, depth), unsaid, plural)
        if self.chance(0.008):
            return self._not_an_object("s" * plural)
        if "color" not in unsaid and self.chance(0.015):
            color = self.choice(CLEVR.attributes["color"])
            tokens, text = self.noun({"size", "color"}, plural)
            return Phrase(
                ["scene", filter_of(color), "others", *tokens], f"non {self.adjective(color)} {text}"
            )
        if plural and "size" not in unsaid and self.chance(0.02):
            (last, word), (tokens, text) = self._size_word(), self.noun({*unsaid, "size"}, plural)
            return Phrase(["scene", *tokens, last[0]], f"{word} {text}")
        tokens, text = self.noun(unsaid, plural, least)
        text += f" {self.pick('of all sizes|of any size|of any color')}" * (plural and self.chance(0.015))
        return Phrase(["scene", *tokens], text)

    def restricted(self, clause: Phrase, unsaid: Collection[str], plural: bool) -> Phrase:
        """A noun, and a clause that `finished` joins to it."""
        noun, be = self.noun(unsaid, plural), "are" if plural else "is"
        link = self.pick(f"|that {be}|that {be}|which {be}|located" if plural else "|that is|that's|that is|")
        if clause.text.startswith("the same") or clause.text.startswith("a "):
            link = self.pick(
                f"that {be}|of|that {'have' if plural else 'has'}|with|made of|that {be} made of"
            )
            link = link if "material" in clause.text[:20] else link.replace("made of", "of")
        other = "other " * ("same" in clause.text and self.chance(0.15))
        return Phrase(finished(clause, noun.tokens), f"{other}{noun.text} {link} {clause.text}")

    def qualifier(self, unsaid: Collection[str], plural: bool, depth: int) -> Phrase:
        """A set, in words that can follow "is"."""
        kind = self.weighted(relate=5, same=5, both=1.5, negated=1, between=0.7, valued=0.7, unlike=0.5)
        if kind == "valued":
            tokens, text = self.predicate(unsaid, plural)
            return Phrase(["scene", *tokens], text)
        if kind == "negated":
            tokens, text = self.predicate(unsaid, plural)
            if self.chance(0.25):
                tokens, text = self._anchored("relate", unsaid, 3)
                return Phrase([*tokens, "others"], f"not {text}")
            if self.chance(0.2):
                more, words = self.predicate(unsaid, plural)
                frame = self.pick("neither {} nor {}|not {} or {}")
                return Phrase(
                    ["scene", *tokens, "scene", *more, "union", "others"], frame.format(text, words)
                )
            negation = "other than" if self.chance(0.1) else "not"
            return Phrase(["scene", *tokens, "others"], f"{negation} {text}")
        if kind == "between":
            return self._between(depth)
        if kind == "unlike":
            name = self.attribute(unsaid)
            anchor = self.the({name}, 3)
            text = f"a different {self.name_of(name)} {self.pick('than|from')} {anchor.text}"
            same = [*anchor.tokens, f"same_{name}", *anchor.tokens[:-1], "union"]
            text = f"not the same {self.name_of(name)} as {anchor.text}" if self.chance(0.4) else text
            return Phrase([*same, "others"], text)
        if kind != "both":
            return self._anchored(kind, unsaid, depth)
        if self.chance(0.15):
            anchor, sides = self.the((), 3), [self.pick("left|right"), self.pick("front|behind")]
            sides = sides[:: self.choice((1, -1))]
            tokens = [token for side in sides for token in (*anchor.tokens, f"relate[{side}]")]
            first, second = (self.pick(_RELATIONS[side]) for side in sides)
            return Phrase([*tokens, "intersect"], f"{first.removesuffix(' of')} and {second} {anchor.text}")
        one, other = (self._anchored(self.pick("relate|same"), unsaid, depth + 1) for _ in range(2))
        text = (
            f"{self.pick('both|')} {one.text} and {self.pick('||that is' if not plural else '')} {other.text}"
        )
        return Phrase([*one.tokens, *other.tokens, "intersect"], text)

    def singling_out(self, depth: int) -> Phrase:
        """A clause that picks one of whatever its noun names. "*" stands for the noun's filters."""
        kind = self.weighted(outermost=5, nearest=3, size=1, central=0.8, between=1.5, odd=1, unexpressed=0.6)
        if kind == "outermost":
            side = self.choice(list(CLEVR.relations))
            past = f"{self.pick(_RELATIONS[side])} {self.pick(_THE_REST)}"
            text = past if self.chance(0.15) else self.pick(_OUTERMOST_AFTER[side])
            return Phrase(["scene", "*", f"outermost[{side}]"], text)
        if kind == "nearest":
            anchor, far = self.one((), depth + 2), self.chance(0.2)
            near = "closest to|next to|nearest to|near|nearest|beside|close to|right next to|adjacent to|by"
            way = self.pick(
                "farthest from|furthest from|farthest away from|furthest away from" if far else near
            )
            tokens = [*anchor.tokens, "scene", "*", "farthest" if far else "nearest"]
            return Phrase(tokens, f"{way} the {anchor.text}")
        if kind == "size":
            tokens, text = self._size_word()
            return Phrase(["scene", "*", *tokens], f"{self.pick('the|the|')} {text}")
        if kind == "central":
            text = (
                "in the middle|in the center|in the centre|closest to the center|in the middle of the picture"
            )
            return Phrase(["scene", "*", "central"], self.pick(text))
        if kind == "odd":
            word, rest = self.name_of(name := self.attribute()), self.pick(_THE_REST)
            text = f"a different {word} than {rest}|not the same {word} as {rest}|a different {word}|"
            text += f"a different {word} from {rest}|a unique {word}|different in {word} from {rest}"
            return Phrase(["scene", "*", f"odd_{name}"], self.pick(text))
        return self._between(depth) if kind == "between" else self.unexpressed()

    def unexpressed(self) -> Phrase:
        if self.chance(0.6):
            text = f"{self.pick('bigger|larger|smaller|taller')} than the {self.noun((), False, 1).text}"
            if self.chance(0.4):
                side = self.pick(_RELATIONS[self.choice(list(CLEVR.relations))])
                text = f"{side} {self.pick('both|the two|all the|two')} {self.noun((), True, 1).text}"
            return Phrase(["scene", "*", "unexpressed"], text)
        return Phrase(["scene", "*", "unexpressed"], self.pick(_UNEXPRESSED))

    def noun(self, unsaid: Collection[str], plural: bool, least: int = 0) -> Phrase:
        """Filters, in the order of their words."""
        names = [name for name in CLEVR.attributes if name not in unsaid]
        count = min(max(self.choice((0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4)), least), len(names))
        chosen = set(self.rng.permutation(names)[:count])
        values = {name: self.choice(CLEVR.attributes[name]) for name in names if name in chosen}
        shape = values.pop("shape", None)
        ordered = list(values.values())[:: -1 if self.chance(0.15) else 1]
        ordered = ordered[1:] + ordered[:1] if self.chance(0.1) else ordered
        words = [self.adjective(value) for value in ordered]
        if shape and self.chance(0.12):
            head = f"{self.pick(_ADJECTIVES[shape] + '|' + shape)} {self.pick(_NOUNS[None])}"
        else:
            head = self.pick(_NOUNS[shape])
        head += "" if not plural else "es" if head.endswith("x") else "s"
        return Phrase([filter_of(value) for value in (*ordered, shape) if value], " ".join([*words, head]))

    def predicate(self, unsaid: Collection[str], plural: bool) -> Phrase:
        """Filters, in words that can follow "is"."""
        if self.chance(0.1):
            tokens, text = self.noun(unsaid, plural, 2)
            return Phrase(tokens, text if plural else f"a {text}")
        name = self.attribute(unsaid)
        value, other = self.choice(CLEVR.attributes[name]), self.attribute({*unsaid, name})
        if self.chance(0.1):
            second = self.choice(CLEVR.attributes[other])
            both = f"{self.pick('|both')} {self.adjective(value)} and {self.adjective(second)}"
            return Phrase([filter_of(value), filter_of(second)], both)
        text = self.adjective(value)
        if name == "shape" and self.chance(0.75):
            text = self.pick(_NOUNS[value])
            text = f"{text}{'e' * text.endswith('x')}s" if plural else f"a {text}"
        elif name == "material" and self.chance(0.2):
            text = f"{self.pick('made of|made out of|made from')} {self.pick(f'{value}|{text} material')}"
        elif self.chance(0.05):
            text = f"{text} in {self.name_of(name)}"
        return Phrase([filter_of(value)], text)

    def adjective(self, value: str) -> str:
        ending = {"color": "colored", "material": "finish"}.get(CLEVR.attribute_of[value], "")
        return f"{self.pick(_ADJECTIVES[value])} {ending * self.chance(0.04)}".strip()

    def attribute(self, unsaid: Collection[str] = ()) -> str:
        names = ("color", "color", "shape", "shape", "material", "size")
        return self.choice([name for name in names if name not in unsaid] or names)

    def name_of(self, attribute: str) -> str:
        return self.pick(_ATTRIBUTES[attribute])

    def pick(self, alternatives: str) -> str:
        choices = alternatives.split("|")
        return choices[int(self.rng.random() ** 1.5 * len(choices))]

    def choice(self, among: Sequence[Choice]) -> Choice:
        return among[int(self.rng.random() * len(among))]

    def weighted(self, **weights: float) -> str:
        ends = np.cumsum(list(weights.values()))
        return list(weights)[np.searchsorted(ends, self.rng.random() * ends[-1])]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _anchored(self, kind: str, unsaid: Collection[str], depth: int) -> Phrase:
        if kind == "same":
            anchor = self.the({name := self.attribute(unsaid)}, depth + 1)
            return Phrase([*anchor.tokens, f"same_{name}"], f"the same {self.name_of(name)} as {anchor.text}")
        anchor, side = self.the((), depth + 1), self.choice(list(CLEVR.relations))
        return Phrase([*anchor.tokens, f"relate[{side}]"], f"{self.pick(_RELATIONS[side])} {anchor.text}")

    def _between(self, depth: int) -> Phrase:
        way = self.pick("between|between|in between|in the middle of")
        if self.chance(0.5):
            ends, article = self.noun((), True, 1), self.pick("the|the two|two|both|the 2")
            return Phrase(["scene", *ends.tokens, "between"], f"{way} {article} {ends.text}")
        one, other = self.one((), depth + 3), self.one((), depth + 3)
        tokens = [*one.tokens, *other.tokens, "union", "between"]
        return Phrase(tokens, f"{way} the {one.text} and {self.pick('the|the|the|')} {other.text}")

    def _superlative(self, unsaid: Collection[str]) -> Phrase:
        if self.chance(0.55):
            (last, word), unsaid = self._size_word(), {*unsaid, "size"}
        elif self.chance(0.1):
            last, word = ["central"], self.pick("middle|center|central")
        else:
            side = self.choice(list(CLEVR.relations))
            last, word = [f"outermost[{side}]"], self.pick(_OUTERMOST_BEFORE[side])
        tokens, text = self.some(unsaid, False, 2)
        return Phrase([*tokens, *last], f"{word} {text}")

    def _not_an_object(self, ending: str) -> Phrase:
        adjective = self.adjective(self.choice(CLEVR.values)) if self.chance(0.25) else ""
        return Phrase(["scene", "unexpressed"], f"{adjective} {self.choice(NOT_OBJECTS.split('|'))}{ending}")

    def _size_word(self) -> Phrase:
        if self.chance(0.4):
            return Phrase(["smallest"], self.pick("smallest|smallest|tiniest|shortest|littlest"))
        # Of two that are equally large, the nearer looks it.
        return Phrase(["largest", "outermost[front]"], self.pick("largest|biggest|largest|tallest"))


def filter_of(value: str) -> str:
    return f"filter_{CLEVR.attribute_of[value]}[{value}]"


def finished(clause: Phrase, filters: list[str]) -> list[str]:
    """The clause's tokens, with the filters at its "*" or else at its end."""
    at = clause.tokens.index("*") if "*" in clause.tokens else len(clause.tokens)
    return [*clause.tokens[:at], *filters, *clause.tokens[at + 1 :]]
