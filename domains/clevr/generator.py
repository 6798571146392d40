"""Generates a world like CLEVR's, in CLEVR's layout: rendered scenes, questions, programs and answers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tqdm.auto import tqdm

from cbns.domains.clevr.programs import to_graph
from cbns.domains.clevr.questions import QuestionWriter
from cbns.domains.clevr.reader import CLEVR, usual_name
from cbns.domains.clevr.renderer import (
    Arrangement,
    Camera,
    colors_and_shapes,
    random_solid,
    render,
    visible_shares,
)
from cbns.domains.clevr.scenes import SceneRecord, scene_labels
from cbns.domains.clevr.wordings import WordingWriter
from cbns.domains.data.batch import Objects
from cbns.domains.data.files import DOMAIN_FILE, write_bytes, write_domain
from cbns.domains.data.images import Picture, Size, as_pillow, read_image
from cbns.domains.data.splits import Question, SceneLabels, Split
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, naming_the_file, unknown
from cbns.executors.interpreter import execute
from cbns.executors.programs import Program
from cbns.executors.scenes import Scene, one_hot_attributes

_CANDIDATES = 16  # for each question


class World(NamedTuple):
    objects: range = range(3, 11)
    margin: float = 0.2  # between two objects along each relation, so that a person could tell it
    most_hidden: tuple[float, float] = (0.0, 0.6)  # bounds on the largest share of any object that is hidden
    condition: str | None = None
    questions: int = 10  # about each image


# For train, and for the other splits.
SHIFTS = {
    None: (World(), World()),
    "pairs": (World(condition="a"), World(condition="b")),
    "objects": (World(), World(range(11, 16), margin=0.1, most_hidden=(0.0, 0.8))),
    "occlusion": (World(), World(most_hidden=(0.6, 0.9))),
}


class RenderedImages:
    """Drawn when they are read, so a large split takes little memory."""

    def __init__(self, arrangements: Mapping[str, Arrangement]) -> None:
        self.arrangements = arrangements

    def __contains__(self, name: str) -> bool:
        return name in self.arrangements

    def read(self, name: str, size: Size) -> Picture:
        if name not in self.arrangements:
            raise InputError(f"{name}: the image is missing")
        return read_image(render(self.arrangements[name]), size)

    def only(self, names: Iterable[str]) -> "RenderedImages":
        return RenderedImages({name: self.arrangements[name] for name in names if name in self})


def rendered_splits(
    domain: Domain, sizes: Mapping[str, int], shift: str | None, rng: np.random.Generator, root: Path | None
) -> dict[str, Split]:
    shift = None if shift is None else str(shift).strip().casefold()
    if shift not in SHIFTS:
        raise unknown("shift", shift, filter(None, SHIFTS))
    if root and not domain.matches(CLEVR):
        write_domain(domain, root / DOMAIN_FILE)
    return {
        name: rendered_split(domain, name, size, SHIFTS[shift][name != "train"], rng, root)
        for name, size in sizes.items()
    }


def rendered_split(
    domain: Domain, name: str, images: int, world: World, rng: np.random.Generator, root: Path | None
) -> Split:
    arrangements, scenes, questions = {}, {}, list[Question]()
    given: dict[int, Counter[str]] = defaultdict(Counter)
    if root:
        (root / "images" / name).mkdir(parents=True, exist_ok=True)
    for number in tqdm(range(images), desc=f"generating {name}", unit="image", delay=2, mininterval=1):
        image = usual_name(name, number)
        arrangements[image] = arrangement = _arrangement(world, rng)
        record = arrangement.record()
        scenes[image] = scene_labels(CLEVR, msgspec.convert(record, SceneRecord))
        plain = domain.matches(CLEVR)
        writer = QuestionWriter(record, rng) if plain else WordingWriter(domain, int(rng.integers(2**62)))
        for family, text, program, answer in _questions(
            domain, writer, scenes[image], given, world.questions
        ):
            questions.append(Question(len(questions), text, image, answer, family, partial(Program, program)))
        if root:
            with naming_the_file(path := root / "images" / name / image):
                as_pillow(render(arrangement)).save(path, compress_level=3)
    if root:
        _write(root, name, arrangements, questions)
    return Split(domain, f"generated {name}", questions, RenderedImages(arrangements), scenes.copy)


def _arrangement(world: World, rng: np.random.Generator) -> Arrangement:
    """The number of objects is drawn once, so that hard scenes are not made rare."""
    count, pairs = rng.choice(world.objects), colors_and_shapes(world.condition)
    while True:
        scene = Arrangement(Camera.random(rng), ())
        while len(scene.solids) < count and (solid := random_solid(scene, pairs, world.margin, rng)):
            scene = scene._replace(solids=(*scene.solids, solid))
        least, most = world.most_hidden
        if len(scene.solids) == count and least <= 1 - visible_shares(scene).min() <= most:
            return scene


def _questions(
    domain: Domain,
    writer: QuestionWriter | WordingWriter,
    labels: SceneLabels,
    given: dict[int, Counter[str]],
    count: int,
) -> Iterator[tuple[int, str, Program, str]]:
    """Of each question's candidates, one whose answer its family has so far been `given` least."""
    objects = Objects.of(CLEVR, [labels])
    attributes = one_hot_attributes(CLEVR, list(objects.attributes.unbind(-1)))
    scene = Scene(objects.exists.float(), attributes, objects.relations, objects.centres)
    asked: set[Program] = set()
    while len(asked) < count:
        families = writer.families(count - len(asked))
        phrases = [writer.question(family) for family in families for _ in range(_CANDIDATES)]
        programs = [domain.program(phrase.tokens) for phrase in phrases]
        executed = execute(domain, domain.encode(programs), scene)
        answers = [domain.answers[best] for best in executed.result.argmax(-1)]
        failed = executed.invalid_at.tolist()
        for start, family in zip(range(0, len(phrases), _CANDIDATES), families, strict=True):
            rows = [
                r for r in range(start, start + _CANDIDATES) if not failed[r] and programs[r] not in asked
            ]
            if rows:
                row = min(rows, key=lambda row: given[family][answers[row]])
                given[family][answers[row]] += 1
                asked.add(programs[row])
                yield family, phrases[row].text, programs[row], answers[row]


def _write(
    root: Path, split: str, arrangements: Mapping[str, Arrangement], questions: list[Question]
) -> None:
    numbers = {image: number for number, image in enumerate(arrangements)}

    def of_image(image: str) -> dict[str, Any]:
        return {"split": split, "image_index": numbers[image], "image_filename": image}

    def of_question(question: Question) -> dict[str, Any]:
        return of_image(question.image) | {
            "question_index": question.index,
            "question_family_index": question.family,
            "question": question.text,
            "answer": question.answer,
            "program": to_graph(question.program or Program()),
        }

    for kind, records in {
        "scenes": (of_image(image) | arrangement.record() for image, arrangement in arrangements.items()),
        "questions": map(of_question, questions),
    }.items():
        (root / kind).mkdir(exist_ok=True)
        encoded = [msgspec.Raw(msgspec.json.encode(record)) for record in records]
        write_bytes(root / kind / f"CLEVR_{split}_{kind}.json", msgspec.json.encode({kind: encoded}))
