"""The minibatches that CBNS learns from, in a fit and in a refit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from cbns.domains.augment.images import Occluder, random_crops
from cbns.domains.augment.questions import Pair, QuestionAugmenter
from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import Question, rows_by_image
from cbns.domains.data.usable import UsableImages
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain, Grid
from cbns.models.parts import Parts

_PAIRS, CROPS = 32, 8  # in a batch
_PUBLISHED_PAIRS = 64
_WHOLE_IMAGES, _PER_IMAGE = 7, 40
_SEARCHED = 3  # of those images; finding objects is learned sooner than their concepts


Batches = Callable[[np.random.Generator], Batch]


def pair_batches(domain: Domain, vocabulary: Vocabulary, pairs: Sequence[Pair], parts: Parts) -> Batches:
    augment = QuestionAugmenter(domain, pairs) if parts.augmentation else lambda pair, rng: pair
    size = _PUBLISHED_PAIRS if parts.published_size else _PAIRS

    def batch(rng: np.random.Generator) -> Batch:
        words, programs = zip(
            *(augment(pairs[row], rng) for row in random_rows(rng, len(pairs), size)), strict=True
        )
        return Batch(
            words=vocabulary.encode(words), programs=domain.encode(programs), total_questions=len(pairs)
        )

    return batch


def usual_parser_steps(pairs: Sequence[Pair]) -> int:
    """Longer programs take longer to learn."""
    return min(round(150 * np.mean([len(pair.program) for pair in pairs])), 200 + 20 * len(pairs))


def labelled_batches(domain: Domain, occlude: Occluder, rough: bool) -> Batches:
    names = list(occlude.scenes)

    def batch(rng: np.random.Generator) -> Batch:
        some = [names[row] for row in random_rows(rng, len(names), CROPS)]
        return replace(labelled_batch(domain, occlude, some, rng, rough), total_images=len(names))

    return batch


def labelled_batch(
    domain: Domain, occlude: Occluder, names: Sequence[str], rng: np.random.Generator, rough: bool = False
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
