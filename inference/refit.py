"""Fits one random layer again, on features that its frozen network makes only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer import NUTS as Kernel
from torch import Tensor, nn
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question
from cbns.executors.errors import InputError
from cbns.guides.families import NUTS
from cbns.guides.model_guides import RandomLayers
from cbns.inference.elbo import WeightELBO, elbo_for
from cbns.inference.randomness import seeded
from cbns.inference.svi import Progress, Stage, run_svi
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.priors import look_at
from cbns.models.program_model import ProgramModel

STEPS = 200
_LEARNING_RATE = 0.02
_ELBO_DRAWS = 16


@dataclass(frozen=True)
class LayerData:
    """Fixed batches, which together hold each of the examples equally often."""

    examples: int
    batches: Sequence[Callable[[], Batch]]
    rows: Sequence[int]  # in each
    answered: Sequence[Question] = ()  # the examples, if they are answers


class FrozenLayer:
    """p(w) p(data | w)^(1 / kl_weight). The optimum of an ELBO whose KL has that weight is this density."""

    def __init__(self, model: ProgramModel, part: str, data: LayerData, kl_weight: float) -> None:
        self.model, self.part, self.data, self.kl_weight = model, part, data, kl_weight
        self.batch = cache(self._with_features)

    def __call__(self, batches: Sequence[Batch]) -> None:
        weight = self.model.draw_weight(self.part)
        total = sum(self._log_likelihood(batch, weight) for batch in batches)
        rows = sum(batch.questions or batch.scenes for batch in batches)
        pyro.factor("data", total * (self.data.examples / rows / self.kl_weight))

    @property
    def device(self) -> torch.device:
        return self.model.device

    def all_batches(self) -> list[Batch]:
        numbers = tqdm(range(len(self.data.batches)), f"{self.part} features", unit="batch", delay=2)
        return [self.batch(number) for number in numbers]

    def _log_likelihood(self, batch: Batch, weight: Tensor) -> Float[Tensor, ""]:
        """With no term weighted."""
        if batch.words is not None:
            return SequenceDistribution(self.model.parser, batch.words, weight).score(batch.features).sum()
        with poutine.block():
            trace = poutine.trace(self.model.with_weights({self.part: weight}).given_programs).get_trace(
                batch
            )
        observed = (trace.nodes[name] for name in trace.observation_nodes)
        counted = (site for site in observed if not site["infer"].get("_deterministic"))
        return torch.stack([site["fn"].log_prob(site["value"]).sum() for site in counted]).sum()

    @torch.no_grad()
    def _with_features(self, number: int) -> Batch:
        batch = self.data.batches[number]().to(self.device)
        if batch.words is not None and batch.programs is not None:
            template = self.model.random_head("parser").weight_template()
            reading = SequenceDistribution(self.model.parser, batch.words, template).read(batch.programs)
            return replace(batch, features=reading)
        assert batch.images is not None
        with poutine.block(), seeded(self.device, "features", number):
            features = self.model.features(batch)
        return replace(batch, features=features, images=batch.images.new_empty(batch.scenes, 3, 0, 0))


def fit_guide(
    layer: FrozenLayer, guide: RandomLayers, steps: int, seed: int
) -> tuple[Float[Tensor, "steps"], float]:
    """Gives the loss of each step, and the ELBO of the tempered density at the end, in nats."""
    if not list(guide.layer(layer.part).parameters()):
        raise InputError(f"the {layer.part} layer's guide has no parameters to fit")
    data, used, ends = layer.data, list[int](), list[Progress]()

    def some_batch(rng: np.random.Generator) -> Batch:
        used.append(int(rng.choice(len(data.rows), p=np.divide(data.rows, sum(data.rows)))))
        return layer.batch(used[-1])

    stage = Stage(
        name=f"{layer.part} layer",
        steps=steps,
        model=poutine.scale(lambda batch: layer([batch]), layer.kl_weight),
        guide=poutine.scale(lambda batch: guide.draw_weight(layer.part), layer.kl_weight),
        loss=elbo_for(guide, layer.part),
        batches=some_batch,
        examples=data.examples,
        learning_rate=_LEARNING_RATE,
        weight_decay=0,
        network=nn.Module(),
        posterior=guide.layer(layer.part),
    )
    loss = partial(WeightELBO().loss, stage.model, stage.guide)
    with _frozen(layer.model):
        run_svi(stage, seed, Progress(), ends.append)
    seen = sorted(set(used))
    draws = -(-_ELBO_DRAWS // len(seen))
    with torch.no_grad(), seeded(layer.device, seed, "elbo"):
        last = [[loss(layer.batch(number)) for _ in range(draws)] for number in seen]
    mean = np.average(np.mean(last, 1), weights=[data.rows[number] for number in seen])
    return ends[-1].losses, float(-mean / layer.kl_weight)


def run_chains(
    layer: FrozenLayer, nuts: NUTS, seed: int
) -> tuple[Float[Tensor, "chains draws outputs inputs"], int]:
    """Gives the draws, and how many of their trajectories diverged."""
    model, batches, site = layer.model, layer.all_batches(), f"{layer.part}.weight"
    chains, divergences = [], 0
    bar = tqdm(desc=f"NUTS on {layer.part}", total=nuts.chains * (nuts.warmup + nuts.draws), mininterval=1)
    with bar, _frozen(model), torch.enable_grad():
        for chain in range(nuts.chains):
            with seeded(layer.device, seed, layer.part, "chain", chain):
                start = model.random_head(layer.part).initial_weight()
                inside = look_at(model.priors[layer.part], start)[0].support.check(start).all()
                kernel = Kernel(
                    partial(layer, batches),
                    step_size=0.01,
                    adapt_mass_matrix=False,  # a short warm-up cannot estimate thousands of variances
                    max_tree_depth=nuts.max_tree_depth,
                    max_plate_nesting=0,
                    init_strategy=pyro.infer.autoguide.init_to_value(values={site: start} if inside else {}),
                )
                sampler = MCMC(
                    kernel,
                    nuts.draws,
                    nuts.warmup,
                    hook_fn=lambda *_: bar.update(),
                    disable_progbar=True,
                    save_params=[site],
                )
                sampler.run()
            chains.append(sampler.get_samples()[site])
            divergences += len(sampler._diagnostics[0]["divergences"])
    return torch.stack(chains), divergences


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)
