"""The CBNS paper's Table 2 and Figure 3: whole methods from pixels, with the AUROCs of their confidences."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import mac_on_clevr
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
    value_at,
)
from measure import machine
from sklearn.metrics import roc_auc_score, roc_curve
from small_clevr import with_images

from cbns.analysis.plots import Figure

_TRAINING_SAMPLE = 500
_MACS = [Row(method, method, None) for method in ("mac", "mac-pu", "mac-edl")]


_TABLES = {
    "clevr": [
        Row("cbns-cl", "cbns-cl", 630),
        *(Row(name, name, 630, most_seeds=1) for name in ("cbns", "ns-cl", "prob-nmn", "ns-vqa", "mle")),
        *(row._replace(most_seeds=1) for row in _MACS),
    ],
    "macs": [Row("mac, on objects", mac_on_clevr.OnObjects, None, most_seeds=1)],
    "shapes": [Row("cbns", "cbns", 11), *_MACS],
    "parts": [
        Row(label, "cbns-cl", 42, small_paper(**parts), {"parser_steps": 300, "perception_steps": 300}, 2)
        for label, parts in {
            "paper": {},
            "no Algorithm 1": {"selection": False},
            "no curriculum": {"curriculum": False},
            "no Eq. 12 in the concepts": {"concept_confidence": False},
        }.items()
    ],
}


_TYPES = ("count", "compare_number", "exist", "query_attribute", "compare_attribute")
_ANSWERS: dict[str, Column] = {"answers": (".2%", value_at("accuracy"))}
_BY_TYPE = {kind.replace("_", " "): (".1%", value_at("accuracy_by_type", kind)) for kind in _TYPES}
_CONFIDENCE: dict[str, Column] = {
    "training answers": (".1%", value_at("training")),
    "errors": (".0f", value_at("errors")),
    "AUROC of `confidence`": (".3f", value_at("auroc")),
    "of `paper_score`": (".3f", value_at("paper_aurocs", "paper_score", "auroc")),
    "Brier score": (".4f", value_at("brier")),
    "of a constant": (".4f", value_at("brier_of_constant")),
    "seconds": (".0f", value_at("seconds")),
}


@click.command()
@click.argument("table", type=click.Choice(list(_TABLES)))
@table_options
@click.option("--figure", type=click.Path(), help="Draw the ROC curves, each method's seeds together, here.")
def main(table: str, figure: str | None, **options: Any) -> None:
    """Train the methods of TABLE on DATA, and score them on `val`."""
    scored = scores_of(pixels, _TABLES[table], **options)
    click.echo(f"{machine()}\n")
    if table == "clevr":
        print_columns(scored, _ANSWERS | _BY_TYPE)
        with_objects = [(row, runs) for row, runs in scored if runs[0]["objects"]]
        names = load(options["data"]).domain.attributes
        for kind, form, *keys in (
            ("right", ".2%", "attributes"),
            ("AUROC", ".3f", "paper_aurocs", "auroc"),
            ("errors", ".1f", "paper_aurocs", "errors"),
        ):
            columns = {
                f"{name} {kind}": (form, value_at("objects", keys[0], name, *keys[1:])) for name in names
            }
            print_columns(with_objects, columns)
    print_columns(scored, _ANSWERS | _CONFIDENCE)
    if figure:
        _roc_curves(scored).savefig(figure, dpi=110)


def pixels(path: str, row: Row, seed: int, folder: Path) -> Scores:
    data = load(path)
    model, seconds = row.fit(data["train"], seed, folder)
    train, val = with_images(data["train"]), with_images(data["val"])
    answers = model.predict(val).to_frame()[["correct", "confidence", "paper_score"]].astype(float)
    fitted = model.predict(train[:: len(train) // _TRAINING_SAMPLE], draws=10).to_frame()["correct"]
    return model.evaluate(val).to_dict() | {
        "seconds": seconds,
        "training": float(fitted.mean()),
        "answers": answers.dropna(axis=1).to_dict("list"),
    }


def _roc_curves(scored: Sequence[tuple[Row, list[Scores]]]) -> Figure:
    figure = Figure(8, 4.4)
    axes = figure.subplots()
    for number, (row, runs) in enumerate(
        entry for entry in scored if entry[0].label.startswith(("cbns", "mac"))
    ):
        columns = {
            name: np.concatenate([run["answers"][name] for run in runs]) for name in runs[0]["answers"]
        }
        correct = columns.pop("correct")
        for (name, score), dashes in zip(columns.items(), ("-", "--"), strict=False):
            if wrong := int((1 - correct).sum()):
                label = f"{row.label}, {name}: {roc_auc_score(correct, score):.3f} ({wrong:,} errors)"
                axes.plot(*roc_curve(correct, score)[:2], dashes, color=f"C{number}", label=label)
    axes.plot([0, 1], [0, 1], ":", color="0.7", linewidth=1)
    axes.set(xlabel="wrong answers kept", ylabel="right answers kept", aspect="equal")
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


if __name__ == "__main__":
    main()
