"""What a transducer writes, as one Pyro distribution over whole sequences of tokens."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import pyro.distributions as dist
import torch
from jaxtyping import Bool, Float, Int
from pyro.distributions import constraints
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.executors.domain import END
from cbns.executors.grammar import DONE, START
from cbns.executors.interpreter import distinct_rows
from cbns.models.parsers.guessing import Written, by_length, chance_of_others, corrected, guessed, trimmed
from cbns.models.parsers.transducer import SequenceNetwork

_GUESSING_DRAWS = 16  # whose mean is near enough to that of all
_MOST_DOUBTS = 4  # in one draw of a sequence; with more, it is quicker to write it anew


class Reading(NamedTuple):
    """Sequences, as the random layer meets them."""

    shape: torch.Size
    tokens: Int[Tensor, "rows steps"]
    features: Float[Tensor, "rows steps features"]
    allowed: Bool[Tensor, "rows steps tokens"]
    summary: Float[Tensor, "rows size"]  # the encoder's last states
    states: Float[Tensor, "rows steps size"]  # the decoder's

    @property
    def running(self) -> Bool[Tensor, "rows steps"]:
        """Up to the step that writes END."""
        return pad(self.tokens[:, :-1] != END, (1, 0), value=True)

    def written(self) -> Written:
        row, step = self.running.nonzero(as_tuple=True)
        return Written(row, step, *(part[row, step] for part in (self.tokens, self.features, self.allowed)))

    def agreement_loss(self) -> Float[Tensor, "rows"]:
        """Eq. 5 of Bao et al. (2023): the squared distance between the two networks' last states."""
        last = self.states.take_along_dim((self.running.sum(-1) - 1)[:, None, None], 1)[:, 0]
        return (self.summary - last).square().sum(-1)


