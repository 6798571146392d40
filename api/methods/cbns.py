"""CBNS (Bao et al. 2023), and its presets: the concept learner and the symbolic baselines."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import torch
from msgspec import structs

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.domains.data.stand_ins import load_encoder, stand_ins
from cbns.domains.data.vocabulary import Vocabulary
from cbns.estimator import Estimator
from cbns.executors.domain import Boxes, Domain, Free
from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import CBNSConfig, FitOptions, require_known
from cbns.inference.layer_choices import GuideChoice, PriorChoice
from cbns.inference.predictive.boxes import BoxPredictive
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.paper_scores import EVEN_SHARE
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.stages.boxes import BoxData, box_stage, screen_stage
from cbns.inference.stages.cbns import (
    ANSWERS,
    CHECKER,
    CURRICULUM,
    FRAMING,
    answer_stage,
    checker_stage,
    framing_stage,
    parser_stage,
    perception_stage,
    tune_share,
    usual_answer_steps,
)
from cbns.inference.stages.cbns_data import CBNSData
from cbns.inference.stages.recipes import PRESETS, Preset
from cbns.inference.svi import Stage
from cbns.methods import boxes
from cbns.methods.networks import UserNetworks
from cbns.models.cbns import CBNSModel
from cbns.models.parser_losses import composed, question_terms
from cbns.models.parsers.parser import AttentionParser, PaperParser
from cbns.models.parsers.pointing import PointingParser
from cbns.models.parsers.reconstructors import Reconstructor, StateReconstructor
from cbns.models.parsers.transducer import SequenceNetwork, Sizes
from cbns.models.parsers.user_parser import ParserFactory, UserParser
from cbns.models.parts import LEAST_RIVAL, PAPER, Parts
from cbns.models.perception.framing import Framing
from cbns.models.perception.scenes import SceneNetwork
from cbns.models.perception.user_networks import PerceptionChoice, UserProposals, UserSlots
from cbns.models.program_model import PARSER, PERCEPTION, PROGRAM_LAYERS
from cbns.requirements import require_domain
from cbns.runs.state import stage_in

if TYPE_CHECKING:
    import pandas as pd

SHIPPED = Path(__file__).parents[1] / "shipped"
SHIPPED_MODELS = {"clevr": SHIPPED, "photos": SHIPPED / "photos"}
_PUBLISHED = Sizes(embedding=300, encoder=256, decoder=512, head=512, encoder_layers=2, dropout=0)
_CHECKER = Sizes(embedding=48, encoder=48, decoder=96, head=96, dropout=0)
_PLAIN = structs.replace(
    PAPER,
    reconstructor=0.0,
    agreement=0.0,
    answer_loss="off",
    beam=1,
    calibrated_ranking=False,
    selection=0.0,
    curriculum=False,
    concept_confidence=False,
)

_log = logging.getLogger("cbns")


class CBNS(Estimator):
    """Confidence-based neural-symbolic question answering. Perception takes scene labels if there are any.

    Args:
        domain: What the questions are about, such as `data.domain`.
        preset: `"default"` suits two cores. `"paper"` follows the method's paper, at its published size.
        parts: Changes to the preset's parts, as in `{"agreement": False, "beam": 5}`.
        prior: Of the parser's head and of perception's, by default log-uniform. A dictionary gives one to
            each layer that it names: `"parser"`, `"perception"`, any other of `layers()`, or a pattern.
        guide: Likewise. The default is a `Mixture` of variational dropout, and in the paper preset one fit.
        kl_weight: Multiplies their KL. Below 0.001, the fit counts as a point estimate.
        backbone: A ResNet-18 to start perception from, such as `"timm/resnet18.a1_in1k"`.
        encoder: A pretrained text encoder, such as `"sentence-transformers/all-MiniLM-L6-v2"`. At the end of
            `fit`, it finds the known word that each of many other English words is to be read as.
        detector: For `Boxes`, a pretrained detector by its name on the Hugging Face hub. The default is
            `"facebook/detr-resnet-50"` for COCO's classes, and otherwise `"google/owlvit-base-patch32"`.
        parser: A `Parser` of your own.
        perception: A `Perception` of your own.
        device: By default the GPU, if there is one.

    Example:
        ```python
        data = cbns.generate("shapes")
        model = cbns.CBNS(data.domain, prior="normal", guide="mean-field")
        model.fit(data["train"], programs=42).predict(data["val"])
        ```
    """

    name = "cbns"
    layer_names = PROGRAM_LAYERS
    config_class = CBNSConfig
    config: CBNSConfig
    _more_fit_arguments: ClassVar = {"parser_steps", "joint_steps"}
    _presets: ClassVar[dict[Preset, Parts]] = {"default": Parts(answer_loss="all"), "paper": PAPER}
    _reads_labels: ClassVar[bool] = True  # of attributes and relations

    def __init__(
        self,
        domain: Domain,
        *,
        preset: Preset = "default",
        parts: Mapping[str, Any] | Parts | None = None,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        encoder: str | None = None,
        detector: str | None = None,
        parser: ParserFactory | None = None,
        perception: PerceptionChoice | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        require_domain(type(self), domain)
        require_known("preset", preset, PRESETS)
        usual, self._parts_given = self._presets[preset], bool(parts)
        if on_boxes := isinstance(domain.layout, Boxes):
            usual = boxes.usual_parts(self.name, preset, backbone)
            guide = guide or cast(GuideChoice, boxes.GUIDE if self.random_by_default else None)
        chosen = usual.changed(parts)
        detector = boxes.detector_for(domain, chosen, detector, perception)
        if parser is not None and (chosen.reconstructor or chosen.agreement):
            raise InputError(
                "Eq. 4 and 5 read the states of the built-in parsers; with your own, "
                "give parts={'reconstructor': False, 'agreement': False}"
            )
        if (chosen.unknown_objects or chosen.framing) and not (
            self._reads_labels and isinstance(domain.layout, Free) and perception is None
        ):
            raise InputError(
                "the parts unknown_objects and framing need a free layout, the built-in perception, "
                "and a method that reads scene labels"
            )
        self._user = UserNetworks.tried(
            domain, parser, perception, UserProposals if on_boxes else UserSlots, backbone
        )
        super().__init__(
            domain,
            prior=prior,
            guide=guide,
            kl_weight=kl_weight,
            backbone=backbone,
            device=device,
            preset=preset,
            parts=chosen,
            encoder=None if encoder is None else str(encoder),
            detector=detector,
            **self._user.names,
        )

    @classmethod
    def pretrained(cls, name: str = "clevr", *, device: str | torch.device | None = None) -> Self:
        """A shipped model.

        Args:
            name: `"clevr"`, for CLEVR's images and those of `generate("clevr")`, or `"photos"`, for
                photographs. That one needs the extra `photos`, and downloads its detector at first.
            device: By default the GPU, if there is one.

        Example:
            ```python
            cbns.CBNS.pretrained().ask("docs/scene.png", "How many cubes are there?")
            ```
        """
        require_known("shipped model", name := str(name).strip().casefold(), [*SHIPPED_MODELS])
        model = cls.load(SHIPPED_MODELS[name], device=device)
        model._source = "the shipped model" if name == "clevr" else f"the shipped model {name}"
        return model

    @property
    def parts(self) -> Parts:
        """Which parts of the paper are on, and their weights."""
        return self.config.parts

    def select_programs(self, split: Split, *, count: int | None = None, seed: int = 0) -> "pd.DataFrame":
        """Algorithm 1. For each question: its best program, the scores, and whether it is selected.

        Args:
            split: The questions to parse.
            count: The most to select. By default, the share that the part `selection` gives.
            seed: Of the weights' draws.

        Example:
            ```python
            table = model.select_programs(data["train"], count=100)
            table[table.selected].program
            ```
        """
        from cbns.analysis.program_tables import selection_table

        return selection_table(self._parser_for(split, seed), split, count)

    def suggest(self, split: Split, *, count: int = 10, seed: int = 0) -> "pd.DataFrame":
        """The questions that would teach the parser most if they were given a program next.

        Args:
            split: The questions to choose from. The table's index is their row in it.
            count: How many to suggest.
            seed: Of the weights' draws.

        Example:
            ```python
            model.suggest(data["train"], count=20)
            ```
        """
        from cbns.analysis.program_tables import suggestion_table

        predictive, taught = self._parser_for(split, seed), set()
        if training := self._state.training:
            reserved = training.options.calibration_images or 0
            fitted = (
                split if reserved >= len({q.image for q in split}) else training.options.reserve(split)[0]
            )
            if len(fitted) == training.supervision.questions:
                taught = {
                    fitted[row].words for row in training.supervision.program_rows if fitted[row].read_program
                }
        return suggestion_table(predictive, split, count, taught)

    def build(self, vocabulary: Vocabulary) -> CBNSModel:
        """Make the Pyro model: a parser, perception and the executor that joins them."""
        domain, parts = self.domain, self.parts
        if isinstance(domain.layout, Boxes):
            return boxes.model_of(domain, vocabulary, parts, self.config.detector, self._user)
        small = Sizes(dropout=0) if self.config.preset == "paper" or parts.corpus else Sizes()
        sizes = _PUBLISHED if parts.published_size else small
        perception = SceneNetwork(
            domain,
            bool(self.config.backbone),
            not self._reads_labels,
            self._user.perception,
            parts.unknown_objects,
        )
        if self._user.parser:
            parser: SequenceNetwork = UserParser(self._user.parser, domain, vocabulary, parts.grammar)
        else:
            parser = (PaperParser if self.config.preset == "paper" else AttentionParser)(
                domain, vocabulary, sizes, parts.grammar
            )
        model = CBNSModel(parser, perception, vocabulary, parts)
        if parts.reconstructor:
            with torch.random.fork_rng([]):  # so that one seed starts the guide alike with and without it
                model.reconstructor = StateReconstructor(len(vocabulary), sizes)
        model.checker = Reconstructor(domain, vocabulary, _CHECKER) if parts.checking else None
        model.framing = Framing(domain) if parts.framing else None
        if parts.answer_loss == "reinforce":
            model.register_buffer("average_reward", torch.zeros(()))
        return model

    def stages(self, model: CBNSModel, guide: RandomLayers, data: CBNSData) -> Iterator[Stage]:
        """Yield the stages that train the parser, then perception, and then the parser again from answers.

        A stage that is done is not made again: a later one may have changed the parser that it reads.
        """
        options, number = data.options, guide.component
        predictive = partial(self._predictive, seed=options.seed)
        if options.joint_steps and not data.for_parser and not number:
            _log.warning("joint_steps has no effect, as no answer teaches the parser in this fit.")
        if isinstance(data, BoxData) and model.screen and model.screen.weight is not None and not number:
            yield screen_stage(model.screen, data)
        if not self._state.is_done(PARSER, number):
            yield parser_stage(model, guide, data, self.config.preset)
        if isinstance(data, BoxData):
            yield box_stage(guide, cast(BoxPredictive, predictive()), data)
            return
        seeing = [CURRICULUM] * (self.parts.curriculum and not data.scenes) + [PERCEPTION]
        for name in seeing if data.supervision.perception else ():
            if not self._state.is_done(name, number):
                stage = perception_stage(guide, predictive(), data, curriculum=name == CURRICULUM)
                self._state = replace(
                    self._state.with_training(supervision=data.supervision), fitted=data.fitted_data()
                )
                yield stage
        if data.for_parser and not self._state.is_done(ANSWERS, number):
            begun, before = (
                self._state.stages.get(stage_in(number, ANSWERS)),
                self._state.stages[PARSER].steps,
            )
            steps = begun.steps if begun else options.joint_steps
            if steps := steps or usual_answer_steps(predictive().only(number), data, before):
                yield answer_stage(guide, predictive(), data, self.config.preset, steps, before)
        if number:  # all components share the networks below
            return
        if model.checker and not self._state.is_done(CHECKER, 0):
            taught = data.pairs_from_answers(predictive().only(0))
            yield checker_stage(model, data, taught, self._state.stages[PARSER].steps)
        if model.framing and data.supervision.perception and not self._state.is_done(FRAMING, 0):
            yield framing_stage(model, data, self._state.stages[PERCEPTION].steps)

    def _whole_model(self, model: CBNSModel, batch: Batch) -> None:
        composed(model, question_terms(self.parts), batch)

    def _start(self, model: CBNSModel, component: int) -> None:
        """The shipped photo model's parser knows no class by name, so it suits any boxes."""
        super()._start(model, component)
        if isinstance(model.parser, PointingParser):
            guides = CBNS.pretrained("photos", device="cpu")._guides()
            teacher, weight = guides[component % len(guides)].at_means(PARSER)
            model.parser.start_from(teacher.parser, weight)

    def _usual_options(self, split: Split) -> dict[str, Any]:
        held_out = boxes.usual_held_out(split) if isinstance(self.domain.layout, Boxes) else None
        return {"calibration_images": held_out}

    def _mixture_by_default(self) -> bool:
        return self.random_by_default and self.config.preset == "default"

    def _conclude(self, data: CBNSData, reserved: Split | None) -> None:
        predictive = self._predictive(seed=data.options.seed)
        predictive.model.vocabulary.unlearned = data.unlearned_words(predictive)
        if self.config.encoder:
            vocabulary, encoder = predictive.model.vocabulary, load_encoder(self.config.encoder)
            vocabulary.stand_ins = stand_ins(encoder, vocabulary, data.foreign_words)
        if isinstance(data, BoxData) and isinstance(predictive, BoxPredictive):
            self._state = replace(self._state, speaker=data.speaker(predictive))
        elif data.supervision.perception:
            share = tune_share(predictive, reserved or data.split)
            self._state = replace(self._state, perception_share=share, novelty=data.novelty_detector())

    def _training_data(self, split: Split, options: FitOptions) -> CBNSData:
        if self.config.encoder and not self._state.finished:
            load_encoder(self.config.encoder)  # so that a missing one is named before the training
        if isinstance(self.domain.layout, Boxes):
            return BoxData(split, self.domain, options, self.parts)
        return CBNSData(split, self.domain, options, self.parts, self._reads_labels)

    def _predictive(self, draws: int = 100, seed: int = 0) -> CBNSPredictive:
        state, parts = self._state, self.parts
        on_boxes = isinstance(self.domain.layout, Boxes)
        return (partial(BoxPredictive, speaker=state.speaker) if on_boxes else CBNSPredictive)(
            self._guides(),
            int(draws),
            int(seed),
            perception_share=EVEN_SHARE if state.perception_share is None else state.perception_share,
            novelty=state.novelty,
            never_empty=bool(self.supervision and self.supervision.never_empty),
            rule=self._rule(parts.least_p_valid),
            imaginary_draws=parts.imaginary_draws,
            least_p_valid=parts.least_p_valid,
        )

    def _aids(self) -> dict[str, str | None]:
        located = self.supervision and self.supervision.perception not in (None, "answers")
        images = bool(located) and not isinstance(self.domain.layout, Boxes)
        augmented = ["questions"] * self.parts.augmentation + ["images"] * images
        return {
            "augmentation": " and ".join(augmented) or None,
            "decoding constraints": "typed grammar" if self.parts.grammar else None,
            "programs run by": "symbolic executor",
        }

    def _adopt(self, stored: CBNSConfig) -> None:
        """A run of an earlier format keeps the parts that were then the default."""
        if (stored.preset, stored.parts) == ("default", Parts()) and not self._parts_given:
            self.config = structs.replace(self.config, parts=stored.parts)

    def _require_scenes(self, split: Split) -> None:
        if not split.scenes:
            raise InputError(f"{split.source}: the split has no scenes, so --gold-scenes cannot be used")

    def _ready_for(self, split: Split, draws: int, seed: int, gold_scenes: bool) -> PosteriorPredictive:
        predictive = super()._ready_for(split, draws, seed, gold_scenes)
        if not gold_scenes and self.supervision and self.supervision.perception is None:
            raise InputError(f"{self._source} was trained without images, so it needs --gold-scenes")
        return predictive

    def _parser_for(self, split: Split, seed: int) -> CBNSPredictive:
        self._check(split)
        self._require_usable()
        return self._predictive(seed=seed)


