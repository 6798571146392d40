"""The one training loop: stochastic variational inference on a Pyro model and guide."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from cbns.domains.batch import Batch
from cbns.executors.errors import InputError
from cbns.inference.optimizers import Optimizer
from cbns.inference.randomness import seeded

CHECKPOINT_SECONDS = 20.0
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
    learner: Learner, stage: Stage, seed: int, start: Progress, checkpoint: Callable[[Progress], None]
) -> None:
    """Calls `checkpoint` now and then, at the end, and before Ctrl-C takes effect."""
    device = next(chain(learner.network.parameters(), learner.posterior.parameters())).device
    losses, saved_at = start.losses.tolist(), time.monotonic()
    bar = tqdm(
        desc=f"training {stage.name}", total=stage.steps, initial=start.step, unit="step", mininterval=1
    )
    with bar, _training(learner.network), _deferred_interrupt() as interrupted:
        optimizer = Optimizer(
            learner.network, learner.posterior, stage.learning_rate, stage.weight_decay, stage.kernel_rate
        )
        optimizer.load(start.optimizer)
        for step in range(start.step, stage.steps):
            with seeded(device, seed, stage.name, step) as rng:
                loss = learner.loss(stage.batch(rng).to(device)) / stage.examples
            with _in_fixed_order(device):
                loss.backward()
            norm = nn.utils.clip_grad_norm_(optimizer.parameters, _MAX_GRADIENT_NORM)
            if not (loss + norm).isfinite():
                raise InputError(
                    f"the loss or its gradient is not finite in step {step + 1:,} of {stage.name}; "
                    "the guide may give weights that the prior rules out"
                )
            optimizer.step(1 if stage.kernel_rate is None else _schedule((step + 0.5) / stage.steps))
            losses.append(loss.item())
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update()
            stop = interrupted.is_set()
            if stop or step + 1 == stage.steps or time.monotonic() > saved_at + CHECKPOINT_SECONDS:
                checkpoint(Progress(step + 1, optimizer.state(), torch.tensor(losses)))
                saved_at = time.monotonic()
            if stop:
                break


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
def _training(network: nn.Module) -> Iterator[None]:
    """Dropout and batch statistics are on only here, so that Pyro's sites are the only noise elsewhere."""
    network.train()
    try:
        with torch.enable_grad():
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
