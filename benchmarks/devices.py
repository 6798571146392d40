"""A device's agreement with the CPU, and the speed of both, as a Markdown table. It needs no data."""

import platform
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TextIO

import click
import measure
import numpy as np
import torch

import cbns
from cbns.cli.options import METHODS
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.inference.config import FitOptions
from cbns.inference.distributed import choose_device
from cbns.inference.svi import Progress, Stage, run_svi
from cbns.runs.record import Training
from cbns.runs.state import FitState

# A mixture's components train one after another, so a step is that of a single guide.
_METHODS = {"cbns": {"guide": "variational-dropout"}, "prob-nmn": {}, "mac": {}}
_WARM_UP = 2  # steps
_LEAST_AGREEMENT = 0.97


@click.command()
@click.option("--device", default="cuda")
@click.option("--images", default=100, type=click.IntRange(4), help="Each has ten questions.")
@click.option("--steps", default=10, type=click.IntRange(1), help="How many are timed in each stage.")
@click.option("--out", default="-", type=click.File("w", lazy=False), help="A file for the table.")
def main(device: str, images: int, steps: int, out: TextIO) -> None:
    devices = choose_device(device), torch.device("cpu")
    write = partial(click.echo, file=out)  # line by line, so that a run which is cut off leaves its part
    asked = cbns.generate("clevr", images=images, seed=100)["train"]
    names = dict.fromkeys(question.image for question in asked)
    asked = replace(asked, images=GivenImages({name: asked.picture(name).pixels for name in names}))
    write(f"{_hardware(devices[0])}; {measure.machine()}.\n")
    write(f"{len(asked):,} generated questions about {images:,} images. A step is the median of {steps}.\n")
    write(f"| | {devices[0]} | cpu |\n| --- | --- | --- |")

    (there, its_rate), (here, our_rate) = (_predicted(asked, one) for one in devices)
    same = np.mean([ours == theirs for ours, theirs in zip(here.answer, there.answer, strict=True)])
    write(f"| shipped model: answers equal to the CPU's | {same:.2%} | |")
    write(f"| shipped model: total variation from the CPU's | {there.distance_from(here):.4f} | |")
    write(f"| shipped model: questions a second, 100 draws | {its_rate:,.0f} | {our_rate:,.0f} |")
    for method in _METHODS:
        its, ours = (dict(_step_times(method, asked, one, steps)) for one in devices)
        for stage in filter(ours.__contains__, its):
            write(f"| `{method}`, {stage}: ms a step | {its[stage] * 1e3:,.1f} | {ours[stage] * 1e3:,.1f} |")
    if same < _LEAST_AGREEMENT:
        raise click.ClickException("the two devices disagree")


def _hardware(device: torch.device) -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    cpu = named[1] if named else platform.processor()
    if device.type != "cuda":
        return f"No GPU; {cpu}"
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}; {cpu}"


def _predicted(asked: Split, device: torch.device) -> tuple[cbns.Result, float]:
    """With the questions a second. The first call, which loads the kernels, is not timed."""
    model = cbns.CBNS.pretrained(device=device)
    model.predict(asked[-10:], seed=1)
    started = time.perf_counter()
    return model.predict(asked), len(asked) / (time.perf_counter() - started)


def _step_times(method: str, split: Split, device: torch.device, steps: int) -> Iterator[tuple[str, float]]:
    """Seconds, by stage. It runs the stages as `fit` does, without what comes between and after them."""
    model = getattr(cbns, METHODS[method])(split.domain, device=device, **_METHODS[method])
    programs = None if method == "mac" else len(split) // 2  # the rest teach through their answers
    data = model._training_data(split, FitOptions(programs=programs, joint_steps=programs and steps))
    (guide,) = model._build(data.vocabulary, seed=0)._guides()
    model._state = FitState(Training(data.options, data.supervision))
    for stage in model.stages(guide.model, guide, data):
        yield stage.name, _step_time(stage, device, steps)
        model._state = model._state.after(stage, Progress(stage.steps), 0)


def _step_time(stage: Stage, device: torch.device, steps: int) -> float:
    starts = []

    def batches(rng: np.random.Generator) -> cbns.Batch:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # or the host would run ahead of the work
        starts.append(time.perf_counter())
        return stage.batches(rng)

    run_svi(replace(stage, steps=_WARM_UP + steps + 1, batches=batches), 0, Progress(), lambda progress: None)
    return statistics.median(end - start for start, end in pairwise(starts[_WARM_UP:]))


if __name__ == "__main__":
    try:
        main()
    except cbns.InputError as error:
        raise SystemExit(str(error)) from None
