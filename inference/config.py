"""The options that a model was made and fitted with, checked, and in the form that a run stores."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Literal, get_args

import msgspec
from msgspec.structs import asdict, astuple, force_setattr

from cbns.executors.errors import InputError, unknown
from cbns.guides.families import Autoguide, Guide, Point
from cbns.inference.elbo import Baseline
from cbns.inference.stages.recipes import Preset
from cbns.models.modules.banks import ModuleKind
from cbns.models.parts import Parts
from cbns.models.priors import Prior

MAX_SAMPLES = 100
_LEAST_BAYESIAN_KL_WEIGHT = 1e-3


class Custom(msgspec.Struct, frozen=True, tag_field="name", tag="custom"):
    """A user's own prior or guide. Code is never stored, so it must be given again to load the run."""

    called: str

    def __repr__(self) -> str:
        return self.called


class _ByLayer(msgspec.Struct, frozen=True, tag_field="name", tag="by-layer"):
    def __repr__(self) -> str:
        return f"{{{', '.join(f'{part}: {choice}' for part, choice in asdict(self).items())}}}"


class PriorByLayer(_ByLayer, frozen=True):
    parser: Prior | Custom | None
    perception: Prior | Custom | None


class GuideByLayer(_ByLayer, frozen=True):
    parser: Guide | Custom | None
    perception: Guide | Custom | None


class ModelOptions(msgspec.Struct, frozen=True):
    prior: Prior | Custom | PriorByLayer | None  # None is flat
    guide: Guide | Custom | GuideByLayer | None  # None is a point
    kl_weight: float
    backbone: str | None

    def __post_init__(self) -> None:
        if not 0 < self.kl_weight < math.inf:
            raise InputError(f"kl_weight must be above 0, not {self.kl_weight}")
        force_setattr(self, "kl_weight", float(self.kl_weight))

    def of_layer(self, part: str) -> tuple[Prior | Custom | None, Guide | Custom | None]:
        prior, guide = (
            getattr(choice, part) if isinstance(choice, _ByLayer) else choice for choice in astuple(self)[:2]
        )
        return prior, guide

    def is_point(self, part: str) -> bool:
        """Whether every draw of the layer is the same."""
        return self.of_layer(part)[1] in (None, Point(), Autoguide("AutoDelta"))

    @property
    def light_kl(self) -> bool:
        """Whether the KL is too light to matter, so that any noise left in the weights is no posterior."""
        return self.kl_weight < _LEAST_BAYESIAN_KL_WEIGHT


class ModularOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What Prob-NMN and the NMN have beside `ModelOptions`."""

    preset: Preset
    modules: ModuleKind
    program_prior: Literal["syntactic", "empirical"] | Custom
    beta: float
    supervision_weight: float
    answer_weight: float
    baseline: Baseline
    samples: int
    length_normalised: bool

    def __post_init__(self) -> None:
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


class SymbolicOptions(msgspec.Struct, frozen=True):
    """What CBNS and its symbolic baselines have beside `ModelOptions`."""

    preset: Preset = "default"
    parts: Parts = Parts()


class MACOptions(msgspec.Struct, frozen=True):
    preset: Preset = "default"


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
    programs: int | None
    seed: int
    parser_steps: int | None
    perception_steps: int | None
    joint_steps: int | None = None
    calibration_images: int | None = None


class RefitOptions(_WholeNumbers, frozen=True):
    steps: int | None
    examples: int | None
    seed: int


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
        if name not in free and value != getattr(given, name):
            raise InputError(f"{place}: it was made with {name}={value}, not {getattr(given, name)}")
