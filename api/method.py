"""CBNS, composed from its model, its guide and the shared training and prediction."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import asdict, replace
from torch import Tensor, nn

from cbns import runs
from cbns.domains.batch import Batch
from cbns.domains.dataset import Question, Split
from cbns.domains.images import GivenImages, ImageSource
from cbns.domains.text import question_words
from cbns.evaluation import Evaluation, evaluate
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.guides.cbns_guide import CBNSGuide, WeightGuide
from cbns.guides.weights import VariationalDropout
from cbns.inference.devices import choose_device
from cbns.inference.lessons import Lessons, Supervision
from cbns.inference.posterior_predictive import BEAM_WIDTH, PosteriorPredictive
from cbns.inference.prediction import Prediction
from cbns.inference.randomness import seeded
from cbns.inference.training import Progress, Stage, train
from cbns.inference.user_batches import whole_batch
from cbns.models.backbones import load_backbone
from cbns.models.cbns_model import CBNSModel, WeightPrior
from cbns.models.parser import Parser
from cbns.models.perception import Perception
from cbns.models.priors import LogUniform
from cbns.models.vocabulary import Vocabulary
from cbns.options import Custom, FitOptions, ModelOptions, require_same
from cbns.results import Result

Folder = str | os.PathLike[str]
_OPTIMIZER = "optimizer."
_WIDEST_BEAM = 1000

_log = logging.getLogger("cbns")


class CBNS:
    """Confidence-based neural-symbolic question answering (Bao et al. 2023).

    `prior` and `guide` are for one random layer in the parser and one in perception. `kl_weight` multiplies
    their KL; below 0.001, the fit counts as a point estimate. `backbone` names a ResNet-18 to start
    perception from, such as "timm/resnet18.a1_in1k". `device` is by default the GPU, if there is one.
    """

    def __init__(
        self,
        domain: Domain,
        *,
        prior: WeightPrior | None = None,
        guide: WeightGuide | None = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        if not isinstance(domain, Domain):
            raise InputError(f"CBNS takes a domain, such as data.domain, not {type(domain).__name__}")
        self.domain, self.device = domain, choose_device(device)
        self._prior, self._guide_family = prior or LogUniform(), guide or VariationalDropout()
        self._options = ModelOptions.of(self._prior, self._guide_family, kl_weight, backbone)
        self._networks = nn.ModuleDict()  # the model and the guide, once there is a vocabulary
        self._training: runs.Training | None = None
        self._optimizer: dict[str, Tensor] = {}  # of an unfinished stage
        self._origin = "the model"

    def model(self, batch: Batch) -> None:
        """The Pyro model that `fit` and `predict` run."""
        self._predictive().model(batch)

    def guide(self, batch: Batch) -> dict[str, Tensor]:
        """Its Pyro guide, which draws the weights."""
        return self._predictive().guide(batch)

    def batch(self, split: Split, *, observe: bool = True, gold_scenes: bool = False) -> Batch:
        """The argument of `model` and `guide`. Use `observe=True` for `SVI`, and False for `Predictive`.

        A model that has not been fitted takes its vocabulary from the first split that it is given.
        """
        self._check(split)
        if not self._networks:
            self._build(Vocabulary(word for question in split for word in question.words), seed=0, fresh=True)
        return whole_batch(self._predictive(), split, observe, gold_scenes).to(self.device)

    def fit(
        self,
        split: Split,
        *,
        programs: int | None = None,
        seed: int = 0,
        parser_steps: int | None = None,
        perception_steps: int | None = None,
        out: Folder | None = None,
        resume: bool = False,
        force: bool = False,
    ) -> "CBNS":
        """Train from the start: the parser on `programs` of the split's programs, and then perception.

        With `out`, the run is saved there as training goes. `resume` goes on from that run, or without
        `out` from where this model was interrupted, and ends with the weights of an unbroken fit.
        """
        self._check(split)
        options = FitOptions(programs, seed, parser_steps, perception_steps)
        folder = None if out is None else Path(out).expanduser()
        if resume and folder and runs.holds_run(folder):
            self._restore(folder, runs.read_record(folder), options)
        elif folder:
            runs.claim(folder, force)
            if resume and not self._training:
                _log.warning(f"{folder} holds no run to resume, so training starts from the beginning.")
        if self._options.point_estimate:
            _log.warning("The KL weight is too small to matter: this is a point estimate, not a posterior.")
        lessons = Lessons(split, options.programs, options.seed)
        if (
            resume
            and self._training
            and (folder is None or runs.holds_run(folder) or not self._training.finished)
        ):
            require_same(self._origin, self._training.options, options)
            if self._training.supervision.fingerprint != lessons.supervision.fingerprint:
                raise InputError(f"{self._origin}: it was started on other data than {split.source}")
        else:
            self._build(lessons.vocabulary, options.seed, fresh=True)
            self._training, self._optimizer = runs.Training(options, lessons.supervision), {}

        predictive = self._predictive(seed=options.seed)
        for part in lessons.parts:
            layer = self._training.random_layers.get(f"{part}.weight")
            if layer is None or layer.steps_done < layer.steps:
                stage = lessons.stage(part, getattr(options, f"{part}_steps"), predictive)
                self._training = replace(self._training, supervision=lessons.supervision)
                start = Progress(layer.steps_done, self._optimizer) if layer else Progress()
                checkpoint = partial(self._checkpoint, folder, stage, part == lessons.parts[-1])
                train(predictive.model, predictive.guide, stage, options.seed, start, checkpoint)
        return self

    @property
    def supervision(self) -> Supervision | None:
        """What `fit` learned from."""
        return self._training.supervision if self._training else None

    def predict(self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False) -> Result:
        """Answer every question from the posterior predictive. `gold_scenes` uses the data's own scenes."""
        predictions = list(self.stream(split, draws=draws, seed=seed, gold_scenes=gold_scenes))
        sizes = self._predictive(draws, seed).weight_sizes(gold_scenes)
        return Result(self.domain, predictions, [question.answer for question in split], sizes)

    def stream(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False
    ) -> Iterator[Prediction]:
        """As `predict`, but yields each prediction and keeps none."""
        return self._ready_for(split, draws, seed, gold_scenes).predict(split, gold_scenes)

    def evaluate(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False
    ) -> Evaluation:
        """Score the answers, their confidences, the programs and the scenes, with 95% intervals."""
        return evaluate(self._ready_for(split, draws, seed, gold_scenes), split, gold_scenes)

    def ask(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> Prediction:
        """`image` is a file, a Pillow image, an RGB array, or a tensor with its channels first."""
        question_words(question)
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "image"
        split = Split(self.domain, name, [Question(0, question, name)], GivenImages({name: image}))
        [prediction] = self.stream(split, draws=draws, seed=seed)
        if prediction.answer is None:
            raise InputError(prediction.reason)
        return prediction

    def parse(self, question: str, *, width: int = BEAM_WIDTH, seed: int = 0) -> list[tuple[str, float]]:
        """The likeliest well-typed programs, with their posterior predictive probabilities."""
        if not 1 <= width <= _WIDEST_BEAM:
            raise InputError(f"width must be from 1 to {_WIDEST_BEAM:,}, not {width}")
        [beam] = self._predictive(seed=seed).parse([question_words(question)], width)
        return [(str(program), probability) for program, probability in beam]

    def save(self, path: Folder, *, force: bool = False) -> None:
        folder = Path(path).expanduser()
        runs.claim(folder, force)
        self._write(folder)

    @classmethod
    def load(
        cls,
        path: Folder,
        *,
        prior: WeightPrior | None = None,
        guide: WeightGuide | None = None,
        device: str | torch.device | None = None,
    ) -> "CBNS":
        """`prior` and `guide` are needed only for a run that was made with your own."""
        folder = Path(path).expanduser()
        run = runs.read_record(folder)
        options = asdict(run.options)
        for name, own in {"prior": prior, "guide": guide}.items():
            options[name] = own or options[name]
            if isinstance(options[name], Custom):
                raise InputError(f"{folder}: made with the {name} {options[name].called}; pass it as {name}=")
        model = cls(run.domain, **options, device=device)
        model._restore(folder, run)
        return model

    def __repr__(self) -> str:
        state = (
            "not fitted" if not self._training else "fitted" if self._training.finished else "partly fitted"
        )
        return f"<CBNS for {self.domain.name}, {self._options.prior}, {self._options.guide}, {state}>"

    def _build(self, vocabulary: Vocabulary, seed: int, fresh: bool) -> None:
        cpu, backbone = torch.device("cpu"), self._options.backbone
        with seeded(cpu, seed, "initial weights"):
            perception = Perception(self.domain, resnet=bool(backbone))
            parser = Parser(self.domain, vocabulary)
            model = CBNSModel(self.domain, parser, perception, self._prior, self._options.kl_weight)
            guide = CBNSGuide(model, self._guide_family)
        if backbone and fresh:
            load_backbone(backbone, perception)
        self._networks = nn.ModuleDict({"model": model, "guide": guide}).to(self.device).eval()

    def _predictive(self, draws: int = 100, seed: int = 0) -> PosteriorPredictive:
        if not self._networks:
            raise InputError("the model has no weights yet; call fit, or open a run with CBNS.load")
        model, guide = self._networks.values()
        assert isinstance(model, CBNSModel) and isinstance(guide, CBNSGuide)
        return PosteriorPredictive(model, guide, int(draws), int(seed))

    def _check(self, split: Split) -> None:
        if not isinstance(split, Split):
            raise InputError(f"expected a split, such as data['train'], not {type(split).__name__}")
        self._same_domain(split.domain, split.source)
        if not split:
            raise InputError(f"{split.source}: there are no questions")

    def _same_domain(self, other: Domain, source: object) -> None:
        if not self.domain.matches(other):
            theirs = "another of that name" if other.name == self.domain.name else repr(other.name)
            raise InputError(
                f"{self._origin} is for the domain {self.domain.name!r}, but {source} is for {theirs}"
            )

    def _ready_for(self, split: Split, draws: int, seed: int, gold_scenes: bool) -> PosteriorPredictive:
        self._check(split)
        if self._training and not self._training.finished:
            raise InputError(f"{self._origin}: training was not finished; go on with --resume")
        if gold_scenes and not split.scenes:
            raise InputError(f"{split.source}: the split has no scenes, so --gold-scenes cannot be used")
        if not gold_scenes and self.supervision and self.supervision.perception is None:
            raise InputError(f"{self._origin} was trained without images, so it needs --gold-scenes")
        return self._predictive(draws, seed)

    def _checkpoint(self, folder: Path | None, stage: Stage, last_stage: bool, progress: Progress) -> None:
        assert self._training is not None
        done = progress.step == stage.steps
        shape = getattr(self._predictive().model, stage.part).head.weight_shape
        layer = runs.RandomLayer(
            shape, stage.examples, stage.steps, progress.step, self._options.point_estimate
        )
        layers = self._training.random_layers | {f"{stage.part}.weight": layer}
        self._training = replace(self._training, random_layers=layers, finished=done and last_stage)
        self._optimizer = {} if done else progress.optimizer
        if folder:
            self._write(folder)

    def _write(self, folder: Path) -> None:
        vocabulary = self._predictive().model.parser.vocabulary.words
        run = runs.Run(
            domain=self.domain, options=self._options, vocabulary=vocabulary, training=self._training
        )
        optimizer = {_OPTIMIZER + name: tensor for name, tensor in self._optimizer.items()}
        runs.write_run(folder, run, self._networks.state_dict() | optimizer)

    def _restore(self, folder: Path, run: runs.Run, to_resume: FitOptions | None = None) -> None:
        self._same_domain(run.domain, folder)
        require_same(folder, run.options, self._options)
        if to_resume and not run.training:
            raise InputError(f"{folder}: this run was not made by fit, so it cannot be resumed")
        if to_resume and run.training:
            require_same(folder, run.training.options, to_resume)
        tensors = runs.read_weights(folder, run)
        self._build(Vocabulary(run.vocabulary), seed=0, fresh=False)
        names = [name for name in tensors if name.startswith(_OPTIMIZER)]
        self._optimizer = {name.removeprefix(_OPTIMIZER): tensors.pop(name) for name in names}
        try:
            self._networks.load_state_dict(tensors)
        except RuntimeError:
            raise InputError(
                f"{folder}: the weights do not fit the model that {runs.RECORD} describes"
            ) from None
        self._training, self._origin = run.training, str(folder)
