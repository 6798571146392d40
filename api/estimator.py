"""A model's state: how it is built, saved and opened again."""

import copy
import inspect
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import torch
from msgspec.structs import asdict, replace
from torch import Tensor, nn

from cbns.domains.data.batch import Batch
from cbns.domains.data.images import GivenImages, ImageSource
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.text import question_words
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.guides.families import NUTS, Point
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import (
    Custom,
    FitOptions,
    MACOptions,
    ModelOptions,
    ModularOptions,
    RefitOptions,
    SymbolicOptions,
    require_jobs,
    require_same,
)
from cbns.inference.distributed import ProcessGroup, choose_device
from cbns.inference.layer_choices import GuideChoice, Layers, PriorChoice, with_own_code
from cbns.inference.predictive.calibration import Calibration, CalibrationRecord, HeldOut
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.predictive.posterior import BEAM_WIDTH, PosteriorPredictive
from cbns.inference.predictive.prediction import Prediction
from cbns.inference.randomness import seeded
from cbns.inference.refit import STEPS, FrozenLayer, fit_guide, run_chains
from cbns.inference.scoring.baselines import Baselines
from cbns.inference.stages.data import Supervision, TrainingData
from cbns.inference.stages.fitted_data import FittedData
from cbns.inference.stages.refit import parser_data, perception_data
from cbns.inference.svi import Learner, Progress, Stage, train
from cbns.models.bayesian import PARTS
from cbns.models.priors import fingerprint
from cbns.results import Result
from cbns.runs.origin import Origin
from cbns.runs.record import (
    RECORD,
    MethodName,
    RandomLayer,
    Refit,
    RefittedLayer,
    Run,
    Training,
    claim_run,
    holds_run,
    read_record,
    read_weights,
    write_run,
)

Folder = str | os.PathLike[str]
_OPTIMIZER, _BASELINES, _FITTED = "optimizer.", "baselines.", "fitted."
_HELD_OUT, _LOSSES, _FAMILIAR = "held_out.", "losses.", "familiarity."


