"""Hard questions and images for the shipped model, made from any split of CLEVR."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.datasets import load_sample_image
from small_clevr import with_images
from torch import Tensor

import cbns
from cbns.domains.augment import images as damage
from cbns.domains.data.batch import Objects
from cbns.domains.data.images import GivenImages, as_pillow
from cbns.domains.data.splits import Question, SceneLabels, Split
from cbns.executors.interpreter import execute
from cbns.executors.programs import BOOLEAN, Program
from cbns.models.perception.scenes import given_scene

DOMAIN, NO_ANSWER = cbns.CLEVR_WIDE, "none"
WORDINGS = Path(__file__).with_name("wordings")
_CLEAR_OF_A_CUT = 20  # pixels; nearer than this, nobody could say whether an object is in the picture
_COLOURS = {"red": (173, 35, 35), "blue": (42, 75, 215), "green": (29, 105, 20), "purple": (129, 38, 192)}


def answers_on(program: Program, scenes: Sequence[SceneLabels]) -> list[str | None]:
    scene = given_scene(DOMAIN, Objects.of(DOMAIN, scenes))
    run = execute(DOMAIN, DOMAIN.encode([program] * len(scenes)), scene, torch.arange(len(scenes)))
    return [
        None if bad else DOMAIN.answers[best]
        for best, bad in zip(run.result.argmax(-1), run.invalid_at, strict=True)
    ]


def posed(pairs: Sequence[tuple[str, Program | None]], split: Split, times: int) -> Split:
    """Each question about so many gold scenes on which its program runs, with different answers if it can."""
    rng, questions = np.random.default_rng(0), list[Question]()
    names = [name for name in dict.fromkeys(question.image for question in split) if name in split.scenes]
    for text, program in pairs:
        tried = rng.permutation(names)[:100].tolist()
        found = answers_on(program, [split.scenes[name] for name in tried]) if program else [NO_ANSWER]
        by_answer = {answer: name for answer, name in zip(found, tried, strict=False) if answer}
        chosen = [*rng.permutation(list(by_answer)).tolist() * times][:times]
        questions += [Question(len(questions), text, by_answer[answer], answer) for answer in chosen]
    return replace(split, questions=questions)


def wordings(name: str) -> list[tuple[str, Program | None]]:
    lines = (line.split("\t") for line in (WORDINGS / f"{name}.tsv").read_text(encoding="utf-8").splitlines())
    return [(text, None if program == NO_ANSWER else DOMAIN.program(program)) for text, program in lines]


def joined(split: Split, count: int) -> Split:
    """Two yes-or-no questions about one scene, joined by "and" or "or"."""
    rng, found = np.random.default_rng(0), list[Question]()
    asked = [q for q in split if q.image in split.scenes and q.program and q.program[-1].output == BOOLEAN]
    while len(found) < count:
        one = asked[rng.integers(len(asked))]
        if others := [q for q in asked if q.image == one.image and q is not one]:
            other, (word, join) = (
                others[rng.integers(len(others))],
                (("and", min), ("or", max))[len(found) % 2],
            )
            text = f"{one.text.rstrip('?')} {word} {other.text[0].lower()}{other.text[1:]}"
            found.append(Question(len(found), text, one.image, join(one.answer, other.answer)))
    return replace(split, questions=found)


def shifts(rng: np.random.Generator) -> dict[str, Callable[[Tensor], Tensor | Image.Image]]:
    def resized(pixels: Tensor, times: float) -> Image.Image:
        return ImageOps.scale(as_pillow(pixels), times)

    return {
        **{f"JPEG at quality {n}": partial(damage.as_jpeg, quality=n) for n in (85, 30, 5)},
        **{f"{n:g} times the size": partial(resized, times=n) for n in (2, 0.5, 0.25, 0.125)},
        **{f"blur of {n} pixels": partial(damage.blurred, pixels=n) for n in (2, 4, 8)},
        **{f"noise of {n} levels": partial(damage.noisy, levels=n, rng=rng) for n in (10, 20, 60)},
        **{f"a patch of {n} pixels": partial(damage.patched, pixels=n, rng=rng) for n in (40, 80)},
    }


def edits(split: Split) -> Iterator[tuple[str, Split]]:
    rng = np.random.default_rng(0)

    def fill() -> tuple[int, ...]:
        return (int(rng.choice([0, 114, 255])),) * 3

    def captioned(image: Image.Image) -> Image.Image:
        image = ImageOps.expand(image, (0, 0, 0, int(rng.choice([0, 40]))), "white")
        colour, font = rng.choice(["red", "black", "yellow"]), ImageFont.load_default(22)
        ImageDraw.Draw(image).text(
            (12, image.height - 30), f"Figure {rng.integers(20)}: a scene", colour, font
        )
        return image

    for name, change in {
        "padded": lambda image: ImageOps.expand(image, tuple(rng.integers(10, 90, 4).tolist()), fill()),
        "padded to a square of 336": lambda image: ImageOps.pad(image, (336, 336), color=fill()),
        "squashed to a square of 224": lambda image: image.resize((224, 224)),
        "captioned": captioned,
    }.items():
        yield name, with_images(split, lambda pixels, change=change: change(as_pillow(pixels)))
    yield "cropped to a square", _cropped(split, (320, 320), rng)
    yield "cropped to three quarters", _cropped(split, (360, 240), rng)


def _cropped(split: Split, size: tuple[int, int], rng: np.random.Generator) -> Split:
    """The questions whose programs still run, with their new answers."""
    split, images, scenes = with_images(split), {}, {}
    for name in dict.fromkeys(question.image for question in split if question.image in split.scenes):
        scene, image = split.scenes[name], as_pillow(split.picture(name).pixels)
        for low in torch.from_numpy(rng.integers(np.subtract(image.size, size) + 1, size=(30, 2))):
            inside = torch.minimum(scene.centres - low, low + torch.tensor(size) - scene.centres).amin(-1)
            if (inside.abs() > _CLEAR_OF_A_CUT).all() and (kept := inside > 0).any():
                images[name] = image.crop((*low.tolist(), *(low + torch.tensor(size)).tolist()))
                scenes[name] = SceneLabels(
                    scene.attributes[kept], scene.centres[kept], scene.relations[:, kept][..., kept]
                )
                break
    questions = (
        replace(q, answer=answers_on(q.program, [scenes[q.image]])[0]) for q in split if q.image in scenes
    )
    return replace(split, questions=[q for q in questions if q.answer], images=GivenImages(images))


def strangers(split: Split) -> Iterator[tuple[str, Split]]:
    """One thing of each kind is pasted into each image that has room, and the questions are about it."""
    rng = np.random.default_rng(0)
    names = [name for name in dict.fromkeys(q.image for q in with_images(split)) if name in split.scenes]
    solids = {"a cone": _cone, "a ring": _ring, "a pyramid": _pyramid}
    kinds = {"a toy car": _car, "a piece of a photograph": partial(_photograph, rng)}
    for kind, draw in (kinds | {name: partial(_rendered, solid) for name, solid in solids.items()}).items():
        images, questions = {}, list[Question]()
        for name in names:
            scene, colour, side = split.scenes[name], rng.choice(list(_COLOURS)), int(rng.integers(50, 100))
            places = rng.uniform((60, 90), (420, 260), (50, 2))
            if len(
                free := places[np.linalg.norm(places[:, None] - scene.centres.numpy(), axis=-1).min(-1) > 80]
            ):
                thing, images[name] = (
                    draw(_COLOURS[colour]).resize((side, side)),
                    as_pillow(split.picture(name).pixels),
                )
                images[name].paste(thing, tuple((free[0] - side / 2).astype(int).tolist()), thing)
                questions += [Question(0, text, name, answer) for text, answer in _about(scene, colour)]
        yield kind, replace(split, questions=questions, images=GivenImages(images))


def _about(scene: SceneLabels, colour: str) -> Iterator[tuple[str, str]]:
    yield "How many objects are there?", str(len(scene.attributes) + 1)
    for shape in DOMAIN.attributes["shape"]:
        chain = f"scene.filter_shape[{shape}]"
        for text, program in (
            (f"How many {shape}s are there?", f"{chain}.count"),
            (f"Is there a {colour} {shape}?", f"{chain}.filter_color[{colour}].exist"),
        ):
            yield text, answers_on(DOMAIN.program(program), [scene])[0]
    if answers_on(DOMAIN.program(f"scene.filter_color[{colour}].exist"), [scene]) == ["no"]:
        yield f"What shape is the {colour} thing?", NO_ANSWER


def _car(colour: tuple[int, ...]) -> Image.Image:
    pen = ImageDraw.Draw(thing := Image.new("RGBA", (100, 100)))
    pen.polygon([(0, 45), (20, 45), (32, 24), (66, 24), (80, 45), (99, 48), (99, 68), (0, 68)], colour)
    for middle in (22, 76):
        pen.circle((middle, 68), 11, (25, 25, 25))
    return thing


def _photograph(rng: np.random.Generator, colour: tuple[int, ...]) -> Image.Image:
    left, top = rng.integers(100, 250, 2).tolist()
    thing = Image.fromarray(
        load_sample_image(rng.choice(["flower.jpg", "china.jpg"]))[top : top + 150, left : left + 150]
    )
    ImageDraw.Draw(mask := Image.new("L", thing.size)).circle((75, 75), 70, 255)
    thing.putalpha(mask)
    return thing


def _cone(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return torch.maximum(0.89 * (x.hypot(z) + (y - 0.9) / 2), -0.7 - y)


def _ring(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return (x.hypot(z) - 0.65).hypot(y) - 0.27


def _pyramid(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return torch.maximum(
        0.6 * ((0.9 * x + 0.4 * z).abs() + (0.9 * z - 0.4 * x).abs() + 0.65 * (y - 0.9)), -0.55 - y
    )


def _rendered(distance: Callable[..., Tensor], colour: tuple[int, ...]) -> Image.Image:
    """By sphere tracing, matte, and from CLEVR's angle."""
    down, across = torch.meshgrid(*[torch.linspace(-1.05, 1.05, 128)] * 2, indexing="ij")
    ray = torch.tensor([0, -0.47, -0.88])
    points = torch.stack([across, -0.88 * down, 0.47 * down], -1) - 2 * ray
    for _ in range(40):
        points = points + distance(*points.unbind(-1)).clamp(max=1)[..., None] * ray
    hit = distance(*points.requires_grad_().unbind(-1))
    normals = torch.nn.functional.normalize(torch.autograd.grad(hit.sum(), points)[0], dim=-1)
    light = 0.4 + 0.5 * (normals @ torch.tensor([0.45, 0.7, 0.55])).clamp(min=0)
    pixels = torch.cat([light[..., None] * (20 + torch.tensor(colour)), 255 * (hit < 0.01)[..., None]], -1)
    return Image.fromarray(pixels.nan_to_num().byte().numpy())


