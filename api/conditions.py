"""What a run was given, in words, so that a comparison can show where it is not like for like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict

from cbns.inference.randomness import seed_of
from cbns.inference.recipes import recipe_for
from cbns.origin import Origin
from cbns.runs import Run

ABSENT = "n/a"
_SEED_DEPENDENT = ("seeds", "refit seeds", "which programs")
_RESERVE_DEPENDENT = ("which images", "answers given", "labelled images")


@dataclass(frozen=True)
class _Selection:
    """Some of the data. Equal ones get the same number in a table."""

    digest: int


def conditions_table(methods: Mapping[str, Sequence[Origin]]) -> dict[str, list[str]]:
    """For each condition, a cell for each method. Where its runs differ, the cell lists their values."""
    given = [[_conditions(origin) for origin in origins] for origins in methods.values()]
    table = {}
    for name in dict.fromkeys(name for runs in given for run in runs for name in run):
        numbers: dict[_Selection, int] = {}
        table[name] = [
            ", ".join(dict.fromkeys(_text(run.get(name, ABSENT), numbers) for run in runs)) for runs in given
        ]
    return table


def apart_from_seed(origin: Origin) -> tuple[object, ...]:
    """Equal for runs that differ only in their seed."""
    reserved = origin.run.training and origin.run.training.options.calibration_images
    by_seed = _SEED_DEPENDENT + _RESERVE_DEPENDENT if reserved else _SEED_DEPENDENT
    return tuple((name, value) for name, value in _conditions(origin).items() if name not in by_seed)


def training_seed(origin: Origin) -> int:
    return origin.run.training.options.seed if origin.run.training else 0


def _conditions(origin: Origin) -> dict[str, object]:
    run, calibration = origin.run, origin.calibration and origin.calibration.record
    applies = calibration and not calibration.misfit(origin.draws, origin.gold_scenes)
    return {
        "method": run.method,
        **_supervision(origin),
        "backbone": run.options.backbone,
        **_aids(run),
        "prior": run.options.prior,
        "guide": run.options.guide or "point weights",
        "KL weight": run.options.kl_weight if run.options.guide else ABSENT,
        **{f"the {part} prior's fingerprint": f"{own:.4g}" for part, own in run.own_priors.items()},
        "refitted": _refitted(run),
        **({"refit seeds": str(run.refit.seed)} if run.refit and run.refit.layers else {}),
        **_named(asdict(run.modular) if run.modular else {}),
        "recalibration": f"on {calibration.images:,} images" if calibration and applies else None,
        "draws": origin.draws,
        "prediction seed": origin.seed,
        "gold scenes": bool(origin.gold_scenes),
    }


def _supervision(origin: Origin) -> dict[str, object]:
    if not (training := origin.run.training):
        return {}
    given, fitted = training.supervision, origin.fitted
    parts = ("parser", "perception", "joint") if origin.run.modular else ("parser", "perception")
    return {
        "seeds": str(training.options.seed),
        "programs": given.programs,
        "which programs": _Selection(seed_of(given.questions, given.program_rows)),
        "programs read by the prior": given.unaligned_programs,
        "scene labels": given.perception == "scene labels",
        "labelled images": "not recorded" if given.labelled_images is None else given.labelled_images,
        "answers given": "not recorded" if given.answers is None else given.answers,
        "training images": len(fitted.images) if fitted else "not recorded",
        "which images": _Selection(seed_of(sorted(fitted.images.tolist()))) if fitted else "not recorded",
        **{f"{part} steps": getattr(training.options, f"{part}_steps") or "default" for part in parts},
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
    steps = max(layer.steps for layer in run.training.random_layers.values())
    some = f" on {refit.examples:,} examples" if refit.examples else ""
    return f"in {steps:,} steps{some}, on features from {fit}"


def _aids(run: Run) -> dict[str, object]:
    aided = not run.modular or recipe_for(run.domain, run.modular.preset).aided
    labelled = run.training and run.training.supervision.perception == "scene labels"
    return {
        "augmentation": "questions and images" if labelled else "questions" if aided else None,
        "decoding constraints": "typed grammar" if aided else None,
        "programs run by": "neural modules" if run.modular else "symbolic executor",
    }


def _named(options: Mapping[str, object]) -> dict[str, object]:
    return {name.replace("_", " "): value for name, value in options.items()}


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
