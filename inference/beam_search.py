"""Beam search for the likeliest programs, or questions, under the posterior predictive."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cbns.executors.domain import END
from cbns.executors.grammar import DEAD, DONE, START
from cbns.models.transducer import SequenceNetwork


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
    question = torch.arange(questions, device=words.device)
    memory, state = network.encode(words)
    memory, state = memory.rows(question.repeat_interleave(width)), state.repeat_interleave(width, 0)
    programs = words.new_full((questions * width, grammar.max_steps), END)
    token, stack = programs[:, 0].clone(), words.new_full((questions * width,), DEAD)
    stack[::width] = START
    log_probs = weights.new_zeros(draws, questions * width)
    for step in range(grammar.max_steps):
        features, state = network.decode(memory, state, token[:, None], stack[:, None])
        forbidden = ~grammar.allowed(stack, step)
        logits = network.head(features[:, 0], weights[:, None])
        logits = (logits.mean(0, keepdim=True) if mean_logits else logits).masked_fill(forbidden, -1e9)
        longer = log_probs[..., None] + logits.log_softmax(-1).masked_fill(forbidden, -torch.inf)
        scores, best = (longer.logsumexp(0) - math.log(draws)).view(questions, -1).topk(width)
        parent = (question[:, None] * width + best // logits.shape[-1]).flatten()
        token = (best % logits.shape[-1]).flatten()
        log_probs, state, programs = longer[:, parent, token], state[parent], programs[parent]
        stack = grammar.successor[stack[parent], token].masked_fill(scores.flatten().isinf(), DEAD)
        programs[:, step] = token
        if ((stack == DONE) | (stack == DEAD)).all():
            break
    return programs.view(questions, width, -1), scores
