import pytest
import torch

import cbns
from cbns.domains.boxes.photos import PHOTOS
from cbns.domains.data.naming import NamingVocabulary
from cbns.domains.data.vocabulary import Vocabulary
from cbns.inference.predictive.beam_search import under_each_draw
from cbns.inference.predictive.paper_scores import program_scores, rescored
from cbns.models.parsers import guessing
from cbns.models.parsers.parser import AttentionParser
from cbns.models.parsers.pointing import PointingParser
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import Sizes


@pytest.fixture(scope="module")
def shipped():
    """The parser, some questions, and draws of its weight. Words in a wrong order make it unsure."""
    guide = cbns.CBNS.pretrained(device="cpu")._guides()[0]
    questions = [question.words for question in cbns.generate("clevr", images=2)["train"][:12]]
    words = guide.model.vocabulary.encode([*questions, questions[0], questions[1][::-1], questions[2][1::2]])
    torch.manual_seed(0)
    return guide.model.parser, words, guide.sample("parser", 60)[:, None]


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def _precision(request, monkeypatch):
    monkeypatch.setattr(guessing, "_QUICK_BFLOAT16", request.param)


def both_ways(parses, draws):
    """The noise is often near 0 or 1, where a draw departs from even a very likely token."""
    noise = torch.rand(draws, len(parses.words), *parses.event_shape)
    near = 10 ** (-5 * torch.rand(noise.shape))
    noise = torch.where(torch.rand(noise.shape) < 0.1, torch.where(noise < 0.5, near, 1 - near), noise)
    return parses.icdf(noise), parses.in_turn(noise)


@pytest.mark.usefixtures("_precision")
@pytest.mark.parametrize("weights", [60, 1])
def test_the_draws_are_those_that_are_made_token_by_token(shipped, weights):
    parser, words, weight = shipped
    quick, plain = both_ways(SequenceDistribution(parser, words, weight[:weights]), 60)
    assert torch.equal(quick, plain)
    assert 0.01 < (plain != plain.mode(0).values).any(-1).float().mean() < 0.5


@pytest.mark.usefixtures("_precision")
@pytest.mark.parametrize("scale", [3, 1000])
def test_a_few_wild_draws_are_not_taken_for_the_others(shipped, scale):
    parser, words, weight = shipped
    weight = weight.clone()
    weight[[37, 58]] += scale * weight.std() * torch.randn_like(weight[:2])
    assert torch.equal(*both_ways(SequenceDistribution(parser, words, weight), 60))


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("scale", [1, 300])
def test_an_untrained_parser_draws_alike_up_to_the_longest_program(typed, scale):
    vocabulary = Vocabulary(["is", "red", "above"])
    parser = AttentionParser(cbns.SHAPES, vocabulary, typed=typed).eval()
    words = vocabulary.encode([("is", "red", "above", "red"), ("red",)])
    weight = scale * (parser.head.initial_weight() + 0.003 * torch.randn(40, 1, *parser.head.weight_shape))
    assert torch.equal(*both_ways(SequenceDistribution(parser, words, weight), 40))


@pytest.mark.usefixtures("_precision")
def test_a_pointing_parser_draws_alike():
    vocabulary = NamingVocabulary(PHOTOS, Vocabulary(["how", "many", "is", "there"]))
    parser = PointingParser(PHOTOS, vocabulary, Sizes(16, 16, 32, 16)).eval()
    words = vocabulary.encode([("how", "many", "dogs"), ("is", "there", "toothbrush", "cat"), ("is",)])
    weight = 300 * (parser.head.initial_weight() + 0.003 * torch.randn(40, 1, *parser.head.weight_shape))
    assert torch.equal(*both_ways(SequenceDistribution(parser, words, weight), 40))


@pytest.mark.usefixtures("_precision")
@torch.no_grad()
def test_the_bound_holds_the_chance_of_the_other_tokens(shipped):
    parser, words, weight = shipped
    written = guessing.guessed(parser, words, weight[0, 0])
    exact = -guessing.token_log_probs(parser, written, weight[:, 0], torch.float64).expm1()
    bound = guessing.chance_of_others(parser, written, weight[:, 0])
    assert (exact <= bound).all() and bound.median() < 0.05


@pytest.mark.parametrize("spoiled", [0, 5])
@torch.no_grad()
def test_a_draft_changes_no_draw_and_is_replaced_by_the_guess(shipped, spoiled):
    parser, words, weight = shipped
    noise, guess = torch.rand(60, len(words), parser.grammar.max_steps), []
    alone = SequenceDistribution(parser, words, weight).icdf(noise, guess)
    drafts = [torch.cat([guess[0][:spoiled].roll(1, 0), guess[0][spoiled:]])]
    assert torch.equal(drafts[0], guess[0]) == (spoiled == 0)
    assert torch.equal(SequenceDistribution(parser, words, weight).icdf(noise, drafts), alone)
    assert torch.equal(drafts[0], guess[0])


@torch.no_grad()
def test_a_kept_guess_scores_as_a_new_reading_does(shipped):
    parser, words, weight = shipped
    parses = SequenceDistribution(parser, words, weight)
    programs = parses.icdf(torch.rand(60, len(words), *parses.event_shape))[0].clone()
    programs[3] = programs[4]  # which is not its guess
    kept = under_each_draw(parser, weight[:, 0], parses.written(programs), len(words))
    torch.testing.assert_close(kept.float(), parses.log_prob(programs), atol=1e-3, rtol=1e-4)


def test_a_question_without_an_image_gets_the_first_program_of_its_beam(shipped):
    predictive = cbns.CBNS.pretrained(device="cpu")._predictive()
    questions = [predictive.model.vocabulary.decode(row) for row in shipped[1].tolist()]
    beams = predictive.parse(questions)
    assert predictive._programs_alone(questions) == [beam[0][0] for beam in beams]
    assert {beam[0][1] > 0.5 for beam in beams} == {False, True}


def test_the_paper_score_of_a_program_is_right_to_its_digits(shipped):
    parser, words, weight = shipped
    parsers = cbns.CBNS.pretrained(device="cpu")._predictive().paper_draws("parser")
    programs = SequenceDistribution(parser, words, weight[0]).sample()
    exact = [one.confidence for one in rescored(parsers, words, programs)]
    assert program_scores(parsers, words, programs, ()) == pytest.approx(exact, abs=5e-6)
    assert min(exact) < 0.999 and max(exact) > 0.999999
