"""The small models that CBNS's parser learns from beside its labelled programs. Stages compose them."""

from collections.abc import Callable, Iterable

import pyro
import torch
from jaxtyping import Bool, Float, Int
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.executors.domain import END, Domain
from cbns.executors.interpreter import execute
from cbns.models.cbns import CBNSModel
from cbns.models.parameters import module
from cbns.models.parsers.reconstructors import as_target
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parts import Parts
from cbns.models.perception.scenes import given_scene

_WITHHELD = 0.2

Term = Callable[[CBNSModel, Batch, SequenceDistribution], None]


def composed(model: CBNSModel, terms: Iterable[Term], batch: Batch) -> None:
    """The generative story, and then each term under the same draw of the parser's weights."""
    if parses := model(batch):
        for term in terms:
            term(model, batch, parses)


def question_terms(parts: Parts) -> list[Term]:
    """Those of Eq. 4 and Eq. 5 that are switched on. Both ask the decoder to remember what was asked."""
    return [
        term
        for term, weight in ((reconstruction, parts.reconstructor), (agreement, parts.agreement))
        if weight
    ]


def reconstruction(model: CBNSModel, batch: Batch, parses: SequenceDistribution) -> None:
    """Eq. 4: log p(question | the decoder's states)."""
    if batch.programs is not None and batch.words is not None and model.reconstructor:
        reading, words = parses.observing(batch.programs), batch.words
        again = module("reconstructor", model.reconstructor)(
            reading, words.expand(*reading.shape, -1).flatten(0, -2)
        )
        _for_labelled(model, batch, "question", model.parts.reconstructor * again.view(reading.shape))


def agreement(model: CBNSModel, batch: Batch, parses: SequenceDistribution) -> None:
    """Eq. 5: minus the squared distance between the encoder's and the decoder's last states."""
    if batch.programs is not None:
        reading = parses.observing(batch.programs)
        _for_labelled(
            model, batch, "agreement", -model.parts.agreement * reading.agreement_loss().view(reading.shape)
        )


def wording(model: CBNSModel, batch: Batch) -> None:
    """p(question | program). Some programs are withheld, so that the same network learns p(question)."""
    assert model.checker is not None and batch.programs is not None and batch.words is not None
    withheld = torch.rand(batch.questions, 1, device=batch.words.device) < _WITHHELD
    with model.questions(batch):
        questions = module("checker", model.checker)(batch.programs.masked_fill(withheld, END))
        pyro.sample("question", questions, obs=as_target(batch.words))


def answer_likelihood(model: CBNSModel, batch: Batch, parses: SequenceDistribution) -> None:
    """log p(answer | question, scene), with the latent program summed over the beam."""
    if beams := batch.beams:
        each = parses.of(beams.words).log_prob(beams.programs)
        by_question = each.new_full(beams.places.shape, -torch.inf).masked_scatter(beams.places, each)
        pyro.factor("answer_loss", beams.scale * by_question.logsumexp(-1).sum())


def answer_reward(model: CBNSModel, batch: Batch, parses: SequenceDistribution) -> None:
    """1 for a right answer (Yi et al. 2018). The guide draws the program, by `try_programs`."""
    if asked := batch.answered:
        with answered_plate(model, asked):
            program = try_programs(asked, parses)
            pyro.factor("reward", gives_answer(model.domain, program, asked).float())


def answered_plate(model: CBNSModel, asked: Batch) -> pyro.plate:
    return model.plate("answered", asked.questions, asked.total_questions)


def try_programs(asked: Batch, parses: SequenceDistribution) -> Int[Tensor, "questions steps"]:
    """Masked, as REINFORCE has no KL. Dropout would differ between drawing a program and scoring it."""
    assert asked.words is not None
    with poutine.mask(mask=False):
        return pyro.sample("tried_program", parses.of(asked.words, dropout=False))


def gives_answer(
    domain: Domain, programs: Int[Tensor, "... questions steps"], asked: Batch
) -> Bool[Tensor, "... questions"]:
    assert asked.objects is not None
    with poutine.block():
        execution = execute(domain, programs, given_scene(domain, asked.objects))
    return (execution.invalid_at == 0) & (execution.result.argmax(-1) == asked.answers)


def _for_labelled(
    model: CBNSModel, batch: Batch, name: str, log_factor: Float[Tensor, "... questions"]
) -> None:
    plate = model.plate(f"{name}_rows", batch.questions, batch.total_questions)
    with plate, poutine.mask(mask=True if batch.labelled is None else batch.labelled):
        pyro.factor(name, log_factor)