class OverSequences(dist.TorchDistribution):
    """A distribution over rows of token ids, whose methods broadcast to its batch shape."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded


class SequenceDistribution(OverSequences):
    """The grammar masks each step, in `sample` and in `log_prob`, so all mass is on what it allows.

    For a parser, `words` are questions and a value is a program. For a reconstructor, the reverse.
    """

    def __init__(
        self,
        network: SequenceNetwork,
        words: Int[Tensor, "... words"],
        weight: Float[Tensor, "*draws hidden inputs"],
        dropout: bool = True,
    ) -> None:
        """Without `dropout`, the network has none even while it trains."""
        self.network, self.words, self.weight, self.dropout = network, words, weight, dropout
        self._readings: list[tuple[Tensor, Reading]] = []  # shared with the copies that plates make
        self._guesses: list[tuple[Tensor, Written]] = []  # those of `icdf`, with their words and tokens
        batch_shape = torch.Size(broadcast_shape((*weight.shape[:-3], 1), words.shape[:-1]))
        super().__init__(batch_shape, torch.Size([network.grammar.max_steps]), validate_args=False)

    def of(self, words: Int[Tensor, "... questions words"], dropout: bool = True) -> "SequenceDistribution":
        """For other questions, under the same weights."""
        other = SequenceDistribution(self.network, words, self.weight, dropout and self.dropout)
        other._guesses = self._guesses
        return other

    def log_prob(self, value: Int[Tensor, "... #questions steps"]) -> Float[Tensor, "... #questions"]:
        with self._mode():
            return self.score(self._kept_reading(value) or self.read(value))

    def observing(self, value: Int[Tensor, "... questions steps"]) -> Reading:
        """As `read`. The reading is kept for `log_prob`, so that the network runs once for both."""
        if (reading := self._kept_reading(value)) is None:
            self._readings.append((value, reading := self.read(value)))
        return reading

    def _kept_reading(self, value: Tensor) -> Reading | None:
        kept = (one for read, one in self._readings if read is value and one.shape == self.batch_shape)
        return next(kept, None)

    def _mode(self) -> AbstractContextManager:
        return without_dropout(self.network) if self.network.noisy and not self.dropout else nullcontext()

    def read(self, value: Int[Tensor, "... questions steps"]) -> Reading:
        """All of `log_prob` that does not depend on the random weight."""
        shape, programs, features, stack, summary = self._decoded(value)
        steps = torch.arange(programs.shape[1], device=programs.device)
        allowed, states = (
            self.network.grammar.allowed(stack, steps[:, None]),
            features[..., : summary.shape[-1]],
        )
        return Reading(shape, programs, self.network.dropout(features), allowed, summary, states)

    def unpadded(self, value: Int[Tensor, "questions steps"]) -> Written:
        """As `read`, of the steps up to each END."""
        _, programs, features, stack, _ = self._decoded(value)
        row, step = pad(programs[:, :-1] != END, (1, 0), value=True).nonzero(as_tuple=True)
        allowed = self.network.grammar.allowed(stack[row, step], step[:, None])
        return Written(row, step, programs[row, step], self.network.dropout(features[row, step]), allowed)

    def _decoded(
        self, value: Int[Tensor, "... questions steps"]
    ) -> tuple[torch.Size, Tensor, Tensor, Tensor, Tensor]:
        """The batch shape, and by row: tokens, features, the grammar's states and the encoder's summary."""
        shape = torch.Size(broadcast_shape(value.shape[:-1], self.batch_shape))
        steps = value.shape[-1]
        if value.device.type == "cpu":  # a GPU would wait longer for this than for the spare steps
            steps = min(int((value != END).flatten(0, -2).any(0).cumsum(0).argmax()) + 2, steps)
        programs = value.expand(*shape, -1)[..., :steps].reshape(-1, steps)
        stack = self.network.grammar.states(programs)
        words, source = self._sources(shape)
        memory, state = self.network.encode(words)
        first, same = self._distinct(torch.cat([source[:, None], programs], -1))
        previous = pad(programs[first, :-1], (1, 0), value=END)
        features = self.network.decode(
            memory.rows(source[first]), state[source[first]], previous, stack[first]
        )[0]
        features = features if self.network.noisy else features[same]
        return shape, programs, features, stack, memory.summary[source]

    @torch.no_grad()
    def written(self, value: Int[Tensor, "questions steps"]) -> Written:
        """The steps that its probability depends on. The network does not run again for a guess of `icdf`."""
        asked, found = torch.cat([self.words, value], -1), list[Written]()
        unread = torch.arange(len(value), device=value.device)
        for rows, guess in self._guesses:
            if rows.shape[1] == asked.shape[1]:
                first, kind = distinct_rows(torch.cat([rows, asked]))
                same = first[kind[len(rows) :]]
                row, place = (same[:, None] == guess.row).nonzero(as_tuple=True)
                found.append(guess.at(place)._replace(row=row))
                unread = unread[same >= len(rows)]
        for some, words in by_length(self.words[unread]) if len(unread) else ():
            read = SequenceDistribution(self.network, words, self.network.head.weight_template())
            part = read.unpadded(value[unread[some]])
            found.append(part._replace(row=unread[some][part.row]))
        return Written.joined(found)

    def score(self, reading: Reading) -> Float[Tensor, "... questions"]:
        return self.by_step(reading).sum(-1).view(reading.shape)

    def by_step(self, reading: Reading) -> Float[Tensor, "rows steps"]:
        """The log probability of each token, given those before it."""
        shape, programs, features, allowed, *_ = reading
        weight = self._weights(shape)
        by_draw = features.view(len(weight), -1, features.shape[-1])
        logits = self.network.head.paired(by_draw, weight.squeeze(0))  # a batch of one matrix is slower
        # A finite mask, because no token at all is allowed after a wrong one.
        log_probs = logits.view(allowed.shape).masked_fill(~allowed, -1e9).log_softmax(-1)
        return log_probs.masked_fill(~allowed, -torch.inf).gather(-1, programs[..., None])[..., 0]

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Int[Tensor, "... questions steps"]:
        with self._mode():
            return self.in_turn(torch.rand(self.shape(torch.Size(sample_shape)), device=self.words.device))

    @torch.no_grad()
    def icdf(
        self, value: Float[Tensor, "... questions steps"], drafts: list[Tensor] | None = None
    ) -> Int[Tensor, "... questions steps"]:
        """What `in_turn` gives, but sooner where most draws agree.

        One sequence is guessed for each question. Only the draws that depart from it go token by token.
        `drafts` holds any guess that another network made of these questions, and is given this one's.
        """
        by_draw = value.dim() == 3 and self.words.shape[:-1] == value.shape[1:2] and len(value) > 1
        if not by_draw or self.network.noisy or value.device.type != "cpu":
            return self.in_turn(value)
        weights = self.weight.reshape(-1, *self.weight.shape[-2:])
        mean, drafts = weights[:_GUESSING_DRAWS].mean(0), [] if drafts is None else drafts
        if drafts:
            guess = corrected(self.network, self.words, mean, self.written(drafts[0]))
        else:
            guess = guessed(self.network, self.words, mean)
        drafts[:] = [tokens := guess.sequences(*value.shape[1:])]
        guess = guess.choices()
        self._guesses[:] = [(torch.cat([self.words, tokens], -1), guess)]
        programs, departing = tokens.repeat(len(value), 1, 1), self._departing(guess, weights, value)
        if departing.any():
            draw, question = departing.any(1).nonzero(), departing.any(0).nonzero()[:, 0]
            words, wanted = trimmed(self.words[question]), departing[draw, question]
            others = SequenceDistribution(self.network, words, _of_draws(weights, draw[:, 0])[:, None])
            programs[departing] = others.in_turn(value[draw, question], wanted)[wanted]
        return programs

    def _departing(
        self,
        guess: Written,
        weights: Float[Tensor, "#draws hidden inputs"],
        value: Float[Tensor, "draws questions steps"],
    ) -> Bool[Tensor, "draws questions"]:
        """Those that may write something else than the guess.

        A draw writes the guessed token if its noise is farther from 0 and from 1 than all the other tokens
        are likely. Where a bound leaves that in doubt, the token is drawn.
        """

        def count(marked: Tensor) -> Tensor:
            return torch.zeros(value.shape[:2], dtype=torch.long).index_add_(1, guess.row, marked.long())

        noise = value[:, guess.row, guess.step]
        doubted = ~(noise.minimum(1 - noise) > chance_of_others(self.network, guess, weights))
        departing = count(doubted) > _MOST_DOUBTS
        doubted &= ~departing[:, guess.row]
        if len(draw := doubted.any(1).nonzero()[:, 0]):
            place, weight = _first(doubted[draw]), _of_draws(weights, draw).expand(len(draw), -1, -1)
            token = self._next(guess.features, guess.allowed, place, weight, noise[draw[:, None], place])
            doubted[draw[:, None], place] = token != guess.token[place]
        return departing | (count(doubted) > 0)

    @torch.no_grad()
    def in_turn(
        self, value: Float[Tensor, "... questions steps"], wanted: Bool[Tensor, "... questions"] | None = None
    ) -> Int[Tensor, "... questions steps"]:
        """Ancestral sampling from uniform noise. The sequences that are not `wanted` may be left out.

        On a CPU, draws that agree so far share one run of the decoder, and each draw drops the questions that
        it has finished. A GPU is quicker to run every row than to wait for a count of them.
        """
        grammar, thrifty = self.network.grammar, value.device.type == "cpu"
        weight = self._weights(value.shape[:-1])
        noise = value.reshape(len(weight), *value.shape[-2:])
        programs = torch.full_like(noise, END, dtype=torch.long)
        words, source = self._sources(value.shape[:-1])
        memory, state = self.network.encode(words)
        question = torch.arange(len(words), device=noise.device) if thrifty else source
        prefix = (source if thrifty else torch.arange(len(source), device=noise.device)).view(len(weight), -1)
        live, state = torch.arange(noise.shape[1], device=noise.device).expand_as(prefix), state[question]
        previous, stack = torch.full_like(question, END), torch.full_like(question, START)
        read = memory.rows(question)
        if wanted is not None and thrifty:
            live = _first(wanted.reshape(prefix.shape))
            prefix = prefix.gather(1, live)
        for step in range(grammar.max_steps):
            features, state = self.network.decode(read, state, previous[:, None], stack[:, None])
            uniform = noise[..., step].gather(1, live)
            token = self._next(features[:, 0], grammar.allowed(stack, step), prefix, weight, uniform)
            programs[..., step].scatter_(1, live, token)
            if not thrifty:
                previous, stack = token.flatten(), grammar.successor[stack, token.flatten()]
                continue
            ended = grammar.successor[stack[prefix], token] == DONE
            if ended.all():
                break
            kept, tokens = _first(~ended), grammar.successor.shape[1]
            longer, prefix = (prefix * tokens + token).gather(1, kept).unique(return_inverse=True)
            live, parent, previous = live.gather(1, kept), longer // tokens, longer % tokens
            read, state, stack = read.rows(parent), state[parent], grammar.successor[stack[parent], previous]
        return programs.view(value.shape)

    def _next(
        self,
        features: Float[Tensor, "prefixes features"],
        allowed: Bool[Tensor, "prefixes tokens"],
        prefix: Int[Tensor, "draws questions"],
        weight: Float[Tensor, "draws hidden inputs"],
        uniform: Float[Tensor, "draws questions"],
    ) -> Int[Tensor, "draws questions"]:
        read, barred = (
            part.index_select(0, prefix.flatten()).unflatten(0, prefix.shape) for part in (features, ~allowed)
        )
        return pick_category(
            self.network.head.paired(read, weight).masked_fill_(barred, -torch.inf).softmax(-1), uniform
        )

    def _sources(self, batch_shape: torch.Size) -> tuple[Int[Tensor, "distinct words"], Int[Tensor, "rows"]]:
        words = self.words.flatten(0, -2)
        first, same = self._distinct(words)
        return words[first], same.view(self.words.shape[:-1]).expand(batch_shape).flatten()

    def _distinct(self, rows: Int[Tensor, "rows ids"]) -> tuple[Int[Tensor, "distinct"], Int[Tensor, "rows"]]:
        """Samples often agree, and the network need run only once for equal rows."""
        each = torch.arange(len(rows), device=rows.device)
        return (each, each) if self.network.noisy else distinct_rows(rows)

    def _weights(self, batch_shape: torch.Size) -> Float[Tensor, "draws hidden inputs"]:
        shape = self.weight.shape[-2:]
        return self.weight.expand(*batch_shape[:-1], 1, *shape).reshape(-1, *shape)


def _of_draws(
    weights: Float[Tensor, "draws hidden inputs"], chosen: Int[Tensor, "chosen"]
) -> Float[Tensor, "#chosen hidden inputs"]:
    """One weight may serve all the draws."""
    return weights if len(weights) in (1, len(chosen)) else weights.index_select(0, chosen)


def _first(marked: Bool[Tensor, "draws places"]) -> Int[Tensor, "draws most"]:
    """The places of each row's marks. A row with fewer than the most is filled up with other places."""
    return (~marked).byte().argsort(dim=1, stable=True)[:, : int(marked.sum(1).max())]


def pick_category(
    probs: Float[Tensor, "... categories"], uniform: Float[Tensor, "..."]
) -> Int[Tensor, "..."]:
    """The inverse distribution function. It never gives a category of probability 0."""
    cumulative = probs.cumsum(-1)
    return (cumulative < uniform.clamp(1e-7, 1)[..., None] * cumulative[..., -1:]).sum(-1)


@contextmanager
def without_dropout(network: nn.Module) -> Iterator[None]:
    training = network.training
    try:
        network.eval()
        yield
    finally:
        network.train(training)
