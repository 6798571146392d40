import itertools

import pytest
import torch

from cbns import Domain, Grid
from cbns.domains.data.vocabulary import Vocabulary
from cbns.inference.predictive.beam_search import beam_search
from cbns.models.parsers.parser import AttentionParser
from cbns.models.parsers.sequences import SequenceDistribution

TINY = Domain("tiny", {"tone": ("dark", "pale")}, {"up": (0, 1)}, ("find", "shift", "is"), Grid(2, 2), 4)
VOCABULARY = Vocabulary(["is", "dark", "pale", "above", "cube", "what"])
WORDS = VOCABULARY.encode([("is", "dark", "above", "pale"), ("pale",)])
SEQUENCES = TINY.encode(
    TINY.program([token.text for token in tokens])
    for length in range(1, 5)
    for tokens in itertools.product(TINY.tokens, repeat=length)
)


@pytest.fixture
def parser():
    return AttentionParser(TINY, VOCABULARY).eval().requires_grad_(False)


def probabilities(parser, weight, words=WORDS):
    return SequenceDistribution(parser, words, weight).log_prob(SEQUENCES[:, None]).exp()


def test_all_mass_is_on_the_well_typed_programs(parser):
    probs = probabilities(parser, 8 * parser.head.initial_weight())
    torch.testing.assert_close(probs.sum(0), torch.ones(2))
    assert (probs > 0).sum(0).tolist() == [12, 12]  # four pairs of values, with a shift on either or neither


def test_samples_follow_the_probabilities(parser):
    weight = 8 * parser.head.initial_weight()
    drawn = SequenceDistribution(parser, WORDS, weight).sample((3000,))
    shares = (drawn == SEQUENCES[:, None, None]).all(-1).float().mean(1)
    torch.testing.assert_close(shares, probabilities(parser, weight), atol=0.03, rtol=0)


def test_padding_changes_nothing(parser):
    weight = 8 * parser.head.initial_weight()
    torch.testing.assert_close(
        probabilities(parser, weight)[:, 1:], probabilities(parser, weight, WORDS[1:, :1])
    )


def test_a_wide_beam_ranks_programs_by_their_mean_probability(parser):
    weights = torch.stack([8 * parser.head.initial_weight() for _ in range(3)])
    exact, best = torch.stack([probabilities(parser, weight) for weight in weights]).mean(0).T.topk(12)
    programs, log_probs = beam_search(parser, WORDS, weights, width=16)
    torch.testing.assert_close(log_probs[:, :12].exp(), exact)
    assert torch.equal(programs[:, :12], SEQUENCES[best])
    assert log_probs[:, 12:].isinf().all()


def test_only_unknown_content_words_are_unresolved():
    assert VOCABULARY.unresolved(("please", "whats", "the", "fluffy", "cubes")) == ["fluffy"]
    assert torch.equal(
        VOCABULARY.encode([("whats", "the", "cubes")]), VOCABULARY.encode([("what", "is", "cube")])
    )
