"""What every Pyro model here shares: random layers whose weights come from sample sites, by name."""

from collections.abc import Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.nn.functional import linear

from cbns.domains.data.batch import Batch
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, unknown
from cbns.models.parameters import RandomWeight, module, sharing_copy, with_draws
from cbns.models.priors import LearnedPrior, Weight, WeightPrior, for_pyro

Choice = TypeVar("Choice")
QUESTIONS, IMAGES = "questions", "images"  # the plates


class RandomHead(nn.Module):
    """W ReLU(w x + b), as in the CBNS paper's decoder. The random weight w is an argument of the call.

    Args:
        inputs: The number of features in x.
        hidden: The rows of w.
        outputs: The rows of W, which is a point estimate.

    Example:
        ```python
        head = cbns.RandomHead(inputs=32, hidden=64, outputs=2)
        logits = head(torch.zeros(5, 32), head.initial_weight())
        ```
    """

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.weight_shape = (hidden, inputs)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.output = nn.Linear(hidden, outputs)

    def initial_weight(self) -> Float[Tensor, "hidden inputs"]:
        """A random value for w, of the kind that a guide starts from.

        Example:
            ```python
            weight = cbns.RandomHead(inputs=32, hidden=64, outputs=2).initial_weight()
            ```
        """
        return nn.init.xavier_uniform_(self.bias.new_empty(self.weight_shape))

    def weight_template(self) -> Float[Tensor, "hidden inputs"]:
        """Has the weight's shape, type and device."""
        return self.bias.new_zeros(()).expand(self.weight_shape)

    def forward(
        self, features: Float[Tensor, "rows ... inputs"], weight: Float[Tensor, "*draws hidden inputs"]
    ) -> Float[Tensor, "... outputs"]:
        """Apply every draw of the weight to all the features. Calling the head runs this.

        Args:
            features: `(rows, ..., inputs)`.
            weight: One weight, `(hidden, inputs)`, or several as `Model.draw` gives them, `(draws, 1, hidden,
                inputs)`. The 1 stands for the plate of rows.

        Returns:
            `(rows, ..., outputs)`, with the draws as a first axis if there are several.

        Example:
            ```python
            head = cbns.RandomHead(inputs=32, hidden=64, outputs=2)
            logits = head(torch.zeros(5, 32), torch.randn(100, 1, 64, 32))
            assert logits.shape == (100, 5, 2)
            ```
        """
        if weight.dim() > 2 and not torch.is_grad_enabled():
            # With the rows last in memory, work across a few outputs runs on whole vectors.
            hidden = (weight.flatten(0, -2) @ features.flatten(0, -2).T).unflatten(0, (-1, len(self.bias)))
            hidden = hidden.add_(self.bias.to(hidden.dtype)[:, None]).relu_()
            last = self.output.weight.to(hidden.dtype).expand(len(hidden), -1, -1)
            outputs = last.bmm(hidden).add_(self.output.bias.to(hidden.dtype)[:, None])
            return outputs.mT.view(*weight.shape[:-3], *features.shape[:-1], -1)
        hidden = linear(features.flatten(0, -2), weight.flatten(0, -2))
        # The draws go first only at the end, as a view, so that nothing is copied to turn it around.
        outputs = self._finish(hidden.view(-1, self.weight_shape[0])).unflatten(0, (len(hidden), -1))
        return outputs.transpose(0, 1).view(*weight.shape[:-3], *features.shape[:-1], -1)

    def paired(
        self, features: Float[Tensor, "... rows inputs"], weight: Float[Tensor, "... hidden inputs"]
    ) -> Float[Tensor, "... rows outputs"]:
        """Each draw on features of its own."""
        return self._finish(features @ weight.mT)

    def _finish(self, hidden: Tensor) -> Tensor:
        return self.output(hidden.add_(self.bias.to(hidden.dtype)).relu_())


