"""The shipped photo model on people's questions: its figures, cross-validation, its rivals and its speed."""

import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import measure
import numpy as np
import torch
from inflection import pluralize
from judging import COLUMNS, Judged, cell
from measure import print_table
from PIL import Image
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from train_photo_model import STEPS, OnEveryImage, splits, together, with_existence

import cbns
from cbns.domains.data.answers import spellings
from cbns.domains.data.naming import names_of
from cbns.domains.data.splits import Question, Split
from cbns.domains.data.text import answer_label
from cbns.inference.predictive.prediction import probability_of
from cbns.inference.scoring import metrics
from cbns.models.perception.proposals import CACHE

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PLAIN, COUNTS, POPE, VQA = "plain counts of a class", 'all "how many"', "POPE", "all VQA"
COLOUR = "the colour of a class"
_NAMES = [names_of(cbns.PHOTOS, value)[0] for value in cbns.PHOTOS.classes]
_CLASS_OF = {
    form: number for number, name in enumerate(_NAMES) for form in (name, pluralize(name), f"{name}s")
}
_CLASS = f"({'|'.join(sorted(_CLASS_OF, key=len, reverse=True))})"
_IDLE = (
    "are is there here in the this picture photo photograph image scene shot "
    "shown visible pictured present can be seen do you see total"
)
# By their words alone, so that no model has a say in which questions count.
_PLAIN = re.compile(rf"how many {_CLASS}( ({_IDLE.replace(' ', '|')}))*")
_COLOUR = re.compile(rf"what colou?r (is|are) (the|this) {_CLASS}")
_PHOTOS = click.argument("photos", type=click.Path(exists=True, path_type=Path))


def kinds(split: Split) -> dict[str, np.ndarray]:
    """The rows of each kind of question."""
    texts, source = [" ".join(one.words) for one in split], np.array([one.family for one in split])
    return {
        PLAIN: np.array([bool(_PLAIN.fullmatch(text)) for text in texts]),
        COUNTS: np.array([text.startswith("how many") for text in texts]),
        POPE: source == "pope",
        VQA: source == "vqa",
        COLOUR: np.array([bool(_COLOUR.fullmatch(text)) for text in texts]),
        "VSR": source == "vsr",
    }


def judged(split: Split, predictions: Sequence, rows: np.ndarray) -> Judged:
    chosen = [predictions[row] for row in np.flatnonzero(rows)]
    return Judged.of(split[rows], (one.answer for one in chosen), (one.confidence for one in chosen))


def report(split: Split, predictions: Sequence) -> None:
    abstains, groups = np.array([one.abstain for one in predictions]), kinds(split)
    groups["VQA, without abstentions"] = groups[VQA] & ~abstains
    rows = (
        [name, *judged(split, predictions, some).cells(), f"{100 * abstains[some].mean():.1f}"]
        for name, some in groups.items()
    )
    print_table(["", *COLUMNS, "abstains, %"], rows)
    every = judged(split, predictions, groups[VQA])
    click.echo(
        f"\nVQA answered at 5% and 10% risk: {every.answered_at(0.05):.1%}, {every.answered_at(0.1):.1%}"
    )
    for name in (PLAIN, COUNTS):
        pairs = [(split[row].answer, predictions[row].interval) for row in np.flatnonzero(groups[name])]
        covered = [bool(span) and span[0] <= int(true) <= span[1] for true, span in pairs if true.isdigit()]
        click.echo(f"The intervals of {name} cover {np.mean(covered):.1%} of {len(covered)}")


@click.group()
def main() -> None:
    """PHOTOS holds COCO's images and boxes, and questions/ with VQA's, POPE's and VSR's."""
    click.echo(measure.machine())


@main.command()
@_PHOTOS
def figures(photos: Path) -> None:
    val = together(splits(photos, "val"))
    report(val, cbns.CBNS.pretrained("photos").predict(val))


@main.command()
@_PHOTOS
@click.option("--folds", default=3)
def folds(photos: Path, folds: int) -> None:
    """Cross-validation on `train`."""
    train, predictions = together(splits(photos, "train")), dict[int, object]()
    images = {name: number % folds for number, name in enumerate(sorted({one.image for one in train}))}
    fold_of = np.array([images[one.image] for one in train])
    for fold in range(folds):
        found = _fitted(train[fold_of != fold]).predict(train[fold_of == fold])
        predictions |= zip(np.flatnonzero(fold_of == fold), found, strict=True)
    report(train, [predictions[row] for row in range(len(train))])


