"""Most draws write the same sequence. It is guessed once, and then tried under all the draws in one pass."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cbns.domains.data.vocabulary import PAD
from cbns.executors.domain import END
from cbns.executors.grammar import DONE, START
from cbns.models.parsers.transducer import SequenceNetwork

_ALIKE = 100  # questions in a group: fewer have less padding, and more have less overhead
_RUNS_AT_ONCE = 25_000  # of the head, whose results then stay in the CPU's cache
# What rounding may do to the gap between two logits: in nats, and as a share of the largest logit.
_LEAST_ERROR, _ERROR_SHARE = 0.25, 2**-7
_ROUNDING, _UNDERFLOW = 1e-5, 1e-30  # of a sum of probabilities, and of one of exponentials
_WORTH_CONVERTING = 48  # places: for fewer, the weights take longer to convert than to use
_CPU: dict = getattr(torch.cpu, "get_capabilities", dict)()
_QUICK_BFLOAT16 = bool(_CPU.get("avx512_bf16") or _CPU.get("amx_bf16"))


class Written(NamedTuple):
    """The steps of some sequences up to their ends, in any order, as the random layer meets them."""

    row: Int[Tensor, "places"]
    step: Int[Tensor, "places"]
    token: Int[Tensor, "places"]
    features: Float[Tensor, "places features"]
    allowed: Bool[Tensor, "places tokens"]

    @classmethod
    def joined(cls, parts: Sequence[tuple[Tensor, ...]]) -> "Written":
        return cls(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def at(self, places: Int[Tensor, "chosen"]) -> "Written":
        return Written(*(field.index_select(0, places) for field in self))

    def choices(self) -> "Written":
        """Without the steps that the grammar forces, which have the probability 1."""
        free = self.allowed.scatter(1, self.token[:, None], False).any(-1)
        return self.at((free | (self.step == 0)).nonzero()[:, 0])  # so that some step is left

    def sequences(self, rows: int, steps: int) -> Int[Tensor, "rows steps"]:
        return self.token.new_full((rows, steps), END).index_put_((self.row, self.step), self.token)


def by_length(
    words: Int[Tensor, "rows words"], apart: Bool[Tensor, "rows"] | None = None
) -> Iterator[tuple[Int[Tensor, "some"], Int[Tensor, "some _"]]]:
    """Groups of rows, and their words without the padding that only longer rows need.

    The rows that are marked as `apart` come last.
    """
    order = (words != PAD).sum(-1) + (0 if apart is None else apart * words.shape[1])
    for rows in order.argsort(stable=True).tensor_split(-(-len(words) // _ALIKE)):
        yield rows, trimmed(words[rows])


def trimmed(words: Int[Tensor, "rows words"]) -> Int[Tensor, "rows _"]:
    return words[:, : int((words != PAD).any(0).cumsum(0).argmax()) + 1]


def guessed(
    network: SequenceNetwork, words: Int[Tensor, "rows words"], weight: Float[Tensor, "hidden inputs"]
) -> Written:
    """The likeliest token at each step."""
    grammar, found = network.grammar, []
    for rows, some in by_length(words):
        memory, state = network.encode(some)
        token, stack = torch.full_like(rows, END), torch.full_like(rows, START)
        for step in range(grammar.max_steps):
            features, state = network.decode(memory, state, token[:, None], stack[:, None])
            features, allowed = features[:, 0], grammar.allowed(stack, step)
            token = _likeliest(network, weight, features, allowed)
            found.append((rows, torch.full_like(rows, step), token, features, allowed))
            stack = grammar.successor[stack, token]
            if not len(kept := (stack != DONE).nonzero()[:, 0]):
                break
            if len(kept) < len(rows):
                memory = memory.rows(kept)
                rows, token, stack, state = (
                    part.index_select(0, kept) for part in (rows, token, stack, state)
                )
    return Written.joined(found)


def corrected(
    network: SequenceNetwork,
    words: Int[Tensor, "rows words"],
    weight: Float[Tensor, "hidden inputs"],
    draft: Written,
) -> Written:
    """As `guessed`. A draft is read in one pass, and only its wrong rows are guessed token by token."""
    wrong = draft.row[_likeliest(network, weight, draft.features, draft.allowed) != draft.token].unique()
    if not len(wrong):
        return draft
    anew, right = guessed(network, words[wrong], weight), ~torch.isin(draft.row, wrong)
    return Written.joined([draft.at(right.nonzero()[:, 0]), anew._replace(row=wrong[anew.row])])


def _likeliest(
    network: SequenceNetwork,
    weight: Float[Tensor, "hidden inputs"],
    features: Float[Tensor, "places features"],
    allowed: Bool[Tensor, "places tokens"],
) -> Int[Tensor, "places"]:
    return network.head.paired(features, weight).masked_fill_(~allowed, -torch.inf).argmax(-1)


def token_log_probs(
    network: SequenceNetwork,
    written: Written,
    weights: Float[Tensor, "draws hidden inputs"],
    dtype: torch.dtype,
) -> Float[Tensor, "draws places"]:
    """Of each token, given those before it."""
    barred = _barring(written.allowed, weights.dtype)
    found = [
        _at(logits.add_(barred).log_softmax(1, dtype), written.token)
        for logits in _logits(network, written.features, weights)
    ]
    return torch.cat(found)


def chance_of_others(
    network: SequenceNetwork, written: Written, weights: Float[Tensor, "draws hidden inputs"]
) -> Float[Tensor, "draws places"]:
    """An upper bound on the probability of any token but the one that was written.

    As it has room for rounding errors, it can be found in bfloat16 where that is quicker.
    """
    halved = _QUICK_BFLOAT16 and len(written.token) >= _WORTH_CONVERTING
    dtype, found = torch.bfloat16 if halved else weights.dtype, []
    barred = _barring(written.allowed.scatter(1, written.token[:, None], False), dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=halved):
        for logits in _logits(network, written.features, weights):
            error = _LEAST_ERROR + _ERROR_SHARE * torch.stack(logits.aminmax()).abs().max().float()
            own = _at(logits, written.token).float()
            others = logits.add_(barred).exp_().sum(1).float().clamp_(min=_UNDERFLOW)
            found.append(others.log_() - own + error)
    return torch.cat(found).exp_() + _ROUNDING


def _barring(allowed: Bool[Tensor, "places tokens"], dtype: torch.dtype) -> Float[Tensor, "tokens places"]:
    barred = allowed.T.contiguous().logical_not()
    return torch.zeros_like(barred, dtype=dtype).masked_fill_(barred, -torch.inf)


def _at(
    values: Float[Tensor, "draws tokens places"], token: Int[Tensor, "places"]
) -> Float[Tensor, "draws places"]:
    return values.gather(1, token.expand(len(values), 1, -1))[:, 0]


def _logits(
    network: SequenceNetwork,
    features: Float[Tensor, "places features"],
    weights: Float[Tensor, "draws hidden inputs"],
) -> Iterator[Float[Tensor, "_ tokens places"]]:
    """For a few of the draws at a time."""
    for some in weights[:, None].split(max(_RUNS_AT_ONCE // max(len(features), 1), 1)):
        yield network.head(features, some).mT
