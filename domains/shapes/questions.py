"""Random programs for any domain, and plain English for them. On SHAPES these are the published forms."""

from collections import defaultdict

import numpy as np

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.operations import require_runnable
from cbns.executors.programs import Program, Token

_EXTRA_STEPS = 2  # over the shortest program that ends in the same operation
_WORDING = {
    "scene": "a shape",
    "find": "{phrase}",
    "filter": "{0} that is {predicate}",
    "unique": "the one that is {0}",
    "relate": "{argument} {0}",
    "shift": "{argument} {0}",
    "same": "another shape with the {argument} of {0}",
    "union": "either {0} or {1}",
    "intersect": "both {0} and {1}",
    "count": "how many are {0}",
    "exist": "is anything {0}",
    "is": "is {0} {1}",
    "query": "what {argument} is {0}",
    "equal": "does {0} match {1}",
    "equal_integer": "does {0} equal {1}",
    "less_than": "is {0} less than {1}",
    "greater_than": "is {0} more than {1}",
}


class ProgramSampler:
    """An operation's first input is as short as it can be, and its last takes the spare steps."""

    def __init__(self, domain: Domain) -> None:
        require_runnable(domain)
        self.domain = domain
        self.shortest: dict[str, float] = defaultdict(lambda: float("inf"))
        for _ in domain.operations:
            for token in domain.tokens:
                self.shortest[token.output] = min(self.shortest[token.output], self._steps(token))
        self.finals = [t for t in domain.tokens if t.is_answer and self._steps(t) <= domain.max_steps]
        if not self.finals:
            raise InputError(f"the operations of {domain.name!r} make no program within max_steps")

    def __call__(self, rng: np.random.Generator) -> Program:
        final = _pick(rng, self.finals)
        spare = min(int(rng.integers(_EXTRA_STEPS + 1)), self.domain.max_steps - self._steps(final))
        return Program(self._ending_in(final, spare, rng))

    def _steps(self, token: Token) -> float:
        return 1 + sum(self.shortest[kind] for kind in token.inputs)

    def _ending_in(self, token: Token, spare: float, rng: np.random.Generator) -> list[Token]:
        tokens = []
        for place, kind in enumerate(token.inputs, 1):
            room = self.shortest[kind] + (spare if place == len(token.inputs) else 0)
            fitting = [t for t in self.domain.tokens if t.output == kind and self._steps(t) <= room]
            growing = [t for t in fitting if t.inputs] if room > self.shortest[kind] else []
            source = _pick(rng, growing or fitting)
            tokens += self._ending_in(source, room - self._steps(source), rng)
        return [*tokens, token]


def _pick(rng: np.random.Generator, tokens: list[Token]) -> Token:
    """Each operation is equally likely, however many arguments it has."""
    operation = rng.choice(list(dict.fromkeys(token.operation for token in tokens)))
    candidates = [token for token in tokens if token.operation == operation]
    return candidates[rng.integers(len(candidates))]


def wording(domain: Domain, program: Program) -> str:
    """The last attribute's values are nouns, and the others are adjectives."""
    nouns = list(domain.attributes.values())[-1]
    forms = _WORDING | {declared.name: declared.wording for declared in domain.declared}
    texts: list[str] = []
    predicates: list[str] = []  # "is a circle red", not "is a circle a red shape"
    for token, inputs in zip(program, program.inputs(), strict=True):
        argument = (token.argument or "").replace("_", " ")
        predicate = f"a {argument}" if token.argument in nouns else argument
        phrase = predicate if token.argument in nouns else f"a {argument} shape"
        parts = [texts[source] for source in inputs]
        if token.operation == "is":
            parts[1] = predicates[inputs[1]]
        texts.append(
            forms[token.operation].format(*parts, argument=argument, phrase=phrase, predicate=predicate)
        )
        predicates.append(predicate if token.operation == "find" else texts[-1])
    return texts[-1]
