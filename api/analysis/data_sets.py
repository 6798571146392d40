"""The real data and the model's replicates of it in one form, for a user's own statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from cbns.domains.data.splits import Split
from cbns.inference.predictive.prediction import INVALID
from cbns.inference.predictive.replicates import Replicates

Scene = list[dict[str, str]]


@dataclass(frozen=True, eq=False, repr=False)
class DataSet:
    """What a statistic is given: the real data, or a replicate of it. Each list has a row for each question.

    Where the real data has no answer, program or scene, every replicate has None too.

    Attributes:
        questions: Their texts, which are the same in every replicate.
        answers: In a replicate, `"invalid"` means that the program did not run.

    Example:
        ```python
        model.posterior_check(data["val"], statistics={"yes": lambda made: made.answers.count("yes")})
        ```
    """

    questions: list[str]
    answers: list[str | None]
    _programs: Callable[[], list[str | None]]
    _scenes: Callable[[], list[Scene | None]]

    @cached_property
    def programs(self) -> list[str | None]:
        """In their printed form."""
        return self._programs()

    @cached_property
    def scenes(self) -> list[Scene | None]:
        """Each is a list of objects, and an object is a dictionary from its attributes to their values."""
        return self._scenes()


Statistics = Mapping[str, Callable[[DataSet], float]]


def data_sets(split: Split, made: Replicates) -> Iterator[DataSet]:
    """The real one, and then each replicate."""
    domain, texts, labels = (
        split.domain,
        [question.text for question in split],
        [*split.domain.answers, INVALID],
    )
    programs = [str(question.program) if question.program else None for question in split]
    given = {name: scene for name, scene in split.scenes.items() if scene.has_attributes}
    scenes = [given.get(question.image) if made.scenes is not None else None for question in split]

    def objects(slots: Sequence[Sequence[int]]) -> Scene:
        named = domain.attributes.items()
        return [
            {name: values[value] for (name, values), value in zip(named, slot, strict=True)}
            for slot in slots
            if slot[0] >= 0
        ]

    def drawn_programs(draw: int) -> list[str | None]:
        assert made.programs is not None
        distinct, place = np.unique(made.programs[draw], axis=0, return_inverse=True)
        printed = [str(domain.decode(ids)) for ids in torch.from_numpy(distinct).long()]
        return [real and printed[row] for real, row in zip(programs, place.ravel(), strict=True)]

    def drawn_scenes(draw: int) -> list[Scene | None]:
        drawn = [[]] * len(scenes) if made.scenes is None else made.scenes[draw].tolist()
        return [None if real is None else objects(slots) for real, slots in zip(scenes, drawn, strict=True)]

    yield DataSet(
        list(texts),
        [question.answer for question in split],
        programs.copy,
        lambda: [None if scene is None else objects(scene.attributes.tolist()) for scene in scenes],
    )
    for draw, drawn in enumerate(made.answers.tolist()):
        answers = [q.answer and labels[answer] for q, answer in zip(split, drawn, strict=True)]
        yield DataSet(list(texts), answers, partial(drawn_programs, draw), partial(drawn_scenes, draw))
