"""Mends typing mistakes, and leaves real words alone: "tubes" is not a misspelling of "cubes"."""

from collections import Counter
from collections.abc import Collection
from functools import cache
from string import ascii_lowercase

_SHORTEST = 3  # any two shorter words are one slip apart


def meant(word: str, known: Collection[str]) -> str | None:
    """The one known word that is a single slip away. A wrong letter is the least likely slip."""
    if len(word) < _SHORTEST or not word.isalpha() or len(word) > max(map(len, known), default=0) + 1:
        return None
    cuts = [(word[:at], word[at:]) for at in range(len(word) + 1)]
    slips = (
        {start + rest[1] + rest[0] + rest[2:] for start, rest in cuts if len(rest) > 1},
        {start + letter + rest for start, rest in cuts for letter in ascii_lowercase},
        {start + rest[1:] for start, rest in cuts},
        {start + letter + rest[1:] for start, rest in cuts for letter in ascii_lowercase},
    )
    found = next(filter(None, (sorted(filter(known.__contains__, mended)) for mended in slips)), [])
    return found[0] if len(found) == 1 and word not in _english() else None


def common_words(count: int) -> list[str]:
    """Of English, the commonest first."""
    return [word for word, _ in Counter(_english()).most_common(count) if word.isalpha()]


@cache
def _english() -> dict[str, int]:
    from spellchecker import SpellChecker  # slow to load, and most questions need none

    return SpellChecker().word_frequency.dictionary
