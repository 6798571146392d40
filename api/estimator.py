"""The one base class. A method is a config, a Pyro model and its stages, and it gets its verbs from here."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from msgspec import structs
from msgspec.structs import asdict
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.files import Folder
from cbns.domains.data.images import GivenImages, ImageSource, read_image
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.text import question_words, split_words
from cbns.domains.data.vocabulary import FEW_WORDS, Vocabulary
from cbns.domains.data.writing import sole_writer
from cbns.executors.declarations import Operation
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, located, unknown
from cbns.guides.families import NUTS
from cbns.guides.mixture import Components
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import Config, FitOptions, RefitOptions, make_config, require_jobs, require_same
from cbns.inference.distributed import ALONE, ProcessGroup, choose_device
from cbns.inference.layer_choices import (
    GuideChoice,
    LayerChoices,
    PriorChoice,
    has_improper_prior,
    prior_fingerprints,
    with_own_code,
)
from cbns.inference.layer_names import Layers
from cbns.inference.predictive.calibration import CalibrationRecord
from cbns.inference.predictive.correctness import Rule
from cbns.inference.predictive.earlier_confidence import EarlierRule
from cbns.inference.predictive.last_asked import LastAsked
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.prediction import Prediction
from cbns.inference.predictive.programs import BEAM_WIDTH, with_programs
from cbns.inference.randomness import seeded
from cbns.inference.scoring.baselines import Baselines
from cbns.inference.stages.data import AnswerData, TrainingData
from cbns.inference.stages.supervision import Supervision
from cbns.inference.svi import Progress, Stage, run_svi, try_out
from cbns.models.bayesian import Model, network_of, weight_site
from cbns.models.parsers.user_parser import ParserFactory
from cbns.models.parts import LOW_P_VALID
from cbns.models.perception.backbones import load_backbone
from cbns.models.perception.user_networks import PerceptionChoice
from cbns.models.priors import Posterior, Weight
from cbns.refitting import at_means, refitted
from cbns.requirements import (
    backbone_name,
    named_stages,
    require_covered,
    require_domain,
    require_method,
    require_turn,
    warn_of_unstored_arguments,
    with_code,
    with_functions,
)
from cbns.results import Result
from cbns.runs.migrate import FORMAT, migrate_user_guides
from cbns.runs.origin import Origin
from cbns.runs.record import (
    RECORD,
    RandomLayer,
    Run,
    Training,
    claim_run,
    holds_run,
    read_record,
    read_weights,
    write_run,
)
from cbns.runs.state import FitState, stage_in

if TYPE_CHECKING:
    import pandas as pd

    from cbns.analysis.checks import Checks
    from cbns.analysis.data_sets import Statistics
    from cbns.analysis.evaluation import Evaluation
    from cbns.analysis.plots import Figure
    from cbns.ranking import Ranking

_WIDEST_BEAM = 1000
_BY_METHOD = {"stage", "parser_steps", "joint_steps"}  # the arguments of `fit` that not every method has

_log = logging.getLogger("cbns")


class Estimator:
    """The base of every method. To write one, subclass it with a `name`, `build` and `stages`.

    Args:
        domain: What the questions are about, such as `data.domain`.
        prior: One for the heads that `layer_names` lists, or a dictionary by the names or patterns of layers.
        guide: Of the random layers, likewise.
        kl_weight: Multiplies their KL. Below 0.001, the fit counts as a point estimate.
        backbone: A pretrained ResNet, by its name on the Hugging Face hub or as a safetensors file.
        device: By default the GPU, if there is one.
        settings: The further fields of the method's `config_class`.

    Attributes:
        name: What runs and comparisons call the method.
        layer_names: The attributes of its model that each hold one `RandomHead`.
        random_by_default: Whether those have the log-uniform prior and variational dropout, unless the user
            chooses. Otherwise they are point estimates.
        config_class: `Config`, or a subclass with the method's settings.
        config: All that this model was made with.

    Example:
        `examples/new_method.py` is a whole method, and has the `BagOfWordsModel`.

        ```python
        class BagOfWords(cbns.Estimator):
            name, layer_names = "bag-of-words", ("classifier",)

            def build(self, vocabulary):
                return BagOfWordsModel(self.domain, vocabulary)

            def stages(self, model, guide, data):
                batches, examples = data.answer_batches(64), len(data.answered)
                yield cbns.Stage(
                    name="all", steps=300, model=model, guide=guide, batches=batches, examples=examples
                )
        ```
    """

    name: ClassVar[str]
    layer_names: ClassVar[tuple[str, ...]] = ()
    random_by_default: ClassVar[bool] = True
    config_class: ClassVar[type[Config]] = Config
    stage_names: ClassVar[tuple[str, ...]] = ()  # those that `fit` can run one at a time
    _more_fit_arguments: ClassVar[set[str]] = set()  # of `_BY_METHOD`
    _guide_class: ClassVar[type[RandomLayers]] = RandomLayers
    config: Any

    def __init__(
        self,
        domain: Domain,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        device: str | torch.device | None = None,
        **settings: Any,
    ) -> None:
        require_method(type(self), Estimator)
        require_domain(type(self), domain)
        warn_of_unstored_arguments(type(self), self.config_class)
        self.domain, self.device = domain, choose_device(device)
        shared = {"backbone": backbone_name(backbone)}
        self.config = make_config(self.config_class, shared, settings)  # so that `build` can list the layers
        defaults = self.random_by_default, self._mixture_by_default()
        self._choices = LayerChoices.of(self._layers(), prior, guide, *defaults)
        self._choices.require_trainable()
        self.config = make_config(self.config_class, shared | self._choices.stored(kl_weight), settings)
        self._networks = Components()  # none until there is a vocabulary
        self._state, self._source, self._last_asked = FitState(), "the model", LastAsked()

    # What a method supplies.

    def build(self, vocabulary: Vocabulary) -> Model:
        """Make the method's Pyro model, with new weights. `fit` and `load` call it.

        Args:
            vocabulary: The words of the training questions. Hand it on to `Model`.

        Example:
            ```python
            def build(self, vocabulary):
                return BagOfWordsModel(self.domain, vocabulary)
            ```
        """
        raise NotImplementedError

    def stages(self, model: Any, guide: Any, data: Any) -> Iterator[Stage]:
        """Yield the stages of training. Each is asked for once those before it are done.

        Args:
            model: What `build` made.
            guide: The guide to its random layers.
            data: The `TrainingData`.

        Example:
            ```python
            def stages(self, model, guide, data):
                batches, examples = data.answer_batches(64), len(data.answered)
                yield cbns.Stage(
                    name="all", steps=300, model=model, guide=guide, batches=batches, examples=examples
                )
            ```
        """
        raise NotImplementedError

    def _training_data(self, split: Split, options: FitOptions) -> TrainingData:
        if options.programs is not None:
            _log.warning(f"{type(self).__name__} learns from answers alone, and reads no program.")
        return AnswerData(split, self.domain, structs.replace(options, programs=None), type(self).__name__)

    def _predictive(self, draws: int = 100, seed: int = 0) -> PosteriorPredictive:
        return PosteriorPredictive(self._guides(), int(draws), int(seed), rule=self._rule())

    def _whole_model(self, model: Any, batch: Batch) -> None:
        """With every term that an observed batch can have."""
        model(batch)

    def _start(self, model: Any, component: int) -> None:
        """Gives a new model whatever pretrained weights it starts from."""
        if self.config.backbone:
            load_backbone(self.config.backbone, model)

    def _usual_options(self, split: Split) -> dict[str, Any]:
        """The arguments of `fit` whose defaults follow the data."""
        return {}

    def _mixture_by_default(self) -> bool:
        return False

    def _conclude(self, data: Any, reserved: Split | None) -> None:
        """What is learned without SVI, after the last stage."""

    def _aids(self) -> dict[str, str | None]:
        """What helps the method beside its data, for a comparison to show."""
        return {}

    def _unused_options(self, state: FitState) -> set[str]:
        """Those that have had no effect yet, and so may change when training goes on."""
        return set()

    def _adopt(self, stored: Any) -> None:
        """Takes from a stored config what the defaults have since changed."""

    # Pyro.

    def model(self, batch: Batch) -> None:
        """The Pyro model that `fit` and `predict` run.

        Args:
            batch: What `batch` gives.

        Example:
            ```python
            trace = pyro.poutine.trace(model.model).get_trace(model.batch(data["val"][:8]))
            ```
        """
        self._components().run(lambda guide: self._whole_model(guide.model, batch))

    def guide(self, batch: Batch) -> dict[str, Tensor]:
        """The Pyro guide to `model`. It returns its draws, by site.

        Args:
            batch: What `batch` gives.

        Example:
            ```python
            predictive = pyro.infer.Predictive(model.model, guide=model.guide, num_samples=50)
            answers = predictive(model.batch(data["val"][:8], observe=False))["answer"]
            ```
        """
        return self._components().run(lambda guide: guide(batch))

    def batch(
        self, split: Split, *, observe: bool = True, gold_scenes: bool = False, programs: bool = True
    ) -> Batch:
        """The argument of `model` and `guide`. An unfitted model takes its vocabulary from the first split.

        Args:
            split: The questions.
            observe: True for `SVI`. False for `Predictive`, whose draws would otherwise copy the data.
            gold_scenes: For the symbolic methods, use the data's own scenes and no images.
            programs: For the NMNs, False observes the answers and leaves every program latent.

        Example:
            ```python
            adam, elbo = pyro.optim.Adam({"lr": 1e-4}), pyro.infer.TraceMeanField_ELBO()
            svi = pyro.infer.SVI(model.model, model.guide, adam, elbo)
            svi.step(model.batch(data["train"][:64]))
            ```
        """
        self._build_for(split)
        if gold_scenes:
            self._require_scenes(split)
        return self._predictive().whole_batch(split, observe, gold_scenes, programs).to(self.device)

    # Training.

    def fit(
        self,
        split: Split,
        *,
        programs: int | None = None,
        seed: int | None = None,
        stage: str | int | None = None,
        parser_steps: int | None = None,
        perception_steps: int | None = None,
        joint_steps: int | None = None,
        calibration_images: int | None = None,
        out: Folder | None = None,
        resume: bool = False,
        force: bool = False,
        distributed: bool = False,
    ) -> Self:
        """Train from the start, stage by stage, and return this model.

        Args:
            split: What to learn from, such as `data["train"]`.
            programs: How many of the split's programs to learn from. By default, all.
            seed: 0 by default. The same seed gives the same weights.
            stage: For the NMNs, run only this stage, by its number or name. A later one implies `resume`.
            parser_steps: Of the parser's first stage. By default, each stage's steps follow the data.
            perception_steps: Of perception or the modules, or of a method's only stage.
            joint_steps: Of the last stage, in which answers teach the parser.
            calibration_images: Keep so many images out of training, and `calibrate` on them at the end. For
                CBNS among `Boxes` it is by default an eighth of them, and otherwise none.
            out: A folder in which the run is saved as training goes.
            resume: Go on from the run in `out`, or else from where this model was interrupted. An option that
                is left out is that run's. It ends with the weights of an unbroken fit.
            force: Replace the run that is in `out`.
            distributed: Share the work among the processes that torchrun started. Each makes the same call.

        Example:
            ```python
            model = cbns.CBNS(data.domain).fit(data["train"], programs=42, out="run")
            ```
        """
        self._check(split)
        steps = {
            "parser_steps": parser_steps,
            "perception_steps": perception_steps,
            "joint_steps": joint_steps,
        }
        given = {"programs": programs, "seed": seed, "calibration_images": calibration_images, **steps}
        for name in _BY_METHOD - self._more_fit_arguments:
            if (given | {"stage": stage})[name] is not None:
                raise InputError(f"{name} is not an option of the method {self.name}")
        if any(isinstance(guide, NUTS) for guide in self._choices.guides.values()):
            raise InputError("NUTS cannot train the feature networks; fit with another guide, and then refit")
        if any(isinstance(prior, Posterior) for prior in self._choices.priors.values()):
            raise InputError("the prior posterior is what a fitted model has learned, so only refit takes it")
        last = None if stage is None else self._stage_named(stage)
        processes = ProcessGroup.joined(self.device) if distributed else ALONE
        folder = None if out is None else Path(out).expanduser()
        kept_in = None if processes.rank else folder  # of several processes, only the first writes

        with sole_writer(kept_in) if kept_in else nullcontext():
            data, reserved = self._begin(split, given, folder, resume, force, last)
            if not self._state.finished:
                self._run_stages(data, last, kept_in, processes)
            if not self._state.stages and not self._state.finished:
                raise InputError("stages must yield at least one cbns.Stage")
            if not self._state.finished and all(map(self._state.is_done, self.stage_names)):
                self._conclude(data, reserved)
                self._state = self._state.with_training(finished=True)
                self._write(kept_in)
            if reserved and self._state.finished and not self._state.calibration:
                self.calibrate(reserved)._write(kept_in)
        return self

    def refit(
        self,
        split: Split,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        layers: str | Iterable[str] | None = None,
        kl_weight: float | None = None,
        steps: int | None = None,
        examples: int | None = None,
        seed: int = 0,
    ) -> Self:
        """A new model with this one's feature networks, whose random layers are fitted again.

        This needs a method with a parser and a perception. For any other, make a new model and `fit` it.

        Args:
            split: The one that `fit` had, or new data. A network that new data cannot teach stays as it is.
            prior: The new prior. By default it stays, but on new data it is the posterior so far.
            guide: The new guide, which may be `NUTS`. By default it stays. One that is no `Mixture` keeps
                only a mixture's first component.
            layers: Names or patterns. Only these are fitted, and `prior` and `guide` are theirs.
            kl_weight: The new weight of the KL.
            steps: For each network. By default, as many as the ELBO needs to settle.
            examples: The most questions or labelled images that perception learns from. Few make NUTS quick.
            seed: Of the refit.

        Example:
            ```python
            heavy = model.refit(data["train"], prior="student-t", guide="low-rank")
            adapted = model.refit(data["test"])
            ```
        """
        options = RefitOptions(steps, examples, seed)
        model, reserved = refitted(self, split, prior, guide, layers, kl_weight, options)
        return model.calibrate(reserved) if reserved and model._state.finished else model

    def rank(
        self,
        split: Split,
        candidates: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        priors: Iterable[PriorChoice] = (),
        guides: Iterable[GuideChoice] = (),
        held_out: Split | None = None,
        folds: int | None = None,
        draws: int = 100,
        seed: int = 0,
        gold_scenes: bool = False,
        **options: Any,
    ) -> "Ranking":
        """Refit under each prior and guide, and rank the refits by their log score on unseen questions.

        Args:
            split: What each refit learns from, as for `refit`.
            candidates: The arguments of `refit`, under a name for each candidate.
            priors: More candidates: each of these, with each of `guides`.
            guides: See `priors`.
            held_out: The questions to score. Give either this or `folds`.
            folds: Score each of so many parts of `split`, after learning from the others. If this model was
                fitted on `split`, that takes a whole fit for each part.
            draws: As for `predict`.
            seed: Of the refits, the folds and the draws.
            gold_scenes: As for `predict`.
            options: Further arguments of every `refit`, such as `examples`.

        Example:
            ```python
            priors = ["normal", "horseshoe"]
            print(model.rank(data["train"], priors=priors, guides=["mean-field"], held_out=data["val"]))
            ```
        """
        from cbns.ranking import named_candidates, rank

        named = named_candidates(candidates, priors, guides, {"seed": seed, **options})
        asking = {"draws": draws, "seed": seed, "gold_scenes": gold_scenes}
        return rank(self, split, named, held_out, folds, asking)

    def with_mean_weights(self) -> Self:
        """A new model whose random layers are fixed at their posterior means, in each component.

        Example:
            ```python
            val = data["val"]
            cbns.compare({"draws": model.predict(val), "means": model.with_mean_weights().predict(val)})
            ```
        """
        return at_means(self)

    def calibrate(self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False) -> Self:
        """Learn from held-out images how far to trust answers, and return this model.

        Predictions with these `draws` and `gold_scenes` are then recalibrated, and their results have
        `answer_sets` and `selective`.

        Args:
            split: Questions with answers, about images that `fit` did not have.
            draws: As for `predict`.
            seed: As for `predict`.
            gold_scenes: As for `predict`.

        Example:
            ```python
            model.calibrate(data["test"]).predict(data["val"]).answer_sets(coverage=0.9)
            ```
        """
        predictive = self._ready_for(split, draws, seed, gold_scenes)
        calibration = self._state.kind_of_calibration.fit(predictive, split, gold_scenes, self._state.fitted)
        self._state = replace(self._state, calibration=calibration)
        return self

    @property
    def supervision(self) -> Supervision | None:
        """What `fit` learned from."""
        return self._state.training.supervision if self._state.training else None

    @property
    def calibration(self) -> CalibrationRecord | None:
        """What `calibrate` was given, and what it found."""
        return self._state.calibration.record if self._state.calibration else None

    # Prediction.

    def predict(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False, jobs: int = 1
    ) -> Result:
        """Answer every question, by replaying the guide through the model.

        A Pyro handler around this call sees the parameters, weights, program, scene and answer.

        Args:
            split: The questions. They need no answers and no programs.
            draws: From the posterior, for each question.
            seed: The same seed gives the same result.
            gold_scenes: For the symbolic methods, use the data's own scenes and no images.
            jobs: joblib's `n_jobs`. So many workers share a long split.

        Example:
            ```python
            result = model.predict(data["val"], draws=100)
            result.to_frame()
            ```
        """
        predictive = self._ready_for(split, draws, seed, gold_scenes)
        predictions = list(self._stream(predictive, split, gold_scenes, jobs))
        training, names = self._state.training, ("parser_steps", "perception_steps", "joint_steps")
        steps = {
            name.replace("_", " "): getattr(training.options, name) or "default"
            for name in names
            if training and name in self.fit_arguments()
        }
        origin = Origin(
            split=split,
            method=self.name,
            training_seed=training.options.seed if training else 0,
            draws=int(draws),
            seed=int(seed),
            gold_scenes=bool(gold_scenes),
            record=self._record(),
            aids={**steps, **self._aids()},
            state=self._state,
            snapshot=self._snapshot(),
        )
        sizes = predictive.weight_sizes(gold_scenes)
        return Result(self.domain, predictions, [question.answer for question in split], sizes, origin)

    def stream(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False, jobs: int = 1
    ) -> Iterator[Prediction]:
        """As `predict`, but yields each prediction and keeps none.

        Args:
            split: As for `predict`.
            draws: As for `predict`.
            seed: As for `predict`.
            gold_scenes: As for `predict`.
            jobs: As for `predict`.

        Example:
            ```python
            doubtful = sum(prediction.abstain for prediction in model.stream(data["val"]))
            ```
        """
        return self._stream(self._ready_for(split, draws, seed, gold_scenes), split, gold_scenes, jobs)

    def _stream(
        self, predictive: PosteriorPredictive, split: Split, gold_scenes: bool, jobs: int
    ) -> Iterator[Prediction]:
        predictions, draws, seed = predictive.predict(split, gold_scenes), predictive.draws, predictive.seed
        if require_jobs(jobs) and am_i_wrapped():  # a handler reaches no other process, and no later time
            predictions = iter(list(predictions))
        elif jobs != 1:
            from cbns.inference.predictive.shards import predict_in_shards

            predictions = predict_in_shards(self, split, draws, seed, gold_scenes, jobs)
        return map(self._recalibration(draws, gold_scenes), predictions)

    def ask(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> Prediction:
        """Answer one question about one image. A further question about the same image takes less time.

        Args:
            image: A file, a Pillow image, an RGB array, or a tensor with its channels first.
            question: In English, as one would type it.
            draws: As for `predict`.
            seed: As for `predict`.

        Example:
            ```python
            cbns.CBNS.pretrained().ask("docs/scene.png", "How many cubes are there?").confidence
            ```
        """
        asked = self._asked(image, question, self._last_asked.picture)
        predictive = self._ready_for(asked, draws, seed, gold_scenes=False)
        predictive = self._last_asked.predictive(predictive, self._networks, self._state, self.config)
        return _answered(*self._stream(predictive, asked, gold_scenes=False, jobs=1))

    def explain(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> "Figure":
        """The answer that `ask` gives, with each step drawn over the image.

        Args:
            image: As for `ask`.
            question: As for `ask`.
            draws: As for `predict`.
            seed: As for `predict`.

        Example:
            ```python
            model = cbns.CBNS.pretrained()
            model.explain("docs/scene.png", "What is the leftmost thing made of?").savefig("why.png")
            ```
        """
        return self._result_of(image, question, draws, seed).explain(0)

    def parse(self, question: str, *, width: int = BEAM_WIDTH, seed: int = 0) -> list[tuple[str, float]]:
        """The likeliest programs, with their posterior predictive probabilities.

        Args:
            question: As for `ask`.
            width: Of the beam, which is the most programs that are given.
            seed: Of the weights' draws.

        Example:
            ```python
            [(program, probability)] = model.parse("Is a red shape above a circle?", width=1)
            ```
        """
        if not 1 <= width <= _WIDEST_BEAM:
            raise InputError(f"width must be from 1 to {_WIDEST_BEAM:,}, not {width}")
        [beam] = with_programs(self._predictive(seed=seed)).parse([question_words(question)], width)
        return [(str(program), probability) for program, probability in beam]

    # Analysis. Its libraries are slow to import, and `ask` needs none of them.

    def evaluate(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False
    ) -> "Evaluation":
        """Score the answers, their confidences, the programs and the scenes, with 95% intervals.

        Args:
            split: Questions with answers.
            draws: As for `predict`.
            seed: As for `predict`.
            gold_scenes: As for `predict`.

        Example:
            ```python
            scores = model.evaluate(data["val"])
            print(scores.accuracy.value, scores.to_dict())
            ```
        """
        from cbns.analysis.evaluation import evaluate

        predictive = self._ready_for(split, draws, seed, gold_scenes)
        return evaluate(
            predictive, split, gold_scenes, self._state.baselines, self._recalibration(draws, gold_scenes)
        )

    def layers(self) -> "pd.DataFrame":
        """Every layer, with its prior and guide, the sizes of its means and its noise, and its sparsity.

        The heads come first. `prior` and `guide` take any of these names. Before a fit, a word embedding has
        the size that it would have for a few words.

        Example:
            ```python
            model.layers().loc["parser", "noise_rms"]
            ```
        """
        from cbns.analysis.layer_table import layer_table

        model = self if self._networks else copy.copy(self)._build(FEW_WORDS, seed=0)
        return layer_table(model._record(), model._networks)

    def posterior_check(
        self,
        split: Split,
        *,
        statistics: "Statistics | None" = None,
        draws: int = 200,
        seed: int = 0,
        gold_scenes: bool = False,
    ) -> "Checks":
        """Set the split's answers, programs and scenes against replicates that the model makes.

        Args:
            split: The data to check against.
            statistics: Your own, by name. Each is a function from a `DataSet` to a number.
            draws: The number of replicates, at least 200.
            seed: As for `predict`.
            gold_scenes: As for `predict`.

        Example:
            ```python
            checks = model.posterior_check(data["val"], statistics={"yes": lambda d: d.answers.count("yes")})
            print(checks.failed)
            ```
        """
        from cbns.analysis.checks import predictive_checks

        predictive = self._ready_for(split, draws, seed, gold_scenes)
        return predictive_checks(predictive, split, gold_scenes, statistics, self._state.baselines)

    def prior_check(
        self,
        split: Split,
        *,
        statistics: "Statistics | None" = None,
        draws: int = 200,
        seed: int = 0,
        gold_scenes: bool = False,
    ) -> "Checks":
        """As `posterior_check`, with the random layers drawn from their priors. It needs no fit.

        Args:
            split: As for `posterior_check`.
            statistics: As for `posterior_check`.
            draws: As for `posterior_check`.
            seed: As for `predict`.
            gold_scenes: As for `predict`.

        Example:
            ```python
            cbns.CBNS(data.domain, prior="normal").prior_check(data["val"]).plot()
            ```
        """
        from cbns.analysis.checks import predictive_checks

        model = copy.copy(self)  # so that an unfitted model takes no vocabulary from this split
        model._build_for(split)
        predictive = model._ready_for(split, draws, seed, gold_scenes)
        return predictive_checks(predictive, split, gold_scenes, statistics, from_prior=True)

    # Storage.

    def save(self, path: Folder, *, force: bool = False) -> None:
        """Write the model as a run, which opens without its training data.

        Args:
            path: A folder, which is made if need be.
            force: Replace a run that is there.

        Example:
            ```python
            model.save("run")
            ```
        """
        with sole_writer(folder := Path(path).expanduser()):
            claim_run(folder, force)
            self._write(folder)

    @classmethod
    def load(
        cls,
        path: Folder,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        program_prior: Any = None,
        parser: ParserFactory | None = None,
        perception: PerceptionChoice | None = None,
        operations: Iterable[Operation] | Operation = (),
        device: str | torch.device | None = None,
    ) -> Self:
        """Open a run of this method. A run stores no code, so give again whatever of yours it was made with.

        Args:
            path: The run's folder.
            prior: Your own prior, if it had one.
            guide: Your own guide, if it had one.
            program_prior: Your own prior over programs, if Prob-NMN had one.
            parser: Your own parser, if it had one.
            perception: Your own network for images, if it had one.
            operations: Your own operations, if its domain has any.
            device: By default the GPU, if there is one.

        Example:
            ```python
            model.save("run")
            model = cbns.CBNS.load("run")
            ```
        """
        run = cls._read(folder := Path(path).expanduser())
        with located(folder):
            stored = asdict(run.config(cls.config_class))
            code = {
                kind: with_own_code(Layers(cls.layer_names, lambda: run.layers), kind, stored[kind], given)
                for kind, given in (("prior", prior), ("guide", guide))
            }
            networks = {"program_prior": program_prior, "parser": parser, "perception": perception}
            options = with_code(stored | code, networks, cls.name)
            domain = with_functions(run.domain, operations)
        accepted = constructor_options(cls)
        options["device"] = device
        model = cls(domain, **{name: value for name, value in options.items() if name in accepted})
        model._restore(folder, run)
        return model

    @classmethod
    def fit_arguments(cls) -> set[str]:
        """The names of the arguments of `fit` that this method takes."""
        return set(signature(Estimator.fit).parameters) - {"self"} - (_BY_METHOD - cls._more_fit_arguments)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _last_asked=LastAsked())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """For joblib's workers. The networks travel as their weights."""
        weights = {name: tensor.cpu() for name, tensor in self._networks.state_dict().items()}
        networks = weights and (self._networks["model"].vocabulary, weights)
        return vars(self) | {"_networks": networks, "_last_asked": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _networks=Components(), _last_asked=LastAsked())
        if state["_networks"]:
            self._rebuild(*state["_networks"])

    def __repr__(self) -> str:
        state = (
            "fitted" if self._state.finished else "partly fitted" if self._state.training else "not fitted"
        )
        weights = f"{self.config.prior}, {self.config.guide}" if self.config.guide else "point weights"
        return f"<{type(self).__name__} for {self.domain.name}, {weights}, {state}>"

    # The networks.

    def _compose(
        self,
        vocabulary: Vocabulary,
        seed: int,
        new: bool = False,
        starts: Sequence[Mapping[str, Weight]] = (),
    ) -> Components:
        """On the CPU. Unless they are `new`, stored weights are about to replace theirs.

        `starts` are each component's initial weights.
        """
        guides = []
        for number in range(self._choices.count):
            with seeded(torch.device("cpu"), seed, "initial weights", *[number] * bool(number)):
                model = self._built(vocabulary)
                if new and not number:
                    self._choices.require_trainable(model)
                if new:
                    with torch.random.fork_rng([]):
                        self._start(model, number)
                model.with_priors(self._choices.densities, self.config.kl_weight)
                guides.append(
                    self._guide_class(
                        model, self._choices.families, starts[number] if starts else None, number
                    )
                )
        return Components(guides, model.copies(self._choices.components))

    def _built(self, vocabulary: Vocabulary) -> Model:
        if not isinstance(model := self.build(vocabulary), Model):
            raise InputError(f"build must return a cbns.Model, not {type(model).__name__}")
        return model.require_heads(self.layer_names)

    def _layers(self) -> Layers:
        @cache
        def others() -> list[str]:
            with seeded(torch.device("cpu"), "layers"):
                return list(self._built(FEW_WORDS).inner_layers())

        return Layers(self.layer_names, others)

    def _build(self, vocabulary: Vocabulary, seed: int) -> Self:
        self._networks = self._compose(vocabulary, seed, new=True).to(self.device).eval()
        return self

    def _rebuild(self, vocabulary: Vocabulary, weights: dict[str, Tensor], format: int = FORMAT) -> Self:
        networks = self._compose(vocabulary, seed=0)
        with seeded(torch.device("cpu"), "backbone"):  # which takes its shape from the weights
            networks.load_state_dict(migrate_user_guides(format, weights, networks.state_dict().keys()))
        self._networks = networks.to(self.device).eval()
        return self

    def _build_for(self, split: Split) -> None:
        self._check(split)
        if not self._networks:
            self._build(Vocabulary(word for question in split for word in question.words), seed=0)

    def _components(self) -> Components:
        if not self._networks:
            raise InputError(
                f"the model has no weights yet; call fit, or open a run with {type(self).__name__}.load"
            )
        return self._networks

    def _guides(self) -> Sequence[RandomLayers]:
        """One for each component. Each has its model."""
        return self._components().guides

    def _rule(self, least_p_valid: float = LOW_P_VALID) -> Rule:
        return self._state.correctness or EarlierRule(least_p_valid)

    def _snapshot(self) -> Callable[[], Self]:
        """Gives the model as it is now. Only the weights are copied until it is asked for."""
        twin, vocabulary = copy.copy(self), self._guides()[0].model.vocabulary
        weights = {name: tensor.clone() for name, tensor in self._networks.state_dict().items()}
        return cache(lambda: twin._rebuild(vocabulary, weights))

    # The course of a fit.

    def _begin(
        self,
        split: Split,
        given: dict[str, Any],
        folder: Path | None,
        resume: bool,
        force: bool,
        last: str | None,
    ) -> tuple[TrainingData, Split | None]:
        """Takes up an earlier run or starts a new one. Gives what to train on, and what to calibrate on."""
        earlier = self.stage_names[: self.stage_names.index(last)] if last else ()
        resume, stored = resume or bool(earlier), bool(folder and holds_run(folder))
        if resume and folder and stored:
            self._restore(folder, self._read(folder), to_resume=True)
        elif folder:
            claim_run(folder, force)
        # A finished model that is given an empty folder starts again.
        training = (
            self._state.training if resume and (stored or not folder or not self._state.finished) else None
        )
        if earlier:
            require_turn(
                self._state if training else FitState(), [*earlier, str(last)], folder or self._source, force
            )
        elif resume and folder and not self._state.training:
            _log.warning(f"{folder} holds no run to resume, so training starts from the beginning.")
        chosen = {name: value for name, value in given.items() if value is not None}
        options = FitOptions(
            **(asdict(training.options) if training else self._usual_options(split)) | chosen
        )
        if training:
            unread = {"programs"} if not training.supervision.programs else set()
            require_same(self._source, training.options, options, self._unused_options(self._state) | unread)
        self._warn_of_light_kl()

        split, reserved = options.reserve(split)
        data = self._training_data(split, options)
        options = data.options
        if earlier and not data.answered:
            raise InputError(f"{split.source}: {last} needs questions with an image and an answer")
        if training:
            if training.supervision.fingerprint != data.supervision.fingerprint:
                raise InputError(f"{self._source}: it was started on other data than {split.source}")
            self._state = self._state.with_training(options=options)
            data.vocabulary = self._guides()[0].model.vocabulary
        else:
            self._build(data.vocabulary, options.seed)
            self._predictive(draws=2).try_out(data.answered, split)
            training = Training(options, data.supervision, components=self._choices.count)
            self._state = FitState(training, baselines=Baselines.fit(split), fitted=data.fitted_data())
        return data, reserved

    def _run_stages(
        self, data: TrainingData, last: str | None, folder: Path | None, processes: ProcessGroup
    ) -> None:
        """The components keep in step, so that a stage can use what the earlier ones made of them all."""
        waiting = {one.component: named_stages(self.stages(one.model, one, data)) for one in self._guides()}
        while waiting:
            number, seed = min(waiting, key=self._state.stages_done), data.options.seed
            if (last and self._state.is_done(last, number)) or not (stage := next(waiting[number], None)):
                del waiting[number]
            elif not self._state.is_done(stage.name, number):
                stage = replace(stage, name=stage_in(number, stage.name))
                with self._networks.training_only(number):
                    if number and not any(
                        w.requires_grad for part in stage.trained for w in part.parameters()
                    ):
                        self._state = self._state.without_need_of(stage.name, number)
                        continue
                    try_out(stage, seed)
                    checkpoint = partial(self._checkpoint, folder, stage, number)
                    run_svi(stage, seed, self._state.progress_in(stage.name), checkpoint, processes)

    def _checkpoint(self, folder: Path | None, stage: Stage, component: int, progress: Progress) -> None:
        self._state = self._state.after(stage, progress, component)
        networks = {layer: network_of(layer) for layer in self._choices.priors}
        examples = {layer: stage.layers[name] for layer, name in networks.items() if name in stage.layers}
        self._note_layers(examples, stage.steps, progress.step)
        self._write(folder)

    def _note_layers(self, examples: Mapping[str, int], steps: int, done: int) -> None:
        guide, layers = self._guides()[0], {}
        for layer, count in examples.items():
            (rows, columns), point = (
                guide.model.template(layer).shape,
                self.config.light_kl or layer in guide.points,
            )
            layers[weight_site(layer)] = RandomLayer((rows, columns), count, steps, done, point)
        self._state = self._state.with_layers(layers)

    @classmethod
    def _stage_named(cls, given: str | int) -> str:
        """By its number, or by its name in any spelling."""
        for number, name in enumerate(cls.stage_names, 1):
            if split_words(str(given)) in (split_words(name), (str(number),)):
                return name
        raise unknown(
            "stage", given, (f"{number} or {name}" for number, name in enumerate(cls.stage_names, 1))
        )

    def _warn_of_light_kl(self) -> None:
        if self.config.light_kl and not all(map(self.config.is_point, self._choices.priors)):
            _log.warning("The KL weight is too small to matter: this is a point estimate, not a posterior.")

    # What a prediction needs.

    def _check(self, split: Split) -> None:
        if not isinstance(split, Split):
            raise InputError(f"expected a split, such as data['train'], not {type(split).__name__}")
        require_covered(self.domain, self._source, split.domain, split.source)
        if not split:
            raise InputError(f"{split.source}: there are no questions")

    def _require_usable(self) -> None:
        """A method whose stages can be run one at a time may be used between two of them."""
        state = self._state
        begun = [name for name, stage in state.stages.items() if not stage.component]
        between = self.stage_names and all(map(state.is_done, (self.stage_names[0], *begun)))
        if state.training and not state.finished and not between:
            raise InputError(f"{self._source}: training was not finished; go on with --resume")

    def _require_scenes(self, split: Split) -> None:
        raise InputError(f"{self._source}: {self.name} has no symbolic scene, so it cannot use --gold-scenes")

    def _ready_for(self, split: Split, draws: int, seed: int, gold_scenes: bool) -> PosteriorPredictive:
        self._check(split)
        if gold_scenes:
            self._require_scenes(split)
        self._require_usable()
        return self._predictive(draws, seed)

    def _recalibration(self, draws: int, gold_scenes: bool) -> Callable[[Prediction], Prediction]:
        if calibration := self._state.calibration:
            if not (misfit := calibration.record.misfit(draws, gold_scenes)):
                return calibration.recalibrated
            _log.warning(f"The confidences are not recalibrated: {misfit}.")
        return lambda prediction: prediction

    def _asked(self, image: ImageSource, question: str, reader: Callable = read_image) -> Split:
        question_words(question)
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "image"
        return Split(self.domain, name, [Question(0, question, name)], GivenImages({name: image}, reader))

    def _result_of(self, image: ImageSource, question: str, draws: int, seed: int) -> Result:
        result = self.predict(self._asked(image, question), draws=draws, seed=seed)
        _answered(result[0])
        return result

    # The run.

    def _record(self) -> Run:
        model, state = self._guides()[0].model, self._state
        return Run(
            method=self.name,
            domain=self.domain,
            options=self.config.shared,
            settings=self.config.settings,
            layers=tuple(model.priors),
            vocabulary=model.vocabulary.words,
            unlearned_words=tuple(sorted(model.vocabulary.unlearned)),
            stand_ins=model.vocabulary.stand_ins,
            training=state.training,
            own_priors=prior_fingerprints(model, self.config),
            improper=has_improper_prior(model, (state.refit and state.refit.chosen) or model.priors),
            refit=state.refit,
            calibration=self.calibration,
            perception_share=state.perception_share,
            correctness=state.correctness,
        )

    def _write(self, folder: Path | None) -> None:
        if folder:
            write_run(folder, self._record(), self._networks.state_dict() | self._state.tensors())

    @classmethod
    def _read(cls, folder: Path) -> Run:
        require_method(cls, Estimator)
        if (run := read_record(folder)).method != cls.name:
            raise InputError(f"{folder}: this is a run of the method {run.method}, not {cls.name}")
        return run

    def _restore(self, folder: Path, run: Run, to_resume: bool = False) -> None:
        require_covered(self.domain, self._source, run.domain, folder)
        if to_resume and not run.training:
            raise InputError(f"{folder}: this run was not made by fit, so it cannot be resumed")
        weights = read_weights(folder, run)
        state = FitState.taken_from(run, weights)
        with located(folder):
            stored = run.config(self.config_class)
        self._adopt(stored)
        released = self._choices.as_released()
        if run.correctness is None and structs.replace(stored, **released.stored(stored.kl_weight)) == stored:
            self._choices = released
            self.config = structs.replace(self.config, prior=stored.prior, guide=stored.guide)
        require_same(folder, stored, self.config, self._unused_options(state))
        try:
            self._rebuild(Vocabulary(run.vocabulary, run.unlearned_words, run.stand_ins), weights, run.format)
        except RuntimeError:
            raise InputError(f"{folder}: the weights do not fit the model that {RECORD} describes") from None
        if not run.same_own_priors(prior_fingerprints(self._guides()[0].model, self.config)):
            raise InputError(f"{folder}: it was made with another prior of the name {run.options.prior}")
        self._state, self._source = state, str(folder)


def constructor_options(method: Callable) -> set[str]:
    """The names that a method's class, or a `partial` of it, can be made with."""
    parameters = signature(method).parameters
    open_ended = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    config = getattr(getattr(method, "func", method), "config_class", Config)
    return {*parameters, *(("device", *config.__struct_fields__) if open_ended else ())}


def _answered(prediction: Prediction) -> Prediction:
    if prediction.answer is None:
        raise InputError(prediction.reason)
    return prediction
