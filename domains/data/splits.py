"""Data sets: named splits of questions, with whatever images, answers, programs and scenes they have."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, overload

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cbns.domains.data.answers import value_named
from cbns.domains.data.images import Images, Picture
from cbns.domains.data.text import Words, question_words
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, PastLimit, unknown
from cbns.executors.programs import Program

UNLABELLED = -1
TRAIN = "train"

_log = logging.getLogger("cbns")


class UnknownSplit(InputError, KeyError):
    def __str__(self) -> str:  # KeyError would quote the message
        return self.args[0]


@dataclass(frozen=True, slots=True)
class Question:
    """One question about one image, with whatever labels the data has for it.

    Attributes:
        index: What the data calls it, or else its row.
        text: The question as it was written.
        image: The name of its image.
        answer: The true answer, or None if the data has no usable one.
        family: The kind of question, if the data says. `fit` takes its programs from each family in turn.
        read_program: The function behind `program`, or None if the question has no program.
        unusable_answer: The answer as it was written, if the domain lacks it.

    Example:
        ```python
        question = data["train"][0]
        print(question.text, question.answer, question.program)
        ```
    """

    index: int | str
    text: str
    image: str
    answer: str | None = None
    family: Hashable = None
    read_program: Callable[[], Program] | None = field(default=None, repr=False, compare=False)
    unusable_answer: str | None = field(default=None, repr=False)  # as written, if the domain lacks it

    @property
    def words(self) -> Words:
        """The text, split into lower-case words."""
        return question_words(self.text)

    @property
    def program(self) -> Program | None:
        """The true program, or None. It is read only when asked for, so other work never depends on it."""
        return self.read_program() if self.read_program else None


@dataclass(frozen=True)
class SceneLabels:
    attributes: Int[Tensor, "objects attributes"]  # value indices, or UNLABELLED
    centres: Float[Tensor, "objects 2"] | None  # pixels from the top left
    relations: Bool[Tensor, "relations objects objects"] | None
    in_own_pixels: bool = False  # whether `centres` are known to be for the image at its own size
    boxes: Float[Tensor, "objects 4"] | None = None  # left, top, right and bottom, as shares of the sides
    crowds: frozenset[int] = frozenset()  # the classes of which the boxes leave out an unknown number

    @property
    def has_attributes(self) -> bool:
        return bool((self.attributes != UNLABELLED).all())

    def is_whole(self, relations: bool) -> bool:
        """Whether programs can run on it, in a domain with or without `relations`."""
        return self.has_attributes and (self.relations is not None or not relations)


def value_index(attribute: str, known: Sequence[str], value: object) -> int:
    if value is None:
        return UNLABELLED
    if (name := value_named(tuple(known), str(value))) is None:
        raise unknown(attribute, value, known)
    return known.index(name)


@dataclass(frozen=True, repr=False, eq=False)
class Split(Sequence[Question]):
    """Questions in file order. A slice, a list of rows or a mask gives a smaller split.

    `split[i]` is one `Question`.

    Attributes:
        domain: What the questions are about.
        source: Where they came from, as messages name it.
        questions: Every `Question`, in order.
        images: The images, by name. `picture` reads one.
        read_scenes: The function behind `scenes`.

    Example:
        ```python
        train = data["train"]
        first_hundred = train[:100]
        answered_yes = train[[question.answer == "yes" for question in train]]
        ```
    """

    domain: Domain
    source: str
    questions: Sequence[Question]
    images: Images
    read_scenes: Callable[[], Mapping[str, SceneLabels]] = dict

    @cached_property
    def scenes(self) -> Mapping[str, SceneLabels]:
        """The labels of each image's objects, by the image's name. It is empty if the data has none."""
        return self.read_scenes()

    def picture(self, image: str) -> Picture:
        """Read one image, at the size at which the models see it.

        Args:
            image: Its name, as a question's `image` gives it.

        Returns:
            Its `pixels`, of the shape `(3, height, width)` and from 0 to 255, and its `source_size`, which is
            the (width, height) that it came in.

        Example:
            ```python
            val = data["val"]
            pixels = val.picture(val[0].image).pixels
            print(model.ask(pixels, "Is a red shape above a circle?"))
            ```
        """
        return self.images.read(image, self.domain.layout.image_size)

    def by_image(self, held_out: int | float, *, seed: int = 0) -> tuple["Split", "Split"]:
        """Divide the questions in two, so that no image is in both parts.

        Args:
            held_out: How many random images to hold out: a number, or a share below 1. Only images that are
                present are held out.
            seed: The same seed holds out the same images.

        Returns:
            The rest, and the questions about the held-out images.

        Example:
            ```python
            train, held_out = data["train"].by_image(0.1)
            ```
        """
        present = [name for name in dict.fromkeys(q.image for q in self) if name in self.images]
        if not isinstance(held_out, Real) or not held_out > 0 or (held_out >= 1 and held_out % 1):
            raise InputError(f"hold out a whole number of images, or a share below 1, not {held_out!r}")
        count = int(held_out) if held_out >= 1 else max(round(held_out * len(present)), 1)
        if count >= len(present):
            raise InputError(
                f"{self.source}: holding out {count:,} of its {len(present):,} images would leave none"
            )
        chosen = set(random.Random(int(seed)).sample(sorted(present), count))
        held = np.array([question.image in chosen for question in self])
        return self[~held], self[held]

    def with_programs(self, rows: slice | Iterable[int]) -> "Split":
        """The same questions, of which only some keep their programs.

        Args:
            rows: Those that keep them: a slice, a list of rows or a mask.

        Example:
            ```python
            every_hundredth = data["train"].with_programs(slice(0, None, 100))
            model = cbns.CBNS(data.domain).fit(every_hundredth)
            ```
        """
        kept = set(row_numbers(rows, len(self)))
        questions = [q if row in kept else replace(q, read_program=None) for row, q in enumerate(self)]
        return replace(self, questions=questions)

    def check_programs(self) -> None:
        """Raise `InputError` at the first program that is malformed. Nothing is kept of them."""
        for question in self:
            if question.read_program:
                question.read_program()

    def with_readable_programs(self) -> tuple["Split", list[str]]:
        """The same questions without the programs that the domain cannot read, and the fault of each."""
        faults = {}
        for row, question in enumerate(self):
            try:
                _ = question.program
            except PastLimit:
                raise
            except InputError as error:
                faults[row] = str(error)
        return self.with_programs(row for row in range(len(self)) if row not in faults), [*faults.values()]

    def __len__(self) -> int:
        return len(self.questions)

    def __iter__(self) -> Iterator[Question]:
        return iter(self.questions)

    @overload
    def __getitem__(self, rows: int) -> Question: ...
    @overload
    def __getitem__(self, rows: slice | Iterable[int]) -> "Split": ...
    def __getitem__(self, rows: int | slice | Iterable[int]) -> "Question | Split":
        if isinstance(rows, slice | Iterable):
            return replace(self, questions=[self.questions[row] for row in row_numbers(rows, len(self))])
        return self.questions[rows]

    def __repr__(self) -> str:
        return f"<Split of {len(self):,} {self.domain.name} questions from {self.source}>"


def rows_by_image(questions: Sequence[Question]) -> list[list[int]]:
    groups = defaultdict(list)
    for row, question in enumerate(questions):
        groups[question.image].append(row)
    return list(groups.values())


def row_numbers(rows: slice | Iterable[int], total: int) -> list[int]:
    """From a slice, a list of rows, or a mask with one truth value for each row."""
    if isinstance(rows, slice):
        return list(range(total)[rows])
    chosen = list(rows)
    return np.arange(total)[np.array(chosen)].tolist() if chosen else []


class Dataset(Mapping[str, Split]):
    """Splits by name, as `load`, `generate` and `from_frame` give them. Each is read when it is first used.

    It works like a dictionary that cannot be changed.

    Attributes:
        domain: What the questions are about. A method's constructor takes it.
        source: Where the data came from, as messages name it.

    Example:
        ```python
        for name, split in data.items():
            print(name, len(split))
        ```
    """

    def __init__(
        self, domain: Domain, source: str, readers: Mapping[str, Callable[[], Split]], unsplit: bool = False
    ) -> None:
        """Data that is `unsplit` has one reader, which answers to any name."""
        self.domain, self.source = domain, source
        self._readers, self._unsplit = readers, unsplit
        self._splits: dict[str, Split] = {}

    def __getitem__(self, name: str) -> Split:
        spelled = {known.casefold(): known for known in self}.get(name.casefold())
        if spelled is None and self._unsplit:
            [spelled] = self
            _log.warning(
                f"{self.source} has no splits, so {name!r} is all its questions, the same as {spelled!r}"
            )
        if spelled is None:
            raise UnknownSplit(f"{self.source}: {unknown('split', name, self)}")
        if spelled not in self._splits:
            self._splits[spelled] = self._readers[spelled]()
        return self._splits[spelled]

    def get(self, name: str, default: Any = None) -> Any:
        """The split of this name, if the data names one.

        Args:
            name: The split's name, in upper or lower case.
            default: What is returned if there is no such split.

        Example:
            ```python
            held_out = data.get("test", data["val"])
            ```
        """
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return str(name).casefold() in map(str.casefold, self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<Dataset {self.domain.name} from {self.source}: {', '.join(self)}>"