@main.command()
@_PHOTOS
def points(photos: Path) -> None:
    """The shipped posterior against one fit of point weights in perception, with its own speaker."""
    train, val = (together(splits(photos, name)) for name in ("train", "val"))
    val = val[np.any([kinds(val)[name] for name in (COUNTS, POPE, COLOUR)], 0)]
    found = [
        model.predict(val) for model in (cbns.CBNS.pretrained("photos"), _fitted(train, cbns.guides.Point()))
    ]
    print_table(
        ["", "the posterior, right, %", "point weights, right, %", "the posterior's gain in log score"],
        _gains(val, *found),
    )


def _fitted(train: Split, perception: object = None) -> cbns.CBNS:
    """With the means of the shipped parser, which has seen no image and no answer."""
    guide = {"parser": cbns.guides.Mixture(2), "perception": perception or cbns.guides.Mixture(2)}
    return OnEveryImage(cbns.PHOTOS, guide=guide).fit(with_existence(train), **STEPS | {"parser_steps": 1})


def _gains(split: Split, ours: Sequence, theirs: Sequence) -> Iterator[list[str]]:
    answers, clusters = len(split.domain.answers), metrics.clusters_of(split.domain, split)
    scores = [
        np.log([probability_of(q.answer, p, answers) for q, p in zip(split, side, strict=True)])
        for side in (ours, theirs)
    ]
    known = np.array([one.answer in split.domain.answers for one in split])
    for name in (PLAIN, COUNTS, POPE, COLOUR):
        rows = kinds(split)[name]
        gain = metrics.mean((scores[0] - scores[1])[rows & known], clusters[rows & known])
        yield [name, *(judged(split, side, rows).cells()[1] for side in (ours, theirs)), cell(gain, "+.3f")]


@main.command()
@_PHOTOS
@click.option(
    "--kept", type=click.Path(path_type=Path), default="runs/smol-vlm.jsonl", help="SmolVLM's answers so far."
)
def rivals(photos: Path, kept: Path) -> None:
    """The counting questions and POPE, put to SmolVLM and to the detector with its best threshold."""
    train, val = (together(splits(photos, name)) for name in ("train", "val"))
    val = val[kinds(val)[COUNTS] | kinds(val)[POPE]]
    model, groups = cbns.CBNS.pretrained("photos"), kinds(val)
    ours, smol, rows = model.predict(val), smol_vlm(val, kept), []
    for name in (PLAIN, COUNTS, POPE):
        asked, chosen = val[groups[name]], [smol[row] for row in np.flatnonzero(groups[name])]
        stated = Judged.of(asked, (one["answer"] for one in chosen), (one["confidence"] for one in chosen))
        sides = {
            "ours": judged(val, ours, groups[name]),
            "SmolVLM": stated,
            "SmolVLM, calibrated": calibrated(stated),
            **thresholded(model, train[kinds(train)[name]], asked),
        }
        for side, found in sides.items():
            errors = [(one.confidence - one.correct) ** 2 for one in (found, sides["ours"])]
            gap = "" if side == "ours" else cell(metrics.mean(errors[0] - errors[1], found.images), "+.3f")
            rows.append([name, side, *found.cells()[1:3], gap, found.cells()[4]])
    print_table(["", "", "right, %", "Brier score", "less ours", "calibration error"], rows)
    click.echo(
        f"\nSmolVLM, core-seconds for a question: {measure.spread([one['core_seconds'] for one in smol])}"
    )


def calibrated(stated: Judged) -> Judged:
    """By Platt's line, fitted to the other images' answers in `val` itself."""
    log_odds, folds = logit(stated.confidence.clip(1e-4, 1 - 1e-4))[:, None], GroupKFold(5)
    chances = cross_val_predict(
        LogisticRegression(), log_odds, stated.correct, groups=stated.images, cv=folds, method="predict_proba"
    )
    return stated._replace(confidence=chances[:, 1])


def thresholded(model: cbns.CBNS, train: Split, asked: Split) -> dict[str, Judged]:
    """With the threshold that is best on `train`. For a question that names no class, the commonest answer.

    Its confidence is its accuracy on `train`, or a logistic regression there on its answer and its margin.
    """
    proposer, thresholds = model._guides()[0].model.screen.proposer, np.arange(0.05, 1, 0.01)
    commonest = max(answers := [one.answer for one in train], key=answers.count)

    def scores(split: Split, question: Question) -> np.ndarray | None:
        if not (named := re.match(rf"(how many|is there an?) {_CLASS}\b", " ".join(question.words))):
            return None
        log_odds = proposer(*split.picture(question.image)).log_odds
        chances = torch.nn.functional.pad(log_odds, (0, 1)).softmax(-1)[:, _CLASS_OF[named[2]]]
        return (chances.amax(0, True) if question.family == "pope" else chances).numpy().clip(1e-4, 1 - 1e-4)

    def answer(chances: np.ndarray | None, threshold: float) -> str:
        count = 0 if chances is None else int((chances > threshold).sum())
        return commonest if chances is None else ("no", "yes")[count] if len(chances) == 1 else str(count)

    def signs(chances: np.ndarray | None) -> list[float]:
        if chances is None:
            return [1, 0, 0]
        return [0, np.log1p((chances > best).sum()), np.abs(logit(chances) - logit(best)).min()]

    known, new = ([scores(split, question) for question in split] for split in (train, asked))
    right = np.array(
        [[answer(one, t) == true for t in thresholds] for one, true in zip(known, answers, strict=True)]
    )
    best, right = thresholds[right.mean(0).argmax()], right[:, right.mean(0).argmax()]
    by_margin = (
        LogisticRegression().fit(list(map(signs, known)), right).predict_proba(list(map(signs, new)))[:, 1]
    )
    found = [answer(one, best) for one in new]
    return {
        f"the detector at {best:.2f}": Judged.of(asked, found, [right.mean()] * len(found)),
        "the detector, calibrated": Judged.of(asked, found, by_margin),
    }


