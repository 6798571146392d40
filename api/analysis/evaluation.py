"""Scores a model's predictions against a split's answers, programs and scenes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from cbns.domains.data.answers import some_of
from cbns.domains.data.splits import Question, Split
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.prediction import Prediction, probability_of
from cbns.inference.predictive.prob_nmn import ProbNMNPredictive
from cbns.inference.scoring import metrics
from cbns.inference.scoring.baselines import Baselines
from cbns.inference.scoring.coding import Coding, coding_scores
from cbns.inference.scoring.metrics import FEWEST_ERRORS, Discrimination, Estimate, table_line
from cbns.inference.scoring.scene_accuracy import SceneAccuracy, scene_accuracy

_TYPES = {"query": "query_attribute", "equal": "compare_attribute"} | dict.fromkeys(
    ("equal_integer", "less_than", "greater_than"), "compare_number"
)


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    """The scores that `evaluate` gives. It prints as a table.

    A score is an `Estimate`, with a `value` and a 95% interval. An abstention is scored by its best guess.

    Attributes:
        questions: The number of questions in the split.
        scored: How many of them were scored.
        without_answer: How many have no true answer.
        unusable: How many could not be used, for want of an image or of a gold scene.
        first_fault: Why the first of those could not be used.
        abstained: How many of the scored answers are abstentions.
        errors: How many of the scored answers are wrong.
        accuracy: The share of the answers that are right.
        accuracy_by_type: The same for each type of question.
        program_exact_match: The share of the programs that are the data's own, where it has any.
        objects: How well perception sees the labelled objects, for the symbolic methods.
        coding: The scores of `evaluate_coding`, for the NMNs.
        baselines: The accuracy of guesses that never see the image, on the same questions.
        log_score: The mean log probability of the true answers. Higher is better.
        brier: The mean squared gap between the confidence and being right. Lower is better.
        brier_of_constant: The Brier score of the best constant confidence, which is the accuracy.
        calibration_error: The mean gap between confidence and accuracy, over bins of confidence.
        auroc: The chance that a right answer has a higher confidence than a wrong one. It is None unless
            there are both.
        inconclusive: Whether too few errors lie behind the calibration error and the AUROC.
        paper_aurocs: The AUROCs of the CBNS paper's own scores, for answers and for programs.
        unusable_answers: How often the data gives each answer that the domain lacks.
        skipped_programs: How many of the data's programs the domain cannot read. Their questions' answers are
            still scored.
        first_skipped_program: Why the first of those could not be read.

    Example:
        ```python
        accuracy = model.evaluate(data["val"]).accuracy
        print(f"{accuracy.value:.1%}, from {accuracy.low:.1%} to {accuracy.high:.1%}")
        ```
    """

    questions: int
    scored: int
    without_answer: int
    unusable: int  # for want of an image, or of a gold scene
    first_fault: str | None
    abstained: int
    errors: int
    accuracy: Estimate
    accuracy_by_type: dict[str, Estimate]
    program_exact_match: Estimate | None
    objects: SceneAccuracy | None
    coding: Coding | None
    baselines: dict[str, Estimate]  # their accuracy on the same questions, if the run holds them
    log_score: Estimate
    brier: Estimate
    brier_of_constant: float  # of the best constant confidence, which is the accuracy
    calibration_error: Estimate
    auroc: Estimate | None
    inconclusive: bool  # too few errors lie behind the calibration error and the AUROC
    paper_aurocs: dict[str, Discrimination] = {}  # of CBNS's own scores: for answers, and for programs
    unusable_answers: dict[str, int] = {}  # how often each answer was given that the domain lacks
    skipped_programs: int = 0  # that the domain cannot read; their questions' answers are scored
    first_skipped_program: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """All the scores, ready for JSON.

        Example:
            ```python
            print(json.dumps(model.evaluate(data["val"]).to_dict()))
            ```
        """
        return msgspec.to_builtins(self)

    def __repr__(self) -> str:
        shares = {"accuracy": self.accuracy, **{f"  {kind}": e for kind, e in self.accuracy_by_type.items()}}
        shares |= {"program exact match": self.program_exact_match} if self.program_exact_match else {}
        shares |= {f"{name.replace('_', '-')} baseline": e for name, e in self.baselines.items()}
        shares |= self.coding.named() if self.coding else {}
        if self.objects:
            shares["objects found"] = self.objects.found
            shares |= {f"  with the right {name}": e for name, e in self.objects.attributes.items()}
        doubt = "inconclusive" if self.inconclusive else ""
        scores = {
            "log score": (self.log_score, ""),
            "Brier score": (self.brier, f"a constant confidence: {self.brier_of_constant:.4f}"),
            "calibration error": (self.calibration_error, doubt),
            "AUROC": (self.auroc, doubt),
        }
        lines = [
            f"Scored {self.scored:,} of {self.questions:,} questions: {self.errors:,} wrong, "
            f"{self.abstained:,} abstained. Intervals are 95%.",
            *([f"Could not use {self.unusable:,}. The first: {self.first_fault}"] if self.unusable else []),
            *([f"{self.without_answer:,} have no answer to score against."] if self.without_answer else []),
            *self._left_out(),
            "",
            *(
                table_line(name, estimate, "7.2%", f"of {estimate.count:,}")
                for name, estimate in shares.items()
            ),
            *([f"{'false objects':28}{self.objects.false_objects:7,}"] if self.objects else []),
            *(table_line(name, estimate, "7.4f", remark) for name, (estimate, remark) in scores.items()),
            *(score.line(name) for name, score in self._paper_scores().items()),
        ]
        if self.inconclusive:
            lines += [
                "",
                f"Fewer than {FEWEST_ERRORS} errors: the confidences need more or harder questions.",
            ]
        return "\n".join(lines)

    def _left_out(self) -> Iterator[str]:
        if count := sum(self.unusable_answers.values()):
            yield f"{count:,} have an unusable answer, and are not scored: {some_of(self.unusable_answers)}."
        if self.skipped_programs:
            yield (
                f"Skipped {self.skipped_programs:,} programs that the domain cannot read. "
                f"The first: {self.first_skipped_program}"
            )

    def _paper_scores(self) -> dict[str, Discrimination]:
        """Those that have errors to find."""
        named = self.paper_aurocs | (self.objects.paper_aurocs if self.objects else {})
        return {f"  of {name.replace('_', ' ')}": score for name, score in named.items() if score.auroc}


def evaluate(
    predictive: PosteriorPredictive,
    split: Split,
    gold_scenes: bool,
    baselines: Baselines | None,
    recalibrated: Callable[[Prediction], Prediction],
) -> Evaluation:
    split, skipped = split.with_readable_programs()
    unusable_answers = Counter(q.unusable_answer for q in split if q.unusable_answer)
    answered = split[[row for row, question in enumerate(split) if question.answer is not None]]
    hint = "; --coding scores the programs alone" if isinstance(predictive, ProbNMNPredictive) else ""
    if not answered:
        remedy = f"{some_of(unusable_answers)} cannot be used" if unusable_answers else "use predict"
        raise InputError(f"{split.source}: the split has no answers to score against; {remedy}{hint}")
    columns: dict[str, list[Any]] = defaultdict(list)
    scored, first_fault = [], None
    for question, prediction in zip(answered, predictive.predict(answered, gold_scenes), strict=True):
        if prediction.answer is None:
            first_fault = first_fault or prediction.reason
            continue
        scored.append(question)
        for name, value in _scores(split.domain, question, recalibrated(prediction)).items():
            columns[name].append(value)
    if not columns:
        raise InputError(
            f"none of the {len(answered):,} questions could be used. The first: {first_fault}{hint}"
        )

    scores = {name: np.array(column) for name, column in columns.items()}
    correct = scores["correct"]
    cluster = metrics.clusters_of(split.domain, scored)
    programmed = scores["has_program"]
    judged, errors = (correct, scores["confidence"], cluster), int((~correct).sum())
    types = {str(kind): scores["type"] == kind for kind in np.unique(scores["type"])}
    guesses = baselines.answers(split.domain, scored) if baselines else {}
    truth = np.array([question.answer for question in scored])
    images = {question.image for question in scored}
    return Evaluation(
        questions=len(split),
        scored=len(correct),
        without_answer=len(split) - len(answered) - unusable_answers.total(),
        unusable=len(answered) - len(correct),
        first_fault=first_fault,
        abstained=int(scores["abstain"].sum()),
        errors=errors,
        accuracy=metrics.proportion(correct, cluster),
        accuracy_by_type={
            kind: metrics.proportion(correct[rows], cluster[rows]) for kind, rows in types.items()
        },
        program_exact_match=(
            metrics.proportion(scores["exact"][programmed], cluster[programmed]) if programmed.any() else None
        ),
        objects=scene_accuracy(predictive, answered, images)
        if isinstance(predictive, CBNSPredictive) and not gold_scenes
        else None,
        coding=coding_scores(predictive, split) if isinstance(predictive, ProbNMNPredictive) else None,
        baselines={name: metrics.proportion(truth == guessed, cluster) for name, guessed in guesses.items()},
        log_score=metrics.mean(scores["log_score"], cluster),
        brier=metrics.brier(*judged),
        brier_of_constant=float(correct.var()),
        calibration_error=metrics.calibration_error(*judged),
        auroc=metrics.auroc(*judged),
        inconclusive=errors < FEWEST_ERRORS,
        paper_aurocs=_paper_aurocs(scores, cluster) if isinstance(predictive, CBNSPredictive) else {},
        unusable_answers=dict(unusable_answers),
        skipped_programs=len(skipped),
        first_skipped_program=next(iter(skipped), None),
    )


def _paper_aurocs(scores: dict[str, np.ndarray], cluster: metrics.Clusters) -> dict[str, Discrimination]:
    found = {"paper_score": metrics.discrimination(scores["correct"], scores["paper_score"], cluster)}
    if (rows := scores["has_program"]).any():
        judged = (scores["exact"][rows], scores["program_confidence"][rows], cluster[rows])
        found["program_confidence"] = metrics.discrimination(*judged)
    return found


def _scores(domain: Domain, question: Question, prediction: Prediction) -> dict[str, Any]:
    assert question.answer is not None
    program = question.program
    return {
        "correct": prediction.answer == question.answer,
        "confidence": prediction.confidence,
        "abstain": prediction.abstain,
        "log_score": np.log(probability_of(question.answer, prediction, len(domain.answers))),
        "paper_score": prediction.paper_score,
        "program_confidence": prediction.paper_scores and prediction.paper_scores.program,
        "has_program": program is not None and bool(prediction.program),
        "exact": program is not None and prediction.program == str(program),
        "type": question_type(domain, program, question.answer),
    }


def question_type(domain: Domain, program: Program | None, answer: str) -> str:
    """CLEVR's five types; for `is`, the number of relations; without a program, the answer's kind."""
    if program is None:
        kinds = {"yes": "yes_or_no", "no": "yes_or_no"} | dict.fromkeys(domain.values, "query_attribute")
        return "count" if answer.isdigit() else kinds.get(answer, "other")
    if program[-1].operation == "is":
        return f"relations_{sum(token.argument in domain.relations for token in program)}"
    return _TYPES.get(program[-1].operation, program[-1].operation)
