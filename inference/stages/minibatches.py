"""The minibatches that CBNS learns from, in a fit and in a refit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor

from cbns.domains.augment.edits import OUT_OF_SIGHT, bordered, marked, reframed
from cbns.domains.augment.images import Occluder, Pixels, random_crops, roughened
from cbns.domains.augment.questions import Pair, QuestionAugmenter
from cbns.domains.augment.strangers import clutter, with_stranger
from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import Question, SceneLabels, rows_by_image
from cbns.domains.data.usable import UsableImages
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain, Grid
from cbns.models.parts import Parts
from cbns.models.perception.framing import THUMBNAIL

_PAIRS, CROPS = 32, 8  # in a batch
_MANY_PAIRS, FRAMES = 64, 16
_CLUTTERED = 0.05  # of the images, which show no object at all
_LIKE_LENGTH = 0.05  # the share of a corpus, in order of length, from which one batch is drawn
_STRANGERS, _EDITED = 1.0, 0.2  # for each image: the mean number, and the chance of each kind of edit
_WHOLE_IMAGES, _PER_IMAGE = 7, 40
_SEARCHED = 3  # of those images; finding objects is learned sooner than their concepts


Batches = Callable[[np.random.Generator], Batch]
Labelled = Callable[[str, np.random.Generator], tuple[Pixels, SceneLabels]]


def pair_batches(domain: Domain, vocabulary: Vocabulary, pairs: Sequence[Pair], parts: Parts) -> Batches:
    augment = QuestionAugmenter(domain, pairs) if parts.augmentation else lambda pair, rng: pair
    size = _MANY_PAIRS if parts.published_size or parts.corpus else _PAIRS
    shares = min(round(1 / _LIKE_LENGTH), -(-len(pairs) // size)) if parts.corpus else 0
    lengths = [sum(map(len, pair)) for pair in pairs] if shares else []
    by_length = np.array_split(np.argsort(lengths, kind="stable"), shares) if shares else []

    def batch(rng: np.random.Generator) -> Batch:
        among = by_length[rng.integers(shares)] if shares else range(len(pairs))
        rows = (among[row] for row in random_rows(rng, len(among), size))
        words, programs = zip(*(augment(pairs[row], rng) for row in rows), strict=True)
        return Batch(
            words=vocabulary.encode(words), programs=domain.encode(programs), total_questions=len(pairs)
        )

    return batch


def usual_parser_steps(pairs: Sequence[Pair]) -> int:
    """Longer programs take longer to learn."""
    return min(round(150 * np.mean([len(pair.program) for pair in pairs])), 200 + 20 * len(pairs))


def as_shown(occlude: Occluder, parts: Parts) -> Labelled:
    """A labelled image, with whatever the parts add to it."""

    def edited(name: str, rng: np.random.Generator) -> tuple[Pixels, SceneLabels]:
        image, scene = occlude(name, rng)
        if parts.unknown_objects and rng.random() < _CLUTTERED:
            return clutter(image, rng), replace(
                scene, centres=torch.full((len(scene.attributes), 2), OUT_OF_SIGHT)
            )
        for _ in range(rng.poisson(_STRANGERS) if parts.unknown_objects else 0):
            image, scene = with_stranger(image, scene, occlude, rng)
        if parts.framing and rng.random() < _EDITED:
            image, scene = bordered(image, scene, rng)
        return marked(image, rng) if parts.framing and rng.random() < _EDITED else image, scene

    return edited


def labelled_batches(domain: Domain, occlude: Occluder, parts: Parts) -> Batches:
    names, edited = list(occlude.scenes), as_shown(occlude, parts)

    def batch(rng: np.random.Generator) -> Batch:
        some = [names[row] for row in random_rows(rng, len(names), CROPS)]
        return replace(labelled_batch(domain, edited, some, rng, parts.rough_images), total_images=len(names))

    return batch


def frame_batches(images: UsableImages, names: Sequence[str]) -> Batches:
    """Thumbnails of reframed images. Their `view` is in units of the scene's sides."""

    def example(name: str, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        image = marked(images.pixels(name), rng) if rng.random() < _EDITED else images.pixels(name)
        picture, size, shift = reframed(roughened(image, rng) if rng.random() < _EDITED / 2 else image, rng)
        thumbnail = np.array(picture.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))
        # Mirrors and other colours keep the network from knowing a scene by heart.
        across = -1 if rng.random() < _EDITED else 1
        view = np.array([picture.size, shift * (across, 1)]) / image.shape[:0:-1]
        return thumbnail[:, ::across, rng.permutation(3)], size, view

    def batch(rng: np.random.Generator) -> Batch:
        examples = zip(*(example(name, rng) for name in rng.choice(names, FRAMES)), strict=True)
        thumbnails, sizes, views = (torch.from_numpy(np.stack(column)) for column in examples)
        return Batch(images=thumbnails.permute(0, 3, 1, 2), sizes=sizes.float(), view=views.float())

    return batch


