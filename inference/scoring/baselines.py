"""The two baselines that never look at the image: the commonest answer, and a guess from the question."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.domains.data.splits import Question, Split
from cbns.executors.domain import Domain

_FEATURES = 2**13
_MOST_QUESTIONS = 20_000
_INVERSE_PENALTY = 3.0


class Baselines(NamedTuple):
    """Fitted with a run and stored in it, so that they can be scored without the training data."""

    majority: Int[Tensor, ""]  # into the domain's answers
    weight: Float[Tensor, "answers features"]  # of a logistic regression on runs of up to three words
    bias: Float[Tensor, "answers"]

    @classmethod
    def fit(cls, split: Split) -> "Baselines | None":
        from sklearn.linear_model import LogisticRegression  # slow to import

        answers = split.domain.answers
        questions = [question for question in split if question.answer in answers]
        if not questions:
            return None
        labels = np.array([answers.index(question.answer or "") for question in questions])
        majority = np.bincount(labels).argmax()
        weight, bias = torch.zeros(len(answers), _FEATURES), torch.full((len(answers),), -torch.inf)
        bias[majority] = 0
        rows = np.random.default_rng(0).permutation(len(labels))[:_MOST_QUESTIONS]
        if len(set(labels[rows])) > 1:
            fitted = LogisticRegression(solver="newton-cg", tol=1e-3)
            # Weights stand in for the penalty's argument, whose name differs between releases.
            fitted.fit(
                _features([questions[row] for row in rows]),
                labels[rows],
                np.full(len(rows), _INVERSE_PENALTY),
            )
            scored = fitted.classes_[-len(fitted.coef_) :]  # of two answers, only the second has weights
            bias[fitted.classes_] = 0
            weight[scored], bias[scored] = (
                torch.tensor(a).float() for a in (fitted.coef_, fitted.intercept_)
            )
        return cls(torch.tensor(majority), weight, bias)

    def answers(self, domain: Domain, questions: Sequence[Question]) -> dict[str, list[str]]:
        guesses = (_features(questions) @ self.weight.numpy().T + self.bias.numpy()).argmax(-1)
        return {
            "majority": [domain.answers[self.majority]] * len(questions),
            "question_only": [domain.answers[guess] for guess in guesses],
        }


def _features(questions: Sequence[Question]) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    hasher = HashingVectorizer(n_features=_FEATURES, ngram_range=(1, 3), token_pattern=r"\S+")
    return hasher.transform(" ".join(("<start>", *question.words, "<end>")) for question in questions)
