"""Draws a detection set in YOLO's layout: chess positions at a slant, with twelve classes that COCO lacks."""

from pathlib import Path

import click
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SIDE, _FINE = 416, 2  # pixels; it is drawn so many times as large
# Each piece's glyph, its height in squares, and how many a side has.
PIECES = {
    "king": ("♚", 1.75, 1),
    "queen": ("♛", 1.6, 1),
    "rook": ("♜", 1.2, 2),
    "bishop": ("♝", 1.4, 2),
    "knight": ("♞", 1.3, 2),
    "pawn": ("♟", 1.05, 8),
}
COLOURS = {"white": (228, 214, 180), "black": (38, 32, 30)}
CLASSES = [f"{colour}-{piece}" for colour in COLOURS for piece in PIECES]


def board(rng: np.random.Generator) -> tuple[Image.Image, list[str]]:
    """With its lines of labels. Nearer pieces hide parts of those behind them."""
    side, slant, shift = SIDE * _FINE, rng.uniform(0.62, 0.8), rng.uniform(-0.03, 0.03, 2)

    def seen(across: float, down: float) -> tuple[float, float, float]:
        """From squares to pixels, with a square's width there."""
        scale = 1 / (1 / slant + (1 - 1 / slant) * down / 8)
        x, y = np.array([0.5 + 0.9 * scale * (across / 8 - 0.5), 0.2 + 0.72 * scale * down / 8]) + shift
        return side * x, side * y, side * 0.9 * scale / 8

    image = Image.new("RGB", (side, side), tuple(rng.integers(90, 170) + rng.integers(-20, 20, 3)))
    squares = [(215, 215, 200), [(50, 95, 70), (120, 85, 55), (70, 90, 130)][rng.integers(3)]]
    for row, column in np.ndindex(8, 8):
        corners = [seen(column + x, row + y)[:2] for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
        ImageDraw.Draw(image).polygon(corners, squares[(row + column) % 2])
    full = [name for name in CLASSES for _ in range(PIECES[name.partition("-")[2]][2])]
    count = int(np.ceil(len(full) * rng.random() ** 1.3))
    font, lines = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 160), []
    for square, name in sorted(zip(rng.permutation(64), rng.permutation(full)[:count], strict=False)):
        colour, piece = name.split("-")
        x, y, width = seen(*(np.array([square % 8, square // 8]) + 0.5 + rng.uniform(-0.12, 0.12, 2)))
        glyph, tone = Image.new("RGBA", (240, 240)), np.array(COLOURS[colour]) + rng.integers(-15, 15)
        edge = tuple(tone * 4 // 10 + 25)
        ImageDraw.Draw(glyph).text(
            (40, 20), PIECES[piece][0], tuple(tone), font, stroke_width=3, stroke_fill=edge
        )
        glyph = glyph.rotate(rng.normal(0, 3), Image.Resampling.BICUBIC)
        size = round(width * rng.uniform(0.72, 0.82)), round(0.85 * width * PIECES[piece][1])
        left, top = round(x - size[0] / 2), round(y + 0.15 * width - size[1])
        glyph = glyph.crop(glyph.getbbox()).resize(size)
        image.paste(glyph, (left, top), glyph)
        box = np.array([left + size[0] / 2, top + size[1] / 2, *size]) / side
        lines.append(" ".join(map(str, [CLASSES.index(name), *box.round(4)])))
    blurred = np.array(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 1.5))).reduce(_FINE))
    lit = blurred * (rng.uniform(0.75, 1.05) + rng.uniform(-0.15, 0.15) * np.linspace(-1, 1, SIDE))[:, None]
    return Image.fromarray((lit + rng.normal(0, 4, lit.shape)).clip(0, 255).astype(np.uint8)), lines


def write(out: Path, sizes: dict[str, int]) -> Path:
    for seed, (split, count) in enumerate(sizes.items()):
        rng = np.random.default_rng(seed)
        for folder in ("images", "labels"):
            (out / split / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image, lines = board(rng)
            image.save(out / split / "images" / f"{split}-{number:04}.jpg", quality=85)
            (out / split / "labels" / f"{split}-{number:04}.txt").write_text("\n".join(lines))
    (out / "data.yaml").write_text(
        "".join(f"{split}: {split}/images\n" for split in sizes) + f"names: {CLASSES}\n"
    )
    return out


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--images", default=200, help="In train; val has a quarter as many.")
def main(out: Path, images: int) -> None:
    write(out, {"train": images, "val": images // 4})


if __name__ == "__main__":
    main()
