"""A model's state: how it is built, saved and opened again."""

import copy
import inspect
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from msgspec.structs import asdict
from torch import Tensor, nn

from cbns import runs
from cbns.domains.dataset import Split
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.guides.random_layers import RandomLayers
from cbns.inference.baselines import Baselines
from cbns.inference.calibration import Calibration, CalibrationRecord, HeldOut
from cbns.inference.devices import choose_device
from cbns.inference.familiarity import Familiarity
from cbns.inference.fitted_data import FittedData
from cbns.inference.lessons import Supervision
from cbns.inference.posterior_predictive import PosteriorPredictive
from cbns.inference.randomness import seeded
from cbns.layer_options import GuideChoice, Layers, PriorChoice, with_own_code
from cbns.models.priors import fingerprint
from cbns.models.question_answering import PARTS
from cbns.models.vocabulary import Vocabulary
from cbns.options import Custom, FitOptions, MACOptions, ModularOptions, SymbolicOptions, require_same

Folder = str | os.PathLike[str]
_OPTIMIZER, _BASELINES, _FITTED = "optimizer.", "baselines.", "fitted."
_HELD_OUT, _LOSSES, _FAMILIAR = "held_out.", "losses.", "familiarity."


class StoredModel(ABC):
    name: ClassVar[runs.MethodName]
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
        self._familiarity: Familiarity | None = None
        self._calibration: Calibration | None = None
        self._networks = nn.ModuleDict()  # the model and the guide, once there is a vocabulary
        self._training: runs.Training | None = None
        self._refit: runs.Refit | None = None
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
        runs.claim(folder, force)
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

    def _unused_options(self, training: runs.Training | None) -> set[str]:
        """Those that have had no effect yet, and so may change when training goes on."""
        return set()

    @classmethod
    def _load(cls, path: Folder, device: str | torch.device | None, **own: object) -> Self:
        folder = Path(path).expanduser()
        run = runs.read_record(folder)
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
    def _same_method(cls, run: runs.Run, folder: Path) -> None:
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

    def _record(self) -> runs.Run:
        vocabulary = self._predictive().model.parser.vocabulary
        return runs.Run(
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
        runs.write_run(folder, self._record(), self._networks.state_dict() | others)

    def _take_up(self, folder: Path, run: runs.Run, unused: set[str]) -> None:
        """Refuses a run with other options of this kind of method."""
        require_same(folder, run.own_options, self._own, unused)

    def _restore(self, folder: Path, run: runs.Run, to_resume: FitOptions | None = None) -> None:
        self._same_method(run, folder)
        self._same_domain(run.domain, folder)
        unused = self._unused_options(run.training)
        require_same(folder, run.options, self._options)
        self._take_up(folder, run, unused)
        if to_resume and not run.training:
            raise InputError(f"{folder}: this run was not made by fit, so it cannot be resumed")
        if to_resume and run.training:
            require_same(folder, run.training.options, to_resume, unused)
        tensors = runs.read_weights(folder, run)
        self._optimizer, baselines = _take(tensors, _OPTIMIZER), _take(tensors, _BASELINES)
        fitted, held_out, self._losses = (_take(tensors, own) for own in (_FITTED, _HELD_OUT, _LOSSES))
        self._familiarity = Familiarity(**own) if (own := _take(tensors, _FAMILIAR)) else None
        self._build(Vocabulary(run.vocabulary, run.unlearned_words), seed=0, stored=tensors)
        if not run.same_own_priors(self._own_priors()):
            raise InputError(f"{folder}: it was made with another prior of the name {run.options.prior}")
        try:
            self._networks.load_state_dict(tensors)
        except RuntimeError:
            raise InputError(
                f"{folder}: the weights do not fit the model that {runs.RECORD} describes"
            ) from None
        self._baselines = Baselines(**baselines) if baselines else None
        self._fitted = FittedData(**fitted) if fitted else None
        calibration = run.calibration if held_out else None
        self._calibration = Calibration(calibration, HeldOut(**held_out)) if calibration else None
        self._training, self._refit, self._origin = run.training, run.refit, str(folder)
        self._perception_share = run.perception_share


def _take(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
