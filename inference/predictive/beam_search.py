"""Beam search for the likeliest programs, or questions, under the posterior predictive."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.executors.domain import END
from cbns.executors.grammar import DEAD, DONE, START
from cbns.models.parsers.guessing import Written, token_log_probs
from cbns.models.parsers.transducer import SequenceNetwork


@torch.no_grad()
def beam_search(
    network: SequenceNetwork,
    words: Int[Tensor, "questions words"],
    weights: Float[Tensor, "draws hidden inputs"],
    width: int,
    mean_logits: bool = False,
) -> tuple[Int[Tensor, "questions width steps"], Float[Tensor, "questions width"]]:
    """Allowed sequences and their log probabilities, best first. A spare place has minus infinity.

    One beam serves all draws. Each candidate is scored under every draw and ranked by its mean probability,
    where the paper's Algorithm 1 averages unlike programs that happen to share a rank. With
    `mean_logits`, the draws' logits are averaged at each step instead (Eq. 8).
    """
    grammar, questions, draws = network.grammar, len(words), 1 if mean_logits else len(weights)
    memory, state = network.encode(words)
    unfinished = torch.arange(questions, device=words.device)
    memory, state = memory.rows(unfinished.repeat_interleave(width)), state.repeat_interleave(width, 0)
    programs = words.new_full((questions, width, grammar.max_steps), END)
    token, stack = words.new_full((questions * width,), END), words.new_full((questions * width,), DEAD)
    stack[::width] = START
    log_probs, scores = weights.new_zeros(draws, questions * width), weights.new_zeros(questions, width)
    for step in range(grammar.max_steps):
        features, state = network.decode(memory, state, token[:, None], stack[:, None])
        forbidden = ~grammar.allowed(stack, step)
        logits = network.head(features[:, 0], weights[:, None])
        logits = (logits.mean(0, keepdim=True) if mean_logits else logits).masked_fill(forbidden, -1e9)
        longer = log_probs[..., None] + logits.log_softmax(-1).masked_fill(forbidden, -torch.inf)
        kept, best = (longer.logsumexp(0) - math.log(draws)).view(len(unfinished), -1).topk(width)
        rank, token = best // logits.shape[-1], best % logits.shape[-1]
        scores[unfinished], programs[unfinished] = kept, programs[unfinished[:, None], rank]
        programs[unfinished, :, step] = token
        parent = rank + width * torch.arange(len(unfinished), device=words.device)[:, None]
        stack = grammar.successor[stack[parent], token].masked_fill(kept.isinf(), DEAD)
        going_on = ((stack != DONE) & (stack != DEAD)).any(-1)
        if not going_on.all():
            unfinished = unfinished[going_on]
            memory = memory.rows(going_on.repeat_interleave(width).nonzero()[:, 0])
            if not len(unfinished):
                break
        parent, token, stack = (column[going_on].flatten() for column in (parent, token, stack))
        log_probs, state = longer[:, parent, token], state[parent]
    return programs, scores


def under_each_draw(
    network: SequenceNetwork,
    weights: Float[Tensor, "draws hidden inputs"],
    written: Written,
    rows: int,
    dtype: torch.dtype = torch.float64,
) -> Float[Tensor, "draws rows"]:
    """By default in float64, as a float32 softmax is exactly 1 long before the draws agree."""
    each = token_log_probs(network, written, weights, dtype).double().T
    by_step = each.new_zeros(rows, network.grammar.max_steps, len(weights))
    return by_step.index_put_((written.row, written.step), each).sum(1).T
