"""Random numbers that depend on a key alone, and leave the caller's generators as they were."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Independent

from cbns.models.parsers.sequences import SequenceDistribution, pick_category


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[np.random.Generator]:
    """Seeds torch inside the block, and gives a NumPy generator too."""
    seed = seed_of(*key)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield np.random.default_rng(seed)


class KeyedNoise(Messenger):
    """Draws each row of a plate from noise of its own, so that no answer depends on its neighbours.

    Each of its sites gets the batch shape (draws, rows). The noise is a Latin hypercube over the draws: each
    draw has the site's own distribution, and their mean varies less than that of independent draws.
    """

    def __init__(
        self,
        keys: Mapping[str, Sequence[Hashable]],
        draws: int,
        device: torch.device,
        drafts: dict[str, list[Tensor]] | None = None,
    ) -> None:
        """`keys` has a key for each row of each plate. Passes over the same rows may share their `drafts`."""
        super().__init__()
        self.keys, self.draws, self.device = keys, draws, device
        self.drafts = {} if drafts is None else drafts

    def _pyro_sample(self, msg: Any) -> None:
        plate = next((frame.name for frame in msg["cond_indep_stack"] if frame.name in self.keys), None)
        if plate is None or msg["value"] is not None:
            return
        keys = self.keys[plate]
        distribution = msg["fn"] = msg["fn"].expand((self.draws, len(keys)))
        if isinstance(distribution, Categorical) and _is_certain(distribution):  # as an exact answer is
            msg["value"] = distribution.probs.argmax(-1)
            return
        row_of = {key: row for row, key in enumerate(keys)}
        place_of = {key: place for place, key in enumerate(row_of)}
        noise = np.empty((self.draws, len(row_of), *distribution.event_shape), np.float32)
        for key, place in place_of.items():
            noise[:, place] = stratified(seed_of(msg["name"], key), (self.draws, *distribution.event_shape))
        uniform = torch.from_numpy(noise).to(self.device).clamp_(1e-7, 1 - 1e-7)
        same = [place_of[key] for key in keys] if len(row_of) < len(keys) else slice(None)
        if isinstance(distribution, SequenceDistribution) and distribution.words.shape[:-1] == (len(keys),):
            # Equal questions have equal noise, so each is parsed once.
            parses = distribution.of(distribution.words[list(row_of.values())])
            msg["value"] = parses.icdf(uniform, self.drafts.setdefault(msg["name"], []))[:, same]
        else:
            with suppress(NotImplementedError):  # without a quantile function, it is drawn as usual
                msg["value"] = _quantile(distribution, uniform[:, same])


def stratified(seed: int, shape: tuple[int, ...]) -> Float[np.ndarray, "draws ..."]:
    rng = np.random.default_rng(seed)
    strata = (np.arange(shape[0]).reshape(-1, *[1] * len(shape[1:])) + rng.random(shape)) / shape[0]
    return rng.permuted(strata, axis=0, out=strata)


def category_chances(distribution: Categorical) -> Float[Tensor, "... categories"]:
    """Its `probs`. The logits are normalised already, and a softmax over a few categories is slow."""
    return distribution.probs if "probs" in vars(distribution) else distribution.logits.exp()


def _is_certain(distribution: Categorical) -> bool:
    probs = vars(distribution).get("probs")
    return probs is not None and int(probs.count_nonzero()) == probs[..., 0].numel()


def _quantile(distribution: Any, uniform: Tensor) -> Tensor:
    if isinstance(distribution, Independent):
        return _quantile(distribution.base_dist, uniform)
    if isinstance(distribution, Bernoulli):
        return (uniform < distribution.probs).float()
    if isinstance(distribution, Categorical):
        return pick_category(category_chances(distribution), uniform)
    return distribution.icdf(uniform)
