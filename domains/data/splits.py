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
    index: int | str
    text: str
    image: str
    answer: str | None = None
    family: Hashable = None
    read_program: Callable[[], Program] | None = field(default=None, repr=False, compare=False)
    unusable_answer: str | None = field(default=None, repr=False)  # as written, if the domain lacks it

    @property
    def words(self) -> Words:
        return question_words(self.text)

    @property
    def program(self) -> Program | None:
        """Read when asked for, so that work which needs no programs never depends on them."""
        return self.read_program() if self.read_program else None


@dataclass(frozen=True)
class SceneLabels:
    attributes: Int[Tensor, "objects attributes"]  # value indices, or UNLABELLED
    centres: Float[Tensor, "objects 2"] | None  # pixels from the top left
    relations: Bool[Tensor, "relations objects objects"] | None
    in_own_pixels: bool = False  # whether `centres` are known to be for the image at its own size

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
    """Questions in file order. A slice, a list of rows or a mask gives a smaller split."""

    domain: Domain
    source: str
    questions: Sequence[Question]
    images: Images
    read_scenes: Callable[[], Mapping[str, SceneLabels]] = dict

    @cached_property
    def scenes(self) -> Mapping[str, SceneLabels]:
        """By the name of their image. Empty if the data has none."""
        return self.read_scenes()

    def picture(self, image: str) -> Picture:
        return self.images.read(image, self.domain.layout.image_size)

    def by_image(self, held_out: int | float, *, seed: int = 0) -> tuple["Split", "Split"]:
        """The rest, and the questions about `held_out` random images: a number, or a share below 1.

        The same seed holds out the same images. Only images that are present are held out.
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
        """The same questions, of which only these `rows` keep their programs."""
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
    """Splits by name. Each is read when it is first used."""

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
        """Only a split that the data names."""
        return self[name] if name.casefold() in map(str.casefold, self) else default

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<Dataset {self.domain.name} from {self.source}: {', '.join(self)}>"