class CBNSCL(CBNS):
    """`CBNS` with the concept learner, which is given objects' centres and answers, and no other label.

    It takes the arguments of `CBNS`.

    Example:
        ```python
        model = cbns.CBNSCL(data.domain).fit(data["train"], programs=42)
        ```
    """

    name = "cbns-cl"
    _reads_labels = False
    _presets: ClassVar = {
        "default": Parts(answer_loss="all", agreement=0.01, selection=0.95, least_rival=LEAST_RIVAL),
        "paper": PAPER,
    }


class MLE(CBNS):
    """`CBNS` with point weights, and a parser that learns from the labelled programs alone.

    It takes the arguments of `CBNS`. With no `prior` and no `guide`, the weights are point estimates.

    Example:
        ```python
        model = cbns.MLE(data.domain).fit(data["train"], programs=42)
        ```
    """

    name = "mle"
    random_by_default = False
    _presets: ClassVar = {"default": Parts(), "paper": _PLAIN}


class NSVQA(CBNS):
    """Yi et al. (2018): `MLE`, and then REINFORCE on the answers.

    It takes the arguments of `CBNS`. With no `prior` and no `guide`, the weights are point estimates.

    Example:
        ```python
        model = cbns.NSVQA(data.domain).fit(data["train"], programs=42)
        ```
    """

    name = "ns-vqa"
    random_by_default = False
    _presets: ClassVar = {
        "default": Parts(answer_loss="reinforce"),
        "paper": structs.replace(_PLAIN, answer_loss="reinforce"),
    }


class NSCL(CBNS):
    """Mao et al. (2019): `NSVQA`'s parser and a concept learner with point weights, easy questions first.

    It takes the arguments of `CBNS`. With no `prior` and no `guide`, the weights are point estimates.

    Example:
        ```python
        model = cbns.NSCL(data.domain).fit(data["train"], programs=42)
        ```
    """

    name = "ns-cl"
    random_by_default, _reads_labels = False, False
    _presets: ClassVar = {
        "default": Parts(answer_loss="reinforce", curriculum=True),
        "paper": structs.replace(_PLAIN, answer_loss="reinforce", curriculum=True),
    }
