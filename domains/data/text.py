"""Questions as words and answers as labels, whatever their case, spacing and punctuation."""

import re
import unicodedata
from itertools import groupby

from cbns.executors.errors import InputError

MAX_WORDS = 200

Words = tuple[str, ...]

# Apostrophes, soft hyphens and joiners stand inside a word, so they are dropped rather than split on.
_INSIDE_WORDS = dict.fromkeys(map(ord, "'`\u2018\u2019\u02bc\u00b4\u00ad\u200c\u200d\u2060"))

# Between words these mean something. At either end they are decoration, or a missed question mark.
_SIGNS = re.compile(r"[&+/<>=\u2260\u2264\u2265]")
_SPOKEN = {"&": "and", "+": "and", "/": "or"}

# A label has no punctuation, but -1, .5, >3 and 3+ are not the counts 1, 5 and 3.
_MARKED_NUMBER = re.compile(r"^\W*[-\u2010-\u2015\u2212.,<>~\u00b1\u2248\u2264\u2265]\W*\d|\d\s*[-+%]\W*$")


def split_words(text: str) -> Words:
    if text.isascii():
        return tuple(re.findall("[a-z0-9]+", text.lower().replace("'", "").replace("`", "")))
    folded = unicodedata.normalize("NFKC", text.translate(_INSIDE_WORDS)).casefold()
    return tuple(re.findall(r"[^\W_]+", folded))


def as_name(text: str) -> str:
    """As a domain spells it: "Left of." is `left_of`."""
    return "_".join(split_words(text))


def question_words(text: str) -> Words:
    if not isinstance(text, str):
        raise InputError(f"a question is text, not {type(text).__name__}")
    words = split_words(text)
    if words and (not text.isascii() or _SIGNS.search(text)):
        words = _with_symbols(text)
    if not words:
        raise InputError("the question is empty")
    if len(words) > MAX_WORDS:
        raise InputError(f"the question has {len(words)} words; the limit is {MAX_WORDS}")
    return words


def _with_symbols(text: str) -> Words:
    """Signs and emoji are words too, so that a parser which cannot read them says so."""
    words, signs = list[str](), list[str]()
    for kind, characters in groupby(text, _kind):
        run = "".join(characters)
        if kind == "sign":
            signs += [_SPOKEN.get(run, run)] if words else []
        elif found := [run] if kind == "emoji" else split_words(run):
            words += [*signs, *found]
            signs = []
    return tuple(words)


def _kind(character: str) -> str:
    # The replacement character is a symbol too, but it stands for a mangled quote or dash.
    is_emoji = unicodedata.category(character) == "So" and character != "\ufffd"
    return "emoji" if is_emoji else "sign" if _SIGNS.match(character) else "text"


def require_question(text: str) -> None:
    """Raises what `question_words` would, and is quicker for a plain question of ordinary length."""
    if not (len(text) <= 2 * MAX_WORDS and text.isascii() and text[:1].isalpha()):
        question_words(text)


def answer_label(answer: str | bool | float | None) -> str | None:
    """`True`, "Yes" and "true" are all `yes`; 3, 3.0 and "03" are all `3`. A blank is no answer."""
    if answer is None:
        return None
    text = str(answer).strip()
    if _MARKED_NUMBER.search(text):
        return text
    label = re.sub(r"^0+(?=\d+$)", "", as_name(re.sub(r"^(\d+)(\.0+|,00?)$", r"\1", text)))
    return {"true": "yes", "false": "no", "": None}.get(label, label)
