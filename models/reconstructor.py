"""p(question | program)."""

import torch
from jaxtyping import Int
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.domains.text import MAX_WORDS
from cbns.executors.domain import END, Domain
from cbns.executors.grammar import AnyOrder
from cbns.models.sequences import SequenceDistribution
from cbns.models.transducer import Sizes, Transducer
from cbns.models.vocabulary import PAD, Vocabulary


class Reconstructor(Transducer):
    def __init__(self, domain: Domain, vocabulary: Vocabulary, sizes: Sizes) -> None:
        super().__init__(2 + len(domain.tokens), AnyOrder(len(vocabulary), MAX_WORDS), sizes)
        self.weight = nn.Parameter(self.head.initial_weight())

    def forward(self, programs: Int[Tensor, "... steps"]) -> SequenceDistribution:
        return SequenceDistribution(self, as_source(programs), self.weight)


def as_source(programs: Int[Tensor, "... steps"]) -> Int[Tensor, "... tokens"]:
    """END is read as a token too, so that even an empty program gives the encoder something."""
    ended = pad(programs[..., :-1] == END, (1, 0)).cumsum(-1) > 0
    return torch.where(ended, PAD, programs + 1)[..., : int((~ended).sum(-1).max())]


def as_target(words: Int[Tensor, "questions words"]) -> Int[Tensor, "questions max_words"]:
    """Questions as the values that the `question` site takes."""
    return pad(words, (0, MAX_WORDS - words.shape[-1]), value=PAD)
