"""What a run was given, in words, so that a comparison can show where it is not like for like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict

from cbns.inference.config import SymbolicOptions
from cbns.inference.randomness import seed_of
from cbns.inference.stages.recipes import recipe_for
from cbns.runs.origin import Origin
from cbns.runs.record import Run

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
        **_own_options(run),
        "recalibration": f"on {calibration.images:,} images" if calibration and applies else None,
        "draws": origin.draws,
        "prediction seed": origin.seed,
        "gold scenes": bool(origin.gold_scenes),
    }


def _supervision(origin: Origin) -> dict[str, object]:
    if not (training := origin.run.training):
        return {}
    given, fitted = training.supervision, origin.fitted
    parts = ("perception",) if origin.run.mac else ("parser", "perception", "joint")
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
    own, seen = run.own_options, run.training and run.training.supervision.perception
    if isinstance(own, SymbolicOptions):
        reworded, typed, runner = own.parts.augmentation, own.parts.grammar, "symbolic executor"
    else:
        reworded = typed = bool(run.modular) and recipe_for(run.domain, own.preset).aided
        runner = "neural modules" if run.modular else ABSENT
    augmented = {"questions": reworded, "images": seen in ("scene labels", "positions and answers")}
    return {
        "augmentation": " and ".join(kind for kind in augmented if augmented[kind]) or None,
        "decoding constraints": "typed grammar" if typed else None,
        "programs run by": runner,
    }


def _own_options(run: Run) -> dict[str, object]:
    options = asdict(run.own_options)
    if parts := options.pop("parts", None):
        options |= {
            name: own for name, own in asdict(parts).items() if name not in ("augmentation", "grammar")
        }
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
