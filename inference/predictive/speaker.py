"""p(answer | the program's result): how the answers that people give, or that labels imply, differ from it.

That a question is asked is evidence: people ask about what is there. So no, 0 and a failure have weights.
An answer is then the result itself, a count that is near it or below it, or one that ignores the image. The
shares of these ways are learned for each kind of result, for each class, and for each way in which a program
can fall short of its question.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.distributions import StudentT
from torch.nn.functional import normalize, pad

from cbns.domains.data.answers import answer_type
from cbns.executors.domain import Domain


class Reading(IntEnum):
    PLAIN = 0
    COMPOSED = 1  # it uses a relation, or compares, joins or negates answers
    FAILED = 2  # the scene does not fit it
    PARTIAL = 3  # it expresses only a part of the question
    FOREIGN = 4  # or nothing of it


# A priori, by reading: the shares of the result, a near count, a far one, a lower one, and a blind answer.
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
_RELEVANCE = 1.0  # and that of a weight's logarithm
_IMAGINARY = 10.0  # answers, by which a blind guess is smoothed
_BY_CLASS = 0.5  # that of a class's own moves, whose tails are heavy: most classes need none, and a few much


class Heard(NamedTuple):
    tally: Float[Tensor, "questions readings answers"]  # the draws' shares, by their reading and their result
    subject: Int[Tensor, "questions"]  # 1 more than the one class that a question names, or else 0


class Speaker(NamedTuple):
    """The first move is the logarithm of a result's weight, and the rest are the ways' logits."""

    moves: Float[Tensor, "readings kinds moves"]
    by_class: Float[Tensor, "subjects kinds moves"]  # what is added to those of a plain reading
    blind: Float[Tensor, "2 types outcomes"]  # if not foreign and if so; the last is outside the domain

    @classmethod
    def fit(cls, domain: Domain, batches: Sequence[Heard], answers: Sequence[str]) -> "Speaker":
        """The mode of the posterior. With no answers, it is the prior's."""
        nothing = torch.zeros(0, len(Reading), len(domain.answers)), torch.zeros(0, dtype=torch.long)
        heard = Heard(*map(torch.cat, zip(nothing, *batches, strict=True)))
        types, kinds, tally = _types(domain), _kinds(domain), heard.tally
        said = torch.tensor([(*domain.answers, answer).index(answer) for answer in answers], dtype=torch.long)
        foreign = torch.stack([tally[:, : Reading.FOREIGN].sum(1), tally[:, Reading.FOREIGN]])
        counted = torch.zeros(2, int(types.max()) + 1, len(types) + 1)
        counted.index_add_(2, said, (foreign @ torch.eye(counted.shape[1])[types]).mT)
        blind = normalize(counted + _IMAGINARY * _first_guess(domain), 1, -1)

        type_of = torch.zeros(int(kinds.max()) + 1, dtype=torch.long).index_put((kinds,), types)
        denials = torch.stack(
            [torch.arange(len(type_of)) == kinds[domain.answers.index(a)] for a in ("no", "0")]
        )
        ways, failed = _FIRST_SHARES.shape[1], (torch.arange(len(Reading)) == Reading.FAILED)[:, None]
        shapes = [
            (len(Reading), counted.shape[1], ways),
            (len(Reading), len(type_of), ways),
            (len(Reading), 2),
            (),
        ]
        by_type, by_result, of_denials, of_failure = free = [
            torch.zeros(one, requires_grad=True) for one in shapes
        ]
        own = torch.zeros(len(domain.classes), len(type_of), 1 + ways, requires_grad=True)
        optimizer = torch.optim.LBFGS([*free, own], max_iter=200, line_search_fn="strong_wolfe")
        question, reading, result = drawn = tally.nonzero(as_tuple=True)
        guessed = blind[(reading == Reading.FOREIGN).long(), types[result], said[question]]
        chances = torch.cat([_ways(domain)[:, result, said[question]], guessed[None]]).T

        def speaker() -> "Speaker":
            logits = _FIRST_SHARES.log()[:, None] + _BY_TYPE * by_type[:, type_of] + _BY_RESULT * by_result
            relevance = _RELEVANCE * (of_denials @ denials.float() + failed * of_failure)
            return cls(
                torch.cat([relevance[..., None], logits], -1), pad(_BY_CLASS * own, (0, 0, 0, 0, 1, 0)), blind
            )

        def loss() -> Tensor:
            optimizer.zero_grad()
            likelihood = (speaker()._by_way(heard, drawn, kinds) * chances).sum(-1)
            each = torch.zeros(len(said)).index_add(0, question, likelihood)
            total = torch.stack([one.square().sum() / 2 for one in free]).sum() - (each + 1e-9).log().sum()
            total = total - StudentT(3.0).log_prob(own).sub(StudentT(3.0).log_prob(torch.zeros(()))).sum()
            total.backward()
            return total

        with torch.enable_grad():
            optimizer.step(loss)
        return cls(*(field.detach() for field in speaker()))

    def answers(self, domain: Domain, heard: Heard) -> Float[np.ndarray, "questions answers"]:
        """What is left of each row's sum is the chance of an answer that the domain lacks."""
        question, reading, result = drawn = heard.tally.nonzero(as_tuple=True)
        blind = self.blind[(reading == Reading.FOREIGN).long(), _types(domain)[result]]
        ways = torch.cat([_ways(domain)[:, result], blind[None]])
        each = torch.einsum("dw,wda->da", self._by_way(heard, drawn, _kinds(domain)), ways)
        return (
            each.new_zeros(len(heard.tally), each.shape[1])
            .index_add(0, question, each)[:, :-1]
            .double()
            .numpy()
        )

    def _by_way(self, heard: Heard, drawn: tuple[Tensor, ...], kinds: Tensor) -> Float[Tensor, "drawn ways"]:
        """`drawn` are the places in the tally that are not empty. Each question's sum to 1."""
        question, reading, result = drawn
        subject = heard.subject[question] * (reading == Reading.PLAIN)
        moves = self.moves[reading, kinds[result]] + self.by_class[subject, kinds[result]]
        weights = heard.tally[drawn] * moves[:, 0].exp()
        total = torch.zeros(len(heard.tally)).index_add(0, question, weights)
        return (weights / total[question])[:, None] * moves[:, 1:].softmax(-1)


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
    """Small counts are commoner. A foreign question about a value may well have an unknown answer."""
    types, counts = _types(domain), _counts(domain)
    within = normalize(torch.eye(int(types.max()) + 1)[types].T / (1 + (counts - 2).abs()) ** 2, 1, -1)
    of_value = [
        kind in domain.attributes for kind in dict.fromkeys(answer_type(domain, a) for a in domain.answers)
    ]
    outside = torch.tensor([[0.1], [0.8]]) * torch.tensor(of_value) + 0.01
    return torch.cat([within * (1 - outside[..., None]), outside[..., None]], -1)
