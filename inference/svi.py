"""The one training loop: Pyro's `SVI`, with checkpoints from which it goes on exactly."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from numbers import Integral
from typing import Any

import numpy as np
import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.infer import ELBO, SVI
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch
from cbns.executors.errors import InputError, located
from cbns.inference.distributed import ALONE, ProcessGroup
from cbns.inference.elbo import WeightELBO
from cbns.inference.optimizer import Optimizer
from cbns.inference.randomness import seeded

CHECKPOINT_SECONDS = 20.0
_READ_EVERY = 10  # steps, between two looks at the loss
_WARM_UP = 0.1  # of the steps


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One run of `SVI`, which a method's `stages` yields.

    Args:
        name: It names the stage in the run, and keys its random numbers.
        steps: How many times `SVI.step` is called.
        model: A Pyro model of one `Batch`.
        guide: Its guide.
        batches: Makes a step's `Batch` from a NumPy generator.
        examples: The size of the data. Losses and gradients are taken for one example.
        loss: One of Pyro's ELBOs, without JIT. The default suits a model in which only weights are latent.
        learning_rate: AdamW's. It rises for a tenth of the steps, and then falls along a cosine.
        weight_decay: Of the matrices that are point estimates.
        kernel_rate: Muon's, for convolution kernels. None is Adam for all, at one rate throughout.
        network: The point weights that are trained. By default, `model`'s.
        posterior: The guide's parameters that are trained. By default, `guide`'s.
        layers: For the run's record: each random layer that this stage fits, with its number of examples.
        as_kernels: Matrices that Muon trains too.

    Example:
        ```python
        def stages(self, model, guide, data):
            yield cbns.Stage(
                name="answers",
                steps=300,
                model=model,
                guide=guide,
                batches=data.answer_batches(64),
                examples=len(data.answered),
            )
        ```
    """

    name: str
    steps: int
    model: Callable[[Batch], object]
    guide: Callable[[Batch], object]
    batches: Callable[[np.random.Generator], Batch]
    examples: int
    loss: ELBO = field(default_factory=WeightELBO)
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    kernel_rate: float | None = 0.02
    network: nn.Module | None = None
    posterior: nn.Module | None = None
    layers: Mapping[str, int] = field(default_factory=dict)
    as_kernels: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        with located(f"the stage {self.name!r}"):
            for name in ("steps", "examples"):
                if not isinstance(count := getattr(self, name), Integral) or count < 1:
                    raise InputError(f"{name} must be a whole number above 0, not {count!r}")
            for name in ("model", "guide", "batches"):
                if not callable(given := getattr(self, name)):
                    raise InputError(f"{name} must be a function, not {type(given).__name__}")
            if not isinstance(self.loss, ELBO):
                raise InputError(f"loss must be one of Pyro's ELBOs, such as Trace_ELBO(), not {self.loss!r}")
            if not all(isinstance(part, nn.Module) for part in self.trained):
                raise InputError(
                    "its model and guide are no torch modules, so it needs network= and posterior="
                )

    @property
    def trained(self) -> tuple[Any, Any]:
        """The network and the posterior."""
        return (
            self.model if self.network is None else self.network,
            self.guide if self.posterior is None else self.posterior,
        )


@dataclass(frozen=True)
class Progress:
    """With the weights, all that is needed to go on as if training had never stopped."""

    step: int = 0
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    losses: Float[Tensor, "steps"] = field(default_factory=lambda: torch.zeros(0))  # for one example


