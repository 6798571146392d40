"""p(question | program)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from cbns.domains.data.text import MAX_WORDS
from cbns.domains.data.vocabulary import PAD, Vocabulary
from cbns.executors.domain import END, Domain
from cbns.executors.grammar import AnyOrder
from cbns.models.parsers.sequences import Reading, SequenceDistribution
from cbns.models.parsers.transducer import Sizes, Transducer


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


class StateReconstructor(nn.Module):
    def __init__(self, words: int, sizes: Sizes) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, sizes.embedding)
        self.decoder = nn.LSTM(sizes.embedding, sizes.decoder, sizes.encoder_layers, batch_first=True)
        self.attention = nn.Linear(sizes.decoder, sizes.decoder, bias=False)
        self.output = nn.Linear(2 * sizes.decoder, words)

    def train(self, mode: bool = True) -> "StateReconstructor":
        """It has no dropout, and cuDNN gives no gradient in evaluation mode."""
        return super().train(True)

    def forward(self, reading: Reading, words: Int[Tensor, "rows words"]) -> Float[Tensor, "rows"]:
        """log p(question | states) of Eq. 3 and 4. PAD both starts and ends a question."""
        query = self.decoder(self.embed(pad(words, (1, 0), value=PAD)))[0]
        scores = (self.attention(query) @ reading.states.mT).masked_fill(
            ~reading.running[:, None], -torch.inf
        )
        logits = self.output(torch.cat([query, scores.softmax(-1) @ reading.states], -1))
        each = cross_entropy(logits.mT, pad(words, (0, 1), value=PAD), reduction="none")
        return -(each * pad(words != PAD, (1, 0), value=True)).sum(-1)
