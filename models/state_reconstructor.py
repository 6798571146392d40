"""CBNS's reconstructor, which writes the question again from the states of the parser's decoder."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from cbns.models.sequences import Reading
from cbns.models.transducer import Sizes
from cbns.models.vocabulary import PAD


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
