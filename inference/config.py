"""What a model is made and fitted with: frozen, checked, and in the form that a run stores."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

import msgspec
from msgspec.structs import asdict, astuple, force_setattr

from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError, unknown
from cbns.guides.families import Autoguide, Guide, Mixture, Point
from cbns.inference.elbo import Baseline
from cbns.inference.stages.recipes import Preset
from cbns.models.modules.banks import ModuleKind
from cbns.models.modules.mac_cell import MACSizes
from cbns.models.named import Custom
from cbns.models.parts import Parts
from cbns.models.priors import Prior

MAX_SAMPLES = 100
_LEAST_BAYESIAN_KL_WEIGHT = 1e-3


class ByLayer(msgspec.Struct, frozen=True, tag_field="name", tag="by-layer"):
    layers: dict[str, Any]

    def __repr__(self) -> str:
        return f"{{{', '.join(f'{layer}: {choice}' for layer, choice in self.layers.items())}}}"


class PriorByLayer(ByLayer, frozen=True):
    layers: dict[str, Prior | Custom | None]


class GuideByLayer(ByLayer, frozen=True):
    layers: dict[str, Guide | Custom | None]


class Config(msgspec.Struct, frozen=True):
    """All that a model was made with, as `model.config` shows it. It cannot be changed.

    A method with settings of its own subclasses it. Each new field is then an argument of the method's
    constructor, is checked against its type, and is stored in the run.

    Attributes:
        prior: Of the random layers. None is flat.
        guide: Of the random layers. None is a point.
        kl_weight: Multiplies their KL.
        backbone: The pretrained ResNet that the model started from.

    Example:
        ```python
        class MyConfig(cbns.Config):
            hidden: int = 64

        class MyMethod(cbns.Estimator):
            config_class = MyConfig
        ```
    """

    prior: Prior | Custom | PriorByLayer | None = None
    guide: Guide | Custom | GuideByLayer | None = None
    kl_weight: float = 1.0
    backbone: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.kl_weight < math.inf:
            raise InputError(f"kl_weight must be above 0, not {self.kl_weight}")
        force_setattr(self, "kl_weight", float(self.kl_weight))

    def of_layer(self, layer: str) -> tuple[Prior | Custom | None, Guide | Custom | None]:
        """The prior and the guide of one random layer. Of a mixture, it gives each component's guide."""
        prior, guide = (
            choice.layers.get(layer) if isinstance(choice, ByLayer) else choice
            for choice in astuple(self)[:2]
        )
        return prior, guide.guide if isinstance(guide, Mixture) else guide

    def is_point(self, layer: str) -> bool:
        """Whether every draw of the layer, in one component, is the same."""
        return self.of_layer(layer)[1] in (None, Point(), Autoguide("AutoDelta"))

    @property
    def light_kl(self) -> bool:
        """Whether the KL is too light to matter, so that any noise left in the weights is no posterior."""
        return self.kl_weight < _LEAST_BAYESIAN_KL_WEIGHT

    @property
    def shared(self) -> "Config":
        """The fields that every method has."""
        return Config(self.prior, self.guide, self.kl_weight, self.backbone)

    @property
    def settings(self) -> dict[str, Any]:
        """The others, as a run stores them."""
        mine = {name: value for name, value in asdict(self).items() if name not in Config.__struct_fields__}
        return msgspec.json.decode(msgspec.json.encode(mine))


