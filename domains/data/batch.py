"""What a Pyro model is called with: questions, images and whatever is observed of them, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor
from torch.nn.functional import pad

from cbns.domains.data.splits import UNLABELLED, SceneLabels
from cbns.executors.domain import Domain


class Objects(NamedTuple):
    """The labels of several scenes, padded to one number of slots."""

    exists: Bool[Tensor, "images slots"]
    attributes: Int[Tensor, "images slots attributes"]
    centres: Float[Tensor, "images slots 2"]
    relations: Bool[Tensor, "images relations slots slots"]

    @classmethod
    def of(cls, domain: Domain, scenes: Sequence[SceneLabels], slots: int | None = None) -> "Objects":
        counts = torch.tensor([len(scene.attributes) for scene in scenes])
        slots = slots or max(int(counts.max()), 1)
        attributes = torch.full((len(scenes), slots, len(domain.attributes)), UNLABELLED)
        centres = torch.full((len(scenes), slots, 2), torch.nan)
        relations = torch.zeros(len(scenes), len(domain.relations), slots, slots, dtype=torch.bool)
        for row, (scene, count) in enumerate(zip(scenes, counts.tolist(), strict=True)):
            attributes[row, :count] = scene.attributes
            if scene.centres is not None:
                centres[row, :count] = scene.centres
            if scene.relations is not None:
                relations[row, :, :count, :count] = scene.relations
        return cls(torch.arange(slots) < counts[:, None], attributes, centres, relations)

    def with_empty_slots(self, count: int) -> "Objects":
        return Objects(
            pad(self.exists, (0, count)),
            pad(self.attributes, (0, 0, 0, count), value=UNLABELLED),
            pad(self.centres, (0, 0, 0, count), value=torch.nan),
            pad(self.relations, (0, count, 0, count)),
        )

    def to(self, device: torch.device) -> "Objects":
        return Objects(*(field.to(device) for field in self))


class Beams(NamedTuple):
    """Questions whose program is latent, with the candidates that give their observed answers."""

    words: Int[Tensor, "candidates words"]
    programs: Int[Tensor, "candidates steps"]
    places: Bool[Tensor, "questions width"]  # where the candidates stand, in reading order
    scale: float  # of each question's likelihood


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The argument of a Pyro model. It draws what is `None`, and leaves out a part whose input is missing.

    `objects` are labels if there are `images`, and are otherwise the scenes themselves. Only the attributes
    below are public.

    Attributes:
        words: `(questions, words)`, as ids of the vocabulary. 0 pads a short question.
        answers: `(questions,)`, as positions in `domain.answers`. None in prediction.
        images: `(images, 3, height, width)`, from 0 to 255.
        image_of: `(questions,)`, each question's row in `images`.

    Example:
        ```python
        batch = model.batch(data["val"][:8])
        print(batch.words.shape, batch.images.shape)
        ```
    """

    words: Int[Tensor, "questions words"] | None = None
    programs: Int[Tensor, "... questions steps"] | None = None
    labelled: Bool[Tensor, "questions"] | None = None  # which programs teach the parser; by default, all
    answers: Int[Tensor, "questions"] | None = None  # into `Domain.answers`, or UNLABELLED
    image_of: Int[Tensor, "questions"] | None = None
    images: UInt8[Tensor, "images 3 height width"] | None = None
    sizes: Float[Tensor, "images 2"] | None = None  # the width and height in which they came
    objects: Objects | None = None
    boxes: Float[Tensor, "images slots 4"] | None = None  # of the labelled objects, as shares of the sides
    asked_about: Bool[Tensor, "images slots"] | None = None  # the objects that augmentation did not add
    searched: int | None = None  # only so many labelled images, the first, teach the detector
    pairs: "Batch | None" = None  # for Prob-NMN: more questions, whose programs are observed
    answered: "Batch | None" = None  # for NS-VQA: more questions, whose programs are rewarded by answers
    beams: Beams | None = None  # for CBNS: more questions, whose programs are summed out
    # For cropped or mirrored images: the scale and the shift that take a point back to the whole image.
    view: Float[Tensor, "images 2 2"] | None = None
    features: Any = None  # what the networks before the random layer made of it, if that is used many times
    # The sizes of the data that this is a minibatch of, which scale the likelihood.
    total_questions: float | None = None
    total_images: float | None = None
    processes: int = 1  # that each have a share of the minibatch

    @property
    def questions(self) -> int:
        """The number of questions."""
        return next((rows.shape[-2] for rows in (self.words, self.programs) if rows is not None), 0)

    @property
    def scenes(self) -> int:
        """The number of images, or of scenes that are given in their place."""
        if self.images is not None:
            return len(self.images)
        return 0 if self.objects is None else len(self.objects.exists)

    def to(self, device: torch.device) -> "Batch":
        """A copy whose tensors are on another device.

        Args:
            device: Where they go.

        Example:
            ```python
            batch = model.batch(data["val"][:8]).to(torch.device("cpu"))
            ```
        """
        movable = {
            name: value for name, value in vars(self).items() if isinstance(value, Tensor | Objects | Batch)
        }
        return replace(self, **{name: value.to(device) for name, value in movable.items()})  # type: ignore[arg-type]
