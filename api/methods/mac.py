"""MAC (Hudson and Manning 2018), and the two presets of it that give a Dirichlet over answers."""

from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn

import torch
from msgspec import structs

from cbns.domains.data.splits import Split
from cbns.domains.data.vocabulary import Vocabulary
from cbns.estimator import Estimator
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import MACConfig, require_known
from cbns.inference.layer_choices import GuideChoice
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.mac import MACRecipe, mac_recipe, reasoning_stage
from cbns.inference.stages.recipes import PRESETS, Preset
from cbns.inference.svi import Stage
from cbns.models.mac import MAC_LAYERS, MACModel, Output
from cbns.models.modules.mac_cell import QuestionReader, Reasoner
from cbns.models.perception.feature_maps import image_features
from cbns.requirements import backbone_name, require_domain

_PUBLISHED_VIEW = (224, 224)


class MAC(Estimator):
    """A recurrent cell that attends to the words and to the image. It has point weights and no programs.

    It trains in one stage, of `perception_steps`.

    Args:
        domain: What the questions are about, such as `data.domain`.
        preset: `"default"` suits two cores. `"paper"` is the published size.
        backbone: In a free layout, a pretrained ResNet, which stays frozen.
        guide: Only a `Mixture`, which makes an ensemble of MACs.
        device: By default the GPU, if there is one.

    Example:
        ```python
        model = cbns.MAC(data.domain).fit(data["train"], perception_steps=2000)
        ```
    """

    name = "mac"
    layer_names = MAC_LAYERS
    random_by_default = False
    config_class = MACConfig
    config: MACConfig
    _output: ClassVar[Output] = "softmax"

    def __init__(
        self,
        domain: Domain,
        *,
        preset: Preset = "default",
        backbone: str | None = None,
        guide: GuideChoice = None,
        device: str | torch.device | None = None,
    ) -> None:
        require_domain(type(self), domain)
        require_known("preset", preset, PRESETS)
        sizes = mac_recipe(domain, preset).sizes
        if not isinstance(domain.layout, Grid):
            backbone = backbone_name(backbone) or mac_recipe(domain, preset).backbone
        elif backbone_name(backbone):
            raise InputError("MAC on a grid reads its cells, and takes no backbone")
        super().__init__(domain, guide=guide, backbone=backbone, device=device, preset=preset, sizes=sizes)
        if not all(map(self.config.is_point, self._choices.guides)):
            raise InputError(f"{self.name} has point weights, so its only guide is a mixture of points")

    def refit(self, split: Split, **options: Any) -> NoReturn:  # type: ignore[override]
        """MAC has no random layers, so this is refused."""
        raise InputError(f"{self._source}: {self.name} has no random layers to refit")

    def build(self, vocabulary: Vocabulary) -> MACModel:
        """Make the Pyro model: a reader of questions, and the cell that reasons over the image."""
        domain, paper = self.domain, self.config.preset == "paper"
        sizes, view = self._recipe.sizes, _PUBLISHED_VIEW if paper else None
        features = image_features(domain.layout, bool(self.config.backbone), sizes.state, view)
        reader, reasoner = QuestionReader(vocabulary, sizes), Reasoner(features, len(domain.answers), sizes)
        return MACModel(domain, reader, reasoner, self._output, paper)

    def stages(self, model: MACModel, guide: RandomLayers, data: TrainingData) -> Iterator[Stage]:
        """Yield the one stage, in which all the weights learn from answers."""
        yield reasoning_stage(model, guide, data, self._recipe)

    @property
    def _recipe(self) -> MACRecipe:
        usual = mac_recipe(self.domain, self.config.preset, earlier=self.config.sizes is None)
        return usual._replace(sizes=self.config.sizes or usual.sizes)

    def _adopt(self, stored: MACConfig) -> None:
        """A run keeps the sizes that it was made with."""
        self.config = structs.replace(self.config, sizes=stored.sizes)

    def _aids(self) -> dict[str, str | None]:
        turned = self._recipe.aided and isinstance(self.domain.layout, Grid)
        return {"augmentation": "the grid's symmetries" if turned else None, "decoding constraints": None}


class MACPU(MAC):
    """`MAC` as a prior network (Malinin and Gales 2018), which the CBNS paper calls predictive uncertainty.

    It takes the arguments of `MAC`.

    Example:
        ```python
        model = cbns.MACPU(data.domain).fit(data["train"])
        ```
    """

    name = "mac-pu"
    _output = "prior-network"


class MACEDL(MAC):
    """`MAC` with the evidential loss (Sensoy et al. 2018).

    It takes the arguments of `MAC`.

    Example:
        ```python
        model = cbns.MACEDL(data.domain).fit(data["train"])
        ```
    """

    name = "mac-edl"
    _output = "evidence"
