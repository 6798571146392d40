"""The paper's parser, in a domain so small that all its programs can be listed."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from pyro import poutine

import cbns
from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.vocabulary import Vocabulary
from cbns.guides.model_guides import RandomLayers, policy_guide
from cbns.inference.elbo import ScoreFunctionELBO
from cbns.inference.predictive.beam_search import beam_search
from cbns.inference.predictive.paper_scores import Candidate, ranked_beams
from cbns.inference.predictive.programs import Member
from cbns.inference.stages import selection
from cbns.inference.stages.answers import beams_for
from cbns.models.cbns import CBNSModel
from cbns.models.parser_losses import agreement, answer_likelihood, answer_reward, composed
from cbns.models.parsers.parser import PaperParser
from cbns.models.parsers.reconstructors import StateReconstructor
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import Sizes
from cbns.models.parts import Parts
from cbns.models.perception.scenes import SceneNetwork
from cbns.models.priors import flat_prior
from cbns.models.program_model import PROGRAM_LAYERS

DOMAIN = cbns.Domain("lamps", {"glow": ("dim", "lit")}, {}, ("find", "count", "exist"), cbns.Grid(1, 3), 2)
PROGRAMS = [f"find[{value}].{end}" for value in ("dim", "lit") for end in ("count", "exist")]
SIZES, QUESTION = Sizes(6, 4, 8, 8, 2, 0.0), ("any", "lamp")
# One dim lamp and two lit ones, so that both `exist` programs say yes.
SCENE = Objects(
    torch.ones(1, 3).bool(), torch.tensor([[[0], [1], [1]]]), torch.zeros(1, 3, 2), torch.zeros(1, 0, 3, 3)
)


def make(guide=None, prior=None, **parts):
    vocabulary = Vocabulary(QUESTION)
    parser = PaperParser(DOMAIN, vocabulary, SIZES, typed=True)
    model = CBNSModel(parser, SceneNetwork(DOMAIN), vocabulary, Parts().changed(parts)).eval()
    model.with_priors(dict.fromkeys(PROGRAM_LAYERS, prior or cbns.priors.Normal()))
    return model, RandomLayers(model, guide or cbns.guides.Point()), vocabulary.encode([QUESTION])


def site_of(term, name, model, guide, batch):
    given = model.with_weights({"parser": guide.parser.loc})
    return poutine.trace(composed).get_trace(given, [term], batch).nodes[name]


def chances(model, words, weight):
    return SequenceDistribution(model.parser, words, weight).log_prob(DOMAIN.encode(PROGRAMS)).exp()


def asked(words, answer, rows=1):
    scenes = Objects(*(field.repeat_interleave(rows, 0) for field in SCENE))
    return Batch(
        words=words.expand(rows, -1),
        answers=torch.full((rows,), DOMAIN.answers.index(answer)),
        objects=scenes,
    )


def test_each_candidate_is_scored_under_every_draw():
    model, _, words = make(beam=4, variance_floor=0)
    weights = 3 * torch.randn(5, 8, 16)
    each = torch.stack([chances(model, words, weight) for weight in weights]).detach().double()
    mean, variance = each.mean(0), each.var(0, correction=0)
    [beam] = ranked_beams([Member(model, weights)], [QUESTION])
    order = (mean / variance).argsort(descending=True)
    assert [str(candidate.program) for candidate in beam] == [PROGRAMS[row] for row in order]
    assert [candidate.probability for candidate in beam] == pytest.approx(mean[order].tolist(), rel=1e-4)
    assert [candidate.confidence for candidate in beam] == pytest.approx(
        ((1 - variance / mean) ** 2)[order].tolist(), rel=1e-4
    )
    assert sum(candidate.probability for candidate in beam) == pytest.approx(1)


def test_eq_8_takes_the_softmax_of_the_mean_logits():
    model, _, words = make()
    weights, programs = 3 * torch.randn(5, 8, 16), DOMAIN.encode(PROGRAMS)
    reading = SequenceDistribution(model.parser, words, weights[0]).read(programs)
    logits = (
        model.parser.head(reading.features, weights[:, None])
        .mean(0)
        .masked_fill(~reading.allowed, -torch.inf)
    )
    expected = logits.log_softmax(-1).gather(-1, programs[..., None]).sum((1, 2)).sort(descending=True)
    found, scores = beam_search(model.parser, words, weights, 4, mean_logits=True)
    torch.testing.assert_close(scores[0], expected.values)
    assert torch.equal(found[0], programs[expected.indices])


def test_the_reconstructor_is_a_distribution_over_questions():
    model, guide, words = make()
    reconstructor = StateReconstructor(2, SIZES)  # one word, so a question is only its length
    reconstructor.output.bias.data[0] = 2
    lengths = (torch.arange(30) < torch.arange(30)[:, None]).long()
    programs = DOMAIN.encode(PROGRAMS[:1] * 30)
    reading = SequenceDistribution(model.parser, words, guide.parser.loc).read(programs)
    assert reconstructor(reading, lengths).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_the_agreement_loss_is_the_distance_between_the_last_states():
    model, guide, words = make(agreement=0.5)
    program, parser = DOMAIN.encode(PROGRAMS[:1]), model.parser
    memory, state = parser.encode(words)
    for token in (0, program[0, 0]):
        _, state = parser.decode(memory, state, torch.tensor([[token]]), None)
    top_layer = state[:, 8:16]
    site = site_of(agreement, "agreement", model, guide, Batch(words=words, programs=program))
    torch.testing.assert_close(site["fn"].log_factor, -0.5 * (memory.summary - top_layer).square().sum(-1))


@pytest.mark.parametrize(("answer", "fitting"), [("yes", [1, 3]), ("2", [2])])
def test_a_beam_that_holds_every_program_gives_the_exact_likelihood(answer, fitting):
    model, guide, words = make()
    beams = beams_for(guide, asked(words, answer), scale=2.0)
    batch = Batch(words=words[:0], beams=beams)
    found = site_of(answer_likelihood, "answer_loss", model, guide, batch)["fn"].log_factor
    exact = 2 * chances(model, words, guide.parser.loc)[fitting].sum().log()
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(value, guide.parser.loc)[0] for value in (found, exact)))


def test_an_answer_that_no_candidate_gives_teaches_nothing():
    _, guide, words = make()
    assert beams_for(guide, asked(words, "no"), scale=1.0) is None


def test_reinforce_has_the_gradient_of_the_chance_of_a_right_answer():
    model, guide, words = make(prior=flat_prior)
    bias, objective = model.parser.head.output.bias, ScoreFunctionELBO("leave-one-out", 4, False)
    batch = Batch(words=words[:0], answered=replace(asked(words, "2", 8000), total_questions=1))
    loss = objective.differentiable_loss(
        partial(composed, model, [answer_reward]), partial(policy_guide, guide), batch
    )
    exact = -chances(model, words, guide.parser.loc)[2]
    assert loss.item() == pytest.approx(exact.item(), abs=0.02)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, bias)[0] for value in (loss, exact)), atol=0.01, rtol=0
    )


def candidate(program, log_calibrated, agreement_loss, probability=0.3):
    return Candidate(DOMAIN.program(program.split()), probability, log_calibrated, 1.0, agreement_loss)


def test_algorithm_1_keeps_the_best_programs_on_which_both_rankings_agree():
    good, other, broken = "find[dim] count", "find[lit] count", "count count"
    beams = [
        [candidate(good, 5, 1), candidate(other, 1, 2)],
        [candidate(good, 9, 2), candidate(other, 1, 1)],
        [candidate(broken, 9, 0), candidate(good, 7, 1)],
        [candidate(good, 3, 1)],
        [candidate(broken, 9, 1)],
        [candidate(good, 9, 1)],
    ]
    model, questions = make(agreement=0.1, selection=0.5)[0], [*itertools.repeat(QUESTION, 5), ("zebra",)]
    choices = selection.select_programs(model, questions, beams)
    assert [choice.verdict for choice in choices] == [
        *(selection.SELECTED, selection.DISAGREE, selection.SELECTED),
        *(selection.PAST_THE_LIMIT, selection.ILL_TYPED, selection.UNKNOWN_WORD),
    ]
    assert choices[2].best is beams[2][1]
    assert [c.verdict for c in selection.select_programs(model, questions, beams, 1)].index(
        selection.SELECTED
    ) == 2
    model.parts = model.parts.changed({"least_rival": 0.5})
    assert selection.select_programs(model, questions, beams)[1].verdict == selection.SELECTED
