"""CBNS's answers about photographs: the draws' results pass through a speaker, and objects have boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from jaxtyping import Float
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import one_hot, pad

from cbns.domains.boxes.geometry import middles
from cbns.domains.data.batch import Batch
from cbns.domains.data.naming import NamingVocabulary
from cbns.domains.data.splits import Question, Split
from cbns.executors.domain import Boxes
from cbns.executors.programs import OBJECT, SET
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.cbns import CBNSPredictive, Vote
from cbns.inference.predictive.drawn import Drawn, steps_of
from cbns.inference.predictive.prediction import Prediction
from cbns.inference.predictive.speaker import Heard, Reading, Speaker
from cbns.inference.predictive.traces import PosteriorTrace
from cbns.models.perception.screen import proposal_slots

INTERVAL = 0.9
_LISTED = 1e-4  # the least probability
_FULL = 0.8  # of the proposals' slots, or of the missed objects', beyond which some objects have had no room
_SUREST = 1 - 1e-6


@dataclass(frozen=True)
class BoxPredictive(CBNSPredictive):
    speaker: Speaker | None = None  # None until it is fitted

    def hear(self, split: Split) -> Iterator[Heard]:
        """Every question must have an image."""
        for asked, batch in self.batches(split, False, 1, "hearing answers"):
            drawn = self._drawn(self.traces(asked, batch))
            yield self._heard(drawn, drawn.votes(self.model.domain, None)[2], asked.usable)

    def _vote(self, drawn: Drawn, batch: Batch, questions: Sequence[Question]) -> Vote:
        vote, domain = super()._vote(drawn, batch, questions), self.model.domain
        heard = self._heard(drawn, vote.weights, questions)
        said = (self.speaker or Speaker.fit(domain, [], [])).answers(domain, heard)
        return vote._replace(best=said.argmax(-1), said=said)

    def _heard(
        self, drawn: Drawn, weights: Float[np.ndarray, "draws questions"], questions: Sequence[Question]
    ) -> Heard:
        domain = self.model.domain
        composing = [
            token.operation
            for token in domain.tokens
            if token.argument in domain.relations or not set(token.inputs) <= {SET, OBJECT}
        ]
        lost = steps_of(domain, drawn.programs, ["unexpressed"]).cpu()
        unread = torch.tensor([bool(self.model.vocabulary.unresolved(one.words)) for one in questions])
        signs = {
            Reading.COMPOSED: steps_of(domain, drawn.programs, composing).any(-1).cpu(),
            Reading.FAILED: drawn.failed.cpu(),
            Reading.PARTIAL: lost.any(-1) | unread,
            Reading.FOREIGN: lost[..., :2].any(-1),
        }
        readings = torch.stack([reading * sign for reading, sign in signs.items()]).amax(0)
        shares = one_hot(readings, len(Reading)) * torch.from_numpy(weights / self.draws).float()[..., None]
        tally = shares.permute(1, 2, 0) @ one_hot(drawn.guesses.cpu().T, len(domain.answers)).float()
        return Heard(tally, torch.tensor([self._subject(question) for question in questions]))

    def _subject(self, question: Question) -> int:
        domain, named = (
            self.model.domain,
            cast(NamingVocabulary, self.model.vocabulary).mentioned(question.words),
        )
        value = domain.token(named[0].token).argument if len(named) == 1 else None
        return 1 + domain.classes.index(value) if value in domain.classes else 0

    def _finished(
        self, prediction: Prediction, vote: Vote, row: int, asked: QuestionBatch, trace: PosteriorTrace
    ) -> Prediction:
        assert vote.said is not None and trace.batch.image_of is not None
        said, answers, image = vote.said[row], self.model.domain.answers, int(trace.batch.image_of[row])
        is_count, reasons = str(prediction.answer).isdigit(), [*filter(None, [prediction.reason])]
        reasons += self._past_limits(prediction, trace, image)
        listed = np.argsort(-said, kind="stable")[: max(np.count_nonzero(said >= _LISTED), 1)]
        return replace(
            prediction,
            confidence=min(float(said.max()), _SUREST),
            probabilities={answers[number]: float(said[number]) for number in listed},
            abstain=bool(reasons),
            reason="; ".join(reasons) or None,
            interval=count_interval(said[[answer.isdigit() for answer in answers]]) if is_count else None,
            boxes=self._boxes(prediction, asked, trace, image) if asked.pictures else None,
        )

    def _past_limits(self, prediction: Prediction, trace: PosteriorTrace, image: int) -> Iterator[str]:
        """A count that is cut short would otherwise look like any other."""
        domain, exists = self.model.domain, trace["scene.exists"][:, image].mean(0)
        room, most = proposal_slots(domain), cast(Boxes, domain.layout).most_counted
        if trace.batch.images is None or not any(
            step.operation == "count" for step in domain.program(prediction.program)
        ):
            return
        # Before any later filter, which would hide that the detector had found all that it can.
        of_a_kind = [
            len(step.result)
            for step in prediction.steps
            if isinstance(step.result, tuple)
            and domain.token(step.operation).argument in (*domain.classes, *domain.groups)
        ]
        if max(exists[:room].mean(), exists[room:].mean()) > _FULL:
            yield f"the image has about the limit of {int(_FULL * room)} objects, and there may be many more"
        elif most and max(of_a_kind, default=0) > most:
            yield f"the model counts up to {most} of a kind, and there may be many more"

    def _boxes(
        self, prediction: Prediction, asked: QuestionBatch, trace: PosteriorTrace, image: int
    ) -> tuple[tuple[float, float, float, float] | None, ...]:
        size = torch.tensor(asked.pictures[prediction.image].source_size * 2)
        boxes = (trace.batch.features.boxes[image].cpu() * size).double().round(decimals=1).tolist()
        return tuple(tuple(boxes[one.slot]) if one.slot < len(boxes) else None for one in prediction.objects)

    def _slot_centres(
        self, asked: QuestionBatch, batch: Batch, trace: PosteriorTrace
    ) -> Float[Tensor, "images slots 2"]:
        """A missed object has none."""
        if batch.images is None:
            return super()._slot_centres(asked, batch, trace)
        assert batch.sizes is not None
        centres = middles(trace.batch.features.boxes) * batch.sizes[:, None]
        return pad(centres, (0, 0, 0, self.model.domain.layout.slots - centres.shape[1]), value=torch.nan)


def count_interval(chances: Float[np.ndarray, "counts"]) -> tuple[int, int]:
    """The shortest that holds `INTERVAL` and the likeliest count. Of several, the likeliest."""
    below = np.r_[0, np.cumsum(chances / chances.sum())]
    low, high = np.indices((len(chances),) * 2)
    held = below[high + 1] - below[low]
    enough = (held >= INTERVAL) & (low <= chances.argmax()) & (chances.argmax() <= high)
    best = np.where(enough, high - low - held / 2, np.inf).argmin()
    return int(low.flat[best]), int(high.flat[best])
