"""Prob-NMN's objective against enumeration, in a world with 6 programs."""

import itertools
from dataclasses import replace

import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from torch.distributions import kl_divergence

import cbns
from cbns import Domain, Grid
from cbns.domains.data.batch import Batch
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.programs import Program
from cbns.guides.families import Point
from cbns.guides.model_guides import ProbNMNGuide
from cbns.inference.elbo import ScoreFunctionELBO
from cbns.models.modules.attention import AttentionModules
from cbns.models.modules.network import ModuleNetwork
from cbns.models.parsers.parser import AttentionParser
from cbns.models.parsers.program_priors import ProgramLSTM
from cbns.models.parsers.reconstructors import Reconstructor, as_target
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import Sizes
from cbns.models.perception.feature_maps import CellFeatures
from cbns.models.priors import flat_prior
from cbns.models.prob_nmn import ProbNMNModel, TermWeights
from cbns.models.program_model import PROGRAM_LAYERS

TINY = Domain("tiny", {"tone": ("dark",)}, {"up": (0, 1)}, ("find", "shift", "is"), Grid(2, 2, 4), 5)
VOCABULARY = Vocabulary(["is", "dark", "pale", "above"])
WORDS = VOCABULARY.encode([("is", "dark", "above", "pale")])
ANSWERS = torch.tensor([1])
IMAGES = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
CANDIDATES = (Program(tokens) for n in (3, 4, 5) for tokens in itertools.product(TINY.tokens, repeat=n))
PROGRAMS = TINY.encode(program for program in CANDIDATES if program.well_typed)
PAIRS = Batch(words=WORDS[:1], programs=PROGRAMS[5:6], total_questions=3)
ALPHA, GAMMA, TOTAL = 0.5, 2.0, 20_000


def build(beta, prior=flat_prior, family=None):
    sizes = Sizes(4, 4, 4, 4, dropout=0)
    modules = ModuleNetwork(TINY, CellFeatures(TINY.layout), AttentionModules, "token")
    networks = ProgramLSTM(TINY, sizes, True), Reconstructor(TINY, VOCABULARY, sizes), modules
    terms = TermWeights(beta, ALPHA, 1, GAMMA)
    model = ProbNMNModel(*networks, AttentionParser(TINY, VOCABULARY, sizes), VOCABULARY, terms)
    model.with_priors(dict.fromkeys(PROGRAM_LAYERS, prior))
    with torch.no_grad():  # so that programs differ clearly in every term
        for parameter in model.parameters():
            parameter.mul_(2.5)
    return model.eval(), ProbNMNGuide(model, family or Point())


def repeated(times, **more):
    rows = torch.zeros(times, dtype=torch.long)
    return Batch(
        words=WORDS[rows], answers=ANSWERS[rows], images=IMAGES, image_of=rows, total_questions=TOTAL, **more
    )


def enumerated(model, guide, beta, normalised=False):
    """E_q[log p(x|z) + beta (log p(z) - log q(z|x)) + gamma log p(a|z,i)]."""
    programs = PROGRAMS[:, None]
    log_q = SequenceDistribution(model.parser, WORDS, guide.parser.loc).log_prob(programs)
    torch.testing.assert_close(log_q.exp().sum(0), torch.ones(1))
    log_ratio = model.program_prior().log_prob(programs) - log_q
    log_question = model.reconstructor(programs).log_prob(as_target(WORDS))
    if normalised:
        steps = torch.tensor(
            [min(len(TINY.decode(ids)) + 1, 5) for ids in PROGRAMS]
        )  # END counts, if it fits
        log_ratio, log_question = log_ratio / steps[:, None], log_question / 5
    result = model.perception(programs, IMAGES, torch.arange(1), guide.perception.loc).result
    log_answer = result[:, torch.arange(1), ANSWERS].log()
    return (log_q.exp() * (log_question + beta * log_ratio + GAMMA * log_answer)).sum(0).mean()


def gradients(value, model, guide):
    """For the parser, the reconstructor and the modules apart, so that none hides another."""
    groups = [[*model.parser.parameters(), guide.parser.loc], model.reconstructor, model.perception]
    groups = [group if isinstance(group, list) else list(group.parameters()) for group in groups]
    found = (torch.autograd.grad(value, g, retain_graph=True, materialize_grads=True) for g in groups)
    return [torch.cat([part.flatten() for part in of_group]) for of_group in found]


def assert_agree(estimate, exact, model, guide, tolerance):
    assert estimate.item() == pytest.approx(exact.item(), rel=tolerance)
    for ours, true in zip(gradients(estimate, model, guide), gradients(exact, model, guide), strict=True):
        assert (ours - true).norm() < tolerance * true.norm()


class Drawing(Messenger):
    def __init__(self, programs):
        super().__init__()
        self.programs = programs

    def _pyro_sample(self, msg):
        if msg["name"] == "program":
            msg["value"] = self.programs


