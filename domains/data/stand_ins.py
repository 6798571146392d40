"""Distils a pretrained encoder's knowledge of words into a table: what a parser should read each one as.

A word is read as the nearest known word, unless a foreign word is about as near, or none is near enough.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from cbns.domains.data.spelling import common_words
from cbns.domains.data.vocabulary import UNKNOWN, StandIn, Vocabulary
from cbns.executors.errors import InputError

_CANDIDATES, _AT_ONCE = 40_000, 512
_NEAR, _LEAD = 0.7, 0.08  # cosines: to the known word, and by which it must beat every foreign one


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
    known = [word for word in vocabulary.words if word not in vocabulary.unlearned]
    new = [word for word in common_words(_CANDIDATES) if vocabulary.as_spelled(word) == [UNKNOWN]]
    new.sort(key=len)  # so that little of a batch is padding
    cosines = embedded(encoder, new) @ embedded(encoder, [*known, *foreign]).T
    nearness, nearest = cosines[:, : len(known)].max(-1)
    rivals = torch.nn.functional.pad(cosines[:, len(known) :], (0, 1), value=-1).amax(-1)
    rows = zip(new, nearest.tolist(), nearness.tolist(), rivals.tolist(), strict=True)
    return {
        word: StandIn(known[number], round(cosine, 2))
        for word, number, cosine, rival in sorted(rows)
        if cosine >= max(_NEAR, rival + _LEAD)
    }