class ProbNMNConfig(Config, frozen=True, kw_only=True):
    preset: Preset
    modules: ModuleKind
    program_prior: Literal["syntactic", "empirical"] | Custom
    beta: float
    supervision_weight: float
    answer_weight: float
    baseline: Baseline
    samples: int
    length_normalised: bool
    augmentation: bool | None = None  # None follows the preset
    grammar: bool | None = None
    several_views: bool = False  # of each image, in prediction
    parser: Custom | None = None
    perception: Custom | None = None

    def has(self, aid: Literal["augmentation", "grammar"]) -> bool:
        return self.preset == "default" if (given := getattr(self, aid)) is None else given

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta", "supervision_weight", "answer_weight"):
            value, may_be_zero = getattr(self, name), name == "beta"
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (value or may_be_zero):
                raise InputError(f"{name} must be {'0 or more' if may_be_zero else 'above 0'}, not {value!r}")
            force_setattr(self, name, float(value))
        require_known("kind of module", self.modules, get_args(ModuleKind))
        require_known("baseline", self.baseline, get_args(Baseline))
        if not isinstance(self.program_prior, Custom):
            require_known("program prior", self.program_prior, ("syntactic", "empirical"))
        least = 2 if self.baseline == "leave-one-out" else 1
        if self.samples not in range(least, MAX_SAMPLES + 1):
            raise InputError(
                f"with the {self.baseline} baseline, samples must be a whole number "
                f"from {least} to {MAX_SAMPLES}, not {self.samples!r}"
            )
        force_setattr(self, "samples", int(self.samples))
        force_setattr(self, "length_normalised", bool(self.length_normalised))


class CBNSConfig(Config, frozen=True):
    preset: Preset = "default"
    parts: Parts = Parts()
    encoder: str | None = None
    detector: str | None = None
    parser: Custom | None = None
    perception: Custom | None = None


class MACConfig(Config, frozen=True):
    preset: Preset = "default"
    sizes: MACSizes | None = None  # None in a run from before they were stored


class _WholeNumbers(msgspec.Struct, frozen=True):
    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is None and name != "seed":
                continue
            if not isinstance(value, Real) or value % 1 or (value < 1 and name != "seed"):
                bound = "" if name == "seed" else " above 0"
                raise InputError(f"{name} must be a whole number{bound}, not {value!r}")
            force_setattr(self, name, math.floor(value))  # NumPy's numbers cannot be stored


class FitOptions(_WholeNumbers, frozen=True):
    programs: int | None = None
    seed: int = 0
    parser_steps: int | None = None
    perception_steps: int | None = None
    joint_steps: int | None = None
    calibration_images: int | None = None
    needs_programs: ClassVar[bool] = True

    def reserve(self, split: Split) -> tuple[Split, Split | None]:
        """What to train on, and what to calibrate on."""
        return (
            split.by_image(self.calibration_images, seed=self.seed)
            if self.calibration_images
            else (split, None)
        )


class NewDataOptions(FitOptions, frozen=True):
    """For data on which a fitted model is refitted."""

    needs_programs: ClassVar[bool] = False


class RefitOptions(_WholeNumbers, frozen=True):
    steps: int | None
    examples: int | None
    seed: int


def by_name(code: object) -> Custom | None:
    """What a run stores of a user's class, function or object."""
    return None if code is None else Custom(getattr(code, "__name__", type(code).__name__))


def require_jobs(jobs: int) -> int:
    if not isinstance(jobs, Integral) or not jobs:
        raise InputError(f"jobs must be a whole number above 0, or -1 for one on each core, not {jobs!r}")
    return jobs


def require_known(kind: str, name: object, known: Sequence[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, str(name), known)


def require_same(
    place: object, stored: msgspec.Struct, given: msgspec.Struct, free: Collection[str] = ()
) -> None:
    for name, value in asdict(stored).items():
        if name not in free and value != (ours := getattr(given, name)):
            if isinstance(value, Parts):
                require_same(place, value, ours)
            raise InputError(f"{place}: it was made with {name}={value}, not {ours}")


def make_config(kind: type[Config], shared: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Each setting must be one that a run can store and read back."""
    known = [name for name in kind.__struct_fields__ if name not in Config.__struct_fields__]
    if wrong := [name for name in settings if name not in known]:
        raise unknown("option", wrong[0], known)
    try:
        config = kind(**shared, **settings)
        return msgspec.convert(msgspec.to_builtins(config, enc_hook=_plain), kind)
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(f"the options do not fit {kind.__name__}: {error}") from None


def _plain(value: Any) -> Any:
    """NumPy's numbers."""
    if not hasattr(value, "item"):
        raise TypeError(f"{type(value).__name__} cannot be stored in a run")
    return value.item()