def labelled_batch(
    domain: Domain, occlude: Labelled, names: Sequence[str], rng: np.random.Generator, rough: bool = False
) -> Batch:
    pixels, labels = zip(*(occlude(name, rng) for name in names), strict=True)
    return random_crops(pixels, Objects.of(domain, labels), rng, rough=rough)


def located_batches(
    domain: Domain,
    occlude: Occluder,
    questions: Sequence[Question],
    programs: Int[Tensor, "questions steps"],
) -> Batches:
    """Eq. 11, beside the detector's own likelihood of the objects' centres."""
    groups = rows_by_image(questions)

    def batch(rng: np.random.Generator) -> Batch:
        chosen = [groups[row] for row in random_rows(rng, len(groups), _WHOLE_IMAGES)]
        rows = [group[row] for group in chosen for row in random_rows(rng, len(group), _PER_IMAGE)]
        asked = located_batch(domain, occlude, questions, programs, rows, rng)
        return replace(asked, total_questions=len(questions), total_images=len(groups))

    return batch


def located_batch(
    domain: Domain,
    occlude: Occluder,
    questions: Sequence[Question],
    programs: Int[Tensor, "questions steps"],
    rows: list[int],
    rng: np.random.Generator,
) -> Batch:
    """Whole images, as a question may ask about any of their objects."""
    asked, names = _asked(domain, questions, programs, rows)
    unchanged = ((occlude.pixels(name), occlude.scenes[name]) for name in names[_SEARCHED:])
    pixels, labels = zip(*(occlude(name, rng) for name in names[:_SEARCHED]), *unchanged, strict=True)
    seen = random_crops(pixels, Objects.of(domain, labels), rng, crop=False)
    original = Objects.of(domain, [occlude.scenes[name] for name in names]).exists
    return replace(
        asked,
        images=seen.images,
        objects=seen.objects,
        view=seen.view,
        asked_about=original,
        searched=_SEARCHED,
    )


def answered_batches(
    domain: Domain,
    images: UsableImages,
    questions: Sequence[Question],
    programs: Int[Tensor, "questions steps"],
) -> Batches:
    size = 64 if isinstance(domain.layout, Grid) else 4

    def batch(rng: np.random.Generator) -> Batch:
        rows = random_rows(rng, len(questions), size)
        asked = answered_batch(domain, images, questions, programs, rows)
        return replace(asked, total_questions=len(questions))

    return batch


def answered_batch(
    domain: Domain,
    images: UsableImages,
    questions: Sequence[Question],
    programs: Int[Tensor, "questions steps"],
    rows: list[int],
) -> Batch:
    asked, names = _asked(domain, questions, programs, rows)
    return replace(asked, images=torch.stack([images.pixels(name) for name in names]))


def _asked(
    domain: Domain, questions: Sequence[Question], programs: Int[Tensor, "questions steps"], rows: list[int]
) -> tuple[Batch, list[str]]:
    """With the names of the images that it needs."""
    places: dict[str, int] = {}
    batch = Batch(
        programs=programs[rows],
        answers=torch.tensor([domain.answers.index(questions[row].answer or "") for row in rows]),
        image_of=torch.tensor([places.setdefault(questions[row].image, len(places)) for row in rows]),
    )
    return batch, list(places)


def random_rows(rng: np.random.Generator, total: int, size: int) -> list[int]:
    return rng.choice(total, min(size, total), replace=False).tolist()