class Schedule:
    """How a stage's learning rate goes, and when it ends."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.end = stage, stage.steps

    def pace(self, step: int) -> float:
        """What multiplies the learning rates."""
        done = (step + 0.5) / self.end
        if self.stage.kernel_rate is None:
            return 1
        return min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2

    def observe(self, losses: Sequence[float]) -> None:
        """Of all the steps so far. It may bring `end` forward."""


def try_out(stage: Stage, seed: int) -> None:
    """Refuses a stage that `SVI` would run without a word, and of which it would leave a part unlearned."""
    device = next(nn.ModuleList(stage.trained).parameters()).device
    with located(f"the stage {stage.name!r}"), seeded(device, seed, stage.name, "trial") as rng:
        if not isinstance(batch := stage.batches(rng), Batch):
            raise InputError(
                f"batches must give a Batch, as answer_batches(64) does, not {type(batch).__name__}"
            )
        with torch.no_grad(), poutine.block(), pyro.get_param_store().scope() as store:
            guided = poutine.trace(stage.guide).get_trace(batch := batch.to(device))
            modelled = poutine.trace(poutine.replay(stage.model, trace=guided)).get_trace(batch)
        if store["params"]:
            raise InputError(
                f"{min(store['params'])!r} is in Pyro's global store, which is not trained or saved; "
                "make it a parameter of a torch module, and call that through cbns.module"
            )
        for name, site in prune_subsample_sites(modelled).iter_stochastic_nodes():
            if name not in guided and not site["infer"].get("enumerate"):
                raise InputError(
                    f"the site {name!r} would not be inferred; observe it with obs=, or draw it in the guide"
                )


def run_svi(
    stage: Stage,
    seed: int,
    start: Progress,
    checkpoint: Callable[[Progress], None],
    processes: ProcessGroup = ALONE,
    schedule: Schedule | None = None,
) -> None:
    """Calls `checkpoint` now and then, at the end, before Ctrl-C takes effect, and if the loss turns NaN."""
    both = nn.ModuleList(stage.trained)
    device, losses, saved_at = next(both.parameters()).device, start.losses.tolist(), time.monotonic()
    title, unread, schedule = f"training {stage.name}", list[Tensor](), schedule or Schedule(stage)
    quiet = {"disable": True} if processes.rank else {}
    bar = tqdm(desc=title, total=stage.steps, initial=start.step, unit="step", mininterval=1, **quiet)
    with bar, _training(both[0]), processes.normalising(both[0]), _deferred_interrupt() as interrupted:
        settings = (stage.learning_rate, stage.weight_decay, stage.kernel_rate, stage.examples, processes)
        optimizer = Optimizer(both[0], both[1], *settings, stage.as_kernels)
        optimizer.load(_copied(start, both)[0].optimizer)
        svi, good = SVI(stage.model, stage.guide, optimizer, stage.loss), _copied(start, both)
        for step in range(start.step, stage.steps):
            optimizer.pace = schedule.pace(step)
            # Pyro checks the sites' shapes once. At every step, its checks would cost more than they find.
            checked = step == start.step and device.type == "cpu"
            with seeded(device, seed, stage.name, step) as rng, pyro.infer.util.validation_enabled(checked):
                batch = processes.share(stage.batches(rng).to(device))
                with _in_fixed_order(device):
                    loss = svi.step(batch)
            unread.append(loss / stage.examples + 0 * optimizer.gradient_norm)  # NaN if either is not finite
            bar.update()
            stop = interrupted.is_set() and processes.size == 1  # several processes must agree on the step
            last = step + 1 == schedule.end
            if not (stop or last or (step + 1) % _READ_EVERY == 0):
                continue
            asked = torch.full_like(unread[0], interrupted.is_set())
            *new, stop = processes.mean(torch.stack([*unread, asked])).tolist()
            losses += takewhile(math.isfinite, new)
            if not all(map(math.isfinite, new)):
                both.load_state_dict(good[1])
                if good[0].step > start.step:
                    checkpoint(good[0])
                raise InputError(
                    f"the loss or its gradient is not finite in step {len(losses) + 1:,} of "
                    f"{stage.name}, so the run is kept as it was after step {good[0].step:,}; "
                    "the guide may give weights that the prior rules out"
                )
            unread.clear()
            schedule.observe(losses)
            bar.total = schedule.end
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            good = _copied(Progress(step + 1, optimizer.state(), torch.tensor(losses)), both)
            if stop or last or time.monotonic() > saved_at + CHECKPOINT_SECONDS:
                checkpoint(good[0])
                saved_at = time.monotonic()
            if stop:
                interrupted.set()
            if stop or last:
                break


def _copied(progress: Progress, networks: nn.Module) -> tuple[Progress, dict[str, Tensor]]:
    moments, weights = (
        {name: tensor.clone() for name, tensor in state.items()}
        for state in (progress.optimizer, networks.state_dict())
    )
    return replace(progress, optimizer=moments), weights


@contextmanager
def _in_fixed_order(device: torch.device) -> Iterator[None]:
    """Otherwise CPU threads add up an indexed tensor's gradient in any order, and a seed does not repeat."""
    settings: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(before[0] or int(device.type == "cpu"))
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        settings.fill_uninitialized_memory = before[1]


@contextmanager
def _training(network: nn.Module) -> Iterator[None]:
    """Dropout and batch statistics are on only here, so that Pyro's sites are the only noise elsewhere."""
    network.train()
    for part in network.modules():
        if (weights := list(part.parameters())) and not any(one.requires_grad for one in weights):
            part.eval()  # a frozen network keeps its batch statistics too
    try:
        # A check of a distribution's arguments would wait for the device, or stop one process alone. A NaN
        # reaches the loss instead, where the loop finds it.
        with torch.enable_grad(), pyro.validation_enabled(False):
            yield
    finally:
        network.eval()


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Holds Ctrl-C back until the block ends, so that it never lands in the middle of an update."""
    interrupted = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield interrupted
        return
    signal.signal(signal.SIGINT, lambda number, frame: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupted.is_set():
        raise KeyboardInterrupt
