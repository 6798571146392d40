"""p(answer | the program's result): how the answers that people give, or that labels imply, differ from it.

That a question is asked is evidence: people ask about what is there. So no, 0 and a failure have weights.
An answer is then the result itself, a count that is near it or below it, or one that ignores the image. The shares
of these are learned for each kind of result, and for each way in which a program can fall short of its question.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize, pad

from cbns.domains.data.answers import answer_type
from cbns.executors.domain import Domain


class Reading(IntEnum):
    PLAIN = 0
    RELATED = 1  # it uses a relation
    FAILED = 2  # the scene does not fit it
    PARTIAL = 3  # it expresses only a part of the question
    FOREIGN = 4  # or nothing of it


# Before any answer is seen, by reading: the shares of the result, a near count, a far one, a lower one, and any.
_FIRST_SHARES = torch.tensor(
    [
        [0.92, 0.04, 0.015, 0.01, 0.015],
        [0.80, 0.06, 0.02, 0.02, 0.10],
        [0.20, 0.05, 0.05, 0.05, 0.65],
        [0.30, 0.05, 0.05, 0.20, 0.40],
        [0.01, 0.01, 0.01, 0.01, 0.96],
    ]
)
_NEAR, _FAR = 0.4, 1.2  # Laplace scales, in square roots of the count
_BY_TYPE, _BY_RESULT = 1.5, 0.75  # the prior scales of what the logarithms of those shares are moved by
_RELEVANCE = 1.5  # and that of a weight's logarithm
_IMAGINARY = 10.0  # answers, by which a blind guess is smoothed

Tally = Float[Tensor, "questions readings answers"]  # the draws' shares, by their reading and their result


class Speaker(NamedTuple):
    relevance: Float[Tensor, "readings answers"]  # the logarithm of a result's weight
    shares: Float[Tensor, "readings answers ways"]
    blind: Float[
        Tensor, "2 types outcomes"
    ]  # if not foreign and if so; the last outcome is outside the domain

    @classmethod
    def fit(cls, domain: Domain, tally: Tally, answers: Sequence[str]) -> "Speaker":
        """The likeliest shares under a Gaussian prior. With no answers, they are the prior's."""
        types, kinds = _types(domain), _kinds(domain)
        said = torch.tensor([(*domain.answers, answer).index(answer) for answer in answers], dtype=torch.long)
        foreign = torch.stack([tally[:, : Reading.FOREIGN].sum(1), tally[:, Reading.FOREIGN]])
        heard = torch.zeros(2, int(types.max()) + 1, len(types) + 1)
        heard.index_add_(2, said, (foreign @ torch.eye(heard.shape[1])[types]).mT)
        blind = normalize(heard + _IMAGINARY * _first_guess(domain), 1, -1)

        question, reading, result = tally.nonzero(as_tuple=True)
        ways = _ways(domain)[:, result, said[question]]
        guessed = blind[(reading == Reading.FOREIGN).long(), types[result], said[question]]
        chances = torch.cat([ways, guessed[None]]).T * tally[question, reading, result, None]
        moves = [torch.zeros(len(Reading), int(by.max()) + 1, chances.shape[1]) for by in (types, kinds)]
        moves += [torch.zeros(2), torch.zeros(())]
        for move in moves:
            move.requires_grad_()
        optimizer = torch.optim.LBFGS(moves, max_iter=200, line_search_fn="strong_wolfe")
        denials = torch.tensor([[answer == one for one in ("no", "0")] for answer in domain.answers]).float()
        failed = (torch.arange(len(Reading)) == Reading.FAILED)[:, None]

        def speaker() -> "Speaker":
            moved = _BY_TYPE * moves[0][:, types] + _BY_RESULT * moves[1][:, kinds]
            relevance = _RELEVANCE * (denials @ moves[2] + failed * moves[3])
            return cls(relevance, (_FIRST_SHARES.log()[:, None] + moved).softmax(-1), blind)

        def loss() -> Tensor:
            optimizer.zero_grad()
            relevance, shares, _ = speaker()
            weighed = relevance[reading, result].exp() * (chances * shares[reading, result]).sum(-1)
            each = torch.zeros(len(said)).index_add(0, question, weighed) / (tally * relevance.exp()).sum(
                (1, 2)
            )
            total = torch.stack([move.square().sum() / 2 for move in moves]).sum() - (each + 1e-9).log().sum()
            total.backward()
            return total

        optimizer.step(loss)
        return cls(*(field.detach() for field in speaker()))

    def answers(self, domain: Domain, tally: Tally) -> Float[np.ndarray, "questions answers"]:
        """What is left of each row's sum is the chance of an answer that the domain lacks."""
        by_way = normalize(tally * self.relevance.float().exp(), 1, (1, 2))[..., None] * self.shares.float()
        blind = self.blind.float()[(torch.arange(len(Reading)) == Reading.FOREIGN).long()][:, _types(domain)]
        followed = torch.einsum("qaw,wab->qb", by_way[..., :-1].sum(1), _ways(domain))
        return (followed + by_way[..., -1].flatten(1) @ blind.flatten(0, 1))[:, :-1].double().numpy()


def _counts(domain: Domain) -> Int[Tensor, "answers"]:
    """-1 for an answer that is no count."""
    return torch.tensor([int(answer) if answer.isdigit() else -1 for answer in domain.answers])


def _numbered(names: Sequence[object]) -> Int[Tensor, "answers"]:
    numbers: dict[object, int] = {}
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names])


def _types(domain: Domain) -> Int[Tensor, "answers"]:
    return _numbered([answer_type(domain, answer) for answer in domain.answers])


def _kinds(domain: Domain) -> Int[Tensor, "answers"]:
    """No, yes, the counts by their number of binary digits, and each attribute's values."""
    return _numbered(
        [
            int(one).bit_length() if one.isdigit() else domain.attribute_of.get(one, one)
            for one in domain.answers
        ]
    )


def _ways(domain: Domain) -> Float[Tensor, "ways answers outcomes"]:
    """From a result to the answer, in each way but the blind one. Only a count can be near another."""
    counts = _counts(domain)
    same, both = torch.eye(len(counts)), (counts[:, None] >= 0) & (counts >= 0)
    apart = (counts[:, None] - counts).abs() / (counts[:, None].clamp(min=0) + 1).sqrt()
    lower = (counts <= counts[:, None]) / (counts.clamp(min=1) * (1 + 2 * (counts == 0)))
    ways = torch.stack([same, (-apart / _NEAR).exp(), (-apart / _FAR).exp(), lower])
    return pad(normalize(torch.where(both, ways, same), 1, -1), (0, 1))


def _first_guess(domain: Domain) -> Float[Tensor, "2 types outcomes"]:
    """Small counts are commoner. A foreign question about a value may well have an answer of no known kind."""
    types, counts = _types(domain), _counts(domain)
    within = normalize(torch.eye(int(types.max()) + 1)[types].T / (1 + (counts - 2).abs()) ** 2, 1, -1)
    of_value = [
        kind in domain.attributes for kind in dict.fromkeys(answer_type(domain, a) for a in domain.answers)
    ]
    outside = torch.tensor([[0.1], [0.8]]) * torch.tensor(of_value) + 0.01
    return torch.cat([within * (1 - outside[..., None]), outside[..., None]], -1)
