"""The MAC network (Hudson and Manning 2018): no program, but a cell with a control state and a memory."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import elu, pad

from cbns.domains.data.vocabulary import PAD, Vocabulary
from cbns.models.bayesian import RandomHead
from cbns.models.modules.network import Features
from cbns.models.parsers.transducer import read_both_ways
from cbns.models.perception.feature_maps import FeatureMaps

Weight = Float[Tensor, "hidden inputs"]

_REACH = 2  # cells, as far as the published stem's two convolutions see
_CODE_NOISE = 0.4
_PLACE_GAIN = 4.0  # attention that starts nearly even is slow to learn


class MACSizes(NamedTuple):
    embedding: int
    state: int
    cells: int  # the steps of reasoning
    dropout: float
    code: int = 0  # the width of a cell in `Neighbourhoods`; at 0, the stem sees each cell alone
    blanks: int = 0  # learned entries of the knowledge base, to which attention can go when nothing fits


class ReadQuestion(NamedTuple):
    words: Float[Tensor, "questions words state"]
    padding: Bool[Tensor, "questions words"]
    summary: Float[Tensor, "questions state"]
    by_cell: Float[Tensor, "questions cells state"]


class QuestionReader(nn.Module):
    def __init__(self, vocabulary: Vocabulary, sizes: MACSizes) -> None:
        super().__init__()
        self.vocabulary, (embedding, state, self.cells, dropout, *_) = vocabulary, sizes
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


class Neighbourhoods(nn.Module):
    """Each cell with those around it. A narrow, noisy code keeps an image from being known by heart."""

    def __init__(self, channels: int, code: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.BatchNorm1d(channels), nn.Linear(channels, code), nn.BatchNorm1d(code))

    def forward(
        self, maps: Float[Tensor, "images rows columns channels"]
    ) -> Float[Tensor, "images rows columns around"]:
        codes, side = self.encode(maps.flatten(0, 2)).unflatten(0, maps.shape[:3]), 2 * _REACH + 1
        if self.training:
            codes = codes + _CODE_NOISE * torch.randn_like(codes)
        return pad(codes, (0, 0, *[_REACH] * 4)).unfold(1, side, 1).unfold(2, side, 1).flatten(3)


class Reasoner(nn.Module):
    """The knowledge base, the cell and the output unit."""

    def __init__(self, features: Features, answers: int, sizes: MACSizes) -> None:
        super().__init__()
        state, self.features = sizes.state, features
        self.around = Neighbourhoods(features.channels, sizes.code) if sizes.code else nn.Identity()
        self.stem = nn.Linear(sizes.code * (2 * _REACH + 1) ** 2 or features.channels, state)
        # The stem sees too little around a cell to tell where it is.
        self.rows, self.columns = (nn.Parameter(0.5 * torch.randn(size, state)) for size in features.size)
        self.blanks = nn.Parameter(torch.randn(sizes.blanks, state)) if sizes.blanks else None
        self.first_control, self.first_memory = (nn.Parameter(torch.zeros(state)) for _ in range(2))
        self.to_control, self.to_memory = nn.Linear(2 * state, state), nn.Linear(2 * state, state)
        self.from_memory, self.from_knowledge = nn.Linear(state, state), nn.Linear(state, 2 * state)
        self.from_interaction = nn.Linear(state, state, bias=False)
        self.word_score, self.place_score = (
            nn.Parameter(torch.full((state,), gain * state**-0.5)) for gain in (1, _PLACE_GAIN)
        )
        self.dropout = nn.Dropout(sizes.dropout)
        self.head = RandomHead(2 * state, state, answers)

    def forward(
        self, question: ReadQuestion, seen: FeatureMaps, image_of: Int[Tensor, "questions"], weight: Weight
    ) -> Float[Tensor, "questions answers"]:
        """Logits."""
        maps = elu(self.stem(self.around(seen.permute(0, 2, 3, 1))))
        knowledge = self.dropout(maps + self.rows[:, None] + self.columns).flatten(1, 2)
        if self.blanks is not None:
            knowledge = torch.cat([knowledge, self.blanks.expand(len(knowledge), -1, -1)], 1)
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