@torch.no_grad()
def smol_vlm(split: Split, kept: Path) -> list[dict]:
    """It sees one tile, and is told the form of the answer. Its confidence is among those of that form."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    kept.parent.mkdir(parents=True, exist_ok=True)
    found = list(map(json.loads, kept.read_text().splitlines())) if kept.exists() else []
    if len(found) == len(split):
        return found
    processor = AutoProcessor.from_pretrained(SMOL_VLM, do_image_splitting=False)
    network = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32).eval()
    spelled, tokenizer = spellings(cbns.PHOTOS.answers), processor.tokenizer
    labels = (
        answer_label(text) if text.strip().isalnum() and text.isascii() else ""
        for text in tokenizer.batch_decode([[one] for one in range(len(tokenizer))])
    )
    meaning = {
        token: spelled[label]
        for token, label in enumerate(labels)
        if label in spelled and label not in "ynft"
    }
    for question in split[len(found) :]:
        started, counts = time.process_time(), question.family != "pope"
        text = f"{question.text} Answer with {'a number' if counts else 'yes or no'}."
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = processor.apply_chat_template(turn, add_generation_prompt=True)
        inputs = processor(
            text=prompt,
            images=[Image.open(split.images.sources[question.image]).convert("RGB")],
            return_tensors="pt",
        )
        chances = _continuations(network, inputs, tokenizer, meaning)
        chances = {
            one: p for one, p in chances.items() if (one.isdigit() if counts else one in ("yes", "no"))
        }
        best = max(chances, key=chances.__getitem__)
        found.append(
            {
                "answer": best,
                "confidence": chances[best] / sum(chances.values()),
                "core_seconds": time.process_time() - started,
            }
        )
        with kept.open("a") as file:
            click.echo(json.dumps(found[-1]), file)
    return found


def _continuations(
    network: torch.nn.Module, inputs: dict, tokenizer: object, meaning: dict[int, str]
) -> dict[str, float]:
    """A word is one token. A number is a space and then a token for each digit."""
    chances: dict[str, float] = {}
    first = network(**inputs, logits_to_keep=1)
    [space], [one] = (tokenizer.encode(text, add_special_tokens=False) for text in (" ", "1"))
    after = network(torch.tensor([[space, one]]), past_key_values=first.past_key_values).logits[0].softmax(-1)
    start = first.logits[0, -1].softmax(-1)
    for token, answer in meaning.items():
        chances[answer] = chances.get(answer, 0) + float(start[token] + start[space] * after[0, token])
    for digit in range(10):
        [token] = tokenizer.encode(str(digit), add_special_tokens=False)
        longer = float(start[space] * after[0, one] * after[1, token])
        chances["1"], chances[f"1{digit}"] = chances["1"] - longer, chances.get(f"1{digit}", 0) + longer
    return chances


@main.command()
@_PHOTOS
@click.option("--images", default=10)
def speed(photos: Path, images: int) -> None:
    """With an empty cache, once the model is loaded."""
    further = ["Is there a dog?", "What color is the car?", "How many cups are left of the person?"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[CACHE] = scratch
        model, (warm, *files) = (
            cbns.CBNS.pretrained("photos"),
            sorted(photos.glob("images/val/*"))[: images + 1],
        )
        model.ask(warm, further[0])
        large = [Path(scratch, file.name) for file in files[:3]]
        for file, copy in zip(files, large, strict=False):
            Image.open(file).resize((4000, 3000)).save(copy)
        for name, some in {"COCO's photographs": files, "12 megapixels": large}.items():
            first, later = [], []
            for file in some:
                first.append(measure.seconds(partial(model.ask, file, "How many people are there?")))
                later += [measure.seconds(partial(model.ask, file, question)) for question in further]
            click.echo(
                f"{name}: the first question {measure.spread(first)} s, a later one {measure.spread(later)} s"
            )


if __name__ == "__main__":
    main()
