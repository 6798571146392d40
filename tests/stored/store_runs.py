"""Adds a barely trained run of each method to this folder, with what this release answers with it.

Run it once for each new format: python tests/stored/store_runs.py [METHOD | boxes]...
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import cbns
from cbns.cli.options import METHODS
from cbns.runs.migrate import FORMAT

HERE, PACKED = Path(__file__).parent, ".tar.xz"
QUESTIONS = ("Is a red shape above a circle?", "Is a square blue?")
ABOUT_BOXES = ("How many ripe berries are there?", "Is there a box?", "How many wheels are there?")


def stored(name, scratch):
    """The folder of each format's run of this name. An archive is unpacked in `scratch`."""
    for archive in HERE.glob(f"format-?-{name}{PACKED}"):
        shutil.unpack_archive(archive, scratch, filter="data")
    return sorted([*HERE.glob(f"format-?-{name}"), *scratch.glob(f"format-?-{name}")])


def answers(model):
    image = torch.arange(2700).mul(37).remainder(256).byte().view(3, 30, 30)
    asked = [model.ask(image, question, draws=200) for question in QUESTIONS]
    parses = [model.parse(question, width=1)[0] for question in QUESTIONS if "parser" in model.layer_names]
    return {"yes": [prediction.probabilities.get("yes", 0) for prediction in asked], "parses": parses}


def answers_about_boxes(model):
    from toy_boxes import picture

    image, _ = picture(["Ripe-Berry", None, "Box", "green berry", None, "Ripe-Berry"])
    fields = ("answer", "program", "abstain", "interval", "boxes", "confidence")
    asked = (model.ask(image, question).to_dict() for question in ABOUT_BOXES)
    return json.loads(json.dumps([[one.get(field) for field in fields] for one in asked]))


def on_shapes(name):
    train = cbns.generate("shapes", images=256)["train"]
    steps = {} if "mac" in name else {"parser_steps": 40, "joint_steps": 2}
    return getattr(cbns, METHODS[name])(train.domain, device="cpu").fit(train, perception_steps=20, **steps)


def on_boxes(scratch):
    """A mixture, with a screen, a speaker and a calibration."""
    from box_folders import write_yolo
    from toy_boxes import CellDetector, pictures

    train = cbns.load(write_yolo(scratch / "data", {"train": pictures(40, 0)}))["train"]
    return cbns.CBNS(train.domain, perception=CellDetector, device="cpu").fit(train, perception_steps=120)


@torch.no_grad()
def coarsen(model, step):
    """So that the archive is small. A `step` is in standard deviations."""
    for weights in model._networks.parameters():
        if weights.numel() > 2000 and (unit := step * weights.std()) > 0:
            weights.copy_((weights / unit).round() * unit + 0.0)  # which leaves no negative zeros


def store(name, scratch):
    model = on_boxes(scratch) if name == "boxes" else on_shapes(name)
    coarsen(model, 0.25 if name == "boxes" else 1)
    model.save(folder := scratch / f"format-{FORMAT}-{name}")
    found = answers_about_boxes(model) if name == "boxes" else answers(model)
    (folder / "answers.json").write_text(json.dumps(found, indent=1) + "\n")
    shutil.make_archive(HERE / folder.name, "xztar", scratch, folder.name, owner="root", group="root")


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    for name in sys.argv[1:] or [*METHODS, "boxes"]:
        with tempfile.TemporaryDirectory() as scratch:
            store(name, Path(scratch))
