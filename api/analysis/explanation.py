"""A prediction drawn over its image: a panel for each step."""

import math
import textwrap
from itertools import zip_longest

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from cbns.analysis.plots import Figure
from cbns.analysis.readable import runners_up, step_result, weakest_step
from cbns.domains.data.images import Picture
from cbns.executors.domain import Domain, Grid
from cbns.inference.predictive.prediction import Prediction, Step

Attention = Float[np.ndarray, "rows columns"]

_COLUMNS, _PANEL_INCHES = 4, 2.6
_CHARACTERS_PER_INCH = 12
_LONGEST_TEXT = 400
_MARK, _WEAK, _BOX = "#ffffff", "#d1342f", "#ffe14d"
_EDGED = [withStroke(linewidth=2.4, foreground="black")]


def explanation(
    prediction: Prediction, domain: Domain, picture: Picture | None, attention: list[Attention | None]
) -> Figure:
    """`attention` is empty, or has each step's map if it has one."""
    width, height = picture.source_size if picture else domain.layout.image_size
    pixels = picture.pixels.permute(1, 2, 0).numpy() if picture else np.full((1, 1, 3), 110, np.uint8)
    panels = max(len(prediction.steps), 1)
    rows = math.ceil(panels / _COLUMNS)
    columns = math.ceil(panels / rows)
    inches = max(columns, 2) * _PANEL_INCHES
    heading = _heading(prediction, int(inches * _CHARACTERS_PER_INCH))
    tall = _PANEL_INCHES * min(max(height / width, 0.3), 1.5) + 0.6
    figure = Figure(inches, rows * tall + 0.2 * len(heading) + 0.1)
    figure.suptitle("\n".join(heading), x=0.01, ha="left", fontsize=10)
    weakest = weakest_step(prediction)
    for number in range(panels):
        axes = figure.add_subplot(rows, columns, number + 1, xticks=[], yticks=[])
        _draw_image(axes, pixels, (width, height), attention[number] if attention else None)
        if prediction.steps:
            step = prediction.steps[number]
            _ring_objects(axes, prediction, step, 40 if isinstance(domain.layout, Grid) else 18)
            note = ", the weakest" if number == weakest else ""
            title = f"{number + 1}. {step.operation}  {step.agreement:.0%}{note}"
            axes.set_title(title, loc="left", fontsize=9, color=_WEAK if note else "black")
            axes.set_xlabel(
                textwrap.shorten(step_result(prediction, step, placed=False), 44, placeholder=" …"),
                fontsize=8,
            )
    return figure


def _heading(prediction: Prediction, characters: int) -> list[str]:
    others = f"   (then {runners_up(prediction)})" if runners_up(prediction) else ""
    others += "   90% interval: {} to {}".format(*prediction.interval) if prediction.interval else ""
    guess = " (a guess)" if prediction.abstain else ""
    lines = [
        prediction.question,
        f"{prediction.answer}{guess}, with confidence {prediction.confidence:.3f}{others}"
        if prediction.answer
        else "",
        f"Abstains: {prediction.reason}" if prediction.abstain else "",
    ]
    return [
        part
        for line in lines
        for part in textwrap.wrap(line, characters, max_lines=_LONGEST_TEXT // characters)
    ]


def _draw_image(
    axes: Axes,
    pixels: UInt8[np.ndarray, "height width 3"],
    size: tuple[int, int],
    attention: Attention | None,
) -> None:
    extent = (0, size[0], size[1], 0)
    axes.imshow(pixels, extent=extent)
    if attention is not None:
        tint = np.stack(
            [*np.ones((2, *attention.shape)), np.zeros_like(attention), 0.6 * attention.clip(0, 1)], -1
        )
        axes.imshow(tint, extent=extent, interpolation="nearest")
    axes.autoscale(False)


def _ring_objects(axes: Axes, prediction: Prediction, step: Step, points: float) -> None:
    slots = () if isinstance(step.result, str) else np.atleast_1d(step.result)
    for thing, box in zip_longest(prediction.objects, prediction.boxes or ()):
        if thing.slot in slots and box:
            sides = box[2] - box[0], box[3] - box[1]
            axes.add_patch(
                Rectangle(box[:2], *sides, fill=False, linewidth=1.3, color=_BOX, path_effects=_EDGED)
            )
        elif thing.slot in slots and thing.centre:
            axes.plot(
                *thing.centre, "o", markersize=points, fillstyle="none", markeredgewidth=1.5, color=_MARK
            )
