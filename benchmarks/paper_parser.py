"""The CBNS paper's Table 1, its ablations, Algorithm 1 and active learning, on CLEVR's gold scenes."""

import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from kept_runs import (
    Column,
    Row,
    Scores,
    load,
    print_columns,
    scores_of,
    small_paper,
    table_options,
)
from measure import machine
from msgspec import structs
from sklearn.metrics import roc_auc_score

import cbns
from cbns.domains.data.images import GivenImages
from cbns.inference.stages.selection import PAST_THE_LIMIT

_SIZES = (90, 270, 630)
_FIRST, _ADDED = 45, 45
_SHORT = {"parser_steps": 800}  # without augmentation, the labelled pairs are known by heart by then
_MATCHED = {"parser_steps": 880}  # for a parser that has no stage of 80 steps for the answer loss
_NO_ANSWERS = {"parts": {"answer_loss": False}}


class _AtThePapersRate(cbns.CBNS):
    """Plain Adam, as at the published size. The small network's own schedule is for far fewer steps."""

    def stages(self, *given: Any) -> Iterator[cbns.Stage]:
        return (replace(stage, learning_rate=7e-4, kernel_rate=None) for stage in super().stages(*given))


class _PaperCBNS(_AtThePapersRate):
    name = "cbns-paper"


class _PaperMLE(_AtThePapersRate, cbns.MLE):
    name = "mle-paper"


_ABLATED = 270
_PAPER_ABLATIONS = [
    Row("paper", "cbns", _ABLATED, small_paper(), _SHORT),
    Row("paper, no reconstructor", "cbns", _ABLATED, small_paper(reconstructor=False), _SHORT),
    Row("paper, no agreement loss", "cbns", _ABLATED, small_paper(agreement=False), _SHORT),
    Row("paper, no answer loss", "cbns", _ABLATED, small_paper(answer_loss=False), _MATCHED),
    Row("paper, no variational dropout", "cbns", _ABLATED, small_paper() | {"guide": "point"}, _SHORT),
]
# These change only how a trained parser is read.
_READINGS = {
    "no averaging": {"averaging": False},
    "no beam": {"beam": 1},
    "no calibrated ranking": {"calibrated_ranking": False},
    "Eq. 9 with no floor": {"variance_floor": 0},
    "voting": {"voting": True},
}
_TABLES = {
    "sizes": [Row("default", "cbns", size) for size in _SIZES],
    "table1": [
        Row("paper", _PaperCBNS, _ABLATED, small_paper(), {"parser_steps": 19_000, "joint_steps": 1000}, 2),
        Row("mle", _PaperMLE, _ABLATED, small_paper(), {"parser_steps": 20_000}, 2),
    ],
    # The first is cbns-cl's parser as it is when it selects, before any answer has taught it.
    "selection": [
        Row("cbns-cl", "cbns-cl", 630, _NO_ANSWERS, {"parser_steps": 1000}),
        Row("paper", "cbns", 630, small_paper(), _SHORT),
    ],
    "ablations": [
        *_PAPER_ABLATIONS,
        Row("default", "cbns", 90),
        Row("default, no answer loss", "cbns", 90, _NO_ANSWERS, most_seeds=2),
        Row("mle", "mle", 90, most_seeds=2),
        Row("ns-vqa", "ns-vqa", 90, most_seeds=2),
    ],
    "active": [
        Row(label, "cbns", _FIRST + _ADDED, _NO_ANSWERS, {"parser_steps": 600})
        for label in ("random", "suggested")
    ],
}
_COLUMNS: dict[str, Column] = {
    "answers": (".2%", lambda run: run["answers"]),
    "programs": (".2%", lambda run: run["programs"]),
    "seconds": (".0f", lambda run: run["seconds"]),
}
_RANKING: dict[str, Column] = {
    "programs right": (".2%", lambda run: run["programs"]),
    "wrong": (".0f", lambda run: run["wrong"]),
    "AUROC of Eq. 10": (".3f", lambda run: run["program_confidence"]),
    "AUROC of the probability": (".3f", lambda run: run["probability"]),
}
_SELECTION: dict[str, Column] = {
    "share agreed": (".1%", lambda run: run["agreed"]),
    "wrong among them": (".0f", lambda run: run["agreed_wrong"]),
    "AUROC of Eq. 10 among them": (".3f", lambda run: run["agreed_confidence"]),
    "share selected": (".1%", lambda run: run["selected"]),
    "selected right": (".2%", lambda run: run["selected_right"]),
    "right in as many of the likeliest": (".2%", lambda run: run["likeliest_right"]),
}


