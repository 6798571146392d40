"""Stores what this release predicts with each run that was trained to the end.

A run's predictions are stored once, by the release that wrote it or by one that is known to agree with it.
"""

import json
import sys
import tempfile
from pathlib import Path

import cbns

HERE = Path(__file__).parent
RUNS = {
    "format-1-shapes": ("CBNS", "shapes"),
    "format-1-clevr": ("CBNS", "flat"),
    "format-2-prob-nmn-shapes": ("ProbNMN", "shapes"),
    "format-2-prob-nmn-clevr": ("ProbNMN", "flat"),
    "format-3-refit-shapes": ("ProbNMN", "shapes"),
    "format-5-shipped": ("CBNS", "clevr"),
}


def predictions(name, scratch):
    import flat_clevr

    method, world = RUNS[name]
    kind = getattr(cbns, method)
    folder = HERE / name
    model = kind.load(folder, device="cpu")
    if world == "flat":
        flat_clevr.write(scratch, "val", 2)
    data = (
        cbns.load(scratch) if world == "flat" else cbns.generate(world, images=8 if world == "clevr" else 256)
    )
    return [
        [one.answer, one.program, bool(one.abstain), round(float(one.confidence), 3)]
        for one in model.predict(data["val"][:24])
    ]


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            lines = map(json.dumps, predictions(name, Path(scratch)))
        (HERE / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))
