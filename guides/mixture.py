"""A method's networks: one model with its guide, or several as the components of an even mixture.

The component k is a latent variable, uniform in the model and in the guide. It chooses the point weights and
q(w | k), so the ELBO is the mean of the components' own, and each can be fitted by itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn

from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.guides.side_by_side import Layout, Sites, side_by_side

COMPONENT = "component"  # the site


class Components(nn.ModuleDict):
    """The first is stored as `model` and `guide`, and each other under `component_K`."""

    def __init__(self, guides: Sequence[RandomLayers] = (), counts: Mapping[str, int] | None = None) -> None:
        """A network with a smaller count than there are `guides` is lent to the later ones in turn."""
        super().__init__()
        self.guides, self.counts = tuple(guides), dict(counts or {})
        for number, guide in enumerate(guides):
            for network in self.borrowed_by(number):
                guide.borrow(network, guides[number % self.counts[network]])
            both = {"model": guide.model, "guide": guide}
            self.update({_prefix(number).removesuffix("."): nn.ModuleDict(both)} if number else both)

    def borrowed_by(self, component: int) -> list[str]:
        return [network for network, count in self.counts.items() if component >= count]

    def owners_of(self, network: str) -> Sequence[RandomLayers]:
        return self.guides[: self.counts.get(network)]

    @contextmanager
    def training_only(self, component: int) -> Iterator[None]:
        """What it has borrowed is frozen."""
        guide, networks = self.guides[component], self.borrowed_by(component)
        with frozen(nn.ModuleList([guide.layer(*networks), *(getattr(guide.model, n) for n in networks)])):
            yield

    def run(self, of: Callable[[RandomLayers], Any]) -> Any:
        """As a Pyro model or guide: draws the component, and then calls `of` with it."""
        if len(self.guides) == 1:
            return of(self.guides[0])
        chosen = draw_component(len(self.guides), self.guides[0].model.device)
        with ParameterNames(self.guides):
            found = of(self.guides[int(chosen)]) if chosen.numel() == 1 else self._in_parallel(of, chosen)
        return found and {COMPONENT: chosen, **found}

    def _in_parallel(self, of: Callable[[RandomLayers], Any], chosen: Tensor) -> dict[str, Tensor]:
        """Under a plate of draws, as in `Predictive(parallel=True)`."""
        present, seed = chosen.unique().tolist(), int(torch.randint(2**62, ()))
        layout = Layout([(chosen.flatten() == k).nonzero()[:, 0] for k in present], chosen.dim())

        def run_all(changed: Sequence[Messenger]) -> list[Sites]:
            traces = []
            with torch.random.fork_rng([chosen.device] if chosen.is_cuda else []):
                torch.manual_seed(seed)
                for number, draws, given in zip(present, layout.draws_of, changed, strict=True):
                    with poutine.trace() as seen, given, _Broadcast((len(draws), *chosen.shape[1:])):
                        of(self.guides[number])
                    traces.append(prune_subsample_sites(seen.trace).nodes)
            return traces

        return side_by_side(run_all, layout, lambda site: site["type"] == "sample")

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A network that is lent is stored once."""
        lent = tuple(self._lent())
        return {
            name: one
            for name, one in super().state_dict(*args, **kwargs).items()
            if not name.startswith(lent)
        }

    def load_state_dict(self, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        copies = {
            lent + name.removeprefix(source): tensor
            for lent, source in self._lent().items()
            for name, tensor in state.items()
            if name.startswith(source)
        }
        return super().load_state_dict({**state, **copies}, *args, **kwargs)

    def _lent(self) -> dict[str, str]:
        """The prefix of each borrowed module, and that of its owner's."""
        first, lent = dict[nn.Module, tuple[int, str]](), dict[str, str]()
        for guide in self.guides:
            for side, root in (("model", guide.model), ("guide", guide)):
                for name, part in root.named_modules(prefix=_prefix(guide.component) + side):
                    owner, source = first.setdefault(part, (guide.component, name))
                    if owner != guide.component and not name.startswith(tuple(lent)):
                        lent[f"{name}."] = f"{source}."
        return lent


class EvenChoice(dist.Categorical):
    """It has no parameter, so its draws need no score function, and `TraceMeanField_ELBO` can take it."""

    has_rsample = True

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.sample(torch.Size(sample_shape))


def draw_component(count: int, device: torch.device, planned: Tensor | None = None) -> Tensor:
    """`planned` are draws that were made beforehand."""
    choice = EvenChoice(torch.ones(count, device=device))
    if planned is None:
        chosen = pyro.sample(COMPONENT, choice)
    else:
        with InitMessenger(lambda site: planned):
            chosen = pyro.sample(COMPONENT, choice.expand(planned.shape))
    if not ((chosen >= 0) & (chosen < count)).all():
        raise InputError(f"the component must be from 0 to {count - 1}, not {chosen.unique().tolist()}")
    return chosen


class ParameterNames(Messenger):
    """The first component's parameter sites have their usual names, and the others' a prefix."""

    def __init__(self, guides: Sequence[RandomLayers]) -> None:
        super().__init__()
        self.prefixes = {
            id(parameter): _prefix(guide.component)
            for guide in reversed(guides)
            for parameter in (*guide.parameters(), *guide.model.parameters())
        }

    def _pyro_param(self, msg: Any) -> None:
        if len(msg["args"]) > 1 and (prefix := self.prefixes.get(id(msg["args"][1]))):
            msg["name"] = prefix + msg["name"]
            msg["args"] = (msg["name"], *msg["args"][1:])


class _Broadcast(Messenger):
    """As a plate would, whose axis the outer one has taken."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def _pyro_sample(self, msg: Any) -> None:
        if not poutine.util.site_is_subsample(msg):
            msg["fn"] = msg["fn"].expand(broadcast_shape(msg["fn"].batch_shape, self.shape))


@contextmanager
def frozen(network: nn.Module, but: nn.Module | None = None) -> Iterator[None]:
    spared = set() if but is None else set(but.parameters())
    learning = [one for one in network.parameters() if one.requires_grad and one not in spared]
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)


def _prefix(component: int) -> str:
    return f"component_{component}." if component else ""
