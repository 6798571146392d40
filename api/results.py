"""The one result type: a prediction for each question, which can also be read by column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from jaxtyping import Bool, Float

from cbns.domains.data.files import Folder
from cbns.domains.data.splits import Split, row_numbers
from cbns.domains.data.text import split_words
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.inference.predictive.calibration import Calibration, required
from cbns.inference.predictive.outside import Answer, outside_predictions
from cbns.inference.predictive.prediction import Prediction, Step, answer_table
from cbns.inference.predictive.programs import with_programs
from cbns.runs.origin import Origin
from cbns.runs.saved_result import Contents, read_result, write_result

if TYPE_CHECKING:
    import pandas as pd

    from cbns.analysis.arviz_export import Loo
    from cbns.analysis.curves import Curves
    from cbns.analysis.plots import Figure
    from cbns.inference.scoring.metrics import Number

_COLUMNS = (
    "question_index",
    "question",
    "image",
    "answer",
    "confidence",
    "p_valid",
    "abstain",
    "reason",
    "program",
    "paper_score",
)


@dataclass(frozen=True, repr=False, eq=False)
class Result(Sequence[Prediction]):
    """What `predict` returns: one `Prediction` for each question, which can also be read by column.

    `result[i]` is one prediction. A slice, a list of rows or a mask gives a smaller result.

    Attributes:
        domain: What the questions are about.

    Example:
        ```python
        result = model.predict(data["val"])
        print(result.confidence.mean(), result[result.abstain].reason)
        ```
    """

    domain: Domain
    _predictions: Sequence[Prediction]
    _observed: Sequence[str | None]
    _weight_sizes: Mapping[str, Float[np.ndarray, "draws"]]
    _origin: Origin

    @classmethod
    def from_answers(
        cls,
        split: Split,
        answers: Iterable[Answer | Mapping[Answer, float] | None],
        confidence: Iterable[float] | None = None,
        *,
        abstain: Iterable[bool] | None = None,
        name: str = "another system",
        seed: int = 0,
    ) -> "Result":
        """Another system's predictions, so that `compare` can set them beside ours.

        Args:
            split: The questions that it answered.
            answers: One for each question: an answer, a dictionary of answers and their probabilities, a row
                of the probabilities of `domain.answers`, or None if it had no image.
                The probability that is left is spread over the other answers.
            confidence: For each question, the chance that its answer is right. By default this is the
                answer's probability, and 1 for an answer that comes without one.
            abstain: For each question, whether the system would rather not answer.
            name: What a comparison calls its method.
            seed: The seed that it was trained with, by which a comparison pairs runs.

        Example:
            ```python
            val = data["val"]
            always_no = cbns.Result.from_answers(val, ["no"] * len(val), [0.6] * len(val))
            cbns.compare({"CBNS": model.predict(val), "always no": always_no})
            ```
        """
        predictions = outside_predictions(split, answers, confidence, abstain)
        origin = Origin(split=split, method=str(name), training_seed=int(seed))
        return cls(split.domain, predictions, [question.answer for question in split], {}, origin)

    def save(self, path: Folder, *, force: bool = False) -> None:
        """Write the predictions, their draws and how they were made. The model and the images are left out.

        Args:
            path: A folder, which is made if need be.
            force: Replace a result that is there.

        Example:
            ```python
            result.save("val-result")
            ```
        """
        contents = Contents(self.domain, self._predictions, self._observed, self._weight_sizes, self._origin)
        write_result(Path(path).expanduser(), contents, force)

    @classmethod
    def load(cls, path: Folder) -> "Result":
        """Open what `save` wrote. It has all but `loo`, `uncertainty` and whatever else runs the model.

        Args:
            path: The folder.

        Example:
            ```python
            result.save("val-result")
            result = cbns.Result.load("val-result")
            ```
        """
        return cls(*read_result(Path(path).expanduser()))

    def __getstate__(self) -> dict[str, Any]:
        """The model and the images do not travel to another process."""
        return vars(self) | {"_origin": self._origin.detached()}

    @property
    def answer(self) -> list[str | None]:
        """Each question's answer. It is None where the image or the scene could not be used."""
        return [prediction.answer for prediction in self]

    @property
    def confidence(self) -> Float[np.ndarray, "questions"]:
        """For each question, the probability that its answer is right."""
        return np.array([prediction.confidence for prediction in self])

    @property
    def p_valid(self) -> Float[np.ndarray, "questions"]:
        """For each question, the probability that it makes sense for its image. NaN without an answer."""
        return np.array([prediction.p_valid for prediction in self], float)

    @property
    def paper_score(self) -> Float[np.ndarray, "questions"]:
        """CBNS's Eq. 14, which is no probability. NaN where there is no answer, or no symbolic scene."""
        return np.array([prediction.paper_score for prediction in self], float)

    @property
    def abstain(self) -> Bool[np.ndarray, "questions"]:
        """For each question, whether its answer is only a guess."""
        return np.array([prediction.abstain for prediction in self], bool)

    @property
    def reason(self) -> list[str | None]:
        """For each question, why the model abstains, or None if it does not."""
        return [prediction.reason for prediction in self]

    @property
    def program(self) -> list[str]:
        """For each question, the printed program behind its answer."""
        return [prediction.program for prediction in self]

    @property
    def steps(self) -> list[tuple[Step, ...]]:
        """For each question, the steps of that program with their results."""
        return [prediction.steps for prediction in self]

    def curves(self) -> "Curves":
        """The reliability, ROC and risk-coverage curves of the confidences, each as a table.

        They need questions with true answers.

        Example:
            ```python
            print(result.curves().risk_coverage)
            ```
        """
        from cbns.analysis.curves import curves_of

        return curves_of([self])

    def plot(self) -> "Figure":
        """Draw the three `curves` side by side.

        Example:
            ```python
            result.plot().savefig("curves.png")
            ```
        """
        from cbns.analysis.curves import plot_curves

        return plot_curves({"": self.curves()})

    def explain(self, row: int) -> "Figure":
        """Draw each step of one answer over its image. For neural modules, their attention is drawn too.

        Args:
            row: The question's position in this result.

        Example:
            ```python
            least_sure = result.confidence.argmin()
            result.explain(least_sure).savefig("why.png")
            ```
        """
        from cbns.analysis.explanation import explanation

        prediction, origin = self._predictions[row], self._origin
        seen = prediction.image in origin.split.images and prediction.answer is not None
        picture = origin.split.picture(prediction.image) if seen else None
        attention = []
        if seen and prediction.steps:
            attention = with_programs(origin.predictive()).attention(origin.split[[row]], prediction.program)
        return explanation(prediction, self.domain, picture, attention)

    def answer_sets(self, coverage: float = 0.9) -> list[tuple[str, ...]]:
        """For each question, a set of answers that holds the true one with a chance that you choose.

        The model must have been calibrated before it predicted. The chance is over new images like the
        held-out ones, and is no promise about any one question.

        Args:
            coverage: The least chance, above 0 and below 1. A higher one needs more calibration images.

        Returns:
            A tuple of answers for each question, with the likeliest first.

        Example:
            ```python
            result = model.calibrate(data["test"]).predict(data["val"])
            print(result.answer_sets(coverage=0.9)[0])
            ```
        """
        return list(map(self._calibration().answer_sets(self.domain, coverage), self))

    def selective(self, max_error: float = 0.01) -> "Result":
        """A copy that abstains until the other answers are wrong at most so often, with 95% confidence.

        The model must have been calibrated before it predicted. If the held-out images cannot show so low a
        rate, every answer becomes an abstention.

        Args:
            max_error: The highest error rate to allow. 0.01 needs at least 459 calibration images, and 0.05
                needs 90.

        Example:
            ```python
            safe = model.calibrate(data["test"]).predict(data["val"]).selective(max_error=0.05)
            print(safe[~safe.abstain].answer)
            ```
        """
        return replace(self, _predictions=list(map(self._calibration().selective(max_error), self)))

    def _calibration(self) -> Calibration:
        return required(self._origin.state.calibration, self._origin.draws, self._origin.gold_scenes)

    def to_frame(self) -> "pd.DataFrame":
        """A table with one row for each question.

        Where the data has answers, it also has the columns `true_answer` and `correct`.

        Example:
            ```python
            frame = result.to_frame()
            print(frame.groupby("abstain").correct.mean())
            ```
        """
        import pandas as pd

        frame = pd.DataFrame({name: [getattr(row, name) for row in self] for name in _COLUMNS})
        if any(self._observed):
            scored = zip(self.answer, self._observed, strict=True)
            frame["true_answer"] = self._observed
            frame["correct"] = pd.array(
                [ours == true if ours and true else None for ours, true in scored], "boolean"
            )
        return frame

    def distance_from(self, other: "Result") -> float:
        """The total variation between two results' answer probabilities, averaged over the questions.

        Args:
            other: A result for the same questions, in the same order.

        Returns:
            A number from 0, if the probabilities are the same, to 1.

        Example:
            ```python
            sampling_noise = result.distance_from(model.predict(data["val"], seed=1))
            ```
        """
        if not isinstance(other, Result):
            raise InputError(f"expected what predict returns, not {type(other).__name__}")
        if _asked(self) != _asked(other):
            raise InputError("the results are for different questions, so they cannot be compared")
        pairs = [(a, b) for a, b in zip(self, other, strict=True) if a.answer and b.answer]
        if not pairs:
            raise InputError("no question was answered in both results")
        ours, theirs = (answer_table(self.domain, rows) for rows in zip(*pairs, strict=True))
        return float(np.abs(ours - theirs).sum(-1).mean() / 2)

    def to_arviz(self, *, weights: bool = False, programs: bool = False, scenes: bool = False) -> Any:
        """The draws of the questions that were answered, as `InferenceData`, or a `DataTree` in ArviZ 1.

        An answer is a position in the list that `answer` has as its attribute `labels`, which ends in
        `invalid`. An observed answer that is missing or outside the domain is -1. The posterior holds each
        draw's accuracy, and `constant_data` the ELBO's history and each random layer's noise and scale.

        Args:
            weights: Also export the weights, which can be large.
            programs: Also export each draw's programs, as positions in their `labels`.
            scenes: Also export each draw's scenes, likewise. An empty slot is -1.

        Example:
            ```python
            draws = result[:20].to_arviz()
            print(draws.posterior_predictive["answer"].shape)
            ```
        """
        from cbns.analysis.posterior_draws import to_arviz

        return to_arviz(self, weights, programs, scenes)

    def loo(self) -> "Loo":
        """Estimate how well each fitted answer would be predicted if it were left out, by PSIS leave-one-out.

        It applies only to answers that perception's random weights were fitted on, with a KL weight of 1 and
        at least 100 draws. For held-out questions, use `log_score`.

        Example:
            ```python
            model = cbns.CBNS(data.domain).fit(data["train"])
            loo = model.predict(data["train"][:50]).loo()
            print(loo.elpd, loo.pareto_k.max())
            ```
        """
        from cbns.analysis.posterior_draws import loo

        return loo(self)

    def log_score(self) -> "Number":
        """The mean log probability of the true answers. Higher is better, and 0 is the best.

        Returns:
            A `float` that also has a 95% interval, from `low` to `high`.

        Example:
            ```python
            score = result.log_score()
            print(f"{score:.3f}, from {score.low:.3f} to {score.high:.3f}")
            ```
        """
        from cbns.analysis.posterior_draws import log_score

        return log_score(self)

    def uncertainty(self) -> "pd.DataFrame":
        """For each question, the chance that two draws disagree, split by its source and its kind.

        Returns:
            A table with a row for each question. `parser_epistemic` and `perception_epistemic` come from the
            weights. `parser_aleatoric` comes from the draw of the program, and `perception_aleatoric` from
            that of the scene or the modules' answer. `total` is their sum.

        Example:
            ```python
            print(result[:20].uncertainty().mean())
            ```
        """
        from cbns.analysis.posterior_draws import uncertainty

        return uncertainty(self)

    @overload
    def __getitem__(self, rows: int) -> Prediction: ...
    @overload
    def __getitem__(self, rows: slice | Iterable[int]) -> "Result": ...
    def __getitem__(self, rows: int | slice | Iterable[int]) -> "Prediction | Result":
        if not isinstance(rows, slice | Iterable):
            return self._predictions[rows]
        chosen = row_numbers(rows, len(self))
        predictions = [self._predictions[row] for row in chosen]
        observed = [self._observed[row] for row in chosen]
        origin = replace(self._origin, split=self._origin.split[chosen])
        return replace(self, _predictions=predictions, _observed=observed, _origin=origin)

    def __len__(self) -> int:
        return len(self._predictions)

    def _repr_html_(self) -> str:
        from cbns.analysis.pages import result_cell

        return result_cell(self)

    def __repr__(self) -> str:
        unanswered = self.answer.count(None)
        return (
            f"<Result for {len(self):,} questions: {int((~self.abstain).sum()):,} answered, "
            f"{int(self.abstain.sum()) - unanswered:,} abstained, {unanswered:,} without an image or scene>"
        )


def _asked(result: Result) -> list[tuple[object, str]]:
    return [(split_words(prediction.question), prediction.image) for prediction in result]
