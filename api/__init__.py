"""Visual question answering that knows when it is wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbns import guides, priors
    from cbns.analysis.comparison import compare
    from cbns.analysis.diagnosis import diagnose
    from cbns.domains.boxes.photos import PHOTOS
    from cbns.domains.clevr.reader import CLEVR, CLEVR_PLUS, CLEVR_WIDE
    from cbns.domains.data.batch import Batch
    from cbns.domains.generation import generate
    from cbns.domains.loading import load
    from cbns.domains.shapes.reader import SHAPES
    from cbns.domains.tables.frames import from_frame
    from cbns.estimator import Estimator
    from cbns.executors.declarations import operation
    from cbns.executors.domain import Boxes, Domain, Free, Grid
    from cbns.executors.errors import InputError
    from cbns.inference.config import Config
    from cbns.inference.svi import Stage
    from cbns.methods.cbns import CBNS, CBNSCL, MLE, NSCL, NSVQA
    from cbns.methods.mac import MAC, MACEDL, MACPU
    from cbns.methods.prob_nmn import NMN, ProbNMN
    from cbns.models.bayesian import Model, RandomHead
    from cbns.models.parameters import module
    from cbns.models.parsers.user_parser import Parser
    from cbns.models.perception.user_networks import FeatureMap, Perception
    from cbns.results import Result
    from cbns.sweeps import sweep

__version__ = "0.1.0"
__all__ = [
    "CBNS",
    "CBNSCL",
    "CLEVR",
    "CLEVR_PLUS",
    "CLEVR_WIDE",
    "MAC",
    "MACEDL",
    "MACPU",
    "MLE",
    "NMN",
    "NSCL",
    "NSVQA",
    "PHOTOS",
    "SHAPES",
    "Batch",
    "Boxes",
    "Config",
    "Domain",
    "Estimator",
    "FeatureMap",
    "Free",
    "Grid",
    "InputError",
    "Model",
    "Parser",
    "Perception",
    "ProbNMN",
    "RandomHead",
    "Result",
    "Stage",
    "compare",
    "diagnose",
    "from_frame",
    "generate",
    "guides",
    "load",
    "module",
    "operation",
    "priors",
    "sweep",
]

# Imported on first use, so that `cbns --help` does not wait for torch.
_HOMES = {
    **dict.fromkeys(("CBNS", "CBNSCL", "MLE", "NSVQA", "NSCL"), "methods.cbns"),
    **dict.fromkeys(("MAC", "MACPU", "MACEDL"), "methods.mac"),
    "NMN": "methods.prob_nmn",
    "ProbNMN": "methods.prob_nmn",
    "CLEVR": "domains.clevr.reader",
    "CLEVR_PLUS": "domains.clevr.reader",
    "CLEVR_WIDE": "domains.clevr.reader",
    "SHAPES": "domains.shapes.reader",
    "PHOTOS": "domains.boxes.photos",
    "Boxes": "executors.domain",
    "Domain": "executors.domain",
    "Free": "executors.domain",
    "Grid": "executors.domain",
    "InputError": "executors.errors",
    "Result": "results",
    "compare": "analysis.comparison",
    "diagnose": "analysis.diagnosis",
    "from_frame": "domains.tables.frames",
    "generate": "domains.generation",
    "load": "domains.loading",
    "sweep": "sweeps",
    "Batch": "domains.data.batch",
    "Config": "inference.config",
    "Estimator": "estimator",
    "FeatureMap": "models.perception.user_networks",
    "Perception": "models.perception.user_networks",
    "Parser": "models.parsers.user_parser",
    "Model": "models.bayesian",
    "RandomHead": "models.bayesian",
    "Stage": "inference.svi",
    "module": "models.parameters",
    "operation": "executors.declarations",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"cbns.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"cbns.{name}")
    raise AttributeError(f"module 'cbns' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
