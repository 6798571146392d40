"""What CBNS learns from among boxes, and its stages there: the screen, and the random layer on its slots."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn
from tqdm.auto import tqdm

from cbns.domains.boxes.wordings import FOREIGN, written_pairs
from cbns.domains.data.batch import Batch
from cbns.domains.data.naming import NamingVocabulary
from cbns.domains.data.shelf import Shelf
from cbns.domains.data.splits import Split, rows_by_image
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import FitOptions
from cbns.inference.elbo import elbo_for
from cbns.inference.predictive.boxes import BoxPredictive
from cbns.inference.predictive.speaker import Heard, Speaker
from cbns.inference.randomness import seed_of
from cbns.inference.stages.cbns import CORPUS_RATE, no_guide
from cbns.inference.stages.cbns_data import CBNSData
from cbns.inference.stages.minibatches import random_rows
from cbns.inference.svi import Stage
from cbns.models.parts import Parts
from cbns.models.perception.proposals import Proposals
from cbns.models.perception.screen import BoxSlots, Screen, proposal_labels
from cbns.models.program_model import PERCEPTION

SCREEN = "screen"
_SCREEN_STEPS, _PERCEPTION_STEPS = 400, 500
_WRITTEN_FOR_A_STEP, _FEWEST_WRITTEN, _MOST_WRITTEN = 30, 6000, 200_000
_SCREENED, IMAGES = 8, 32  # in a batch
_FULL_STEPS = 2000  # of the parser
_MOST_HEARD = 6000  # questions, for the speaker

_log = logging.getLogger("cbns")


class BoxData(CBNSData):
    """The parser's questions are written here, so the split need have no program."""

    parser_steps: int = 200  # as it starts from the shipped photo model's
    rereads_pixels = False

    def __init__(self, split: Split, domain: Domain, options: FitOptions, parts: Parts) -> None:
        super().__init__(split, domain, options, parts, reads_labels=True)
        if not self.scenes:
            raise InputError(
                f"{split.source}: no image has labelled boxes, from which perception could learn"
            )
        count = int(
            np.clip(_WRITTEN_FOR_A_STEP * (options.parser_steps or 0), _FEWEST_WRITTEN, _MOST_WRITTEN)
        )
        self.pairs += written_pairs(domain, count, seed_of(options.seed, "written questions"))
        everything = NamingVocabulary(domain, Vocabulary(word for pair in self.pairs for word in pair.words))
        words = {word for pair in self.pairs for word in everything.named(pair.words)}
        self.vocabulary = NamingVocabulary(
            domain, Vocabulary(words.intersection(everything.words) - {FOREIGN})
        )
        # A short stage only adapts the parser, and would lose at the full rate what it cannot win back.
        self.parser_rate = CORPUS_RATE * min((options.parser_steps or self.parser_steps) / _FULL_STEPS, 1)
        self._update(written_programs=count)
        self._keys: dict[str, str] = {}
        self._slots = Shelf()
        self._asked: dict[str, list[tuple[Tensor, int]]] | None = None

    def proposals(self, screen: Screen, name: str) -> Proposals:
        """The first call runs the detector on every image."""
        for one in () if self._keys else tqdm(self.scenes, "detecting", unit="image", delay=2):
            self._detect(screen, one)
        return screen.proposer.kept(self._keys[name]) or self._detect(screen, name)

    def slots(self, screen: Screen, name: str) -> BoxSlots:
        """With their labels and on the CPU, once the screen is fitted."""
        if name not in self._slots:
            scene = self.scenes[name]
            assert scene.boxes is not None
            with screen.cross_validated():
                slots = screen.of_image(self.proposals(screen, name))
            self._slots[name] = screen.labelled(slots, scene.attributes, scene.boxes, scene.crowds)._asdict()
        return BoxSlots(**self._slots[name])

    def asked(self, predictive: BoxPredictive) -> dict[str, list[tuple[Int[Tensor, "steps"], int]]]:
        """By image, the programs and answers of the questions about attributes that no box labels."""
        if self._asked is None:
            domain, self._asked = self.domain, {}
            later = {*domain.attributes, *domain.values} - {next(iter(domain.attributes)), *domain.classes}
            questions = [question for question in self.answered if question.image in self.scenes and later]
            programs = self._pseudo_labels(predictive, [*dict.fromkeys(one.words for one in questions)])
            for question in questions:
                program = programs.get(question.words)
                if program and not program.is_unexpressed and any(step.argument in later for step in program):
                    pair = domain.encode([program])[0], domain.answers.index(str(question.answer))
                    self._asked.setdefault(question.image, []).append(pair)
        return self._asked

    def batch(self, predictive: BoxPredictive, names: Sequence[str], component: int = -1) -> Batch:
        """These images' labelled slots, with the `asked` questions for this component, or for any."""
        assert predictive.model.screen is not None
        slots = BoxSlots.joined([self.slots(predictive.model.screen, name) for name in names])
        batch = Batch(images=_unread(len(names)), features=slots.to(predictive.device))
        asked = [
            (row, *pair)
            for row, name in enumerate(names)
            if self._spared(predictive, name) != component
            for pair in self.asked(predictive).get(name, ())
        ]
        if not asked:
            return batch
        image_of, programs, answers = zip(*asked, strict=True)
        return replace(
            batch,
            image_of=torch.tensor(image_of),
            programs=torch.stack(programs),
            answers=torch.tensor(answers),
        )

    def speaker(self, predictive: BoxPredictive) -> Speaker:
        """From the training images. Each is heard by a fold and a component that it has not taught."""
        usable = self.split[[one.answer is not None and one.image in self.images for one in self.split]]
        groups = rows_by_image(usable)
        order = np.random.default_rng(0).permutation(len(groups))
        usable = usable[[row for one in order for row in groups[one]][:_MOST_HEARD]]
        spared = [self._spared(predictive, question.image) for question in usable]
        heard, answers = list[Heard](), list[str]()
        assert predictive.model.screen is not None
        with predictive.model.screen.cross_validated():
            for component in dict.fromkeys(spared):
                some = usable[[one == component for one in spared]]
                heard += (predictive if component is None else predictive.only(component)).hear(some)
                answers += [str(question.answer) for question in some]
        return Speaker.fit(self.domain, heard, answers)

    def _detect(self, screen: Screen, name: str) -> Proposals:
        proposer, pixels, size = screen.proposer, self.images.pixels(name), self.images.sizes[name]
        key = self._keys[name] = proposer.key(pixels, size)
        return proposer.kept(key) or proposer.detected(key, pixels.to(screen.swatches.device), size)

    def _spared(self, predictive: BoxPredictive, name: str) -> int | None:
        """The component that does not learn this image's answers. They are few enough to recall."""
        components = len({guide.model.perception for guide in predictive.guides})
        return self.images.checksums[name] % components if components > 1 and self.asked(predictive) else None

    def _program_rows(self, programs: int | None, seed: int) -> list[int]:
        has_some = programs or any(question.read_program for question in self.split)
        return super()._program_rows(programs, seed) if has_some else []

    def _warn(self) -> None:
        if faults := self.images.faults:
            _log.warning(f"{len(faults):,} images cannot be used. The first: {next(iter(faults.values()))}")


