"""Prob-NMN beside the NMN, and its own ideas one by one, on `val`. Each run has one thread."""

import time
from pathlib import Path
from typing import Any

import click
from kept_runs import Column, Row, Scores, load, print_columns, scores_of, table_options, value_at
from measure import machine

import cbns

_UNAIDED = {"augmentation": False, "grammar": False}
_IDEAS = {
    "NMN: no unlabelled questions": ("nmn", {}),
    "Prob-NMN": ("prob-nmn", {}),
    "beta=0": ("prob-nmn", {"beta": 0}),
    "beta=1": ("prob-nmn", {"beta": 1}),
    "the empirical prior": ("prob-nmn", {"program_prior": "empirical"}),
}
_TABLES = {
    # 5 and 10% of the 212 distinct training questions.
    "shapes": [Row(name, name.lower(), count) for count in (11, 21) for name in ("NMN", "Prob-NMN")],
    "ideas": [Row(label, method, 21, _UNAIDED | options) for label, (method, options) in _IDEAS.items()],
    "clevr": [Row(name, name.lower(), 1000) for name in ("NMN", "Prob-NMN")],
}


_CODING: dict[str, Column] = {
    "programs after question coding": (".1%", value_at("coded", "programs")),
    "questions reconstructed then": (".1%", value_at("coded", "reconstruction")),
}
_UNLABELLED: dict[str, Column] = {
    "programs of the unlabelled questions": (".1%", value_at("unlabelled", "programs")),
    "those reconstructed": (".1%", value_at("unlabelled", "reconstruction")),
}
_AT_THE_END: dict[str, Column] = {
    "programs at the end": (".1%", value_at("coding", "programs")),
    "answers": (".1%", value_at("accuracy")),
    "AUROC": (".3f", value_at("auroc")),
    "Brier score": (".3f", value_at("brier")),
    "of a constant": (".3f", value_at("brier_of_constant")),
    "seconds": (".0f", value_at("seconds")),
}


@click.command()
@click.argument("table", type=click.Choice(list(_TABLES)))
@table_options
def main(table: str, **options: Any) -> None:
    """Train every row of TABLE on DATA, and print the mean and standard deviation over all seeds."""
    scored = scores_of(coding if table == "ideas" else all_stages, _TABLES[table], **options)
    click.echo(f"{machine()}\n")
    print_columns(scored, _CODING | (_UNLABELLED if table == "ideas" else _AT_THE_END))


def coding(path: str, row: Row, seed: int, folder: Path) -> Scores:
    """The first stage alone. The programs of the unlabelled training questions are read only to score it."""
    model, scores = _coded(path, row, seed, folder)
    train = load(path)["train"]
    labelled = {train[number].words for number in model.supervision.program_rows}
    others = {
        question.words: number for number, question in enumerate(train) if question.words not in labelled
    }
    return scores | {"unlabelled": model.evaluate_coding(train[others.values()]).to_dict()}


def all_stages(path: str, row: Row, seed: int, folder: Path) -> Scores:
    model, scores = _coded(path, row, seed, folder)
    start = time.process_time()
    model.fit(load(path)["train"], resume=True).save(folder, force=True)
    scores["seconds"] += time.process_time() - start
    return model.evaluate(load(path)["val"]).to_dict() | scores


def _coded(path: str, row: Row, seed: int, folder: Path) -> tuple[cbns.ProbNMN, Scores]:
    model, seconds = row._replace(steps={"stage": 1}).fit(load(path)["train"], seed, folder / "coded")
    return model, {"coded": model.evaluate_coding(load(path)["val"]).to_dict(), "seconds": seconds}


if __name__ == "__main__":
    main()
