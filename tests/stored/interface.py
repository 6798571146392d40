"""Describes all that a program can use: the calls, what they return, and the commands' flags.

Run it at each release, to add that release's description: python tests/stored/interface.py COMMIT
"""

import inspect
import json
import sys
from pathlib import Path

import click

import cbns
import cbns.cli

HERE = Path(__file__).parent
_SPECIAL = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__", "_repr_html_")


def describe():
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (cbns, cbns.priors, cbns.guides)
        for name in module.__all__
    }
    described = {}
    for label, thing in named.items():
        described[label] = parameters(thing)
        if inspect.isclass(thing) and not issubclass(thing, Exception):
            described |= members(label, thing)
    for label, thing in returned().items():
        described |= members(label, thing)
    group = next(thing for thing in vars(cbns.cli).values() if isinstance(thing, click.Group))
    for name, command in group.commands.items():
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        described[f"$ cbns {name}"] = [f"{one.name} x{one.nargs}" for one in arguments]
        for one in command.params:
            flags = [*one.opts, *one.secondary_opts]
            default = (
                one.default
                if isinstance(one.default, str | int | float) and one.default is not False
                else None
            )
            for flag in flags:
                described[f"$ cbns {name} {flag}"] = [f"default {default}", f"repeats {one.multiple}"]
            for choice in getattr(one.type, "choices", ()):
                described[f"$ cbns {name} {flags[0]} {choice}"] = None
    return described


def returned():
    """One object of each kind that the calls return, and of each kind that those hold."""
    data = cbns.generate("shapes", images=256)
    val = data["val"][:24]
    model = cbns.CBNS.load(HERE / "format-1-shapes", device="cpu")
    modular = cbns.ProbNMN.load(HERE / "format-3-refit-shapes", device="cpu")
    result = model.predict(val, draws=8)
    things = {
        "model": model,
        "modular": modular,
        "mac": cbns.MAC.load(HERE / "format-4-mac", device="cpu"),
        "data": data,
        "split": val,
        "question": val[0],
        "program": val[0].program,
        "domain": data.domain,
        "result": result,
        "prediction": result[0],
        "log_score": result.log_score(),
        "evaluation": modular.evaluate(val, draws=8),
        "checks": model.posterior_check(val),
        "diagnosis": cbns.diagnose(result),
        "comparison": cbns.compare({"a": result, "b": result}),
        "coherence": modular.coherence(val.picture(val[0].image).pixels, "yes"),
        "supervision": model.supervision,
        "calibration": modular.calibration,
        "parts": model.parts,
    }
    return things | {
        "paper_scores": result[0].paper_scores,
        "accuracy": things["evaluation"].accuracy,
        "coding": things["evaluation"].coding,
        "finding": things["diagnosis"].findings[0],
    }


def members(label, thing):
    kind = thing if inspect.isclass(thing) else type(thing)
    names = [name for name in dir(thing) if not name.startswith("_") or name in _SPECIAL]
    methods = {name for name in names if inspect.isroutine(getattr(kind, name, None))}
    return {
        f"{label}.{name}": parameters(getattr(thing, name)) if name in methods - {*_SPECIAL} else None
        for name in names
    }


def parameters(thing):
    """Each as `name=default`, with `*` before a name that can only be given by keyword."""
    if not getattr(thing, "__module__", None) or not thing.__module__.startswith("cbns"):
        return None
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return None
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(one.kind.name, "") + name + ("" if one.default is one.empty else f"={one.default!r}")
        for name, one in inspect.signature(thing).parameters.items()
        if not name.startswith("_") and name != "self"
    ]


if __name__ == "__main__":
    lines = (f"{json.dumps(label)}: {json.dumps(found)}" for label, found in describe().items())
    (HERE / f"interface-{sys.argv[1]}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
