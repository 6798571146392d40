"""p(scene | image, weight): which slots hold an object, what each is like, and where it stands."""

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn
from torch.nn.functional import normalize, pad, softplus

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import UNLABELLED
from cbns.executors.domain import Domain, Grid
from cbns.executors.scenes import (
    Scene,
    expected_free_relations,
    free_relations,
    grid_relations,
    one_hot_attributes,
)
from cbns.models.bayesian import RandomHead
from cbns.models.perception.slots import EMPTY, VIEWS, DetectedSlots, GridSlots, Slots
from cbns.models.perception.user_networks import PerceptionChoice, UserSlots

EMBEDDING = 32
_MARGIN, _TEMPERATURE = 0.5, 0.25  # the paper's gamma and tau


class CosineConcepts(nn.Module):
    """The values of one attribute."""

    def __init__(self, values: int) -> None:
        super().__init__()
        # Vectors that start close together make every value about as likely as any other.
        self.vectors = nn.Parameter(
            (torch.randn(EMBEDDING) + 0.3 * torch.randn(values, EMBEDDING)) / EMBEDDING**0.5
        )
        self.belonging = nn.Parameter(torch.zeros(values))

    def forward(self, embedding: Float[Tensor, "... embedding"]) -> Float[Tensor, "... values"]:
        """Logits."""
        cosine = normalize(embedding, dim=-1) @ normalize(self.vectors, dim=-1).T
        return self.belonging.log_softmax(-1) + (cosine - 1 + _MARGIN) / (_MARGIN * _TEMPERATURE)


_HIDDEN = 32
_SMALLEST_SCALE = 1e-3


class Placement(nn.Module):
    """Starts as the image plane, and learns perspective and objects' heights from labelled relations."""

    unit: Float[Tensor, "2"]

    def __init__(self, domain: Domain) -> None:
        super().__init__()
        self.register_buffer("unit", torch.tensor(domain.layout.image_size) / 2, persistent=False)
        last = nn.Linear(_HIDDEN, 2, bias=False)
        nn.init.zeros_(last.weight)
        self.correction = nn.Sequential(nn.Linear(2 + len(domain.values), _HIDDEN), nn.Tanh(), last)
        self.log_scale = nn.Parameter(torch.full((2,), -3.0))

    def forward(
        self, centre: Float[Tensor, "... slots 2"], attributes: Float[Tensor, "... slots values"]
    ) -> tuple[Float[Tensor, "... slots 2"], Float[Tensor, "... slots 2"]]:
        """The mean and standard deviation of (right, away from the viewer)."""
        shape = broadcast_shape(centre.shape[:-1], attributes.shape[:-1])
        plane = (centre / self.unit - 1).expand(*shape, -1) * centre.new_tensor([1, -1])
        loc = plane + self.correction(torch.cat([2 * plane, 0.2 * attributes.expand(*shape, -1)], -1))
        return loc, (self.log_scale.exp() + _SMALLEST_SCALE).expand_as(loc)


UNKNOWN_KIND = "unknown"  # the site
_RARELY_UNKNOWN = -4.0  # the log odds from which it starts
_RANDOM = 96
_SHARPEST_CENTRE = 3.0  # pixels; any sharper, and the centres' likelihood drowns out the attributes'


