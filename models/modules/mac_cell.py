"""The MAC network (Hudson and Manning 2018): no program, but a cell with a control state and a memory."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import elu

from cbns.domains.data.vocabulary import PAD, Vocabulary
from cbns.models.bayesian import RandomHead
from cbns.models.modules.network import Features
from cbns.models.parsers.transducer import read_both_ways
from cbns.models.perception.feature_maps import Pixels

Weight = Float[Tensor, "hidden inputs"]


class MACSizes(NamedTuple):
    embedding: int
    state: int
    cells: int  # the steps of reasoning
    dropout: float


class ReadQuestion(NamedTuple):
    words: Float[Tensor, "questions words state"]
    padding: Bool[Tensor, "questions words"]
    summary: Float[Tensor, "questions state"]
    by_cell: Float[Tensor, "questions cells state"]


class QuestionReader(nn.Module):
    def __init__(self, vocabulary: Vocabulary, sizes: MACSizes) -> None:
        super().__init__()
        self.vocabulary, (embedding, state, self.cells, dropout) = vocabulary, sizes
        self.embed = nn.Sequential(nn.Embedding(len(vocabulary), embedding), nn.Dropout(dropout))
        self.read_forward, self.read_backward = (
            nn.LSTM(embedding, state // 2, batch_first=True) for _ in "fb"
        )
        self.head = RandomHead(state, state, self.cells * state)

    def train(self, mode: bool = True) -> "QuestionReader":
        """cuDNN gives no gradient through an LSTM in evaluation mode."""
        super().train(mode)
        self.read_forward.train(), self.read_backward.train()
        return self

    def forward(self, words: Int[Tensor, "questions words"], weight: Weight) -> ReadQuestion:
        padding = words == PAD
        states, summary = read_both_ways(self.read_forward, self.read_backward, self.embed(words), padding)
        return ReadQuestion(
            states, padding, summary, self.head(summary, weight).unflatten(-1, (self.cells, -1))
        )


class Reasoner(nn.Module):
    """The knowledge base, the cell and the output unit."""

    def __init__(self, features: Features, answers: int, sizes: MACSizes) -> None:
        super().__init__()
        state, self.features = sizes.state, features
        self.stem = nn.Linear(features.channels, state)
        # The stem sees too little around a cell to tell where it is.
        self.rows, self.columns = (nn.Parameter(0.5 * torch.randn(size, state)) for size in features.size)
        self.first_control, self.first_memory = (nn.Parameter(torch.zeros(state)) for _ in range(2))
        self.to_control, self.to_memory = nn.Linear(2 * state, state), nn.Linear(2 * state, state)
        self.from_memory, self.from_knowledge = nn.Linear(state, state), nn.Linear(state, 2 * state)
        self.from_interaction = nn.Linear(state, state, bias=False)
        self.word_score, self.place_score = (
            nn.Parameter(torch.full((state,), state**-0.5)) for _ in range(2)
        )
        self.dropout = nn.Dropout(sizes.dropout)
        self.head = RandomHead(2 * state, state, answers)

    def forward(
        self, question: ReadQuestion, images: Pixels, image_of: Int[Tensor, "questions"], weight: Weight
    ) -> Float[Tensor, "questions answers"]:
        """Logits."""
        maps = elu(self.stem(self.features(images).permute(0, 2, 3, 1)))
        knowledge = self.dropout(maps + self.rows[:, None] + self.columns).flatten(1, 2)
        projected, direct = (half[image_of] for half in self.from_knowledge(knowledge).chunk(2, -1))
        knowledge = knowledge[image_of]
        control, memory = (
            first.expand_as(question.summary) for first in (self.first_control, self.first_memory)
        )
        for asked in question.by_cell.unbind(1):
            wanted = self.to_control(torch.cat([control, asked], -1)) * self.word_score
            control = _attend(question.words, wanted, question.words, question.padding)
            interaction = self.from_memory(self.dropout(memory))[:, None] * projected
            relevant = elu(self.from_interaction(interaction) + direct)
            retrieved = _attend(relevant, control * self.place_score, knowledge)
            memory = self.to_memory(torch.cat([retrieved, memory], -1))
        return self.head(self.dropout(torch.cat([question.summary, memory], -1)), weight)


def _attend(
    keys: Float[Tensor, "rows items state"],
    query: Float[Tensor, "rows state"],
    values: Float[Tensor, "rows items state"],
    hidden: Bool[Tensor, "rows items"] | None = None,
) -> Float[Tensor, "rows state"]:
    scores = (keys * query[:, None]).sum(-1)
    scores = scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1)[..., None] * values).sum(1)
