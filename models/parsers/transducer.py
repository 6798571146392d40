"""The sequence-to-sequence network with attention that parses questions and reconstructs them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from cbns.domains.data.vocabulary import PAD, UNKNOWN
from cbns.executors.grammar import Automaton
from cbns.models.bayesian import RandomHead
from cbns.models.parameters import sharing_copy

_SHARPNESS = 0.25  # of attention; softer scores learn the alignment sooner
WORD_DROPOUT = 0.02

# The decoder's hidden and cell states, side by side.
State = Float[Tensor, "rows state"]


class Sizes(NamedTuple):
    embedding: int = 64
    encoder: int = 64  # in each direction
    decoder: int = 128
    head: int = 96
    encoder_layers: int = 1
    dropout: float = 0.1


class Memory(NamedTuple):
    """Encoded questions."""

    keys: Float[Tensor, "rows words decoder"]
    values: Float[Tensor, "rows words decoder"]
    padding: Bool[Tensor, "rows words"]
    gist: Float[Tensor, "rows 1 embedding"]  # for words such as "fewer", which matter only at the last step
    summary: Float[Tensor, "rows both_directions"]  # the encoder's last states

    def rows(self, index: Int[Tensor, "chosen"]) -> "Memory":
        return Memory(*(field.index_select(0, index) for field in self))


class SequenceNetwork(nn.Module, ABC):
    """Reads one sequence, and writes another that `grammar` allows."""

    grammar: Automaton
    head: RandomHead
    dropout: nn.Dropout

    def train(self, mode: bool = True) -> Self:
        """cuDNN gives no gradient through an LSTM in evaluation mode, and these act alike in both."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()
        return self

    def writing_by(self, grammar: Automaton) -> Self:
        """The same network, held to a narrower form of its own grammar."""
        twin = sharing_copy(self)
        twin._modules = {**self._modules, "grammar": grammar}
        return twin

    @property
    def noisy(self) -> bool:
        """Whether equal rows may give different results."""
        return self.training and self.dropout.p > 0

    @abstractmethod
    def encode(self, words: Int[Tensor, "rows words"]) -> tuple[Memory, State]: ...

    @abstractmethod
    def decode(
        self,
        memory: Memory,
        state: State,
        previous: Int[Tensor, "rows steps"],
        stack: Int[Tensor, "rows steps"],
    ) -> tuple[Float[Tensor, "rows steps features"], State]:
        """The head's input at each step, given the token before it and the grammar's state.

        It begins with the decoder's own output.
        """


def reversed_rows(
    sequences: Float[Tensor, "rows words features"], padding: Bool[Tensor, "rows words"]
) -> Float[Tensor, "rows words features"]:
    """Reversing each row in place is several times faster on a CPU than packing the sequences."""
    last = (~padding).sum(-1, keepdim=True) - 1
    mirrored = (last - torch.arange(padding.shape[1], device=padding.device)).clamp(min=0)
    return sequences[torch.arange(len(padding), device=padding.device)[:, None], mirrored]


def read_both_ways(
    forwards: nn.Module, backwards: nn.Module, inputs: Float[Tensor, "rows words inputs"], padding: Tensor
) -> tuple[Float[Tensor, "rows words both_directions"], Float[Tensor, "rows both_directions"]]:
    """By two LSTMs: each word's states, and the last state in each direction."""
    forward = forwards(inputs)[0]
    backward = reversed_rows(backwards(reversed_rows(inputs, padding))[0], padding)
    last = forward[torch.arange(len(inputs), device=inputs.device), (~padding).sum(-1) - 1]
    return torch.cat([forward, backward], -1), torch.cat([last, backward[:, 0]], -1)


def advance(
    lstm: Any, inputs: Float[Tensor, "rows steps inputs"], before: Sequence[Tensor]
) -> tuple[Float[Tensor, "rows steps state"], Sequence[Tensor]]:
    """For one step, a CPU's fused LSTM spends most of its time in laying out the weights."""
    if inputs.shape[1] > 1 or torch.is_grad_enabled():
        return lstm(inputs, tuple(half.contiguous() for half in before))
    weights = lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0, lstm.bias_hh_l0
    hidden, cell = torch.lstm_cell(inputs[:, 0], [half[0] for half in before], *weights)
    return hidden[:, None], (hidden[None], cell[None])


class Transducer(SequenceNetwork):
    """The decoder attends twice. Its second LSTM reads what the first attended to, so it can keep its place
    in the question, and yet a given program is scored without a Python loop over its steps."""

    def __init__(self, words: int, grammar: Automaton, sizes: Sizes, choices: int | None = None) -> None:
        """Reads ids below `words`, and writes what `grammar` allows. Its `choices` are usually the tokens."""
        super().__init__()
        self.grammar = grammar
        embedding, encoder, decoder, head, layers, dropout = sizes
        states, tokens = len(grammar.successor), choices or grammar.successor.shape[1]
        self.embed_word = nn.Embedding(words, embedding)
        self.read_forward = nn.LSTM(embedding, encoder, layers, batch_first=True)
        self.read_backward = nn.LSTM(embedding, encoder, layers, batch_first=True)
        self.to_memory = nn.Linear(2 * encoder + embedding, 2 * decoder)
        self.to_gist = nn.Linear(2 * encoder + embedding, embedding)
        self.to_state = nn.Linear(2 * encoder, 4 * decoder)
        self.embed_token = nn.Embedding(tokens, embedding)
        self.embed_stack = nn.Embedding(states, embedding)
        nn.init.zeros_(self.embed_stack.weight)  # so that a stack never met in training adds no noise
        self.decoders = nn.ModuleList(
            nn.LSTM(inputs, decoder, batch_first=True) for inputs in (embedding, embedding + decoder)
        )
        self.dropout = nn.Dropout(dropout)
        self.head = RandomHead(2 * decoder + embedding, head, tokens)

    def encode(self, words: Int[Tensor, "rows words"]) -> tuple[Memory, State]:
        padding = words == PAD
        if self.noisy:
            words = words.masked_fill(torch.rand(words.shape, device=words.device) < WORD_DROPOUT, UNKNOWN)
        embedded = self.dropout(self.embed_word(words))
        states, summary = read_both_ways(self.read_forward, self.read_backward, embedded, padding)
        read = self.dropout(torch.cat([states, embedded], -1))
        keys, values = self.to_memory(read).chunk(2, -1)
        gist = self.to_gist(read).masked_fill(padding[..., None], -torch.inf).amax(1, keepdim=True)
        return Memory(_SHARPNESS * keys, values, padding, gist, summary), self.to_state(summary).tanh()

    def decode(
        self,
        memory: Memory,
        state: State,
        previous: Int[Tensor, "rows steps"],
        stack: Int[Tensor, "rows steps"],
    ) -> tuple[Float[Tensor, "rows steps features"], State]:
        inputs = embedded = self.dropout(self.embed_token(previous) + self.embed_stack(stack))
        states: list[Tensor] = []
        for decoder, before in zip(self.decoders, state[None].chunk(2, -1), strict=True):
            query, after = advance(decoder, inputs, before.chunk(2, -1))
            scores = (query @ memory.keys.mT).masked_fill(memory.padding[:, None], -torch.inf)
            context = scores.softmax(-1) @ memory.values
            inputs = torch.cat([embedded, context], -1)
            states += after
        features = torch.cat([query, context, memory.gist.expand(-1, query.shape[1], -1)], -1)
        return features, torch.cat(states, -1)[0]
