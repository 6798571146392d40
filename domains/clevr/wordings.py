"""Writes questions together with their programs, from a grammar that is kept as data in `wordings.txt`.

A line `name:` starts a kind of phrase, and each indented line below it is one way to write it:

    WEIGHT SETTINGS: WORDING => PROGRAM

The settings hold in the rule and in all that it calls.

- `1`, `2` and `#` make it singular, plural or either. `?` and `.` make it a question or a statement.
- `A` and `B` draw two attributes, `V`, `W` and `X` values of `A`, `R` and `S` relations, `N` and `M` numbers,
  and `O` an ordinal. `A=size,color` draws among those. `{A}` stands for what was drawn, and
  `{class}` for the first attribute.

In a wording:

- `(a|b)` is a choice, and `[a]` is left out half of the time.
- `is/are` is singular or plural, `does//` is said only in a question and `//is` only in a statement. `^` is
  the plural's "s", and `_` is a space within one of these.
- `<name>` calls a phrase. `<name2>` is a second one of that kind, and a repeated call gives the same words.
  After the name may come `1`, `2`, `#`, `?` or `.`; `-A` to leave that attribute unsaid, or `-` to keep
  those that are unsaid already; `V`, `W` or `X`, which the phrase then knows as `U`; and the name of another
  phrase, which it calls by `<@>`.

In a program, `$name` is a called phrase's tokens, `$name!` has each of its filters negated, and `$` is those
of all the calls in order. `$` is also the default.
"""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import NamedTuple

from cbns.domains.clevr.questions import Phrase
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError

# Small numbers are asked about most.
_NUMBERS, _ORDINALS = (
    [*range(13), *range(1, 8), *range(1, 6), 2, 3, 2, 3, 4],
    [1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5],
)
_RIVALS = {"B": "A", "W": "V", "X": "VW", "S": "R", "M": "N"}  # that each must differ from
_MOST_WORDS = 32
_PIECES = re.compile(r"<[^<>]+>|[()\[\]|]|[^<()\[\]|]+")

Choice = tuple["Wording", ...]
Wording = list["str | Choice"]


class Rule(NamedTuple):
    settings: list[str]
    wording: Wording
    program: list[str]


class _Context(NamedTuple):
    drawn: Mapping[str, str] = {}
    plural: bool = False
    stated: bool = False
    unsaid: frozenset[str] = frozenset()
    argument: str = ""  # what `<@>` calls


@cache
def _grammar(package: str) -> dict[str, tuple[list[Rule], list[float]]]:
    """Each kind's rules, with their cumulative weights."""
    grammar: dict[str, tuple[list[Rule], list[float]]] = {}
    text = re.sub(r"(?m)^#.*", "", files(package).joinpath("wordings.txt").read_text(encoding="utf-8"))
    for names, block in re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", text):
        rules, weights = [], []
        for line in block.splitlines():
            head, _, body = line.partition(":")
            (weight, *settings), (wording, arrow, program) = head.split(), body.partition("=>")
            [parsed] = _choices(iter(_PIECES.findall(wording)))
            rules.append(Rule(settings, parsed, program.split() if arrow else ["$"]))
            weights.append(float(weight))
        grammar |= dict.fromkeys(names.split(), (rules, list(accumulate(weights))))
    return grammar


def _choices(pieces: Iterator[str]) -> Choice:
    """Up to the closing bracket."""
    choices: list[Wording] = [[]]
    for piece in pieces:
        if piece in ")]":
            break
        if piece == "|":
            choices.append([])
        else:
            choices[-1].append(
                _choices(pieces) if piece == "(" else ([_choices(pieces)], []) if piece == "[" else piece
            )
    return tuple(choices)


