"""Answers questions by running the model under draws from the guide, one bounded batch at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyro
import torch
from jaxtyping import Float, Int
from pyro import poutine
from torch import Tensor
from tqdm.auto import tqdm

from cbns.domains.batch import Batch
from cbns.domains.dataset import Question, Split
from cbns.domains.text import Words
from cbns.executors.domain import Grid
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.guides.cbns_guide import CBNSGuide
from cbns.inference.beam_search import beam_search
from cbns.inference.confidence import LOW_P_VALID, answer_counts, answer_probabilities, confidence
from cbns.inference.evidence import Evidence, in_batches
from cbns.inference.prediction import Prediction
from cbns.inference.randomness import KeyedNoise, seeded
from cbns.inference.reasons import Reasons, Sites, typical_draws
from cbns.models.cbns_model import CBNSModel

MAX_DRAWS = 100_000
BEAM_WIDTH = 3
_DRAWS_AT_ONCE = 200
_RUNS_AT_ONCE = 20_000  # draws times questions
_BEAM_DRAWS, _BEAM_QUESTIONS = 16, 256


@dataclass(frozen=True)
class PosteriorPredictive:
    model: CBNSModel
    guide: CBNSGuide
    draws: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.draws <= MAX_DRAWS:
            raise InputError(f"draws must be from 1 to {MAX_DRAWS:,}, not {self.draws}")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def predict(self, split: Split, gold_scenes: bool) -> Iterator[Prediction]:
        """One prediction for each question, in order."""
        with tqdm(total=len(split), desc="predicting", unit="question", delay=2, mininterval=1) as progress:
            for evidence in in_batches(
                split, gold_scenes, _RUNS_AT_ONCE // max(min(self.draws, _DRAWS_AT_ONCE), 50)
            ):
                answered = iter(self._answered(evidence) if evidence.usable else ())
                unusable = [question for question in evidence.questions if question.image in evidence.faults]
                parses = iter(self.parse([question.words for question in unusable]))
                for question in evidence.questions:
                    fault = evidence.faults.get(question.image)
                    yield (
                        next(answered) if fault is None else _unanswered(question, fault, next(parses)[0][0])
                    )
                progress.update(len(evidence.questions))

    @torch.no_grad()
    def parse(self, questions: Sequence[Words], width: int = BEAM_WIDTH) -> list[list[tuple[Program, float]]]:
        """Each question's likeliest programs, with their probabilities."""
        with seeded(self.device, self.seed, "beam"):
            weights = self.guide.parser().sample((_BEAM_DRAWS,))
        distinct, found = list(dict.fromkeys(questions)), {}
        for start in range(0, len(distinct), _BEAM_QUESTIONS):
            some = distinct[start : start + _BEAM_QUESTIONS]
            words = self.model.parser.vocabulary.encode(some).to(self.device)
            programs, log_probs = beam_search(self.model.parser, words, weights, width)
            for question, beam, probs in zip(some, programs.cpu(), log_probs.exp().tolist(), strict=True):
                found[question] = [
                    (self.model.domain.decode(ids), p) for ids, p in zip(beam, probs, strict=True) if p
                ]
        return [found[question] for question in questions]

    @torch.no_grad()
    def sites(self, evidence: Evidence, batch: Batch, chunk: int = 0) -> Sites:
        """One chunk of the draws, with the axes (draws, rows, ...)."""
        keys: dict[str, Sequence[object]] = {
            "questions": [question.words for question in evidence.usable],
            "images": evidence.fingerprints(),
        }
        noise = KeyedNoise(
            {p: [(self.seed, chunk, key) for key in own] for p, own in keys.items()}, self.device
        )
        with self._draws(chunk), noise:
            weights = poutine.trace(self.guide).get_trace(batch)
            trace = poutine.trace(poutine.replay(self.model, trace=weights)).get_trace(batch)
        return {
            name: site["value"].expand(site["fn"].shape())
            for name, site in poutine.util.prune_subsample_sites(trace).nodes.items()
            if site["type"] == "sample" and name not in weights
        }

    @torch.no_grad()
    def weight_sizes(self, gold_scenes: bool) -> dict[str, Float[np.ndarray, "draws"]]:
        """By site, the root mean square of each draw that `predict` uses."""
        nothing = torch.empty(0, device=self.device)
        sizes = defaultdict(list)
        for chunk in self._chunks:
            with self._draws(chunk):
                for site, weight in self.guide(
                    Batch(words=nothing, images=None if gold_scenes else nothing)
                ).items():
                    sizes[site].append(weight.flatten(1).square().mean(1).sqrt())
        return {site: torch.cat(parts).cpu().numpy() for site, parts in sizes.items()}

    @property
    def _chunks(self) -> range:
        return range(-(-self.draws // _DRAWS_AT_ONCE))

    @contextmanager
    def _draws(self, chunk: int) -> Iterator[None]:
        """Seeded by the chunk alone, so that every batch meets the same weights."""
        draws = min(self.draws - chunk * _DRAWS_AT_ONCE, _DRAWS_AT_ONCE)
        with seeded(self.device, self.seed, chunk), pyro.plate("draws", draws, dim=-2, device=self.device):
            yield

    def _answered(self, evidence: Evidence) -> list[Prediction]:
        domain, questions = self.model.domain, evidence.usable
        words = self.model.parser.vocabulary.encode([question.words for question in questions])
        batch = replace(evidence.batch(domain), words=words).to(self.device)
        assert batch.image_of is not None
        first = self.sites(evidence, batch)
        outcomes = [
            _outcomes(self.sites(evidence, batch, chunk) if chunk else first) for chunk in self._chunks
        ]
        answers, guesses = torch.cat(outcomes, 1)

        invalid = len(domain.answers)
        draws = answers.T.cpu().numpy().astype(np.min_scalar_type(invalid))
        counts = np.stack([answer_counts(row, invalid) for row in draws])
        # Where no draw ran, or valid draws tie, the failed draws' guesses decide.
        best = (
            counts * (self.draws + 1) + [answer_counts(row, invalid) for row in guesses.T.cpu().numpy()]
        ).argmax(-1)
        to_show = np.where(counts.sum(-1) / self.draws < LOW_P_VALID, invalid, best)
        eligible = answers == torch.from_numpy(to_show).to(self.device)

        reasons: dict[int, Reasons] = {}
        chunk_of = (eligible.byte().argmax(0) // _DRAWS_AT_ONCE).tolist()
        for chunk in sorted(set(chunk_of)):
            sites = self.sites(evidence, batch, chunk) if chunk else first
            among = eligible.split(_DRAWS_AT_ONCE)[chunk]
            typical = typical_draws(
                domain, sites, batch.image_of, among, self._centres(evidence, batch, sites)
            )
            reasons |= {row: typical[row] for row, own in enumerate(chunk_of) if own == chunk}
        return [self._prediction(q, draws[row], best[row], reasons[row]) for row, q in enumerate(questions)]

    def _prediction(self, question: Question, draws: np.ndarray, best: int, reasons: Reasons) -> Prediction:
        answers = self.model.domain.answers
        counts = answer_counts(draws, len(answers))
        probabilities, p_valid = answer_probabilities(counts).tolist(), int(counts.sum()) / self.draws
        doubts = []
        if unresolved := self.model.parser.vocabulary.unresolved(question.words):
            doubts.append(f"the parser does not know {', '.join(map(repr, unresolved))}")
        if p_valid < LOW_P_VALID:
            doubts.append(f"the question does not fit the image ({reasons.failure()})")
        return Prediction(
            question_index=question.index,
            question=question.text,
            image=question.image,
            answer=answers[best],
            confidence=confidence(probabilities[best], p_valid, bool(unresolved)),
            p_valid=p_valid,
            abstain=bool(doubts),
            reason="; ".join(doubts) or None,
            program=str(reasons.program),
            probabilities={
                answers[i]: probabilities[i] for i in np.argsort(-counts, stable=True) if counts[i]
            },
            steps=reasons.steps,
            objects=reasons.objects,
            draws=draws,
        )

    def _centres(self, evidence: Evidence, batch: Batch, sites: Sites) -> Float[Tensor, "images slots 2"]:
        if batch.objects is not None:
            return batch.objects.centres
        layout = self.model.domain.layout
        if isinstance(layout, Grid):
            cells = torch.cartesian_prod(torch.arange(layout.rows), torch.arange(layout.columns)).flip(-1)
            seen = (cells + 0.5) * layout.cell_pixels
        else:
            seen = sites["scene.centre"].mean(0).cpu()
        sizes = torch.tensor([picture.source_size for picture in evidence.pictures.values()])
        return (seen * (sizes / torch.tensor(layout.image_size))[:, None]).to(self.device)


def _outcomes(sites: Sites) -> Int[Tensor, "2 draws questions"]:
    """Each draw's answer, and what the program gives if it is made to go on after a failure."""
    return torch.stack([sites["answer"], sites["result"].argmax(-1)]).int()


def _unanswered(question: Question, reason: str, program: Program) -> Prediction:
    return Prediction(
        question_index=question.index,
        question=question.text,
        image=question.image,
        answer=None,
        confidence=0.0,
        p_valid=None,
        abstain=True,
        reason=reason,
        program=str(program),
    )
