"""The options that a model was made and fitted with, checked, and in the form that a run stores."""

import math
from numbers import Real

import msgspec
from msgspec.structs import asdict, force_setattr

from cbns.executors.errors import InputError
from cbns.guides.weights import Guide
from cbns.models.priors import Prior

_LEAST_BAYESIAN_KL_WEIGHT = 1e-3


class Custom(msgspec.Struct, frozen=True, tag_field="name", tag="custom"):
    """A user's own prior or guide. Code is never stored, so it must be given again to load the run."""

    called: str


class ModelOptions(msgspec.Struct, frozen=True):
    prior: Prior | Custom
    guide: Guide | Custom
    kl_weight: float
    backbone: str | None

    @property
    def point_estimate(self) -> bool:
        """Whether the KL is too light to matter, so that any noise left in the weights is no posterior."""
        return self.kl_weight < _LEAST_BAYESIAN_KL_WEIGHT

    @classmethod
    def of(cls, prior: object, guide: object, kl_weight: float, backbone: object) -> "ModelOptions":
        if not 0 < kl_weight < math.inf:
            raise InputError(f"kl_weight must be above 0, not {kl_weight}")
        return cls(
            prior if isinstance(prior, Prior) else _custom("prior", prior),
            guide if isinstance(guide, Guide) else _custom("guide", guide),
            float(kl_weight),
            str(backbone) if backbone else None,
        )


class FitOptions(msgspec.Struct, frozen=True):
    programs: int | None
    seed: int
    parser_steps: int | None
    perception_steps: int | None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is None and name != "seed":
                continue
            if not isinstance(value, Real) or value % 1 or (value < 1 and name != "seed"):
                bound = "" if name == "seed" else " above 0"
                raise InputError(f"{name} must be a whole number{bound}, not {value!r}")
            force_setattr(self, name, math.floor(value))  # NumPy's numbers cannot be stored


def require_same(place: object, stored: msgspec.Struct, given: msgspec.Struct) -> None:
    for name, value in asdict(stored).items():
        if value != getattr(given, name):
            raise InputError(f"{place}: it was made with {name}={value}, not {getattr(given, name)}")


def _custom(kind: str, recipe: object) -> Custom:
    if isinstance(recipe, type) and issubclass(recipe, msgspec.Struct):
        raise InputError(f"the {kind} must be an instance: write {recipe.__name__}()")
    foreign = isinstance(recipe, Prior | Guide) or getattr(recipe, "__module__", "").startswith("pyro.")
    if foreign or not callable(recipe):
        raise InputError(
            f"the {kind} must be one of cbns.{kind}s, or your own function of a weight tensor, not {recipe!r}"
        )
    return Custom(getattr(recipe, "__name__", type(recipe).__name__))
