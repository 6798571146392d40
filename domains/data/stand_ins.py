"""Distils a pretrained encoder's knowledge of words into a table: what a parser should read each one as.

A word is read as the nearest known word, if that is near enough. The more it resembles the foreign words,
the nearer that must be.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from cbns.domains.data.spelling import common_words
from cbns.domains.data.vocabulary import UNKNOWN, StandIn, Vocabulary
from cbns.executors.errors import InputError

_CANDIDATES, _AT_ONCE = 40_000, 512
# Cosines: the least to the known word, how much more if the word is surely foreign, and the lead over those.
_NEAR, _WARINESS, _LEAD = 0.58, 0.35, 0.08
_NEGATED = re.compile("^(un|in|im|non|dis)|less$")  # an encoder puts such a word beside its opposite


def load_encoder(name: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError:
        raise InputError("an encoder needs the package transformers: pip install 'cbns[words]'") from None
    try:
        return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(
            name, use_safetensors=True
        ).eval()
    except (OSError, ValueError) as error:
        raise InputError(f"the encoder {name!r} could not be loaded ({str(error).splitlines()[0]})") from None


@torch.no_grad()
def embedded(encoder: tuple[Any, Any], words: Sequence[str]) -> Float[Tensor, "words features"]:
    """The mean of each word's last states, of length 1."""
    (tokenizer, network), found = encoder, []
    for start in tqdm(range(0, len(words), _AT_ONCE), "encoding words", unit="batch", delay=2):
        tokens = tokenizer(list(words[start : start + _AT_ONCE]), padding=True, return_tensors="pt")
        found.append((network(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))
    return normalize(torch.cat(found), dim=-1)


def stand_ins(encoder: tuple[Any, Any], vocabulary: Vocabulary, foreign: Sequence[str]) -> dict[str, StandIn]:
    """`foreign` words are those of things that no program can be about."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    whole = encoder[0].get_vocab()  # a word in several pieces lies near those that are spelled like it
    known = [word for word in vocabulary.words if word in whole and word not in vocabulary.unlearned]
    new = [
        word
        for word in common_words(_CANDIDATES)
        if word in whole and vocabulary.as_spelled(word) == [UNKNOWN]
    ]
    if not (known and new):
        return {}
    ours, candidates = embedded(encoder, [*known, *foreign]), embedded(encoder, new)
    cosines = candidates @ ours.T
    likeness, nearest = cosines[:, : len(known)].max(-1)
    bar = torch.full_like(likeness, _NEAR if foreign else _NEAR + _WARINESS / 2)
    if foreign:
        probe = LogisticRegression(C=10, class_weight="balanced", max_iter=500)
        probe.fit(ours.numpy(), np.arange(len(ours)) >= len(known))
        bar += _WARINESS * torch.from_numpy(probe.predict_proba(candidates.numpy())[:, 1])
        bar = bar.maximum(cosines[:, len(known) :].amax(-1) + _LEAD)
    rows = zip(new, nearest.tolist(), likeness.tolist(), (likeness >= bar).tolist(), strict=True)
    return {
        word: StandIn(known[number], round(cosine, 2))
        for word, number, cosine, near in sorted(rows)
        if near and _NEGATED.sub("", word) != known[number]
    }