class StoredModel(ABC):
    name: ClassVar[MethodName]
    _random_by_default: ClassVar[bool]
    _own: ModularOptions | SymbolicOptions | MACOptions  # the options of this kind of method

    def __init__(
        self,
        domain: Domain,
        prior: PriorChoice,
        guide: GuideChoice,
        kl_weight: float,
        backbone: str | None,
        device: str | torch.device | None,
    ) -> None:
        if not isinstance(domain, Domain):
            raise InputError(
                f"{type(self).__name__} takes a domain, such as data.domain, not {type(domain).__name__}"
            )
        self.domain, self.device = domain, choose_device(device)
        self._layers = Layers.of(prior, guide, self._random_by_default)
        self._layers.require_trainable()
        self._options = self._layers.options(kl_weight, backbone)
        self._perception_share: float | None = None
        self._baselines: Baselines | None = None
        self._fitted: FittedData | None = None
        self._familiarity: NoveltyDetector | None = None
        self._calibration: Calibration | None = None
        self._networks = nn.ModuleDict()  # the model and the guide, once there is a vocabulary
        self._training: Training | None = None
        self._refit: Refit | None = None
        self._losses: dict[str, Tensor] = {}  # by stage
        self._optimizer: dict[str, Tensor] = {}  # of an unfinished stage
        self._origin = "the model"

    @property
    def supervision(self) -> Supervision | None:
        """What `fit` learned from."""
        return self._training.supervision if self._training else None

    @property
    def calibration(self) -> CalibrationRecord | None:
        """What `calibrate` was given, and what it found."""
        return self._calibration.record if self._calibration else None

    def save(self, path: Folder, *, force: bool = False) -> None:
        folder = Path(path).expanduser()
        claim_run(folder, force)
        self._write(folder)

    @classmethod
    def load(
        cls,
        path: Folder,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """`prior` and `guide` are needed only for a run that was made with your own."""
        return cls._load(path, device, prior=prior, guide=guide)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """For joblib's workers. The networks travel as their weights."""
        state = {name: own.cpu() for name, own in self._networks.state_dict().items()}
        vocabulary = self._networks["model"].get_submodule("parser").vocabulary if state else None
        return vars(self) | {"_networks": (vocabulary, state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _networks=nn.ModuleDict())
        if state["_networks"][0]:
            self._rebuild(*state["_networks"])

    def __repr__(self) -> str:
        state = (
            "not fitted" if not self._training else "fitted" if self._training.finished else "partly fitted"
        )
        weights = f"{self._options.prior}, {self._options.guide}" if self._options.guide else "point weights"
        return f"<{type(self).__name__} for {self.domain.name}, {weights}, {state}>"

    @abstractmethod
    def _compose(self, vocabulary: Vocabulary, stored: Mapping[str, Tensor] | None) -> dict[str, nn.Module]:
        """The "model", the "guide" and anything else with a state. `stored` weights will replace theirs."""

    @abstractmethod
    def _predictive(self, draws: int = 100, seed: int = 0) -> PosteriorPredictive: ...

    def _unused_options(self, training: Training | None) -> set[str]:
        """Those that have had no effect yet, and so may change when training goes on."""
        return set()

    @classmethod
    def _load(cls, path: Folder, device: str | torch.device | None, **own: object) -> Self:
        folder = Path(path).expanduser()
        run = read_record(folder)
        cls._same_method(run, folder)
        stored = asdict(run.options) | asdict(run.own_options)
        options = {name: stored[name] for name in inspect.signature(cls).parameters if name in stored}
        own |= {
            kind: with_own_code(folder, kind, options[kind], own[kind])
            for kind in ("prior", "guide")
            if kind in own
        }
        options |= {name: given for name, given in own.items() if given is not None}
        for name, value in options.items():
            if isinstance(value, Custom):
                raise InputError(f"{folder}: made with the {name} {value.called}; pass it as {name}=")
        model = cls(run.domain, **options, device=device)
        model._restore(folder, run)
        return model

    @classmethod
    def _same_method(cls, run: Run, folder: Path) -> None:
        if run.method != cls.name:
            raise InputError(f"{folder}: this is a run of the method {run.method}, not {cls.name}")

    def _build(self, vocabulary: Vocabulary, seed: int, stored: Mapping[str, Tensor] | None = None) -> None:
        with seeded(torch.device("cpu"), seed, "initial weights"):
            self._networks = nn.ModuleDict(self._compose(vocabulary, stored)).to(self.device).eval()

    def _rebuild(self, vocabulary: Vocabulary, state: Mapping[str, Tensor]) -> Self:
        self._build(vocabulary, seed=0, stored=state)
        self._networks.load_state_dict(state)
        return self

    def _guide_for(self, model: Any, kind: type[RandomLayers], checked: bool) -> RandomLayers:
        if not checked:
            self._layers.require_trainable({part: model.head(part).weight_shape for part in PARTS})
        return kind(model, self._layers.families)

    def _build_for(self, split: Split) -> None:
        self._check(split)
        if not self._networks:
            self._build(Vocabulary(word for question in split for word in question.words), seed=0)

    def _model_and_guide(self) -> tuple[Any, Any]:
        if not self._networks:
            raise InputError(
                f"the model has no weights yet; call fit, or open a run with {type(self).__name__}.load"
            )
        return self._networks["model"], self._networks["guide"]

    def _check(self, split: Split) -> None:
        if not isinstance(split, Split):
            raise InputError(f"expected a split, such as data['train'], not {type(split).__name__}")
        self._same_domain(split.domain, split.source)
        if not split:
            raise InputError(f"{split.source}: there are no questions")

    def _same_domain(self, other: Domain, source: object) -> None:
        if not self.domain.covers(other):
            if self.domain == other:
                order = ", ".join([*self.domain.attributes, *self.domain.relations])
                raise InputError(f"{source}: {self._origin} needs the domain's names in this order: {order}")
            theirs = "another of that name" if other.name == self.domain.name else repr(other.name)
            raise InputError(
                f"{self._origin} is for the domain {self.domain.name!r}, but {source} is for {theirs}"
            )

    def _snapshot(self) -> Callable[[], Any]:
        """Gives the model as it is now. Only the weights are copied until it is asked for."""
        twin, vocabulary = copy.copy(self), self._predictive().model.parser.vocabulary
        state = {name: tensor.clone() for name, tensor in self._networks.state_dict().items()}
        return cache(lambda: twin._rebuild(vocabulary, state))

    def _own_priors(self) -> dict[str, float]:
        model, found = self._predictive().model, {}
        for part in PARTS:
            if isinstance(self._options.of_layer(part)[0], Custom):
                # Some distributions have no support to find a point in.
                with seeded(self.device, "fingerprint"), suppress(NotImplementedError):
                    found[part] = fingerprint(model.priors[part], model.head(part).weight_template())
        return {part: value for part, value in found.items() if math.isfinite(value)}

    def _record(self) -> Run:
        vocabulary = self._predictive().model.parser.vocabulary
        return Run(
            method=self.name,
            domain=self.domain,
            options=self._options,
            modular=self._own if isinstance(self._own, ModularOptions) else None,
            symbolic=self._own if isinstance(self._own, SymbolicOptions) else None,
            mac=self._own if isinstance(self._own, MACOptions) else None,
            vocabulary=vocabulary.words,
            unlearned_words=tuple(sorted(vocabulary.unlearned)),
            training=self._training,
            own_priors=self._own_priors(),
            refit=self._refit,
            calibration=self.calibration,
            perception_share=self._perception_share,
        )

    def _write(self, folder: Path) -> None:
        groups = {
            _OPTIMIZER: self._optimizer,
            _LOSSES: self._losses,
            _BASELINES: self._baselines._asdict() if self._baselines else {},
            _FITTED: self._fitted._asdict() if self._fitted else {},
            _FAMILIAR: self._familiarity._asdict() if self._familiarity else {},
            _HELD_OUT: self._calibration.held_out._asdict() if self._calibration else {},
        }
        others = {prefix + name: tensor for prefix, own in groups.items() for name, tensor in own.items()}
        write_run(folder, self._record(), self._networks.state_dict() | others)

    def _take_up(self, folder: Path, run: Run, unused: set[str]) -> None:
        """Refuses a run with other options of this kind of method."""
        require_same(folder, run.own_options, self._own, unused)

    def _restore(self, folder: Path, run: Run, to_resume: FitOptions | None = None) -> None:
        self._same_method(run, folder)
        self._same_domain(run.domain, folder)
        unused = self._unused_options(run.training)
        require_same(folder, run.options, self._options)
        self._take_up(folder, run, unused)
        if to_resume and not run.training:
            raise InputError(f"{folder}: this run was not made by fit, so it cannot be resumed")
        if to_resume and run.training:
            require_same(folder, run.training.options, to_resume, unused)
        tensors = read_weights(folder, run)
        self._optimizer, baselines = _take(tensors, _OPTIMIZER), _take(tensors, _BASELINES)
        fitted, held_out, self._losses = (_take(tensors, own) for own in (_FITTED, _HELD_OUT, _LOSSES))
        self._familiarity = NoveltyDetector(**own) if (own := _take(tensors, _FAMILIAR)) else None
        self._build(Vocabulary(run.vocabulary, run.unlearned_words), seed=0, stored=tensors)
        if not run.same_own_priors(self._own_priors()):
            raise InputError(f"{folder}: it was made with another prior of the name {run.options.prior}")
        try:
            self._networks.load_state_dict(tensors)
        except RuntimeError:
            raise InputError(f"{folder}: the weights do not fit the model that {RECORD} describes") from None
        self._baselines = Baselines(**baselines) if baselines else None
        self._fitted = FittedData(**fitted) if fitted else None
        calibration = run.calibration if held_out else None
        self._calibration = Calibration(calibration, HeldOut(**held_out)) if calibration else None
        self._training, self._refit, self._origin = run.training, run.refit, str(folder)
        self._perception_share = run.perception_share


def _take(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


_log = logging.getLogger("cbns")


class TrainableModel(StoredModel):
    _augments = True  # its labelled questions
    _processes = ProcessGroup()

    @abstractmethod
    def _training_data(self, split: Split, options: FitOptions) -> TrainingData: ...

    @abstractmethod
    def _note(self, training: Training, stage: Stage, done: int) -> Training:
        """The record, with so many of a stage's steps done."""

    def _open(
        self, options: FitOptions, out: Folder | None, resume: bool, force: bool, distributed: bool
    ) -> Path | None:
        """Before any work is done: take up the run that is in `out`, or claim the folder for a new one."""
        if any(isinstance(guide, NUTS) for guide in self._layers.guides.values()):
            raise InputError("NUTS cannot train the feature networks; fit with another guide, and then refit")
        self._processes = ProcessGroup.joined(self.device) if distributed else ProcessGroup()
        folder = None if out is None else Path(out).expanduser()
        if resume and folder and holds_run(folder):
            self._restore(folder, read_record(folder), options)
        elif folder:
            claim_run(folder, force)
            if resume and not self._training:
                _log.warning(f"{folder} holds no run to resume, so training starts from the beginning.")
        self._warn_of_light_kl()
        return folder

    def _warn_of_light_kl(self) -> None:
        if self._options.light_kl and not all(map(self._options.is_point, PARTS)):
            _log.warning("The KL weight is too small to matter: this is a point estimate, not a posterior.")

    def _begin(self, data: TrainingData, options: FitOptions, folder: Path | None, resume: bool) -> None:
        if resume and self._training and (folder is None or holds_run(folder) or not self._training.finished):
            require_same(self._origin, self._training.options, options, self._unused_options(self._training))
            if self._training.supervision.fingerprint != data.supervision.fingerprint:
                raise InputError(f"{self._origin}: it was started on other data than {data.split.source}")
            self._training = replace(self._training, options=options)
            data.vocabulary = self._predictive().model.parser.vocabulary
        else:
            self._build(data.vocabulary, options.seed)
            self._training, self._optimizer = Training(options, data.supervision), {}
            self._refit, self._losses = None, {}
            self._baselines, self._fitted = Baselines.fit(data.split), data.fitted_data()
            self._calibration = self._perception_share = self._familiarity = None

    @staticmethod
    def _reserve(split: Split, options: FitOptions) -> tuple[Split, Split | None]:
        """What to train on, and what to calibrate on."""
        count = options.calibration_images
        return split.by_image(count, seed=options.seed) if count else (split, None)

    def _require_finished(self) -> None:
        if self._training and not self._usable(self._training):
            raise InputError(f"{self._origin}: training was not finished; go on with --resume")

    def _usable(self, training: Training) -> bool:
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
        train(learner, stage, self._training.options.seed, start, checkpoint, self._processes)

    def _keep(self, folder: Path | None) -> None:
        """Of several processes, only the first writes."""
        if folder and not self._processes.rank:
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

    def _note_layer(self, training: Training, part: str, examples: int, steps: int, done: int) -> Training:
        shape = self._predictive().model.head(part).weight_shape
        layer = RandomLayer(
            shape, examples, steps, done, self._options.light_kl or part in self._predictive().guide.points
        )
        return replace(training, random_layers=training.random_layers | {f"{part}.weight": layer})


if TYPE_CHECKING:
    import pandas as pd

    from cbns.analysis.checks import Checks
    from cbns.analysis.evaluation import Evaluation
    from cbns.analysis.plots import Figure

_WIDEST_BEAM = 1000

_log = logging.getLogger("cbns")


class Method(TrainableModel):
    def model(self, batch: Batch) -> None:
        """The Pyro model that `fit` and `predict` run."""
        self._predictive().model(batch)

    def guide(self, batch: Batch) -> dict[str, Tensor]:
        """Its Pyro guide."""
        return self._predictive().guide(batch)

    def calibrate(self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False) -> Self:
        """Learn from held-out images how far to trust answers that have these `draws` and `gold_scenes`.

        Their confidences are then recalibrated, and their results have `answer_sets` and `selective`.
        """
        predictive = self._ready_for(split, draws, seed, gold_scenes)
        self._calibration = Calibration.fit(predictive, split, gold_scenes, self._fitted)
        return self

    def predict(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False, jobs: int = 1
    ) -> Result:
        """Answer every question from the posterior predictive. `gold_scenes` uses the data's own scenes.

        `jobs` is joblib's `n_jobs`: so many workers share a long split.
        """
        predictions = list(self.stream(split, draws=draws, seed=seed, gold_scenes=gold_scenes, jobs=jobs))
        sizes = self._predictive(draws, seed).weight_sizes(gold_scenes)
        made_by = (self._record(), self._baselines, self._fitted, self._snapshot())
        origin = Origin(split, int(draws), int(seed), gold_scenes, *made_by, calibration=self._calibration)
        return Result(self.domain, predictions, [question.answer for question in split], sizes, origin)

    def stream(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False, jobs: int = 1
    ) -> Iterator[Prediction]:
        """As `predict`, but yields each prediction and keeps none."""
        predictions = self._ready_for(split, draws, seed, gold_scenes).predict(split, gold_scenes)
        if require_jobs(jobs) != 1:
            from cbns.inference.predictive.shards import predict_in_shards

            predictions = predict_in_shards(self, split, draws, seed, gold_scenes, jobs)
        return map(self._recalibration(draws, gold_scenes), predictions)

    def evaluate(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False
    ) -> "Evaluation":
        """Score the answers, their confidences, the programs and the scenes, with 95% intervals."""
        from cbns.analysis.evaluation import evaluate

        predictive = self._ready_for(split, draws, seed, gold_scenes)
        recalibrated = self._recalibration(draws, gold_scenes)
        return evaluate(predictive, split, gold_scenes, self._baselines, recalibrated)

    def ask(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> Prediction:
        """`image` is a file, a Pillow image, an RGB array, or a tensor with its channels first."""
        return _answered(*self.stream(self._asked(image, question), draws=draws, seed=seed))

    def explain(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> "Figure":
        """The answer that `ask` gives, with each step drawn over the image."""
        return self._result_of(image, question, draws, seed).explain(0)

    def _result_of(self, image: ImageSource, question: str, draws: int, seed: int) -> Result:
        result = self.predict(self._asked(image, question), draws=draws, seed=seed)
        _answered(result[0])
        return result

    def _asked(self, image: ImageSource, question: str) -> Split:
        question_words(question)
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "image"
        return Split(self.domain, name, [Question(0, question, name)], GivenImages({name: image}))

    def parse(self, question: str, *, width: int = BEAM_WIDTH, seed: int = 0) -> list[tuple[str, float]]:
        """The likeliest programs, with their posterior predictive probabilities."""
        if not 1 <= width <= _WIDEST_BEAM:
            raise InputError(f"width must be from 1 to {_WIDEST_BEAM:,}, not {width}")
        [beam] = self._predictive(seed=seed).parse([question_words(question)], width)
        return [(str(program), probability) for program, probability in beam]

    def refit(
        self,
        split: Split,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float | None = None,
        steps: int | None = None,
        examples: int | None = None,
        seed: int = 0,
    ) -> Self:
        """A new model with this one's feature networks, whose random layers are fitted from the start.

        `split` is the one that `fit` had. What is not given stays as it is. With `examples`, perception
        learns from only so many questions or labelled images, which makes NUTS affordable.
        """
        model, reserved = refitted(self, split, prior, guide, kl_weight, RefitOptions(steps, examples, seed))
        model._calibrate_after_fit(reserved, None)
        return model

    def with_mean_weights(self) -> Self:
        """A new model whose random layers are fixed at their posterior means."""
        return at_means(self)

    def layers(self) -> "pd.DataFrame":
        """Each random layer's prior and guide, the sizes of its means and its noise, and its sparsity."""
        from cbns.analysis.layer_table import layer_table

        return layer_table(self._record(), self._predictive().guide)

    def posterior_check(
        self, split: Split, *, draws: int = 200, seed: int = 0, gold_scenes: bool = False
    ) -> "Checks":
        """Set the split's answers, programs and scenes against replicates that the model makes."""
        from cbns.analysis.checks import predictive_checks

        predictive = self._ready_for(split, draws, seed, gold_scenes)
        return predictive_checks(predictive, split, gold_scenes, from_prior=False)

    def prior_check(
        self, split: Split, *, draws: int = 200, seed: int = 0, gold_scenes: bool = False
    ) -> "Checks":
        """As `posterior_check`, with the random layers drawn from their priors. It needs no fit."""
        from cbns.analysis.checks import predictive_checks

        model = copy.copy(self)  # so that an unfitted model takes no vocabulary from this split
        model._build_for(split)
        predictive = model._ready_for(split, draws, seed, gold_scenes)
        return predictive_checks(predictive, split, gold_scenes, from_prior=True)

    def _require_ready(self, split: Split | None, gold_scenes: bool) -> None:
        if gold_scenes:
            raise InputError(
                f"{self._origin}: {self.name} has no symbolic scene, so it cannot use --gold-scenes"
            )
        self._require_finished()

    def _calibrate_after_fit(self, reserved: Split | None, folder: Path | None) -> None:
        if reserved and self._training and self._training.finished and not self._calibration:
            self.calibrate(reserved)
            self._keep(folder)

    def _recalibration(self, draws: int, gold_scenes: bool) -> Callable[[Prediction], Prediction]:
        if self._calibration:
            if not (misfit := self._calibration.record.misfit(draws, gold_scenes)):
                return self._calibration.recalibrated
            _log.warning(f"The confidences are not recalibrated: {misfit}.")
        return lambda prediction: prediction

    def _ready_for(self, split: Split, draws: int, seed: int, gold_scenes: bool) -> PosteriorPredictive:
        self._check(split)
        self._require_ready(split, gold_scenes)
        return self._predictive(draws, seed)


def _answered(prediction: Prediction) -> Prediction:
    if prediction.answer is None:
        raise InputError(prediction.reason)
    return prediction


Model = TypeVar("Model", bound=TrainableModel)


def refitted(
    model: Model,
    split: Split,
    prior: PriorChoice,
    guide: GuideChoice,
    kl_weight: float | None,
    options: RefitOptions,
) -> tuple[Model, Split | None]:
    """The new model, and the questions that the fit had kept for calibration."""
    model._check(split)
    training, supervision = model._training, model.supervision
    if training is None or supervision is None:
        raise InputError("only a model that was trained by fit can be refitted")
    model._require_finished()
    old = model._predictive(seed=training.options.seed)
    layers = model._layers.changed(prior, guide, model._random_by_default)
    layers.require_trainable({part: old.model.head(part).weight_shape for part in PARTS})
    new = _with_layers(model, layers, kl_weight, training.options.seed)
    new._warn_of_light_kl()

    fitted_on, reserved = model._reserve(split, training.options)
    data = model._training_data(fitted_on, training.options)
    if data.supervision.fingerprint != supervision.fingerprint:
        raise InputError(f"{model._origin}: it was fitted on other data than {split.source}")
    by_layer = {"parser": parser_data(data, old.model.parser.vocabulary, model._augments, options.seed)}
    if supervision.perception:
        by_layer["perception"] = perception_data(data, old, options.examples, options.seed)
        new._fitted = FittedData.of(data.images, by_layer["perception"].answered)

    record, (network, guided) = {}, new._model_and_guide()
    for part, examples in by_layer.items():
        layer, family = FrozenLayer(network, part, examples, new._options.kl_weight), layers.guides[part]
        if isinstance(family, NUTS):
            guided.get_submodule(part).draws, divergences = run_chains(layer, family, options.seed)
            found, steps = RefittedLayer(divergences=divergences), family.warmup + family.draws
        else:
            steps = options.steps or STEPS
            new._losses[f"{part} layer"], elbo = fit_guide(layer, guided, steps, options.seed)
            found = RefittedLayer(elbo)
        record[f"{part}.weight"] = found
        training = new._note_layer(training, part, examples.examples, steps, steps)
    new._training, new._refit = (
        training,
        Refit(_fitted_with(model), options.seed, options.examples, record),
    )
    return new, reserved


def at_means(model: Model) -> Model:
    new = _with_layers(model, Layers.of(None, Point(), False), 1.0, seed=0)
    for part in PARTS:
        with torch.no_grad(), seeded(model.device, "means", part):
            mean = model._predictive().guide.moments(part)[0]
            new._predictive().guide.get_parameter(f"{part}.loc").copy_(mean)
    if training := model._training:
        model._require_finished()
        points = {site: replace(layer, point_estimate=True) for site, layer in training.random_layers.items()}
        new._training = replace(training, random_layers=points)
    new._refit = Refit(_fitted_with(model), model._refit.seed if model._refit else 0, None, {})
    return new


def _with_layers(model: Model, layers: Layers, kl_weight: float | None, seed: int) -> Model:
    """Shares no parameter with `model`. Its guide is as it would be at the start of a fit with `seed`."""
    vocabulary, state = model._predictive().model.parser.vocabulary, model._networks.state_dict()
    new, old = copy.copy(model), model._options
    new._layers, new._losses, new._calibration, new._origin = layers, {}, None, "the model"
    new._options = layers.options(old.kl_weight if kl_weight is None else kl_weight, old.backbone)
    new._build(vocabulary, seed, stored=state)
    kept = {name: tensor for name, tensor in state.items() if not name.startswith("guide.")}
    new._networks.load_state_dict(kept, strict=False)
    return new


def _fitted_with(model: TrainableModel) -> ModelOptions:
    return model._refit.fitted_with if model._refit else model._options
