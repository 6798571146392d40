"""The encoder and decoder of NS-VQA (Yi et al. 2018), which are Eq. 1 and 2 of Bao et al. (2023)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cbns.domains.data.vocabulary import PAD
from cbns.executors.grammar import Automaton
from cbns.models.bayesian import RandomHead
from cbns.models.parsers.transducer import Memory, SequenceNetwork, Sizes, State, read_both_ways


class PaperTransducer(SequenceNetwork):
    """The decoder has as many layers as the encoder, and is as wide as its two directions together."""

    def __init__(self, words: int, grammar: Automaton, sizes: Sizes) -> None:
        super().__init__()
        self.grammar = grammar
        embedding, encoder, decoder, head, layers, dropout = sizes
        tokens, inputs = grammar.successor.shape[1], [embedding, *[decoder] * (layers - 1)]
        self.embed_word, self.embed_token = nn.Embedding(words, embedding), nn.Embedding(tokens, embedding)
        self.read_forward = nn.ModuleList(nn.LSTM(size, encoder, batch_first=True) for size in inputs)
        self.read_backward = nn.ModuleList(nn.LSTM(size, encoder, batch_first=True) for size in inputs)
        self.decoder = nn.LSTM(embedding, decoder, layers, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.head = RandomHead(2 * decoder, head, tokens)

    def encode(self, words: Int[Tensor, "rows words"]) -> tuple[Memory, State]:
        """Eq. 1. Each of the decoder's layers starts from the last states of the encoder's."""
        padding, states, last = words == PAD, self.embed_word(words), []
        for forwards, backwards in zip(self.read_forward, self.read_backward, strict=True):
            states, summary = read_both_ways(forwards, backwards, self.dropout(states), padding)
            last.append(summary)
        hidden, no_gist = torch.cat(last, -1), states[:, :1, :0]
        return Memory(states, states, padding, no_gist, summary), torch.cat([hidden, hidden], -1)

    def decode(
        self,
        memory: Memory,
        state: State,
        previous: Int[Tensor, "rows steps"],
        stack: Int[Tensor, "rows steps"] | None,
    ) -> tuple[Float[Tensor, "rows steps features"], State]:
        """Eq. 2, whose attention matrix is the identity."""
        before = state.view(len(state), 2, self.decoder.num_layers, -1).permute(1, 2, 0, 3).contiguous()
        query, after = self.decoder(self.dropout(self.embed_token(previous)), tuple(before))
        scores = (query @ memory.keys.mT).masked_fill(memory.padding[:, None], -torch.inf)
        context = scores.softmax(-1) @ memory.values
        return torch.cat([query, context], -1), torch.stack(after).permute(2, 0, 1, 3).flatten(1)
