"""The models that the benchmarks of the posterior share: CLEVR with 90 programs and 40 images."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kept_runs import load
from pyro import poutine
from torch import tensor

import cbns
from cbns.domains.augment.images import as_jpeg
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.runs.record import holds_run, read_record

PROGRAMS, IMAGES, JPEG_QUALITY = 90, 40, 5
KINDS: dict[str, Callable[..., Any]] = {
    "cbns": lambda domain: cbns.CBNS(domain, parts={"answer_loss": "off"}, device="cpu"),
    "points": lambda domain: cbns.MLE(domain, guide="mixture", device="cpu"),
}


def parts(data: Path, seed: int) -> tuple[Split, Split]:
    """Of `train`: the questions about the seed's images, and all the others."""
    others, few = load(data / "clevr")["train"].by_image(IMAGES, seed=seed)
    return few, others


def fitted(kind: str, data: Path, seed: int, folder: Path) -> Any:
    run = folder / f"{kind}-{seed}"
    if holds_run(run) and read_record(run).training.finished:
        return (cbns.CBNS if kind == "cbns" else cbns.MLE).load(run, device="cpu")
    few = parts(data, seed)[0]
    return KINDS[kind](few.domain).fit(few, programs=PROGRAMS, seed=seed, out=run, resume=True)


def of_components(predict: Callable, *numbers: int) -> Callable:
    """With only these components of a mixture. The first is the single fit of the same seed and guide."""
    return poutine.condition(predict, {"component": tensor(numbers)})


def with_images(split: Split, change: Callable | None = None) -> Split:
    split = split[[question.image in split.images for question in split]]
    names = dict.fromkeys(question.image for question in split)
    changed = change and GivenImages({name: change(split.picture(name).pixels) for name in names})
    return replace(split, images=changed) if changed else split


def as_heavy_jpeg(pixels: Any) -> Any:
    return as_jpeg(pixels, quality=JPEG_QUALITY)