@click.command()
@click.argument("table", type=click.Choice(list(_TABLES)))
@table_options
def main(table: str, **options: Any) -> None:
    """Train the parsers of TABLE on DATA, with no images, and score them on `val`."""
    scored = scores_of(active if table == "active" else parser, _TABLES[table], **options)
    click.echo(f"{machine()}\n")
    if table in ("sizes", "table1"):
        candidates = {
            "the likeliest": (".2%", lambda run: run["likeliest"]),
            "any of 3": (".2%", lambda run: run["any_of_3"]),
        }
        answers, seconds = ({name: _COLUMNS[name]} for name in ("answers", "seconds"))
        print_columns(scored, answers | _RANKING | candidates | seconds)
        return
    if table == "selection":
        print_columns(scored, _RANKING)
        print_columns(scored, _SELECTION)
        return
    for row, runs in list(scored):
        for name in runs[0].get("readings", ()):
            scored.append((row._replace(label=f"paper, {name}"), [run["readings"][name] for run in runs]))
    print_columns(sorted(scored, key=lambda entry: -entry[0].programs), _COLUMNS)


def parser(path: str, row: Row, seed: int, folder: Path) -> Scores:
    model, seconds = row.fit(_without_images(path), seed, folder)
    scores = program_scores(model, load(path)["val"]) | {"seconds": seconds}
    if row == _PAPER_ABLATIONS[0]:
        scores["readings"] = {
            name: program_scores(_read_with(model, parts), load(path)["val"]) | {"seconds": None}
            for name, parts in _READINGS.items()
        }
    return scores


def active(path: str, row: Row, seed: int, folder: Path) -> Scores:
    """Both sides start from the same random programs. Neither is told the questions' families."""
    train = _without_images(path)
    rows = np.random.default_rng(seed).permutation(len(train))[: _FIRST + _ADDED].tolist()
    whole, start = row._replace(programs=None), time.perf_counter()
    if row.label == "suggested":
        first, _ = whole.fit(train.with_programs(rows[:_FIRST]), seed, folder / "first")
        rows[_FIRST:] = first.suggest(train.with_programs(rows[:_FIRST]), count=_ADDED).index
    model, _ = whole.fit(train.with_programs(rows), seed, folder)
    seconds = time.perf_counter() - start
    return program_scores(model, load(path)["val"]) | {"seconds": seconds}


def program_scores(model: Any, val: Any) -> Scores:
    """Answers are scored on the questions that have a scene, and programs on all."""
    on_scenes = val[[question.image in val.scenes for question in val]]
    answers = model.predict(on_scenes, gold_scenes=True, draws=100 if model.parts.voting else 1).to_frame()
    table = model.select_programs(val)
    right = (table["program"] == [str(question.program) for question in val]).to_numpy()
    agreed = table["reason"].isna().to_numpy() | (table["reason"] == PAST_THE_LIMIT).to_numpy()
    beams = model._predictive().parse([question.words for question in val], 3)
    found = [[program == q.program for program, _ in beam] for q, beam in zip(val, beams, strict=True)]
    return {
        "likeliest": np.mean([beam[0] for beam in found]),
        "any_of_3": np.mean([any(beam) for beam in found]),
        "answers": float(answers["correct"].mean()),
        "programs": right.mean(),
        "wrong": int((~right).sum()),
        **{name: _auroc(right, table[name]) for name in ("program_confidence", "probability")},
        "agreed": agreed.mean(),
        "agreed_wrong": int((~right[agreed]).sum()),
        "agreed_confidence": _auroc(right[agreed], table["program_confidence"][agreed]),
        "selected": table["selected"].mean(),
        "selected_right": right[table["selected"]].mean(),
        "likeliest_right": right[table.nlargest(table["selected"].sum(), "probability").index].mean(),
    }


def _auroc(right: np.ndarray, scores: Any) -> float | None:
    return roc_auc_score(right, scores) if 0 < right.mean() < 1 else None


def _without_images(path: str) -> Any:
    return replace(load(path)["train"], images=GivenImages({}))


def _read_with(model: Any, parts: dict[str, Any]) -> Any:
    twin = copy.deepcopy(model)
    twin.config = structs.replace(model.config, parts=model.parts.changed(parts))
    for guide in twin._guides():
        guide.model.parts = twin.parts
    return twin


if __name__ == "__main__":
    main()
