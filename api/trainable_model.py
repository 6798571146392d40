"""How far a model's training has come: its start, its checkpoints, and going on from them."""

import logging
from abc import abstractmethod
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from cbns import runs
from cbns.domains.dataset import Split
from cbns.executors.errors import InputError
from cbns.guides.weights import NUTS
from cbns.inference.baselines import Baselines
from cbns.inference.lessons import Lessons
from cbns.inference.teams import Team
from cbns.inference.training import Learner, Progress, Stage, train
from cbns.models.question_answering import PARTS
from cbns.options import FitOptions, require_same
from cbns.stored_model import Folder, StoredModel

_log = logging.getLogger("cbns")


class TrainableModel(StoredModel):
    _augments = True  # its labelled questions
    _team = Team()

    @abstractmethod
    def _lessons(self, split: Split, options: FitOptions) -> Lessons: ...

    @abstractmethod
    def _note(self, training: runs.Training, stage: Stage, done: int) -> runs.Training:
        """The record, with so many of a stage's steps done."""

    def _open(
        self, options: FitOptions, out: Folder | None, resume: bool, force: bool, distributed: bool
    ) -> Path | None:
        """Before any work is done: take up the run that is in `out`, or claim the folder for a new one."""
        if any(isinstance(guide, NUTS) for guide in self._layers.guides.values()):
            raise InputError("NUTS cannot train the feature networks; fit with another guide, and then refit")
        self._team = Team.joined(self.device) if distributed else Team()
        folder = None if out is None else Path(out).expanduser()
        if resume and folder and runs.holds_run(folder):
            self._restore(folder, runs.read_record(folder), options)
        elif folder:
            runs.claim(folder, force)
            if resume and not self._training:
                _log.warning(f"{folder} holds no run to resume, so training starts from the beginning.")
        self._warn_of_light_kl()
        return folder

    def _warn_of_light_kl(self) -> None:
        if self._options.light_kl and not all(map(self._options.is_point, PARTS)):
            _log.warning("The KL weight is too small to matter: this is a point estimate, not a posterior.")

    def _begin(self, lessons: Lessons, options: FitOptions, folder: Path | None, resume: bool) -> None:
        if (
            resume
            and self._training
            and (folder is None or runs.holds_run(folder) or not self._training.finished)
        ):
            require_same(self._origin, self._training.options, options, self._unused_options(self._training))
            if self._training.supervision.fingerprint != lessons.supervision.fingerprint:
                raise InputError(f"{self._origin}: it was started on other data than {lessons.split.source}")
            self._training = replace(self._training, options=options)
            lessons.vocabulary = self._predictive().model.parser.vocabulary
        else:
            self._build(lessons.vocabulary, options.seed)
            self._training, self._optimizer = runs.Training(options, lessons.supervision), {}
            self._refit, self._losses = None, {}
            self._baselines, self._fitted = Baselines.fit(lessons.split), lessons.fitted_data()
            self._calibration = self._perception_share = self._familiarity = None

    @staticmethod
    def _reserve(split: Split, options: FitOptions) -> tuple[Split, Split | None]:
        """What to train on, and what to calibrate on."""
        count = options.calibration_images
        return split.by_image(count, seed=options.seed) if count else (split, None)

    def _require_finished(self) -> None:
        if self._training and not self._usable(self._training):
            raise InputError(f"{self._origin}: training was not finished; go on with --resume")

    def _usable(self, training: runs.Training) -> bool:
        return training.finished

    def _train(
        self, learner: Learner, stage: Stage, done: int, folder: Path | None, last_stage: bool
    ) -> None:
        assert self._training is not None
        start = (
            Progress(done, self._optimizer, self._losses.get(stage.name, torch.zeros(0)))
            if done
            else Progress()
        )
        checkpoint = partial(self._checkpoint, folder, stage, last_stage)
        train(learner, stage, self._training.options.seed, start, checkpoint, self._team)

    def _keep(self, folder: Path | None) -> None:
        """Of several processes, only the first writes."""
        if folder and not self._team.rank:
            self._write(folder)

    def _checkpoint(self, folder: Path | None, stage: Stage, last_stage: bool, progress: Progress) -> None:
        assert self._training is not None
        done = progress.step == stage.steps
        self._training = replace(
            self._note(self._training, stage, progress.step), finished=done and last_stage
        )
        self._optimizer = {} if done else progress.optimizer
        self._refit = self._calibration = None  # they were of other weights
        self._losses = self._losses | {stage.name: progress.losses}
        self._keep(folder)

    def _note_layer(
        self, training: runs.Training, part: str, examples: int, steps: int, done: int
    ) -> runs.Training:
        shape = self._predictive().model.head(part).weight_shape
        layer = runs.RandomLayer(
            shape, examples, steps, done, self._options.light_kl or part in self._predictive().guide.points
        )
        return replace(training, random_layers=training.random_layers | {f"{part}.weight": layer})