class SceneNetwork(nn.Module):
    def __init__(
        self,
        domain: Domain,
        resnet: bool = False,
        from_answers: bool = False,
        network: PerceptionChoice | None = None,
        strangers: bool = False,
    ) -> None:
        """`from_answers` is the concept learner: it has cosine concepts, and reads only objects' centres.

        With `strangers`, it also says whether each object is of no known kind.
        """
        super().__init__()
        self.domain, self.from_answers, self.strangers = domain, from_answers, strangers
        layout = domain.layout
        self.slots: UserSlots | GridSlots | DetectedSlots
        if network is not None:
            self.slots = UserSlots(network, domain)
        else:
            slots = (
                GridSlots(layout, resnet)
                if isinstance(layout, Grid)
                else DetectedSlots(layout, resnet, from_answers)
            )
            self.slots = slots.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.placement = None if isinstance(layout, Grid) else Placement(domain)
        values = [len(names) for names in domain.attributes.values()]
        self.concepts = nn.ModuleList(CosineConcepts(n) if from_answers else nn.Identity() for n in values)
        widths = [EMBEDDING] * len(values) if from_answers else values
        self.outputs = [1, *widths, 0 if self.placement is None else 4 + strangers]
        self.head = RandomHead(self.slots.features, _RANDOM, sum(self.outputs))

    def read(
        self, slots: Slots, weight: Float[Tensor, "*draws hidden inputs"]
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """By slot: the log odds of an object, what `concepts` take, and the centre's offset and spread.

        Those are followed by the log odds of an unknown kind, if it has `strangers`.
        """
        presence, *embeddings, place = self._outputs(slots.features, weight).split(self.outputs, -1)
        return presence[..., 0] + slots.log_odds, embeddings, place

    def _outputs(
        self, features: Float[Tensor, "images slots features"], weight: Float[Tensor, "*draws hidden inputs"]
    ) -> Float[Tensor, "... images slots outputs"]:
        """Most slots were not looked at, and have only zeros. Under many draws, one is read for them all."""
        if weight.dim() == 2 or torch.is_grad_enabled():
            return self.head(features, weight)
        used = features.any(-1).flatten()
        outputs = self.head(pad(features.flatten(0, 1)[used], (0, 0, 1, 0)), weight).contiguous()
        return outputs.index_select(-2, used.cumsum(0) * used).unflatten(-2, features.shape[:2])

    def _read_one_view(
        self, slots: Slots, weight: Float[Tensor, "*draws hidden inputs"]
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """As `read`, from a random view. What changes in a mirror or with a little zoom is in doubt."""
        assert slots.views is not None
        even = weight.new_zeros(*weight.shape[:-3], *slots.views.shape[:2])
        view = pyro.sample("view", dist.Categorical(logits=even))
        features = slots.views[torch.arange(len(slots.views), device=view.device), view]
        outputs = self.head.paired(
            features.flatten(-3, -2), weight.squeeze(-3) if weight.dim() > 2 else weight
        )
        presence, *embeddings, place = outputs.unflatten(-2, features.shape[-3:-1]).split(self.outputs, -1)
        across = place[..., :1] * weight.new_tensor(VIEWS)[view, :1, None].sign()
        return presence[..., 0] + slots.log_odds, embeddings, torch.cat([across, place[..., 1:]], -1)

    def forward(self, batch: Batch, weight: Float[Tensor, "*draws hidden inputs"]) -> Scene:
        """What has labels is observed. The rest is summed out if answers are observed, and else drawn."""
        slots: Slots = self.slots(batch) if batch.features is None else batch.features
        labels = slots.labels
        read = self.read if slots.views is None or batch.answers is not None else self._read_one_view
        presence, embeddings, place = read(slots, weight)
        logits = [concepts(embedding) for concepts, embedding in zip(self.concepts, embeddings, strict=True)]
        if self.strangers and (labels is not None or batch.answers is None):
            presence, logits = _with_unknown_kinds(place[..., 4] + _RARELY_UNKNOWN, labels, presence, logits)

        if labels is None and batch.answers is not None:
            exists = presence.sigmoid()
        else:
            seen = None if labels is None else labels.exists.float()
            exists = pyro.sample(
                "scene.exists", dist.Bernoulli(logits=presence).to_event(1), obs=seen
            ).float()
        if batch.asked_about is not None:
            exists = exists * pad(batch.asked_about, (0, exists.shape[-1] - batch.asked_about.shape[-1]))

        if batch.answers is not None and (labels is None or self.from_answers):
            attributes = torch.cat([part.softmax(-1) for part in logits], -1)
        else:
            choices = [
                _attribute(name, part, None if labels is None else labels.attributes[..., column])
                for column, (name, part) in enumerate(zip(self.domain.attributes, logits, strict=True))
            ]
            attributes = one_hot_attributes(self.domain, choices)

        if slots.anchors is None:
            relations = pyro.deterministic("scene.relations", grid_relations(self.domain, exists.device), 3)
            return Scene(exists, attributes, relations)
        centre = dist.Normal(slots.anchors + place[..., :2], softplus(place[..., 2:4]) + _SHARPEST_CENTRE)
        return Scene(exists, attributes, *self._relations(batch, slots, centre, attributes))

    def likeliest_places(self, slots: Slots, place: Tensor, attributes: Tensor) -> tuple[Tensor, Tensor]:
        """The centres and the relations, from what `read` gives under several draws."""
        if slots.anchors is None or self.placement is None:
            relations = grid_relations(self.domain, place.device).expand(len(attributes), -1, -1, -1)
            return attributes.new_full((*attributes.shape[:2], 2), torch.nan), relations
        centres = slots.anchors + place[..., :2].mean(0)
        return centres, free_relations(
            self.domain, self.placement(slots.undistorted(centres)[1], attributes)[0]
        )

    def _relations(
        self, batch: Batch, slots: Slots, centre: dist.Normal, attributes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With the centres that they follow from."""
        assert self.placement is not None
        if (labels := slots.labels) is not None:
            located = centre.mask(labels.exists[..., None]).to_event(2)
            pixels = pyro.sample("scene.centre", located, obs=labels.centres.nan_to_num())
            if batch.view is not None:
                pixels = pixels * batch.view[:, None, 0] + batch.view[:, None, 1]
            # The positions are summed out of each pair, as only relations are labelled.
            probs = expected_free_relations(self.domain, *self.placement(pixels, attributes))
            if self.from_answers:
                return probs, pixels
            pairs = labels.exists[:, None, :, None] & labels.exists[:, None, None, :]
            pairs = pairs & (labels.relations | labels.relations.mT).any(1, keepdim=True)
            related = dist.Bernoulli(probs).mask(pairs).to_event(3)
            return pyro.sample("scene.relations", related, obs=labels.relations.float()), pixels
        if batch.answers is not None:
            pixels, placed = slots.undistorted(centre.mean)
            return expected_free_relations(self.domain, *self.placement(placed, attributes)), pixels
        pixels, placed = slots.undistorted(pyro.sample("scene.centre", centre.to_event(2)))
        position = pyro.sample("scene.position", dist.Normal(*self.placement(placed, attributes)).to_event(2))
        return pyro.deterministic("scene.relations", free_relations(self.domain, position), 3), pixels


def _with_unknown_kinds(
    log_odds: Float[Tensor, "... slots"], labels: Objects | None, presence: Tensor, logits: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """In each draw, the unknown objects are all absent, all as they look, or all anything at all.

    So an answer that depends on one is never sure.
    """
    kinds = dist.Bernoulli(logits=log_odds)
    if labels is not None:
        seen = (labels.attributes == UNLABELLED).all(-1).float()
        pyro.sample(UNKNOWN_KIND, kinds.mask(labels.exists).to_event(1), obs=seen)
        return presence, logits
    unknown = pyro.sample(UNKNOWN_KIND, kinds.to_event(1)).bool()
    taken_as = pyro.sample("unknown_as", dist.Categorical(logits=log_odds.new_zeros(*log_odds.shape[:-1], 3)))
    absent, anything = (unknown & (taken_as[..., None] == case) for case in (0, 2))
    return torch.where(absent, EMPTY, presence), [torch.where(anything[..., None], 0, one) for one in logits]


def given_scene(domain: Domain, objects: Objects) -> Scene:
    """Gold scenes under the same site names, so that they too can be traced and conditioned."""
    exists = pyro.deterministic("scene.exists", objects.exists.float(), 1).float()
    choices = [
        pyro.deterministic(f"scene.{name}", values, 1)
        for name, values in zip(domain.attributes, objects.attributes.unbind(-1), strict=True)
    ]
    relations = pyro.deterministic("scene.relations", objects.relations, 3)
    centres = pyro.deterministic("scene.centre", objects.centres, 2) if domain.measures else None
    return Scene(exists, one_hot_attributes(domain, choices), relations, centres)


def _attribute(name: str, logits: Float[Tensor, "... slots values"], label: Tensor | None) -> Tensor:
    values = dist.Categorical(logits=logits)
    if label is None:
        return pyro.sample(f"scene.{name}", values.to_event(1))
    return pyro.sample(f"scene.{name}", values.mask(label != UNLABELLED).to_event(1), obs=label.clamp(min=0))