@pytest.mark.parametrize("beta", [0, 0.1, 1])
@pytest.mark.parametrize(("baseline", "samples"), [("leave-one-out", 2), ("moving-average", 1)])
@pytest.mark.parametrize("normalised", [False, True])
def test_the_mean_over_every_possible_draw_is_the_exact_value_and_gradient(
    beta, baseline, samples, normalised
):
    model, guide = build(beta)
    objective, batch, mean = ScoreFunctionELBO(baseline, samples, normalised), repeated(samples), 0
    q = SequenceDistribution(model.parser, WORDS, guide.parser.loc).log_prob(PROGRAMS[:, None]).exp().detach()
    for draw in map(list, itertools.product(range(len(PROGRAMS)), repeat=samples)):
        objective.average.fill_(-7 * TOTAL)
        mean = (
            mean
            - q[draw].prod()
            * objective.differentiable_loss(model, Drawing(PROGRAMS[draw])(guide), batch)
            / TOTAL
        )
    assert_agree(mean, enumerated(model, guide, beta, normalised), model, guide, 1e-3)


def test_the_guides_own_draws_come_near_it():
    model, guide = build(1)
    estimate = (
        -ScoreFunctionELBO("leave-one-out", 4, False).differentiable_loss(model, guide, repeated(8000))
        / TOTAL
    )
    assert_agree(estimate, enumerated(model, guide, 1), model, guide, 0.05)


@pytest.mark.parametrize("beta", [0, 0.1, 1])
def test_stock_trace_elbo_has_the_same_value(beta):
    model, guide = build(beta)
    batch = repeated(50, pairs=PAIRS)
    torch.manual_seed(1)
    ours = ScoreFunctionELBO("leave-one-out", 2, False).differentiable_loss(model, guide, batch)
    torch.manual_seed(1)
    stock = Trace_ELBO().loss(model, guide, batch)
    assert ours.item() == pytest.approx(stock, rel=1e-5)


def test_more_samples_than_questions_still_count_each_question_once():
    model, _ = build(1)
    sites = poutine.trace(model).get_trace(replace(repeated(8), total_questions=2)).nodes
    assert (sites["question"]["scale"], sites["program"]["value"].shape) == (1 / 4, (8, 5))


def test_a_labelled_pair_adds_its_supervised_terms():
    model, guide = build(0.1)
    loss = ScoreFunctionELBO("moving-average", 1, False).differentiable_loss(model, guide, Batch(pairs=PAIRS))
    log_q = SequenceDistribution(model.parser, PAIRS.words, guide.parser.loc).log_prob(PAIRS.programs)
    log_question = model.reconstructor(PAIRS.programs).log_prob(as_target(PAIRS.words))
    log_prior = model.program_prior().log_prob(PAIRS.programs)
    torch.testing.assert_close(-loss, 3 * (ALPHA * log_q + log_question + 0.1 * log_prior)[0])


def test_random_weights_add_their_analytic_kl_once():
    prior = cbns.priors.LogUniform()
    model, guide = build(0.1, prior, cbns.guides.VariationalDropout())
    objective = ScoreFunctionELBO("moving-average", 1, False)
    torch.manual_seed(1)
    with_prior = objective.differentiable_loss(model, guide, Batch(pairs=PAIRS))
    torch.manual_seed(1)
    trace = poutine.trace(guide).get_trace(Batch(pairs=PAIRS))
    drawn = poutine.trace(poutine.replay(model, trace=trace)).get_trace(Batch(pairs=PAIRS))
    likelihood = drawn.log_prob_sum(lambda name, site: name.startswith("labelled."))
    kl = kl_divergence(guide.parser(), prior(guide.parser.loc))
    torch.testing.assert_close(with_prior, ALPHA * kl - likelihood)


def test_the_moving_average_follows_the_appendix():
    objective = ScoreFunctionELBO("moving-average", 1, False)
    assert objective._advantage(torch.tensor([1.0, 3.0])).tolist() == [1, 3]
    assert objective._advantage(torch.tensor([4.0])).item() == pytest.approx(4 - 0.99 * 2)


def test_a_moving_average_keeps_the_share_that_its_decay_says():
    objective = ScoreFunctionELBO("moving-average", 1, False, decay=0.9)
    for _ in range(3):
        objective._advantage(torch.ones(2))
    assert objective.average.item() == pytest.approx(1 - 0.9**3)


def test_either_baseline_cuts_the_variance():
    model, guide = build(0.1)

    def variance(loss):
        return torch.stack([gradients(loss(), model, guide)[0] for _ in range(12)]).var(0).sum()

    batch, stock = repeated(8), Trace_ELBO()
    plain = variance(lambda: stock.differentiable_loss(model, guide, batch))
    for objective in (
        ScoreFunctionELBO("leave-one-out", 4, False),
        ScoreFunctionELBO("moving-average", 1, False),
    ):
        objective.differentiable_loss(model, guide, batch)
        assert (
            variance(lambda objective=objective: objective.differentiable_loss(model, guide, batch))
            < plain / 2
        )
