"""Finds where a question names a class, a group or a number, so that a parser need only point at it."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from inflection import pluralize, singularize
from jaxtyping import Int
from torch import Tensor

from cbns.domains.data.answers import spellings
from cbns.domains.data.spelling import meant
from cbns.domains.data.text import Words, split_words
from cbns.domains.data.vocabulary import FILLERS, UNKNOWN, Vocabulary
from cbns.executors.domain import Domain

_SHORT = 3  # letters, in a name that is one slip from too many other words
_INITIALS = (4, 3)  # the numbers of words that a class's name may stand for, as RBC does


class Sort(IntEnum):
    CLASS = 0
    HOMONYM = 1  # a class whose name is also another attribute's value, as orange is
    NARROWER = 2
    GROUP = 3
    NUMBER = 4


class Mention(NamedTuple):
    token: str
    sort: Sort


def names_of(domain: Domain, value: str) -> list[str]:
    """Of a class or a group, the usual one first."""
    own, others = value.replace("_", " "), list(domain.synonyms.get(value, ()))
    shortened = [name for name in others if split_words(name)[0] in domain.attribute_of and name in own]
    return [*dict.fromkeys([*shortened, own, *others])]


def mentions(domain: Domain) -> dict[Words, Mention]:
    """By each way to write one. A name as it is given prevails over another's plural."""
    tokens = {(token.operation, token.argument): token.text for token in domain.tokens}
    classes = dict.fromkeys(domain.classes, ("filter", Sort.CLASS))
    named = []
    for value, (operation, sort) in (classes | dict.fromkeys(domain.groups, ("among", Sort.GROUP))).items():
        if token := tokens.get((operation, value)):
            for name in names_of(domain, value):
                taken = name != value and name in domain.attribute_of and name not in classes
                named.append((name, Mention(token, Sort.HOMONYM if taken else sort)))
            named += [(name, Mention(token, Sort.NARROWER)) for name in domain.narrower.get(value, ())]
    named.sort(key=lambda pair: pair[1].sort)
    found: dict[Words, Mention] = {}
    for name, mention in named:
        found.setdefault(split_words(name), mention)
    for name, mention in named:
        for form in _forms(split_words(name)):
            if " ".join(form) not in (*FILLERS, "as"):  # which would be the plurals of letters
                found.setdefault(form, mention)
    return _numbers(domain) | found


def _numbers(domain: Domain) -> dict[Words, Mention]:
    tokens = {token.argument: token.text for token in domain.tokens if token.operation == "number"}
    spelled = spellings(tuple(map(str, tokens))).items()
    return {split_words(name): Mention(tokens[number], Sort.NUMBER) for name, number in spelled}


def _forms(name: Words) -> Iterator[Words]:
    """In either number, also written as one word. "Pair of skis" has its number in the first."""
    for words in filter(None, (name, ("".join(name),) * bool(name))):
        for at in {len(words) - 1, words.index("of") - 1 if "of" in words[1:] else -1} - {-1}:
            word = words[at]
            regular = f"{word}es" if word.endswith(("s", "o", "x")) else f"{word}s"
            for form in (word, pluralize(word), singularize(word), regular):
                yield (*words[:at], form, *words[at + 1 :])


class NamingVocabulary(Vocabulary):
    """The ids after those of its words are for the `mentions`, whatever words each is written with."""

    def __init__(self, domain: Domain, plain: Vocabulary) -> None:
        super().__init__(plain.words, plain.unlearned, plain.stand_ins)
        self.first_mention, self._phrases = super().__len__(), mentions(domain)
        self._numbers = _numbers(domain)
        self.mentions = sorted({*self._phrases.values(), *self._numbers.values()})
        self._ids |= {str(one): number for number, one in enumerate(self.mentions, self.first_mention)}
        self._longest = max([*map(len, self._phrases), *_INITIALS])
        self._names = {word for phrase in self._phrases for word in phrase}
        self._long_names = {word for word in self._names if len(word) > _SHORT}
        self._mended: dict[str, str] = {}

    def __len__(self) -> int:
        return self.first_mention + len(self.mentions)

    def unresolved(self, question: Words) -> list[str]:
        return super().unresolved(self.named(question))

    def encode(self, questions: Sequence[Words]) -> Int[Tensor, "questions words"]:
        return super().encode([self.named(words) for words in questions])

    def decode(self, ids: Iterable[int]) -> Words:
        return super().decode(UNKNOWN if number >= self.first_mention else number for number in ids)

    def mentioned(self, question: Words) -> list[Mention]:
        ids = (self._ids.get(word, UNKNOWN) - self.first_mention for word in self.named(question))
        return [self.mentions[number] for number in ids if number >= 0]

    def named(self, question: Words) -> Words:
        """With one word for each mention. The longest name prevails, so a hot dog is no dog."""
        words, found = tuple(map(self._as_meant, question)), list[str]()
        while words:
            length, mention = self._first(words)
            # A class may be called A or 2, but not in "a B" and "2 3s".
            qualifies = words[:length] == ("a",) or words[:length] in self._numbers
            if mention and qualifies and self._first(words[length:])[1]:
                mention = self._numbers.get(words[:length])
            found.append(str(mention or words[0]))
            words = words[length:]
        return tuple(found)

    def _first(self, words: Words) -> tuple[int, Mention | None]:
        """The mention with which these begin, and its length."""
        spans = ((n, self._mention(words[:n])) for n in range(min(self._longest, len(words)), 0, -1))
        return next((span for span in spans if span[1]), (1, None))

    def _mention(self, words: Words) -> Mention | None:
        if words in self._phrases or len(words) not in _INITIALS:
            return self._phrases.get(words)
        initials = "".join(word[0] for word in words)
        spelled_out = not set(initials) & set("aeiouy") and not any(word in self._ids for word in words)
        return self._phrases.get((initials,)) if spelled_out else None

    def _as_meant(self, word: str) -> str:
        if word in self._names or self.as_spelled(word) != [UNKNOWN]:
            return word
        if word not in self._mended:
            self._mended[word] = meant(word, self._long_names) or word
        return self._mended[word]

    def _unread(self, number: int) -> bool:
        return number < self.first_mention and super()._unread(number)
