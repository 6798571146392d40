"""The one training loop: stochastic variational inference on a Pyro model and guide."""

import math
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import pyro
import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from cbns.domains.data.batch import Batch
from cbns.executors.errors import InputError
from cbns.inference.distributed import ProcessGroup
from cbns.inference.optimizer import Optimizer
from cbns.inference.randomness import seeded

CHECKPOINT_SECONDS = 20.0
_READ_EVERY = 10  # steps, between two looks at the loss
_WARM_UP = 0.1  # of the steps
_MAX_GRADIENT_NORM = 5.0  # of the loss for one example


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    examples: int  # the N that scales the likelihood against the KL, counted before augmentation
    batch: Callable[[np.random.Generator], Batch]
    learning_rate: float
    weight_decay: float
    kernel_rate: float | None = 0.02  # of Muon; None is Adam as papers use it, at one rate throughout


@dataclass(frozen=True)
class Learner:
    """What a stage changes, and the loss that it lowers."""

    network: nn.Module
    posterior: nn.Module  # the guide's parameters for the network's random layers
    loss: Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Progress:
    """With the weights, all that is needed to go on as if training had never stopped."""

    step: int = 0
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    losses: Float[Tensor, "steps"] = field(default_factory=lambda: torch.zeros(0))  # for one example


def train(
    learner: Learner,
    stage: Stage,
    seed: int,
    start: Progress,
    checkpoint: Callable[[Progress], None],
    processes: ProcessGroup = ProcessGroup(),  # noqa: B008
) -> None:
    """Calls `checkpoint` now and then, at the end, before Ctrl-C takes effect, and if the loss turns NaN."""
    both = nn.ModuleList([learner.network, learner.posterior])
    device, losses, saved_at = next(both.parameters()).device, start.losses.tolist(), time.monotonic()
    title, unread = f"training {stage.name}", list[Tensor]()
    bar = tqdm(
        desc=title, total=stage.steps, initial=start.step, unit="step", mininterval=1, **_quiet(processes)
    )
    with (
        bar,
        _training(learner.network, checked=device.type == "cpu" and processes.size == 1),
        processes.sharing(learner.network, learner.posterior, learner.loss) as loss_of,
        _deferred_interrupt() as interrupted,
    ):
        optimizer = Optimizer(
            learner.network, learner.posterior, stage.learning_rate, stage.weight_decay, stage.kernel_rate
        )
        optimizer.load(_copied(start, both)[0].optimizer)
        good = _copied(start, both)
        for step in range(start.step, stage.steps):
            unread.append(_update(loss_of, optimizer, stage, seed, step, device))
            bar.update()
            stop = interrupted.is_set() and processes.size == 1  # several processes must agree on the step
            if not (stop or step + 1 == stage.steps or (step + 1) % _READ_EVERY == 0):
                continue
            asked = torch.full_like(unread[0], interrupted.is_set())
            *new, stop = processes.mean(torch.stack([*unread, asked])).tolist()
            for loss in new:
                if not math.isfinite(loss):
                    both.load_state_dict(good[1])
                    if good[0].step > start.step:
                        checkpoint(good[0])
                    raise InputError(
                        f"the loss or its gradient is not finite in step {len(losses) + 1:,} of "
                        f"{stage.name}, so the run is kept as it was after step {good[0].step:,}; "
                        "the guide may give weights that the prior rules out"
                    )
                losses.append(loss)
            unread.clear()
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            good = _copied(Progress(step + 1, optimizer.state(), torch.tensor(losses)), both)
            if stop or step + 1 == stage.steps or time.monotonic() > saved_at + CHECKPOINT_SECONDS:
                checkpoint(good[0])
                saved_at = time.monotonic()
            if stop:
                interrupted.set()
                break


def _update(
    loss_of: Callable[[Batch], Tensor],
    optimizer: Optimizer,
    stage: Stage,
    seed: int,
    step: int,
    device: torch.device,
) -> Float[Tensor, ""]:
    """Gives the loss, or NaN if its gradient is not finite. It never waits for the device."""
    try:
        with seeded(device, seed, stage.name, step) as rng:
            loss = loss_of(stage.batch(rng).to(device)) / stage.examples
    except ValueError as error:  # a distribution's own check may find it first
        if isinstance(error, InputError) or "nan" not in re.findall("[a-z]+", str(error)):
            raise
        return torch.full((), torch.nan, device=device)
    with _in_fixed_order(device):
        loss.backward()
    norm = nn.utils.clip_grad_norm_(optimizer.parameters, _MAX_GRADIENT_NORM)
    if device.type != "cpu" or not norm.isfinite():
        for gradient in (own.grad for own in optimizer.parameters if own.grad is not None):
            gradient.nan_to_num_(0, 0, 0)  # so that the steps before the loss is read can run at all
    optimizer.step(1 if stage.kernel_rate is None else _schedule((step + 0.5) / stage.steps))
    return loss.detach() + 0 * norm


def _copied(progress: Progress, networks: nn.Module) -> tuple[Progress, dict[str, Tensor]]:
    moments, weights = (
        {name: own.clone() for name, own in state.items()}
        for state in (progress.optimizer, networks.state_dict())
    )
    return replace(progress, optimizer=moments), weights


def _quiet(processes: ProcessGroup) -> dict[str, bool]:
    return {"disable": True} if processes.rank else {}


def _schedule(done: float) -> float:
    return min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2


@contextmanager
def _in_fixed_order(device: torch.device) -> Iterator[None]:
    """Otherwise CPU threads add up an indexed tensor's gradient in any order, and a seed does not repeat."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(before or int(device.type == "cpu"))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextmanager
def _training(network: nn.Module, checked: bool) -> Iterator[None]:
    """Dropout and batch statistics are on only here, so that Pyro's sites are the only noise elsewhere."""
    network.train()
    try:
        # Each check of a distribution's arguments would wait for the device, or stop one process alone.
        with torch.enable_grad(), nullcontext() if checked else pyro.validation_enabled(False):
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
