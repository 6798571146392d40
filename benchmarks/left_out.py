"""Short fits of the shipped model's parser, each without one kind of construction, which it is then asked."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import trials
from kept_runs import Row, Scores, load, print_columns, scores_of, table_options, value_at
from measure import machine
from train_shipped_model import DECIDING, READING, together, written

import cbns

_WRITTEN, _ASKED, _STEPS = 45_000, 200, 1400


def _has(*names: str) -> Callable[[Counter], bool]:
    return lambda operations: any(operations[name] for name in names)


# Most of the words of each kind also come in other constructions, so few questions have an unknown one.
_KINDS = {
    "comparison with a numeral": _has("number"),
    "two clauses joined": _has("and", "or"),
    "a negated attribute": _has("exclude"),
    "most and only": _has("most", "only"),
    "lists of three": lambda operations: operations["union"] > 1,
}


def _is_of(kind: str, question: Any) -> bool:
    return _KINDS[kind](Counter(token.operation for token in question.program))


def left_out(path: str, row: Row, seed: int, folder: Path) -> Scores:
    """Its confidence has the shipped model's weights."""
    data, new = load(path), [q for q in written(_WRITTEN // 3, seed=1000) if not q.program.is_unexpressed]
    taught = [question for question in written(_WRITTEN, seed) if not _is_of(row.label, question)]
    model, seconds = row.fit(together({"clevr": data["train"][::4]}, taught, with_images=False), seed, folder)
    model._state = replace(model._state, correctness=cbns.CBNS.pretrained(device="cpu")._state.correctness)
    scores: Scores = {"seconds": seconds}
    for name, wanted in (("left out", True), ("others", False)):
        pairs = [(q.text, q.program) for q in new if _is_of(row.label, q) == wanted][:_ASKED]
        frame = model.predict(trials.posed(pairs, data["val"], 1), gold_scenes=True).to_frame()
        right, sure = frame["correct"].to_numpy(bool), frame["confidence"].to_numpy() >= 0.9
        unknown = frame["reason"].fillna("").str.contains("does not know")
        columns = {"right": right, "sure": sure, "sure and wrong": sure & ~right, "unknown": unknown}
        scores[name] = {"asked": len(frame)} | {key: float(column.mean()) for key, column in columns.items()}
    return scores


@click.command()
@table_options
def main(**options: Any) -> None:
    """DATA is CLEVR's folder. The questions are the grammar's, on `val`'s gold scenes."""
    parts = READING | DECIDING | {"answer_loss": "off"}
    made = {"parts": parts, "guide": "variational-dropout"}
    scored = scores_of(
        left_out, [Row(kind, "cbns", None, made, {"parser_steps": _STEPS}) for kind in _KINDS], **options
    )
    click.echo(f"{machine()}\n")
    print_columns(
        scored,
        {
            "questions": (".0f", value_at("left out", "asked")),
            "with an unknown word": (".1%", value_at("left out", "unknown")),
            "right": (".1%", value_at("left out", "right")),
            "sure and wrong": (".1%", value_at("left out", "sure and wrong")),
            "other questions: right": (".1%", value_at("others", "right")),
            "sure": (".1%", value_at("others", "sure")),
        },
    )


if __name__ == "__main__":
    main()
