"""An answer from the shipped model, and then the whole job on generated SHAPES, up to a report."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from cbns.analysis import report
from cbns.analysis.comparison import compare
from cbns.analysis.readable import readable
from cbns.domains.data.splits import Split
from cbns.domains.generation import generate
from cbns.methods.cbns import CBNS
from cbns.methods.prob_nmn import ProbNMN
from cbns.results import Result
from cbns.runs.record import claim_run

_PROGRAMS = 42
_FEW_PROGRAMS, _FEW_STEPS = 11, 80
_REPORTED = slice(None, None, 3)  # the report's checks draw every answer 200 more times
_QUICK_GUIDE = "variational-dropout"  # the default mixture would double the wait
_RUNS = ("run", "prob-nmn")
_PICTURE = "first-answer.png"
_STRANGE_QUESTION = "Is a purple shape above a circle?"


def demo(out: Path | None, seed: int, force: bool, device: str | None) -> Iterator[str]:
    """Yields paragraphs as they are ready. With `out`, keeps the data, the runs and the report there."""
    if out:
        out = out.expanduser()
        report.claim(out)
        for name in _RUNS:
            claim_run(out / name, force)
    yield _first_answer(out, seed, device)
    data = generate("shapes", seed=seed, out=out and out / "data", force=force)
    train, val = data["train"], data["val"]
    yield f"Generated {len(train):,} training images, and {len(val):,} more with other questions."
    model, other = CBNS(data.domain, guide=_QUICK_GUIDE, device=device), ProbNMN(data.domain, device=device)
    model.fit(train, programs=_PROGRAMS, seed=seed, out=out and out / _RUNS[0], force=force)
    other.fit(train, programs=_PROGRAMS, seed=seed, out=out and out / _RUNS[1], force=force)
    yield f"CBNS and Prob-NMN each learned from the same {_PROGRAMS} programs, and to see from answers alone."
    result, others = model.predict(val), other.predict(val)
    results = {"CBNS": result, "Prob-NMN": others}
    yield _side_by_side(results, val)

    for title, row in {
        "An answer": len(val) // 2,
        "The least confident": int(result.confidence.argmin()),
    }.items():
        yield f"{title} of CBNS: {val[row].text}? (truly {val[row].answer})\n{readable(result[row])}"
        yield f"The same of Prob-NMN:\n{readable(others[row])}"
    image = val.picture(val[0].image).pixels
    yield f"An unknown word: {_STRANGE_QUESTION}\n{readable(model.ask(image, _STRANGE_QUESTION))}"
    yield f"What Prob-NMN would ask of one image to get each answer:\n\n{other.sensitivity(image, top=3)}"
    if out:
        yield f"The data is in {out / 'data'}, CBNS in {out / _RUNS[0]}, and Prob-NMN in {out / _RUNS[1]}."

    yield f"Confidence is judged on mistakes, so a hurried CBNS now learns from {_FEW_PROGRAMS} programs."
    hurried = CBNS(data.domain, guide=_QUICK_GUIDE, device=device).fit(
        train[::4], programs=_FEW_PROGRAMS, seed=seed, parser_steps=_FEW_STEPS, perception_steps=_FEW_STEPS
    )
    reported = {name: whole[_REPORTED] for name, whole in results.items()}
    comparison = compare(reported | {"hurried CBNS": hurried.predict(val[_REPORTED])})
    page = comparison.save(out or tempfile.mkdtemp(prefix="cbns-demo-"))
    yield f"Open the report of all three, on a third of the questions:\n{page.resolve().as_uri()}"


def _first_answer(out: Path | None, seed: int, device: str | None) -> str:
    rendered = generate("clevr", images=1, seed=seed)["train"]
    result = CBNS.pretrained(device=device).predict(rendered[:1])
    asked = f"The shipped model, on a fresh render: {rendered[0].text} (truly {rendered[0].answer})"
    if not out:
        return f"{asked}\n{readable(result[0])}"
    out.mkdir(parents=True, exist_ok=True)
    result.explain(0).savefig(out / _PICTURE, dpi=130)
    return f"{asked}\n{readable(result[0])}\nThe steps are drawn in {out / _PICTURE}."


def _side_by_side(results: dict[str, Result], val: Split) -> str:
    scores = compare(results).to_frame()
    scores["programs"] = {
        name: fmean(
            program == str(question.program) for program, question in zip(result.program, val, strict=True)
        )
        for name, result in results.items()
    }
    rows = {
        "accuracy": ("accuracy", ".2%"),
        "program exact match": ("programs", ".2%"),
        "log score": ("log_score", ".4f"),
        "Brier score": ("brier", ".4f"),
    }
    table = [[f"on {len(val):,} questions", *scores.index]] + [
        [title, *(f"{value:{form}}" for value in scores[column].dropna())]
        for title, (column, form) in rows.items()
    ]
    return "\n".join(f"{title:20}{''.join(f'{cell:>15}' for cell in cells)}" for title, *cells in table)
