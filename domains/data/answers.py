"""Answers and attribute values as people write them, and what they are in a domain."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

from cbns.domains.data.text import as_name, split_words
from cbns.executors.domain import Domain
from cbns.executors.programs import BOOLEAN, INTEGER

_UNITS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMBERS = (
    "zero",
    *_UNITS,
    *_TEENS,
    "nineteen",
    *(f"{tens}_{unit}".rstrip("_") for tens in _TENS for unit in ("", *_UNITS)),
    "one_hundred",
)
_SYNONYMS = {
    "yes": ("y", "t"),
    "no": ("n", "f"),
    "gray": ("grey",),
    "grey": ("gray",),
    "large": ("big",),
    "big": ("large",),
    "small": ("tiny", "little"),
    "metal": ("metallic", "shiny"),
    "rubber": ("matte", "matt"),
    "cube": ("block", "cubes", "blocks"),
    "sphere": ("ball", "spheres", "balls"),
    "cylinder": ("cylinders",),
    **{str(number): (word,) for number, word in enumerate(_NUMBERS)},
}
_NAMED = 5
TRUTHS = {"1": "yes", "0": "no"}

_ASKS_FOR_A_COUNT = re.compile(
    r"how\W*many|what\W+number|(^|[.;:?!])\W*((please\W+)?count\b|(whats?|give|state)\b.*\b(number|count)\b)",
    re.IGNORECASE,
)
_ASKS_WHETHER = re.compile(
    r"(^|,)\W*(is|are|was|were|do|does|did|has|have|can|could|will|would|any|theres?)(n.?t)?\b"
    r"(?! you (please )?(count|tell|give|say))",
    re.IGNORECASE,
)
_SAYS_WHETHER = re.compile(r"\b(true or false|yes or no|whether|(is|are) there an?y?)\b", re.IGNORECASE)


@cache
def spellings(names: tuple[str, ...]) -> dict[str, str]:
    """The name that each spelling stands for. A word that is itself one of the names is no synonym."""
    synonyms = {word: name for name in names for word in _SYNONYMS.get(name, ())}
    return synonyms | {name: name for name in names}


def value_named(values: tuple[str, ...], text: str) -> str | None:
    return spellings(values).get(as_name(text))


def answer_type(domain: Domain, answer: str) -> str:
    """What a program must give for this answer."""
    return domain.attribute_of.get(answer, INTEGER if answer.isdigit() else BOOLEAN)


def asks_for_a_count(question: str) -> bool:
    return bool(_ASKS_FOR_A_COUNT.search(question))


def asks_whether(question: str) -> bool:
    """Whether its last sentence takes yes or no. "Is there one cube or two?" does not."""
    words, sentences = split_words(question), re.split(r"[.;:?!](?=.*\w)", " ".join(question.split()))
    choices = (word for before, word in pairwise(words) if before == "or")
    offers_a_number = any(word.isdigit() or word in ("none", *_NUMBERS) for word in choices)
    inverted = _ASKS_WHETHER.search(sentences[-1]) or _SAYS_WHETHER.search(question)
    return bool(inverted) and not offers_a_number


def known_answers(domain: Domain) -> str:
    counts = [f"0 to {domain.layout.slots}"] if "count" in domain.operations else []
    return ", ".join([*counts, *(answer for answer in domain.answers if not answer.isdigit())])


def some_of(answers: Iterable[str]) -> str:
    """The first few distinct ones, for a message."""
    distinct = list(dict.fromkeys(answers))
    more = f" and {len(distinct) - _NAMED:,} others" if len(distinct) > _NAMED else ""
    return ", ".join(repr(answer[:40]) for answer in distinct[:_NAMED]) + more
