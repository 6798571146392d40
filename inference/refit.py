"""Fits a network's random layers again, on features that the rest of it makes only once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor, nn
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question
from cbns.executors.errors import InputError
from cbns.guides.mixture import frozen
from cbns.guides.model_guides import RandomLayers
from cbns.inference.elbo import WeightELBO, elbo_for
from cbns.inference.randomness import seeded
from cbns.inference.svi import Progress, Schedule, Stage, run_svi
from cbns.models.parameters import parameter_sites
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.priors import Posterior
from cbns.models.program_model import PARSER

MOST_STEPS = 4000
_LEARNING_RATE, _CUT, _PLATEAUS = 0.006, 1 / 3, 3
_ELBO_DRAWS = 16
_WINDOW = (40, 100)  # the fewest and the most steps
_SETTLED_SHARE, _SETTLED_NATS = 0.05, 0.02
_JUDGED_BATCHES = 4


@dataclass(frozen=True)
class LayerData:
    """Fixed batches, which together hold each of the examples equally often."""

    examples: int
    batches: Sequence[Callable[[], Batch]]
    rows: Sequence[int]  # in each
    answered: Sequence[Question] = ()  # the examples, if they are answers
    by_image: bool = False  # whether an example is an image together with its questions


class FrozenNetwork:
    """p(w) p(data | w)^(1 / kl_weight). The optimum of an ELBO whose KL has that weight is this density.

    w are the `layers`. The network's other random layers are `held` at their means.
    """

    def __init__(self, guide: RandomLayers, network: str, layers: Sequence[str], data: LayerData) -> None:
        self.guide, self.model, self.network, self.layers, self.data = (
            guide,
            guide.model,
            network,
            layers,
            data,
        )
        self.held = {name: guide.moments(name)[0] for name in guide.layers_of(network) if name not in layers}
        self.batch = cache(self._prepared)

    def __call__(self, batches: Sequence[Batch]) -> None:
        parameter_sites(f"{self.network}.head", self.adapting)
        weights = {layer: self.model.draw_weight(layer) for layer in self.layers}
        pyro.factor(
            "data", self.log_likelihood(batches, weights) * (self.data.examples / self.model.kl_weight)
        )

    @property
    def adapting(self) -> nn.Module:
        """A head's bias and output layer were tuned to its weight, so they must follow it.

        Not under the earlier posterior, as nothing would hold them to what they have learned.
        """
        follows = self.network in self.layers and not isinstance(self.model.priors[self.network], Posterior)
        return self.model.random_head(self.network) if follows else nn.Module()

    def log_likelihood(self, batches: Sequence[Batch], weights: Mapping[str, Tensor]) -> Float[Tensor, ""]:
        """For one example, with no term weighted."""
        every = {**self.held, **weights}
        model, terms = self.model.with_weights(every), []
        for batch in batches:
            if batch.words is not None and batch.programs is not None:
                parses = SequenceDistribution(model.parser, batch.words, every[PARSER])
                terms.append(parses.score(batch.features or parses.read(batch.programs)).sum())
                continue
            with poutine.block():
                trace = poutine.trace(model.given_programs).get_trace(batch)
            observed = (trace.nodes[name] for name in trace.observation_nodes)
            terms += [
                s["fn"].log_prob(s["value"]).sum() for s in observed if not s["infer"].get("_deterministic")
            ]
        rows = (batch.scenes if self.data.by_image else batch.questions or batch.scenes for batch in batches)
        return torch.stack(terms).sum() / sum(rows)

    def all_batches(self) -> list[Batch]:
        numbers = tqdm(range(len(self.data.batches)), f"{self.network} features", unit="batch", delay=2)
        return [self.batch(number) for number in numbers]

    @torch.no_grad()
    def _prepared(self, number: int) -> Batch:
        batch, model = self.data.batches[number]().to(self.model.device), self.model.with_weights(self.held)
        if not all(map(self.model.follows_features, self.layers)):
            return batch
        if batch.words is not None and batch.programs is not None:
            reading = SequenceDistribution(model.parser, batch.words, model.template(PARSER)).read(
                batch.programs
            )
            return replace(batch, features=reading)
        assert batch.images is not None
        with poutine.block(), seeded(model.device, "features", number):
            features = model.features(batch)
        return replace(batch, features=features, images=batch.images.new_empty(batch.scenes, 3, 0, 0))


class UntilSettled(Schedule):
    """The rate is cut whenever the loss has stopped falling, as its jitter then hides what is left to gain.

    A rate that fell by the clock would flatten any curve.
    """

    def __init__(self, stage: Stage, fixed: bool) -> None:
        """If the steps are `fixed`, it judges their first half, and cuts the rate in each quarter after."""
        super().__init__(stage)
        self.fixed, self.plateaus, self.last_plateau = fixed, 0, 0
        self.settled: bool | None = None  # at the last look; None if the steps were too few for one

    def pace(self, step: int) -> float:
        cuts = max(4 * step // self.end - 1, 0) if self.fixed else self.plateaus
        return _CUT ** min(cuts, _PLATEAUS - 1)

    def observe(self, losses: Sequence[float]) -> None:
        if self.fixed and 2 * len(losses) > self.end:
            return
        flat = is_flat(np.array(losses[self.last_plateau :]))
        self.settled = self.settled if flat is None else flat
        if flat and not self.fixed:
            self.plateaus, self.last_plateau = self.plateaus + 1, len(losses)
            self.end = min(len(losses) + 1, self.end) if self.plateaus == _PLATEAUS else self.end


def is_flat(losses: Float[np.ndarray, "steps"]) -> bool | None:
    """Sets the latest steps against as many before them. None if they are too few."""
    if len(losses) < 2 * (window := int(np.clip(len(losses) // 3, *_WINDOW))):
        return None
    before, last = losses[-2 * window : -window], losses[-window:]
    noise = np.sqrt(np.diff(last).var() / window)
    return bool(before.mean() - last.mean() <= max(_SETTLED_NATS, _SETTLED_SHARE * abs(last.mean()), noise))


class Fitted(NamedTuple):
    losses: Float[Tensor, "steps"]
    elbo: float  # of the tempered density at the end, in nats
    settled: bool | None
    fit_kept: float | None


def fit_guide(
    network: FrozenNetwork, name: str, starts: Mapping[str, Tensor], steps: int | None, seed: int
) -> Fitted:
    """`starts` are the layers' earlier means, against which the fit to the data is judged."""
    guide, data, kl_weight = network.guide, network.data, network.model.kl_weight
    if bare := [layer for layer in network.layers if not list(guide.posterior(layer).parameters())]:
        raise InputError(f"the {bare[0]} layer's guide has no parameters to fit")
    used, ends = list[int](), list[Progress]()

    def some_batch(rng: np.random.Generator) -> Batch:
        used.append(int(rng.choice(len(data.rows), p=np.divide(data.rows, sum(data.rows)))))
        return network.batch(used[-1])

    @torch.no_grad()
    def fit_of(weight: Callable[[str], Tensor]) -> float:
        with seeded(network.model.device, seed, "judged"):
            batches = [network.batch(number % len(data.rows)) for number in range(_JUDGED_BATCHES)]
            each = [network.log_likelihood([one], {n: weight(n) for n in network.layers}) for one in batches]
        return float(torch.stack(each).mean())

    stage = Stage(
        name=name,
        steps=steps or MOST_STEPS,
        model=poutine.scale(lambda batch: network([batch]), kl_weight),
        guide=poutine.scale(lambda batch: [guide.draw_weight(layer) for layer in network.layers], kl_weight),
        loss=elbo_for(guide, network.network),
        batches=some_batch,
        examples=data.examples,
        learning_rate=_LEARNING_RATE,
        weight_decay=0,
        network=network.adapting,
        posterior=guide.fitted_for(network.layers),
    )
    schedule, before = (
        UntilSettled(stage, fixed=bool(steps)),
        fit_of(lambda n: starts[n].to(network.model.device)),
    )
    with frozen(network.model, but=nn.ModuleList(stage.trained)):
        run_svi(stage, seed, Progress(), ends.append, schedule=schedule)
    after, blind = fit_of(lambda layer: guide.sample(layer, 1)[0]), fit_of(network.model.template)

    loss, seen = partial(WeightELBO().loss, stage.model, stage.guide), sorted(set(used))
    with torch.no_grad(), seeded(network.model.device, seed, "elbo"):
        last = [[loss(network.batch(number)) for _ in range(-(-_ELBO_DRAWS // len(seen)))] for number in seen]
    mean = np.average(np.mean(last, 1), weights=[data.rows[number] for number in seen])
    kept = (after - blind) / (before - blind) if before > blind else None
    return Fitted(ends[-1].losses, float(-mean / kl_weight), schedule.settled, kept)