def screen_stage(screen: Screen, data: BoxData) -> Stage:
    names = list(data.scenes)

    def labelled(name: str) -> tuple[Proposals, Tensor]:
        return (found := data.proposals(screen, name)), proposal_labels(found, data.scenes[name])

    def batch(rng: np.random.Generator) -> Batch:
        some = [labelled(names[row]) for row in random_rows(rng, len(names), _SCREENED)]
        return Batch(images=_unread(len(some)), features=some, total_images=len(names))

    return Stage(
        name=SCREEN,
        steps=data.options.perception_steps or _SCREEN_STEPS,
        model=screen.observe,
        guide=no_guide,
        batches=batch,
        examples=len(names),
        learning_rate=3e-3,
        weight_decay=0,
        network=screen,
        posterior=nn.Module(),
    )


def box_stage(guide: RandomLayers, predictive: BoxPredictive, data: BoxData) -> Stage:
    """The labelled boxes, and Eq. 11 for the concepts that only answers can teach."""
    names = list(data.scenes)

    def batch(rng: np.random.Generator) -> Batch:
        some = data.batch(
            predictive, [names[row] for row in random_rows(rng, len(names), IMAGES)], guide.component
        )
        return replace(
            some, total_images=len(names), total_questions=some.questions * len(names) / some.scenes
        )

    return Stage(
        name=PERCEPTION,
        steps=data.options.perception_steps or _PERCEPTION_STEPS,
        model=guide.model,
        guide=guide,
        loss=elbo_for(guide, PERCEPTION),
        batches=batch,
        examples=len(names),
        learning_rate=6e-3,
        weight_decay=0.1,
        network=guide.model.perception,
        posterior=guide.layer(PERCEPTION),
        layers={PERCEPTION: len(names)},
    )


def _unread(images: int) -> Tensor:
    """Stands for images whose features are at hand."""
    return torch.empty(images, 3, 0, 0, dtype=torch.uint8)
