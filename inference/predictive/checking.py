"""Checks drawn programs against their question, with a network that has seen only the programs' tokens.

It gives p(word | the words before it, program), and without a program p(word | the words before it). A word
that a program makes far less likely than no program does is one that the program leaves unexplained.
"""

import reprlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cbns.domains.data.vocabulary import UNKNOWN
from cbns.executors.domain import END
from cbns.executors.interpreter import distinct_draws
from cbns.models.parsers.guessing import by_length
from cbns.models.parsers.reconstructors import Reconstructor, as_target

_BY_CHANCE = 1.0  # nats, by which the two probabilities of a word often differ when nothing is amiss
_MOST_UNEXPLAINED, _NAMED = 4.0, 0.4  # nats for an answer, and a named word's share of the worst word's


class Checked(NamedTuple):
    """In nats. The last place of a question stands for its end."""

    unexplained: Float[np.ndarray, "readings places"]
    surprise: Float[np.ndarray, "readings"]  # at the least expected word: the wording is new, or is misread
    reading_of: Int[np.ndarray, "draws questions"]

    def verdict(
        self, question: int, shares: Float[np.ndarray, "draws"], words: Sequence[str]
    ) -> tuple[float, float, str | None]:
        """The means over one question's draws, by their `shares`, and any reason to abstain."""
        readings = self.reading_of[:, question]
        by_word, surprise = shares @ self.unexplained[readings], float(shares @ self.surprise[readings])
        if (total := float(by_word.sum())) < _MOST_UNEXPLAINED:
            return total, surprise, None
        named = [word for word, nats in zip(words, by_word, strict=False) if nats >= _NAMED * by_word.max()]
        if not named:
            return total, surprise, "the program has more than the question asks"
        return (
            total,
            surprise,
            f"the program does not explain {', '.join(map(reprlib.repr, dict.fromkeys(named)))}",
        )


@torch.no_grad()
def checked(
    checker: Reconstructor,
    words: Int[Tensor, "questions words"],
    programs: Int[Tensor, "draws questions steps"],
) -> Checked:
    question, read, reading_of = distinct_draws(programs, torch.arange(len(words), device=words.device))
    both = _by_word(checker, torch.cat([words[question], words]), pad(read, (0, 0, 0, len(words)), value=END))
    given, alone = both[: len(read)], both[len(read) :][question]
    return Checked(
        (alone - given - _BY_CHANCE).clamp(min=0).cpu().numpy(),
        -given.amin(-1).cpu().numpy(),
        reading_of.cpu().numpy(),
    )


def _by_word(
    checker: Reconstructor, words: Int[Tensor, "rows words"], programs: Int[Tensor, "rows steps"]
) -> Float[Tensor, "rows places"]:
    """An unknown word has its own doubt, and counts for nothing here."""
    found = checker.weight.new_zeros(len(words), words.shape[-1] + 1)
    for rows, some in by_length(words, apart=programs[:, 0] == END):
        written = checker(programs[rows]).unpadded(as_target(some))
        logits = checker.head.paired(written.features, checker.weight).masked_fill_(
            ~written.allowed, -torch.inf
        )
        found[rows[written.row], written.step] = logits.log_softmax(-1).gather(1, written.token[:, None])[
            :, 0
        ]
    return found.masked_fill(pad(words == UNKNOWN, (0, 1)), 0)
