"""The whole job on generated SHAPES: data, training, scores and some answers."""

from collections.abc import Iterator
from pathlib import Path

from cbns import runs
from cbns.domains.grid_generator import generate
from cbns.method import CBNS
from cbns.readable import readable

_PROGRAMS = 42
_STRANGE_QUESTION = "Is a purple shape above a circle?"


def demo(out: Path | None, seed: int, force: bool, device: str | None) -> Iterator[str]:
    """Yields paragraphs as they are ready. With `out`, keeps the data and the run there."""
    if out:
        runs.claim(out / "run", force)
    data = generate("shapes", seed=seed, out=out and out / "data", force=force)
    train, val = data["train"], data["val"]
    yield f"Generated {len(train):,} training images, and {len(val):,} more with other questions."
    model = CBNS(data.domain, device=device)
    model.fit(train, programs=_PROGRAMS, seed=seed, out=out and out / "run", force=force)
    yield f"The parser learned from {_PROGRAMS} programs, and perception from answers alone."
    yield repr(model.evaluate(val))

    result = model.predict(val)
    shown = {
        "An answer": 0,
        "Another": len(val) // 2,
        "The least confident": int(result.confidence.argmin()),
    }
    for title, row in shown.items():
        yield f"{title}: {val[row].text}? (truly {val[row].answer})\n{readable(result[row])}"
    image = val.picture(val[0].image).pixels
    yield f"An unknown word: {_STRANGE_QUESTION}\n{readable(model.ask(image, _STRANGE_QUESTION))}"
    if out:
        yield f"The data is in {out / 'data'} and the run in {out / 'run'}."