def false_premises(split: Split, readings: bool = False) -> Split:
    """Each question is moved to another's scene, and kept if its own program fails there.

    With `readings`, a "the" that fits several objects is no failure.
    """
    moved = [
        replace(q, image=other.image, answer=NO_ANSWER) for q, other in zip(split, split[::-1], strict=True)
    ]
    scene = given_scene(split.domain, Objects.of(split.domain, [split.scenes[q.image] for q in moved]))
    scene = replace(scene, salience=torch.arange(float(scene.exists.shape[-1]))) if readings else scene
    fails = execute(
        split.domain, split.domain.encode(q.program for q in moved), scene, torch.arange(len(moved))
    )
    return replace(split, questions=moved)[(fails.invalid_at > 0).tolist()]


def some(rng: np.random.Generator, split: Split, count: int) -> Split:
    return split[sorted(rng.choice(len(split), count, replace=False).tolist())]


def foreign(data: Path, split: Split) -> Iterator[tuple[str, Split, bool]]:
    """Questions that have no answer, each kind with whether it is asked on gold scenes."""
    asked = some(np.random.default_rng(0), split, 150)
    pictures = dict(
        zip({q.image: 0 for q in asked}, sorted(data.glob("photos/images/train/*.jpg")), strict=False)
    )
    [file] = data.glob("photos/questions/vqa_train*questions*.json")
    nouns = ("horse", "chair", "bottle", "lamp", "train", "apple", "window", "plate", "bird", "book")
    forms = (
        "How many {}s are there?",
        "What color is the {}?",
        "Is the {} left of the cube?",
        "Is there a {}?",
    )
    for name, texts in {
        "meant for photographs": [one["question"] for one in json.loads(file.read_text())["questions"]][::7],
        "about things of another world": [form.format(noun) for noun in nouns for form in forms],
    }.items():
        questions = [
            Question(q.index, text, q.image, NO_ANSWER) for q, text in zip(asked, texts, strict=False)
        ]
        yield name, replace(asked, questions=questions), True
    unanswerable = replace(asked, questions=[replace(q, answer=NO_ANSWER) for q in asked])
    yield "about photographs", replace(unanswerable, images=GivenImages(pictures)), False
    counts = [Question(row, "How many objects are there?", str(row), NO_ANSWER) for row in range(15)]
    blank = {q.image: torch.full((3, 320, 480), 60 + 6 * q.index, dtype=torch.uint8) for q in counts}
    yield "about blank images", replace(asked, questions=counts, images=GivenImages(blank)), False
