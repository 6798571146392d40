"""Pretrained detectors, which stay frozen. Each keeps to the `Perception` protocol, and proposes boxes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from cbns.executors.errors import InputError

DETR, OWL_VIT, DINO = "facebook/detr-resnet-50", "google/owlvit-base-patch32", "facebook/dinov2-small"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.481, 0.458, 0.408), (0.269, 0.261, 0.276)
_CLOSED_PIXELS, _PATCHES = 800 * 600, 32 * 32  # of an image, for a closed detector and for DINOv2
_BANDS = 2  # of a box, from top to bottom, each with its own features

Images = Float[Tensor, "images 3 height width"]
Found = tuple[
    Float[Tensor, "images proposals features"],
    Float[Tensor, "images proposals 4"],  # left, top, right and bottom, in pixels
    Float[Tensor, "images proposals classes"],  # the log odds of each class against no object
]


class ClosedDetector(nn.Module):
    """One like DETR, which was trained on these very classes. So its scores are all that a head needs."""

    features = 0

    def __init__(self, name: str, classes: Sequence[str]) -> None:
        super().__init__()
        with _loading(name) as transformers:
            self.network = transformers.AutoModelForObjectDetection.from_pretrained(
                name, use_safetensors=True
            )
        self.network.to(memory_format=torch.channels_last)
        known = {label.casefold(): number for number, label in self.network.config.id2label.items()}
        if lacking := [one for one in classes if one not in known]:
            raise InputError(f"{name} does not know the class {lacking[0]!r}; {OWL_VIT} takes any")
        self.labels = [known[one] for one in classes]

    def forward(self, images: Images) -> Found:
        found = self.network(_standard(images, _shape(images, _CLOSED_PIXELS, 8), _IMAGENET))
        ours = torch.tensor(self.labels, device=images.device)
        # The last label is no object. A class that the domain lacks is none either.
        others = found.logits.index_fill(-1, ours, -torch.inf).logsumexp(-1, keepdim=True)
        log_odds = found.logits[..., ours] - others
        return log_odds[..., :0], _corners(found.pred_boxes, images), log_odds


class OpenDetector(nn.Module):
    """OWL-ViT finds boxes of anything, and scores them by the classes' names. DINOv2 describes them."""

    queries: Float[Tensor, "classes embedding"]
    features = 768 + _BANDS * 384

    @torch.no_grad()
    def __init__(self, name: str, classes: Sequence[str]) -> None:
        super().__init__()
        with _loading(name) as transformers:
            self.network = transformers.OwlViTForObjectDetection.from_pretrained(name, use_safetensors=True)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        with _loading(DINO) as transformers:
            self.describer = transformers.AutoModel.from_pretrained(DINO, use_safetensors=True)
        prompts = [f"a photo of a {one}" for one in classes]
        tokens = tokenizer(prompts, padding="max_length", truncation=True, max_length=16, return_tensors="pt")
        texts = self.network.owlvit.text_model(**tokens).pooler_output
        self.register_buffer("queries", self.network.owlvit.text_projection(texts))

    def forward(self, images: Images) -> Found:
        side = self.network.config.vision_config.image_size
        cells = self.network.image_embedder(_standard(images, (side, side), _CLIP))[0]
        features = cells.flatten(1, 2)
        boxes = _corners(self.network.box_predictor(features, cells), images)
        log_odds = self.network.class_predictor(features, self.queries.expand(len(images), -1, -1))[0]
        parts = (features, *self._described(images, boxes))
        return torch.cat([layer_norm(part, part.shape[-1:]) for part in parts], -1), boxes, log_odds

    def _described(self, images: Images, boxes: Float[Tensor, "images proposals 4"]) -> tuple[Tensor, ...]:
        patch = self.describer.config.patch_size
        shape = _shape(images, _PATCHES * patch**2, patch)
        patches = self.describer(_standard(images, shape, _IMAGENET)).last_hidden_state[:, 1:]
        left, top, right, bottom = (boxes / boxes.new_tensor(images.shape[:1:-1] * 2)).unbind(-1)
        edges = [top.lerp(bottom, band / _BANDS) for band in range(_BANDS + 1)]
        across = within(left, right, shape[1] // patch)[..., None, :]
        return tuple(
            (within(edges[band], edges[band + 1], shape[0] // patch)[..., None] * across).flatten(-2)
            @ patches
            for band in range(_BANDS)
        )


def detector_class(name: str) -> type[ClosedDetector | OpenDetector]:
    return OpenDetector if "owlvit" in name.casefold() else ClosedDetector


def within(
    start: Float[Tensor, "*boxes"], end: Float[Tensor, "*boxes"], cells: int
) -> Float[Tensor, "*boxes cells"]:
    """Weights for the cells of an axis from 0 to 1. They favour a span's middle, where its object is."""
    places = (torch.arange(cells, device=start.device) + 0.5) / cells
    spread = ((end - start) / 4).clamp(min=0.4 / cells)[..., None]
    return (-0.5 * ((places - (start + end)[..., None] / 2) / spread) ** 2).softmax(-1)


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    try:
        import transformers

        before = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it lists each buffer that it has no use for
        try:
            yield transformers
        finally:
            transformers.logging.set_verbosity(before)
    except ImportError:
        raise InputError("photographs need the extra `photos`: pip install 'cbns[photos]'") from None
    except Exception as error:  # the hub's versions use three HTTP libraries, with errors of their own
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{name} could not be loaded; its first use needs a network, to download it ({cause})"
        ) from None


def _shape(images: Images, pixels: int, multiple: int) -> tuple[int, int]:
    """A height and a width in the images' proportions, with about so many pixels."""
    scale = math.sqrt(pixels / math.prod(images.shape[2:]))
    height, width = (max(round(side * scale / multiple), 1) * multiple for side in images.shape[2:])
    return height, width


def _standard(
    images: Images, shape: tuple[int, int], moments: tuple[Sequence[float], ...]
) -> Float[Tensor, "images 3 _ _"]:
    mean, deviation = images.new_tensor(moments)[..., None, None]
    resized = interpolate(images, shape, mode="bilinear", antialias=True)
    return ((resized - mean) / deviation).contiguous(memory_format=torch.channels_last)


def _corners(
    boxes: Float[Tensor, "images proposals 4"], images: Images
) -> Float[Tensor, "images proposals 4"]:
    """From a centre and sides, as shares of the image."""
    centre, sides = boxes.chunk(2, -1)
    corners = torch.cat([centre - sides / 2, centre + sides / 2], -1).clamp(0, 1)
    return corners * boxes.new_tensor(images.shape[:1:-1] * 2)
