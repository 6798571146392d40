"""The whole job on generated SHAPES: data, training, scores and some answers."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from cbns import runs
from cbns.cbns_method import CBNS
from cbns.domains.grid_generator import generate
from cbns.evaluation import Evaluation
from cbns.inference.metrics import Estimate
from cbns.prob_nmn import ProbNMN
from cbns.readable import readable

_PROGRAMS = 42
_RUNS = ("run", "prob-nmn")
_STRANGE_QUESTION = "Is a purple shape above a circle?"


def demo(out: Path | None, seed: int, force: bool, device: str | None) -> Iterator[str]:
    """Yields paragraphs as they are ready. With `out`, keeps the data and the runs there."""
    if out:
        for name in _RUNS:
            runs.claim(out / name, force)
    data = generate("shapes", seed=seed, out=out and out / "data", force=force)
    train, val = data["train"], data["val"]
    yield f"Generated {len(train):,} training images, and {len(val):,} more with other questions."
    model, other = CBNS(data.domain, device=device), ProbNMN(data.domain, device=device)
    model.fit(train, programs=_PROGRAMS, seed=seed, out=out and out / _RUNS[0], force=force)
    other.fit(train, programs=_PROGRAMS, seed=seed, out=out and out / _RUNS[1], force=force)
    yield f"CBNS and Prob-NMN each learned from the same {_PROGRAMS} programs, and to see from answers alone."
    yield _side_by_side({"CBNS": model.evaluate(val), "Prob-NMN": other.evaluate(val)})

    result = model.predict(val)
    for title, row in {
        "An answer": len(val) // 2,
        "The least confident": int(result.confidence.argmin()),
    }.items():
        yield f"{title} of CBNS: {val[row].text}? (truly {val[row].answer})\n{readable(result[row])}"
        yield f"The same of Prob-NMN:\n{readable(other.predict(val[[row]])[0])}"
    image = val.picture(val[0].image).pixels
    yield f"An unknown word: {_STRANGE_QUESTION}\n{readable(model.ask(image, _STRANGE_QUESTION))}"
    yield f"What Prob-NMN would ask of one image to get each answer:\n\n{other.sensitivity(image, top=3)}"
    if out:
        yield f"The data is in {out / 'data'}, CBNS in {out / _RUNS[0]}, and Prob-NMN in {out / _RUNS[1]}."


def _side_by_side(methods: dict[str, Evaluation]) -> str:
    first = next(iter(methods.values()))
    baselines = {name.replace("_", "-"): estimate for name, estimate in first.baselines.items()}

    def row(title: str, score: str, form: str, more: Iterable[Estimate] = ()) -> list[str]:
        estimates = (*(getattr(scores, score) for scores in methods.values()), *more)
        return [title, *(f"{estimate.value:{form}}" for estimate in estimates)]

    table = [
        [f"on {first.scored:,} questions", *methods, *baselines],
        row("accuracy", "accuracy", ".2%", baselines.values()),
        row("program exact match", "program_exact_match", ".2%"),
        row("log score", "log_score", ".4f"),
        row("Brier score", "brier", ".4f"),
    ]
    return "\n".join(f"{title:20}{''.join(f'{cell:>15}' for cell in cells)}" for title, *cells in table)