class WordingWriter:
    """It knows no scene, so many of its questions fit none."""

    package = __package__  # which holds the grammar

    def __init__(self, domain: Domain, seed: int) -> None:
        self.domain, self.random = domain, random.Random(seed)

    def families(self, count: int) -> list[int]:
        """The grammar has no families, so this gives only 0."""
        return [0] * count

    def question(self, family: int = 0) -> Phrase:
        """One whose program the domain can hold."""
        while True:
            tokens, text = self.phrase("question")
            text = re.sub(
                r"\ba (?=[aei]|o(?!ne))", "an ", re.sub(r" (?=[,;.?'])", "", " ".join(text.split()))
            )
            try:
                self.domain.program(tokens)
            except InputError:
                continue
            if text.count(" ") < _MOST_WORDS:
                return Phrase(tokens, text[0].upper() + text[1:])

    def phrase(self, kind: str) -> Phrase:
        return self._phrase(kind, _Context({"class": next(iter(self.domain.attributes))}))

    def _phrase(self, kind: str, context: _Context) -> Phrase:
        rules, weights = _grammar(self.package)[kind]
        while True:
            [rule] = self.random.choices(rules, cum_weights=weights)
            if settled := self._settled(rule.settings, context):
                break
        called: dict[str, Phrase] = {}
        text = self._said(rule.wording, settled, called)
        tokens = []
        for item in rule.program:
            if not item.startswith("$"):
                tokens.append(item.format_map(settled.drawn))
                continue
            name = item.strip("$!")
            parts = (phrase for label, phrase in called.items() if name in ("", label.partition(".")[0]))
            found = [token for phrase in parts for token in phrase.tokens]
            tokens += [token.replace("filter", "exclude") for token in found] if item.endswith("!") else found
        return Phrase(tokens, text)

    def _said(self, wording: Wording, context: _Context, called: dict[str, Phrase]) -> str:
        said = []
        for piece in wording:
            if isinstance(piece, tuple):
                said.append(self._said(self.random.choice(piece), context, called))
            elif piece.startswith("<"):
                said.append(self._call(piece[1:-1].format_map(context.drawn).split(), context, called))
            else:
                said.append(_inflected(piece, context.plural, context.stated).format_map(context.drawn))
        return "".join(said)

    def _call(self, call: Sequence[str], context: _Context, called: dict[str, Phrase]) -> str:
        name, *marks = call
        kind = context.argument if name == "@" else re.sub(r"(?<=[a-z])\d$", "", name)
        inner = context if name == "@" else context._replace(unsaid=frozenset())
        for mark in marks:
            if mark.startswith("-"):
                inner = inner._replace(unsaid=context.unsaid | {context.drawn.get(mark[1:], mark[1:])})
            elif mark in "VWX":
                inner = inner._replace(drawn={**context.drawn, "U": context.drawn[mark]})
                name += f".{mark}"
            elif mark in _grammar(self.package):
                inner = inner._replace(argument=mark)
            else:
                inner = self._settled([mark], inner) or inner
        if name not in called:
            called[name] = self._phrase(kind, inner)
        return called[name].text

    def _settled(self, settings: Sequence[str], context: _Context) -> _Context | None:
        """None if there is nothing left to draw."""
        for setting in settings:
            name, _, among = setting.partition("=")
            if name in "12#":
                context = context._replace(plural=self.random.random() < 0.5 if name == "#" else name == "2")
            elif name in "?.":
                context = context._replace(stated=name == ".")
            else:
                rivals = {context.drawn[other] for other in _RIVALS.get(name, "")} | context.unsaid
                options = among.split(",") if among else self._options(name, context)
                if not (free := [option for option in options if option not in rivals]):
                    return None
                context = context._replace(drawn={**context.drawn, **self._drawn(name, free)})
        return context

    def _drawn(self, name: str, options: Sequence[str]) -> dict[str, str]:
        return {name: self.random.choice(options)}

    def _options(self, name: str, context: _Context) -> Sequence[str]:
        if name in "AB":
            return [*self.domain.attributes, "color", "shape"]
        if name in "VWX":
            return self.domain.attributes[context.drawn["A"]]
        return list(
            map(str, self.domain.relations if name in "RS" else _ORDINALS if name == "O" else _NUMBERS)
        )


@cache
def _inflected(text: str, plural: bool, stated: bool) -> str:
    def form(word: re.Match[str]) -> str:
        return word[0].split("//")[-stated].split("/")[-plural].replace("_", " ")

    return re.sub(r"[^\s,]*/[^\s,]*", form, text).replace("^", "s" * plural)
