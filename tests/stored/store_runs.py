"""Adds a barely trained run of each method to this folder, with what this release answers with it.

Run it once for each new format: python tests/stored/store_runs.py [METHOD]...
"""

import json
import sys
from pathlib import Path

import torch

import cbns
from cbns.cli.options import METHODS
from cbns.runs.migrate import FORMAT

QUESTIONS = ("Is a red shape above a circle?", "Is a square blue?")


def answers(model):
    image = torch.arange(2700).mul(37).remainder(256).byte().view(3, 30, 30)
    asked = [model.ask(image, question, draws=200) for question in QUESTIONS]
    parses = [model.parse(question, width=1)[0] for question in QUESTIONS if "parser" in model.layer_names]
    return {"yes": [prediction.probabilities.get("yes", 0) for prediction in asked], "parses": parses}


if __name__ == "__main__":
    train = cbns.generate("shapes", images=256)["train"]
    for name in sys.argv[1:] or METHODS:
        steps = {} if "mac" in name else {"parser_steps": 40, "joint_steps": 2}
        model = getattr(cbns, METHODS[name])(train.domain, device="cpu").fit(
            train, perception_steps=20, **steps
        )
        with torch.no_grad():
            for weights in (
                parameter
                for parameter in model._networks.parameters()
                if parameter.numel() > 2000 and parameter.std() > 0
            ):
                weights.copy_(
                    (weights / weights.std()).round() * weights.std()
                )  # so that git stores them small
        folder = Path(__file__).with_name(f"format-{FORMAT}-{name}")
        model.save(folder)
        (folder / "answers.json").write_text(json.dumps(answers(model), indent=1) + "\n")
