"""A split as batches of bounded size, or as one batch for those who run Pyro's own algorithms on a model."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.images import Picture
from cbns.domains.data.splits import UNLABELLED, Question, SceneLabels, Split
from cbns.domains.data.text import Words
from cbns.domains.data.usable import UsableImages
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.models.bayesian import Model

SHARD = 1200  # questions
BATCH_PIXELS, _WHOLE_BATCH_PIXELS = 2_500_000, 40_000_000
_BATCH_ROWS = 1024  # with those that cannot be answered
_DECODED_AT_ONCE, _MOST_DECODERS = 16, 4  # images, and threads, each of which holds one at its full size

Item = TypeVar("Item")
Part = tuple[int, int]  # of a shard's batches: the first, and the step to the next
Sight = Picture | SceneLabels | str  # or why nothing can be seen


@dataclass
class QuestionBatch:
    """Consecutive questions, and by image name either what can be seen of it or why nothing can."""

    questions: list[Question] = field(default_factory=list)
    pictures: dict[str, Picture] = field(default_factory=dict)
    scenes: dict[str, SceneLabels] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    drafts: dict[str, list[Tensor]] = field(default_factory=dict)  # by site, what the last parser guessed

    @classmethod
    def of(cls, split: Split, gold_scenes: bool) -> Self:
        asked, see = cls(), _seeing(split, gold_scenes)
        for question in split:
            asked.add(question, see)
        return asked

    @property
    def usable(self) -> list[Question]:
        return [question for question in self.questions if question.image not in self.faults]

    def add(self, question: Question, see: Callable[[str], Sight]) -> None:
        self.questions.append(question)
        name = question.image
        if name in self.pictures or name in self.scenes or name in self.faults:
            return
        match see(name):
            case Picture() as picture:
                self.pictures[name] = picture
            case SceneLabels() as scene:
                self.scenes[name] = scene
            case fault:
                self.faults[name] = fault

    def batch(self, domain: Domain, vocabulary: Vocabulary) -> Batch:
        """Of the usable questions, with nothing observed."""
        rows = {name: row for row, name in enumerate(self.pictures or self.scenes)}
        batch = Batch(
            words=vocabulary.encode([question.words for question in self.usable]),
            image_of=torch.tensor([rows[question.image] for question in self.usable]),
        )
        if self.scenes:
            return replace(batch, objects=Objects.of(domain, list(self.scenes.values())))
        pixels, sizes = zip(*self.pictures.values(), strict=True)
        return replace(batch, images=torch.stack(pixels), sizes=torch.tensor(sizes).float())

    @cached_property
    def fingerprints(self) -> list[bytes]:
        seen = [one.pixels for one in self.pictures.values()] or [s.attributes for s in self.scenes.values()]
        return [hashlib.sha256(one.contiguous().numpy().data).digest() for one in seen]


def most_images(domain: Domain) -> int:
    """In a batch that holds a whole split."""
    return _WHOLE_BATCH_PIXELS // math.prod(domain.layout.image_size)


def shards(split: Split) -> Iterator[Split]:
    """No batch has questions of two shards, so a shard gives the same result wherever it runs."""
    for start in range(0, len(split), SHARD):
        yield replace(
            split, questions=split.questions[start : start + SHARD], read_scenes=lambda: split.scenes
        )


def in_order(numbered: Iterable[tuple[int, Item]]) -> Iterator[Item]:
    """Each as soon as its turn has come."""
    ready, turn = dict[int, Item](), 0
    for number, item in numbered:
        ready[number] = item
        while turn in ready:
            yield ready.pop(turn)
            turn += 1


def progress_bar(title: str, split: Split) -> tqdm:
    return tqdm(total=len(split), desc=title, unit="question", delay=2, mininterval=1)


def in_batches(
    split: Split, gold_scenes: bool, size: int, pixels: int = BATCH_PIXELS
) -> Iterator[QuestionBatch]:
    """Each has at most `size` usable questions. Neighbours about one image stay together, if they fit."""
    width, height = split.domain.layout.image_size
    asked, usable, see = QuestionBatch(), 0, _seeing(split, gold_scenes)
    for image, group in groupby(split, lambda question: question.image):
        questions = list(group)
        no_room = image not in asked.pictures and len(asked.pictures) * width * height > pixels
        if no_room or (usable and usable + len(questions) > size >= len(questions)):
            yield asked
            asked, usable = QuestionBatch(), 0
        for question in questions:
            if usable == size or len(asked.questions) == _BATCH_ROWS:
                yield asked
                asked, usable = QuestionBatch(), 0
            asked.add(question, see)
            usable += image not in asked.faults
    if asked.questions:
        yield asked


def _seeing(split: Split, gold_scenes: bool) -> Callable[[str], Sight]:
    """For the split's images in their order. As many threads as torch may use decode a few at a time.

    They do not work beside the networks, whose threads would then wait for each other.
    """
    see = partial(_sight, split, gold_scenes)
    threads = min(torch.get_num_threads(), _MOST_DECODERS)
    if gold_scenes or threads == 1:
        return see
    names, met = list(dict.fromkeys(question.image for question in split)), set[str]()

    def first_sights() -> Iterator[Sight]:
        yield see(names[0])  # alone, as a folder is listed when it is first read
        for start in range(1, len(names), _DECODED_AT_ONCE):
            with ThreadPoolExecutor(threads) as pool:
                decoded = list(pool.map(see, names[start : start + _DECODED_AT_ONCE]))
            yield from decoded

    firsts = first_sights()

    def seen(name: str) -> Sight:
        if name in met:
            return see(name)
        met.add(name)
        return next(firsts)

    return seen


def _sight(split: Split, gold_scenes: bool, name: str) -> Sight:
    try:
        if gold_scenes:
            return _gold_scene(split, name)
        pixels, size = split.picture(name)
    except InputError as error:
        return str(error)
    # Laid out once, for both the batch and the fingerprint. NumPy is the quicker at it.
    return Picture(torch.from_numpy(np.ascontiguousarray(pixels.numpy())), size)


def usable_rows(split: Split, gold_scenes: bool) -> list[int]:
    """Those that have an image, or a gold scene. Refuses a split that has none."""
    faults = [
        asked.faults.get(question.image)
        for asked in in_batches(split, gold_scenes, _BATCH_ROWS)
        for question in asked.questions
    ]
    if all(faults):
        raise InputError(f"none of the {len(split):,} questions could be used. The first: {faults[0]}")
    return [row for row, fault in enumerate(faults) if not fault]


def _gold_scene(split: Split, name: str) -> SceneLabels:
    scene = split.scenes.get(name)
    if scene is None:
        raise InputError(f"{name}: the scene is missing")
    if not scene.has_attributes:
        raise InputError(f"{name}: the scene lacks some objects' attributes")
    if len(scene.attributes) > (most := split.domain.layout.slots):
        raise InputError(f"{name}: the scene has more than the limit of {most} objects")
    if scene.relations is None and split.domain.relations:
        raise InputError(f"{name}: the scene has neither relationships nor coordinates")
    return scene


def answer_batch(model: Model, split: Split, observe: bool, gold_scenes: bool = False) -> Batch:
    """With `observe`, it holds the answers."""
    if not split:
        return Batch()
    if not gold_scenes and len({question.image for question in split}) > most_images(split.domain):
        raise InputError(f"a batch holds at most {most_images(split.domain):,} images; slice the split")
    asked = QuestionBatch.of(split, gold_scenes)
    if asked.faults:
        raise InputError(next(iter(asked.faults.values())))
    known = model.domain.answers
    answers = torch.tensor([known.index(q.answer) if q.answer in known else UNLABELLED for q in split])
    return replace(asked.batch(model.domain, model.vocabulary), answers=answers if observe else None)


def batch_with_pairs(model: Model, split: Split) -> Batch:
    """For Prob-NMN. The questions that have programs go into `pairs`."""
    split, _ = split.with_readable_programs()
    labelled = np.array([question.read_program is not None for question in split])
    latent = answer_batch(model, split[~labelled], observe=True)
    if not labelled.any():
        return latent
    given = model.domain.encode(program for question in split if (program := question.program))
    return replace(latent, pairs=replace(answer_batch(model, split[labelled], observe=True), programs=given))


def batch_with_labels(
    model: Model,
    split: Split,
    gold_scenes: bool,
    reads_labels: bool,
    guess: Callable[[list[Words]], list[Program]],
) -> Batch:
    """For CBNS. A `guess` stands in for a missing program, but does not teach the parser."""
    split, _ = split.with_readable_programs()
    batch, given = answer_batch(model, split, True, gold_scenes), [question.program for question in split]
    guesses = iter(guess([q.words for q, program in zip(split, given, strict=True) if not program]))
    batch = replace(
        batch,
        programs=model.domain.encode(program or next(guesses) for program in given),
        labelled=torch.tensor([program is not None for program in given]),
    )
    read = UsableImages.labels if reads_labels else UsableImages.positions
    labels = {} if gold_scenes else read(UsableImages(split, keep=False))
    images = dict.fromkeys(question.image for question in split)
    if labels.keys() == images.keys():
        scenes = [labels[name] for name in images]
        objects, boxes = (
            Objects.of(model.domain, scenes),
            [one.boxes for one in scenes if one.boxes is not None],
        )
        padded = [pad(some, (0, 0, 0, objects.exists.shape[1] - len(some))) for some in boxes]
        return replace(batch, objects=objects, boxes=torch.stack(padded) if padded else None)
    return batch
