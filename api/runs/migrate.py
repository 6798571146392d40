"""Brings a run of an earlier format to today's as it is read. Its files stay as they are.

Formats 1 to 5 differ only by fields that the earlier ones leave out, whose defaults are in `record.Run`.
"""

import re
from collections.abc import Collection
from typing import Any

import msgspec
from torch import Tensor

from cbns.executors.errors import InputError

FORMAT = 6

_MAC_LAYERS = {"parser": "reader", "perception": "reasoner"}
_STAGE_ORDER = ("parser", "curriculum", "perception", "answer-loss")


class _Header(msgspec.Struct):
    format: int


class _OldTraining(msgspec.Struct):
    random_layers: dict[str, dict[str, Any]] = {}
    stages: dict[str, Any] = {}


class _OldRefit(msgspec.Struct):
    fitted_with: dict[str, Any]


class _OldRun(msgspec.Struct):
    """The fields that format 6 has in another form."""

    options: dict[str, Any]
    method: str = "cbns"
    modular: dict[str, Any] | None = None
    symbolic: dict[str, Any] | None = None
    mac: dict[str, Any] | None = None
    training: _OldTraining | None = None
    refit: _OldRefit | None = None


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Its `format` stays, since the weights are still to be read."""
    if (found := msgspec.convert(record, _Header, strict=False).format) > FORMAT:
        raise InputError(f"format {found} is newer than this release reads ({FORMAT}); upgrade cbns")
    if found == FORMAT:
        return record
    old = msgspec.convert(record, _OldRun, strict=False)
    record = record | {
        "method": old.method,
        "options": _by_layer(old.options),
        # A CBNS run of formats 1 to 3 has no parts, and the defaults of `Parts` are those of its time.
        "settings": old.modular or old.mac or old.symbolic or {},
        "layers": list(_MAC_LAYERS.values() if old.mac else _MAC_LAYERS),
    }
    if old.refit:
        steps = (
            [layer.get("steps", 0) for layer in old.training.random_layers.values()] if old.training else []
        )
        changed = {"fitted_with": _by_layer(old.refit.fitted_with), "steps": max(steps, default=None)}
        record["refit"] = record["refit"] | changed
    if old.training and not (old.modular or old.mac):  # two of its stages were known only by their layers
        stages = old.training.stages | {
            site.removesuffix(".weight"): one for site, one in old.training.random_layers.items()
        }
        record["training"] = record["training"] | {
            "stages": {n: stages[n] for n in _STAGE_ORDER if n in stages}
        }
    return record


def migrate_weights(format: int, method: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if format == FORMAT:
        return tensors
    moved = {"objective.average": "model.average_reward"}
    if method in ("mac", "mac-pu", "mac-edl"):
        moved |= {
            f"{side}.{old}.": f"{side}.{new}."
            for side in ("model", "guide")
            for old, new in _MAC_LAYERS.items()
        }
    starts = "|".join(map(re.escape, moved))
    return {
        re.sub(f"^({starts})", lambda start: moved[start[0]], name): tensor
        for name, tensor in tensors.items()
    }


def migrate_user_guides(
    format: int, tensors: dict[str, Tensor], expected: Collection[str]
) -> dict[str, Tensor]:
    """Formats 1 and 2 hold the parameters of a user's `PyroModule` one level higher than is `expected`."""
    lower = {name: re.sub(r"^guide\.\w+\.", r"\g<0>guide.", name) for name in tensors}
    return {
        lower[name] if format <= 2 and lower[name] in expected else name: tensor
        for name, tensor in tensors.items()
    }


def _by_layer(options: dict[str, Any]) -> dict[str, Any]:
    """A choice for each layer had the two layers as its fields."""
    each = {
        kind: {"name": "by-layer", "layers": {layer: choice.get(layer) for layer in _MAC_LAYERS}}
        for kind, choice in options.items()
        if isinstance(choice, dict) and choice.get("name") == "by-layer"
    }
    return _centred(options | each)


def _centred(choices: Any) -> Any:
    """As every horseshoe was."""
    if not isinstance(choices, dict):
        return choices
    marked = {"centred": True} if choices.get("name") == "horseshoe" else {}
    return {name: _centred(choice) for name, choice in choices.items()} | marked
