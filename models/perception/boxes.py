"""p(scene | image, weight) among boxes: which proposals are objects, what they are, and what was missed."""

import math

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.domains.boxes.geometry import middles, sides, upwards
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED
from cbns.executors.domain import Domain
from cbns.executors.scenes import Scene, expected_free_relations, free_relations, one_hot_attributes
from cbns.models.bayesian import RandomHead
from cbns.models.perception.screen import BoxSlots, proposal_slots

_HIDDEN = 48
_FIRST_SPREAD = 0.1  # of a centre, as a share of its box's sides
_ANYWHERE = 12**-0.5  # the spread of an even place in the picture
_FIRST_VALUE = 2.0  # the log odds with which an attribute that has no swatches starts at its first value
_BY_SIZE = 1.5  # how much likelier "the" means the larger of two, for each unit of their areas' logarithm
_MOST_LOG_RATE = 8.0


class BoxNetwork(nn.Module):
    """Its head starts at the detector's own scores, and learns what to add to them."""

    size: Float[Tensor, "2"]

    def __init__(self, domain: Domain, features: int) -> None:
        super().__init__()
        self.domain, self.proposals = domain, proposal_slots(domain)
        self.missed, classes = domain.layout.slots - self.proposals, len(domain.classes)
        self.values = [len(values) for values in domain.attributes.values()][1:]
        self.concepts = nn.ModuleList(nn.Identity() for _ in domain.attributes)
        self.outputs = [1, 1, classes, sum(self.values), 2]
        self.head = RandomHead(features + classes, _HIDDEN, sum(self.outputs))
        self.sharpness = nn.Parameter(torch.ones(()))  # of the swatches' shares
        self.register_buffer("size", torch.tensor(domain.layout.image_size).float(), persistent=False)
        with torch.no_grad():
            self.head.output.weight.zero_()
            self.head.output.bias.zero_()
            for values in [*domain.attributes.values()][1:]:
                unseen = not any(value in domain.swatches for value in values)
                self.head.output.bias[2 + domain.values.index(values[0])] = _FIRST_VALUE * unseen

    def read(
        self, slots: BoxSlots, weight: Float[Tensor, "*draws hidden inputs"]
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """By slot: the log odds of an object, each attribute's logits, and the centre with its spread."""
        each_class = torch.eye(slots.classes.shape[-1], device=weight.device).expand(len(slots.boxes), -1, -1)
        inputs = torch.cat([slots.features, torch.cat([slots.classes.exp(), each_class], 1)], -1)
        presence, trust, classes, later, spread = self.head(inputs, weight).split(self.outputs, -1)
        rows, seen = [self.proposals, each_class.shape[1]], (..., slice(self.proposals), slice(None))
        presence, log_rates = (presence[..., 0] + slots.log_odds).split(rows, -1)
        later, by_class = (later + self.sharpness * slots.looks).split(rows, -2)
        classes = slots.classes * trust[seen].exp() + classes[seen]
        place = torch.broadcast_tensors(
            middles(slots.boxes), _FIRST_SPREAD * sides(slots.boxes) * spread[seen].exp()
        )

        # The missed objects are nearly Poisson, with a rate for each class, and may be anywhere.
        log_rates = log_rates.clamp(max=_MOST_LOG_RATE)[..., None, :]
        each = (log_rates.logsumexp(-1, keepdim=True) - math.log(self.missed)).exp()
        anywhere = each.new_tensor([0.5, 0.5, _ANYWHERE, _ANYWHERE])
        presence, classes, later, place = (
            torch.cat([found, missed.expand(*found.shape[:-2], self.missed, -1)], -2)
            for found, missed in (
                (presence[..., None], each + (-(-each).expm1()).log()),
                (classes, log_rates),
                (later, log_rates.softmax(-1) @ by_class),
                (torch.cat(place, -1), anywhere),
            )
        )
        attributes = [classes, *(later.split(self.values, -1) if self.values else ())]
        return presence[..., 0], attributes, place * self.size.repeat(2)

    def forward(self, batch: Batch, weight: Float[Tensor, "*draws hidden inputs"]) -> Scene:
        """Labels are observed. With them or with answers the scene is then summed out, and otherwise drawn.

        So an answer is not conditioned on the labels, which people do not follow.
        """
        slots: BoxSlots = batch.features
        presence, logits, place = self.read(slots, weight)
        centre = dist.Laplace(*place.chunk(2, -1))
        prominence = _BY_SIZE * pad(sides(slots.boxes), (0, 0, 0, self.missed), value=1e-3).prod(-1).log()
        if slots.attributes is None and batch.answers is None:
            exists = pyro.sample("scene.exists", dist.Bernoulli(logits=presence).to_event(1)).float()
            choices = [
                pyro.sample(f"scene.{name}", dist.Categorical(logits=part).to_event(1))
                for name, part in zip(self.domain.attributes, logits, strict=True)
            ]
            centres = pyro.sample("scene.centre", centre.to_event(2))
            relations = pyro.deterministic(
                "scene.relations", free_relations(self.domain, upwards(centres)), 3
            )
            return Scene(
                exists, one_hot_attributes(self.domain, choices), relations, centres, None, prominence
            )

        exists, attributes = presence.sigmoid(), torch.cat([part.softmax(-1) for part in logits], -1)
        if slots.attributes is None:
            relations = expected_free_relations(self.domain, upwards(centre.mean), centre.stddev)
            return Scene(exists, attributes, relations, centre.mean, None, prominence)
        centres = self._observe(slots, presence, logits, centre)
        return Scene(
            exists, attributes, free_relations(self.domain, upwards(centres)), centres, None, prominence
        )

    def likeliest_places(self, slots: BoxSlots, place: Tensor, attributes: Tensor) -> tuple[Tensor, Tensor]:
        """The centres and the relations, from what `read` gives under several draws."""
        return (centres := place[..., :2].mean(0)), free_relations(self.domain, upwards(centres))

    def _observe(
        self, slots: BoxSlots, presence: Tensor, logits: list[Tensor], centre: dist.Laplace
    ) -> Float[Tensor, "images slots 2"]:
        assert slots.attributes is not None and slots.centres is not None
        exists = slots.attributes[..., 0] != UNLABELLED
        pyro.sample(
            "scene.exists", dist.Bernoulli(logits=presence).mask(slots.known).to_event(1), obs=exists.float()
        )
        for name, part, label in zip(
            self.domain.attributes, logits, slots.attributes.unbind(-1), strict=True
        ):
            values = dist.Categorical(logits=part).mask(label != UNLABELLED)
            pyro.sample(f"scene.{name}", values.to_event(1), obs=label.clamp(min=0))
        placed = pad(exists[:, : self.proposals], (0, self.missed))
        centres = pad(slots.centres, (0, 0, 0, self.missed), value=0.5) * self.size
        return pyro.sample("scene.centre", centre.mask(placed[..., None]).to_event(2), obs=centres)
