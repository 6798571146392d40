"""Domains for real things: that of everyday photographs, and one for any list of classes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import combinations

from inflection import singularize, underscore

from cbns.domains.data.naming import Mention, Sort
from cbns.domains.data.text import Words, as_name, split_words
from cbns.executors.domain import Boxes, Domain
from cbns.executors.errors import InputError

CLASS, COLOR, NOTICE = "class", "color", "notice"
_RELATIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "above": (0.0, 1.0), "below": (0.0, -1.0)}
_OPERATIONS = (
    *("scene", "filter", "among", "unique", "relate", "past_any", "half", "outermost", "nearest", "union"),
    *("except", "count", "kinds", "exist", "query", "equal", "number", "minus", "equal_integer"),
    *("less_than", "greater_than", "at_least", "at_most", "not", "and", "or", "unexpressed"),
)
_SWATCHES = {
    "white": "#f5f5f0 #d2d2d2",
    "black": "#0a0a0a #26262b",
    "gray": "#909090 #60626a",
    "brown": "#6b4423 #9a6b43 #c2a27a #40291a",
    "red": "#c82828 #801a1e",
    "orange": "#ee7d1e #c85a19",
    "yellow": "#f0d228 #c8a828",
    "green": "#3c9646 #28502d #8cb43c",
    "blue": "#2850b4 #1e2d5a #64a0d7",
    "purple": "#783c96",
    "pink": "#f08cb4 #d74682",
}
_GROUPS = {
    "animal": "bird cat dog horse sheep cow elephant bear zebra giraffe",
    "vehicle": "bicycle car motorcycle airplane bus train truck boat",
    "bike": "bicycle motorcycle",
    "pet": "cat dog",
    "bag": "backpack handbag suitcase",
    "utensil": "fork knife spoon",
    "fruit": "banana apple orange_fruit",
    "vegetable": "broccoli carrot",
    "food": "banana apple sandwich orange_fruit broccoli carrot hot_dog pizza donut cake",
    "furniture": "chair couch bed dining_table",
    "appliance": "microwave oven toaster refrigerator",
    "electronics": "tv laptop mouse remote keyboard cell_phone",
}
_GROUP_NAMES = {
    "animal": ["creature"],
    "vegetable": ["veggie"],
    "fruit": ["piece of fruit"],
    "furniture": ["piece of furniture"],
    "electronics": ["electronic device", "device"],
}


def _things() -> dict[str, list[list[str]]]:
    """By class, its synonyms and its narrower names."""
    text = files(__package__).joinpath("things.txt").read_text(encoding="utf-8")
    return {
        as_name(name): [re.findall(r"\w[\w ]*\w", names) for names in lists]
        for name, *lists in re.findall(r"(?m)^(\w.*):(.*)\|(.*)", text)
    }


def _domain(name: str, attributes: dict[str, Sequence[str]], layout: Boxes, **names: dict) -> Domain:
    names = {table: {value: some for value, some in rows.items() if some} for table, rows in names.items()}
    return Domain(name, attributes, _RELATIONS, _OPERATIONS, layout, max_steps=24, max_depth=3, **names)  # type: ignore[arg-type]


_THINGS = _things()
_VALUES = {name: f"{name}_fruit" if name in _SWATCHES else name for name in _THINGS}
PHOTOS = _domain(
    "photos",
    {CLASS: [*_VALUES.values()], COLOR: [*_SWATCHES], NOTICE: ["noticed", "overlooked"]},
    # COCO marks about a dozen of a class and the rest as a crowd, so its detectors find hardly more.
    Boxes(most_counted=11),
    groups={name: members.split() for name, members in _GROUPS.items()},
    synonyms={v: [name] * (name != v) + _THINGS[name][0] for name, v in _VALUES.items()} | _GROUP_NAMES,
    narrower={value: _THINGS[name][1] for name, value in _VALUES.items()},
    swatches={name: swatches.split() for name, swatches in _SWATCHES.items()},
)
"""Everyday photographs: COCO's 80 classes, 11 colours, and whether a person would notice an object."""


def domain_of(classes: Sequence[str], groups: Mapping[str, Sequence[str]]) -> Domain:
    """From names as they are written. Words that several share, as "pawn" in "white pawn", are a group."""
    if set(map(as_name, classes)) == _THINGS.keys():
        return PHOTOS
    if not classes:
        raise InputError("the labels name no class")
    value_of = {name: _free_name(name) for name in classes}
    synonyms = {value: _called(name) for name, value in value_of.items()}
    sharing = defaultdict(set)
    for name, value in value_of.items():
        words = split_words(underscore(name))
        for start, stop in combinations(range(len(words) + 1), 2):
            sharing[singularize("_".join(words[start:stop]))].add(value)
    sharing |= {as_name(group): {value_of[name] for name in members} for group, members in groups.items()}
    taken = {singularize(as_name(name)) for names in synonyms.values() for name in names}
    wider = {
        name: sorted(members)
        for name, members in sharing.items()
        if len(members) > 1 and len(name) > 2 and name not in (*taken, "the", "with") and _is_free(name)
    }
    return _domain("boxes", {CLASS: sorted(set(value_of.values()))}, Boxes(), groups=wider, synonyms=synonyms)


def class_named(domain: Domain, known: Mapping[Words, Mention], written: str) -> str | None:
    """The domain's class for a label's. `known` are its `mentions`."""
    if (own := _free_name(written)) in domain.classes:
        return own
    mention = known.get(split_words(written))
    return domain.token(mention.token).argument if mention and mention.sort <= Sort.HOMONYM else None


def _called(written: str) -> list[str]:
    """As it is written, by the words of a name in camel case, and as COCO's class of that name is."""
    own = [as_name(written), as_name(underscore(written))]
    known = ([name, *others] for name, (others, _) in _THINGS.items())
    everyday = next((names for names in known if _squeezed(own[:1]) & _squeezed(names)), [])
    # "Ball" may be any ball, and only COCO's own name is surely COCO's class.
    everyday = everyday if _squeezed(own[:1]) & _squeezed(everyday[:2]) else []
    return [*dict.fromkeys(name.replace("_", " ") for name in (*own, *everyday) if name)]


def _squeezed(names: Iterable[str]) -> set[str]:
    return {singularize(as_name(name).replace("_", "")) for name in names}


def _free_name(written: str) -> str:
    name = as_name(written) or "_".join(f"u{ord(sign):x}" for sign in written)
    return name if _is_free(name) else f"{CLASS}_{name}"


def _is_free(name: str) -> bool:
    return not name.isdigit() and name not in (*_OPERATIONS, *_RELATIONS, CLASS, "yes", "no", "true", "false")
