"""What a run was given, in words, so that a comparison can show where it is not like for like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cbns.inference.randomness import seed_of
from cbns.models.program_model import PROGRAM_LAYERS
from cbns.runs.origin import Origin
from cbns.runs.record import Run

ABSENT, UNKNOWN = "n/a", "not known"
_SEED_DEPENDENT = ("seeds", "refit seeds", "which programs")
_RESERVE_DEPENDENT = ("which images", "answers given", "labelled images")


@dataclass(frozen=True)
class _Selection:
    """Some of the data. Equal ones get the same number in a table."""

    digest: int


def conditions_table(methods: Mapping[str, Sequence[Origin]]) -> dict[str, list[str]]:
    """For each condition, a cell for each method. Where its runs differ, the cell lists their values."""
    given = [[_conditions(origin) for origin in origins] for origins in methods.values()]
    if_lacking = [ABSENT if origins[0].record else UNKNOWN for origins in methods.values()]
    table = {}
    for name in dict.fromkeys(name for runs in given for run in runs for name in run):
        numbers: dict[_Selection, int] = {}
        table[name] = [
            ", ".join(dict.fromkeys(_text(run.get(name, lacking), numbers) for run in runs))
            for runs, lacking in zip(given, if_lacking, strict=True)
        ]
    return table


def apart_from_seed(origin: Origin) -> tuple[object, ...]:
    """Equal for runs that differ only in their seed."""
    reserved = origin.state.training and origin.state.training.options.calibration_images
    by_seed = _SEED_DEPENDENT + _RESERVE_DEPENDENT if reserved else _SEED_DEPENDENT
    return tuple((name, value) for name, value in _conditions(origin).items() if name not in by_seed)


def _conditions(origin: Origin) -> dict[str, object]:
    if not (run := origin.record):
        return {"method": origin.method, "seeds": str(origin.training_seed)}
    calibration = origin.state.calibration and origin.state.calibration.record
    applies = calibration and not calibration.misfit(origin.draws, origin.gold_scenes)
    return {
        "method": run.method,
        **_supervision(origin),
        "backbone": run.options.backbone,
        **origin.aids,
        "prior": run.options.prior,
        "guide": run.options.guide or "point weights",
        "KL weight": run.options.kl_weight if run.options.guide else ABSENT,
        **{f"the {part} prior's fingerprint": f"{value:.4g}" for part, value in run.own_priors.items()},
        "refitted": _refitted(run),
        **({"refit seeds": str(run.refit.seed)} if run.refit and run.refit.layers else {}),
        **_settings(run.settings),
        "recalibration": f"on {calibration.images:,} images" if calibration and applies else None,
        "draws": origin.draws,
        "prediction seed": origin.seed,
        "gold scenes": bool(origin.gold_scenes),
    }


def _supervision(origin: Origin) -> dict[str, object]:
    if not (training := origin.run.training):
        return {}
    given, fitted = training.supervision, origin.state.fitted
    return {
        "seeds": str(training.options.seed),
        "programs": given.programs,
        "which programs": _Selection(seed_of(given.questions, given.program_rows)),
        "programs read by the prior": given.unaligned_programs,
        "scene labels": given.perception == "scene labels",
        "object positions": given.perception in ("scene labels", "positions and answers"),
        "scenes for the parser": given.parser_scenes,
        "labelled images": "not recorded" if given.labelled_images is None else given.labelled_images,
        "answers given": "not recorded" if given.answers is None else given.answers,
        "training images": len(fitted.images) if fitted else "not recorded",
        "which images": _Selection(seed_of(sorted(fitted.images.tolist()))) if fitted else "not recorded",
        "stages finished": "all" if training.finished else f"up to {[*training.stages][-1]}",
    }


def _refitted(run: Run) -> str | None:
    if not (refit := run.refit):
        return None
    first = refit.fitted_with
    fit = (
        f"{first.prior or 'flat'}, {first.guide}, KL weight {first.kl_weight:g}"
        if first.guide
        else "point weights"
    )
    if not refit.layers or not run.training:
        return f"fixed at the means, on features from {fit}"
    some = f" on {refit.examples:,} examples" if refit.examples else ""
    some += f" of new data with {refit.new_data.questions:,} questions" if refit.new_data else ""
    some += f", only {', '.join(refit.chosen)}" if refit.chosen else ""
    asked = f"in {refit.steps:,} steps" if refit.steps else "until settled"
    return f"{asked}{some}, on features from {fit}"


def _settings(settings: Mapping[str, Any]) -> dict[str, object]:
    """A group, such as the parts, is spread out. The aids already say what two of the parts do."""
    flat: dict[str, object] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {name: value["called"]} if value.get("name") == "custom" else _settings(value)
        elif name not in ("augmentation", "grammar") and not (value is None and name in PROGRAM_LAYERS):
            flat[name.replace("_", " ")] = str(value) if isinstance(value, list) else value
    return flat


def _text(value: object, numbers: dict[_Selection, int]) -> str:
    match value:
        case _Selection():
            return f"set {numbers.setdefault(value, len(numbers) + 1)}"
        case None:
            return "none"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:g}"
    return str(value)
