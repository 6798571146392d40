"""Pictures of coloured squares in the cells of a grid, and a detector that proposes each cell."""

import numpy as np
import torch
from PIL import Image, ImageDraw

COLOURS = {"Ripe-Berry": (220, 30, 30), "green berry": (30, 200, 30), "Box": (30, 30, 220)}
CELLS = 4


def picture(names, size=(96, 64), cells=CELLS):
    """`names` go by cell, in reading order, with None for an empty one."""
    image, objects, (width, height) = Image.new("RGB", size), [], np.array(size) / cells
    for cell, name in enumerate(names):
        row, column = divmod(cell, cells)
        box = (column * width, row * height, (column + 1) * width, (row + 1) * height)
        if name:
            ImageDraw.Draw(image).rectangle((*box[:2], box[2] - 1, box[3] - 1), COLOURS[name])
            objects.append((name, tuple(map(float, box))))
    return image, objects


def pictures(count, seed):
    rng = np.random.default_rng(seed)
    return [picture(rng.choice([*COLOURS, *[None] * rng.integers(6, 40)], CELLS**2)) for _ in range(count)]


class CellDetector(torch.nn.Module):
    features, cells, calls = 3, CELLS, []

    def __init__(self, *arguments):
        super().__init__()

    def forward(self, images):
        self.calls.append(len(images))
        colours = torch.nn.functional.adaptive_avg_pool2d(images, self.cells).flatten(2).mT
        corners = torch.cartesian_prod(*[torch.arange(self.cells)] * 2).flip(-1)
        boxes = torch.cat([corners, corners + 1], -1) * torch.tensor(images.shape[:1:-1] * 2) / self.cells
        log_odds = colours.new_full((*colours.shape[:2], len(COLOURS)), -2.0)
        return 100 * (colours - 0.2), boxes.to(images).expand(len(images), -1, -1), log_odds
