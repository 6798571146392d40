"""What training costs. CLEVR is a folder in that layout."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import measure
import numpy as np
import pyro
import torch
from pyro.infer import SVI
from torch import Tensor
from torch.nn.functional import pad, softplus

import cbns
from cbns.domains.data.batch import Batch
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.executors.domain import END
from cbns.guides.families import SCALE_GAIN
from cbns.inference.config import FitOptions
from cbns.inference.distributed import ALONE
from cbns.inference.optimizer import Optimizer
from cbns.inference.stages.cbns import parser_stage
from cbns.inference.svi import Progress, Stage, run_svi
from cbns.models.priors import magnitude

_CLEVR = click.argument("clevr", type=click.Path(exists=True, path_type=Path))
_PROGRAMS, _PUBLISHED_STEPS, _TIMED_STEPS = 630, 20_000, 50


@click.group()
def main() -> None:
    click.echo(f"{measure.machine()}\n")


@main.command()
@_CLEVR
@click.option("--steps", default=600, help="Of our parser.")
@click.option("--seeds", default=3)
def parser(clevr: Path, steps: int, seeds: int) -> None:
    """Our parser to its accuracy on val's gold scenes, against NS-VQA's at its published size and steps."""
    data, times = cbns.load(clevr), []
    blind = replace(data["train"], images=GivenImages({}))
    for seed in range(seeds):
        model = cbns.CBNS(
            data.domain, guide="variational-dropout", parts={"answer_loss": False}, device="cpu"
        )
        stage = _parser_stage(model, blind, steps, seed)
        times.append(measure.seconds(partial(run_svi, stage, seed, Progress(), lambda progress: None)))
        right = model.evaluate(data["val"], gold_scenes=True, draws=20).accuracy
        click.echo(f"seed {seed}: {times[-1]:.1f} s, {right.value:.2%} of {right.count:,} answers")
    stage = _parser_stage(cbns.NSVQA(data.domain, preset="paper", device="cpu"), blind, _TIMED_STEPS, 0)
    theirs = measure.seconds(partial(run_svi, stage, 0, Progress(), lambda progress: None))
    theirs *= _PUBLISHED_STEPS / _TIMED_STEPS
    click.echo(
        f"ns-vqa would take {theirs:,.0f} s, which is {theirs / statistics.median(times):.0f} times as long"
    )


@main.command()
@_CLEVR
def step(clevr: Path) -> None:
    """30 steps of the parser through Pyro's `SVI`, and with the same loss written out."""
    model = cbns.CBNS(cbns.CLEVR, guide="variational-dropout", parts={"answer_loss": False}, device="cpu")
    stage = _parser_stage(model, replace(cbns.load(clevr)["train"], images=GivenImages({})), 1, 0)
    batches = [stage.batches(np.random.default_rng(seed)) for seed in range(30)]
    plain_loss = partial(_plain_loss, model._networks["model"], model._networks["guide"])
    network, posterior = stage.trained
    network.train()
    losses = (partial(stage.loss.differentiable_loss, stage.model, stage.guide), plain_loss)
    torch.testing.assert_close(
        *(torch.manual_seed(0) and loss(batches[0]) for loss in losses), rtol=1e-5, atol=0
    )
    optimizer = Optimizer(network, posterior, 1e-3, 0.05, 0.02, stage.examples, ALONE)
    svi = SVI(stage.model, stage.guide, optimizer, stage.loss)

    def plain_step(batch: Batch) -> None:
        plain_loss(batch).backward()
        optimizer(set(optimizer.parameters))

    works = {
        "SVI": lambda: list(map(svi.step, batches)),
        "plain torch": lambda: list(map(plain_step, batches)),
    }
    with pyro.validation_enabled(False):  # as in `fit`
        measure.side_by_side("equal losses", works, 21)


def _parser_stage(model: cbns.CBNS, split: Split, steps: int, seed: int) -> Stage:
    data = model._training_data(split, FitOptions(_PROGRAMS, seed, steps, None))
    model._build(data.vocabulary, seed)
    return parser_stage(model._networks["model"], model._networks["guide"], data, model.config.preset)


def _plain_loss(model: torch.nn.Module, guide: torch.nn.Module, batch: Batch) -> Tensor:
    network, loc = model.parser, guide.parser.loc
    ratio = (SCALE_GAIN * guide.parser.raw_noise).sigmoid()
    weight = loc + ratio.sqrt() * magnitude(loc) * torch.randn_like(loc)
    kl = 0.63576 * torch.sigmoid(-1.87320 - 1.48695 * ratio.log()) + 0.5 * softplus(-ratio.log())
    programs = batch.programs[:, : int((batch.programs != END).sum(-1).max()) + 1]
    stack = network.grammar.states(programs)
    features = network.decode(*network.encode(batch.words), pad(programs[:, :-1], (1, 0)), stack)[0]
    logits = network.head.output((network.dropout(features) @ weight.T + network.head.bias).relu())
    allowed = network.grammar.allowed(stack, torch.arange(programs.shape[1])[:, None])
    each = logits.masked_fill(~allowed, -1e9).log_softmax(-1).gather(-1, programs[..., None])
    return kl.sum() - each.sum() * batch.total_questions / len(programs)


if __name__ == "__main__":
    main()