class Model(nn.Module):
    """The base of a method's Pyro model, whose `forward` takes a `Batch`.

    It must draw the site `answer` in the plate `self.questions(batch)`, from a `Categorical` over
    `domain.answers`. In prediction the weights have the leading axes `(draws, 1)`.

    Args:
        domain: The method's domain.
        vocabulary: What `Estimator.build` was given. Its length is the number of word ids.

    Example:
        ```python
        class Guess(cbns.Model):
            def __init__(self, domain, vocabulary):
                super().__init__(domain, vocabulary)
                self.embed = torch.nn.EmbeddingBag(len(vocabulary), len(domain.answers))

            def forward(self, batch):
                logits = cbns.module("embed", self.embed)(batch.words)
                with self.questions(batch):
                    pyro.sample("answer", dist.Categorical(logits=logits), obs=batch.answers)
        ```
    """

    aids: ClassVar[tuple[str, ...]] = ()  # the networks that only help in training, and are never random

    def __init__(self, domain: Domain, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.domain, self.vocabulary = domain, vocabulary
        self.priors: dict[str, WeightPrior] = {}  # by random layer
        self.learned_priors = nn.ModuleDict()  # those of them that have parameters
        self.kl_weight = 1.0
        self._weights: Mapping[str, Tensor] = {}

    def draw(self, layer: str) -> tuple[Any, Float[Tensor, "... outputs inputs"]]:
        """The network of this name, and a draw of the weight of its `RandomHead`: the site `NAME.weight`.

        Args:
            layer: One of the method's `layer_names`.

        Example:
            ```python
            def forward(self, batch):
                classifier, weight = self.draw("classifier")
                logits = classifier(cbns.module("embed", self.embed)(batch.words), weight)
                with self.questions(batch):
                    pyro.sample("answer", dist.Categorical(logits=logits), obs=batch.answers)
            ```
        """
        if layer not in self.priors:
            raise unknown("random layer", layer, self.priors)
        if layer in self._weights:
            return getattr(self, layer), beside_rows(self._weights[layer])
        return module(layer, getattr(self, layer)), beside_rows(self._draw_scaled(layer))

    def questions(self, batch: Batch) -> pyro.plate:
        """The plate of a batch's questions, which scales a minibatch up to the whole data.

        Args:
            batch: The model's argument.

        Example:
            ```python
            def forward(self, batch):
                classifier, weight = self.draw("classifier")
                logits = classifier(cbns.module("embed", self.embed)(batch.words), weight)
                with self.questions(batch):
                    pyro.sample("answer", dist.Categorical(logits=logits), obs=batch.answers)
            ```
        """
        return self.plate(QUESTIONS, batch.questions, batch.total_questions)

    def plate(self, name: str, rows: int, total: float | None) -> pyro.plate:
        """Only the number of rows matters, as no parameter is indexed by row."""
        return pyro.plate(name, total or rows, subsample=torch.arange(rows, device=self.device), dim=-1)

    def require_heads(self, layers: Iterable[str]) -> Self:
        """Refuses a model that lacks one of its method's heads."""
        for layer in layers:
            if hasattr(Model, layer):
                raise InputError(f"a random layer cannot be called {layer!r}, which is a name of Model's")
            found = getattr(self, layer, None)
            heads = (
                sum(isinstance(m, RandomHead) for m in found.modules()) if isinstance(found, nn.Module) else 0
            )
            if heads != 1:
                raise InputError(f"the model's attribute {layer!r} must hold 1 RandomHead, but holds {heads}")
        return self

    def with_priors(self, priors: Mapping[str, WeightPrior], kl_weight: float = 1.0) -> Self:
        """Makes the named layers random."""
        self.priors, self.kl_weight, inner = dict(priors), kl_weight, self.inner_layers()
        for layer, prior in priors.items():
            if not is_head(layer):
                mark = RandomWeight(layer, partial(self._draw_scaled, layer))
                inner[layer].requires_grad_(False).random = mark  # type: ignore[attr-defined]
            if (learned := LearnedPrior(prior, self.template(layer))).supports:
                self.learned_priors[module_key(layer)] = learned
        return self

    def inner_layers(self) -> dict[str, nn.Parameter]:
        """The matrices and kernels that are not a head's random weight, and that training would change."""
        return {
            name: weight
            for name, weight in self.named_parameters()
            if weight.dim() > 1 and (weight.requires_grad or hasattr(weight, "random"))
            if not is_head(name) and network_of(name) not in ("learned_priors", *self.aids)
        }

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self:
        """The likelihood alone: these layers have no sites, and so no prior."""
        twin = sharing_copy(with_draws(self, lambda mark: weights.get(mark.layer)))
        twin._weights = {layer: weight for layer, weight in weights.items() if is_head(layer)}
        return twin

    def draw_weight(self, layer: str) -> Float[Tensor, "... outputs inputs"]:
        """Draw one random layer's weight from its prior. `draw` also weighs its KL."""
        if isinstance(prior := self.prior_of(layer), LearnedPrior):
            prior = module(f"learned_priors.{module_key(layer)}", prior)
        with LayerScope(layer):
            return pyro.sample("weight", for_pyro(prior(self.template(layer))))

    def _draw_scaled(self, layer: str) -> Float[Tensor, "... outputs inputs"]:
        with poutine.scale(scale=self.kl_scale(layer)):
            return self.draw_weight(layer)

    def prior_of(self, layer: str) -> WeightPrior:
        """One random layer's prior, with the parameters that it has learned."""
        return getattr(self.learned_priors, module_key(layer), self.priors[layer])

    def template(self, layer: str) -> Weight:
        """Has the type and device of a layer's weight, and its shape as a matrix."""
        if is_head(layer):
            return self.random_head(layer).weight_template()
        weight = attrgetter(layer)(self)
        return weight.new_zeros(()).expand(len(weight), weight[0].numel())

    def initial_weight(self, layer: str) -> Weight:
        """What a guide starts from."""
        if is_head(layer):
            return self.random_head(layer).initial_weight()
        return attrgetter(layer)(self).detach().flatten(1).clone()

    def random_head(self, layer: str) -> RandomHead:
        """The `RandomHead` of one random layer."""
        return next(part for part in getattr(self, layer).modules() if isinstance(part, RandomHead))

    def follows_features(self, layer: str) -> bool:
        """Whether a layer is in a `RandomHead`, so that its network's features do not depend on it."""
        in_head = self.random_head(network_of(layer)).parameters()
        return is_head(layer) or any(attrgetter(layer)(self) is weight for weight in in_head)

    def copies(self, counts: Mapping[str, int]) -> Mapping[str, int]:
        """How many of each network a mixture has, given the `counts` of those with random layers."""
        return counts

    def kl_scale(self, layer: str) -> float:
        """What multiplies the KL of one random layer."""
        return self.kl_weight

    def layers_in(self, batch: Batch) -> list[str]:
        """The random layers that a batch passes through."""
        return list(self.priors)

    @property
    def device(self) -> torch.device:
        """The device that its parameters are on."""
        return next(self.parameters()).device


class Prefixed(Messenger):
    """Pyro's own `scope` gives a repeated name a number, and joins with a slash."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def _pyro_sample(self, msg: Any) -> None:
        msg["name"] = self.prefix + msg["name"]


class LayerScope(Messenger):
    """Gives the sites of a layer's prior or guide their full names."""

    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer = layer

    def _pyro_sample(self, msg: Any) -> None:
        msg["name"] = weight_site(self.layer) if msg["name"] == "weight" else f"{self.layer}.{msg['name']}"
        msg["infer"] = {**msg["infer"], "layer": self.layer}


def beside_rows(weight: Float[Tensor, "... outputs inputs"]) -> Float[Tensor, "*draws outputs inputs"]:
    """A parallel `Predictive` leaves out the axis that a plate of rows takes."""
    return weight[:, None] if weight.dim() == 3 else weight


def is_head(layer: str) -> bool:
    """A head has the name of its network. Any other layer has the name that torch gives its weight."""
    return "." not in layer


def network_of(layer: str) -> str:
    return layer.partition(".")[0]


def module_key(layer: str) -> str:
    """torch allows no dot in a module's name."""
    return layer.replace(".", "/")


def weight_site(layer: str) -> str:
    return f"{layer}.weight" if is_head(layer) else layer
