"""A prediction as text for a person."""

from cbns.executors.programs import SIGNATURES
from cbns.inference.predictive.prediction import INVALID, Prediction, Step

_MOST_NAMED, _RUNNERS_UP, _MOST_COUNTS = 3, 3, 12
_SOURCES = [name for name, signature in SIGNATURES.items() if not signature.inputs and name != "number"]


def readable(prediction: Prediction) -> str:
    width = max((len(step.operation) for step in prediction.steps), default=0)
    lines = [
        f"answer      {prediction.answer}{' (a guess)' if prediction.abstain else ''}",
        f"confidence  {prediction.confidence:.3f}",
        *(
            [f"runners-up  {others}"]
            if (others := runners_up(prediction)) and not prediction.interval
            else []
        ),
        *_distribution(prediction),
        f"p_valid     {prediction.p_valid:.3f}",
        *([] if prediction.paper_score is None else [f"paper_score {prediction.paper_score:.3f}"]),
        *([f"abstains    {prediction.reason}"] if prediction.abstain else []),
        *([f"program     {prediction.program}"] if prediction.program else []),
        *(
            f"{number:4}  {step.operation:{width}}  {step.agreement:4.0%}  {step_result(prediction, step)}"
            for number, step in enumerate(prediction.steps, 1)
        ),
    ]
    if (weakest := weakest_step(prediction)) is not None:
        lines.append(f"weakest     step {weakest + 1}, {prediction.steps[weakest].operation}")
    return "\n".join(lines)


def _distribution(prediction: Prediction) -> list[str]:
    """Of a count, over its interval."""
    if prediction.interval is None:
        return []
    low, high = prediction.interval
    counts = [count for count in map(str, range(low, high + 1)) if count in prediction.probabilities]
    shown = sorted(sorted(counts, key=prediction.probabilities.__getitem__)[-_MOST_COUNTS:], key=int)
    return [
        f"interval    {low} to {high}, with 90% or more",
        f"counts      {', '.join(f'{count}: {prediction.probabilities[count]:.2f}' for count in shown)}",
    ]


def runners_up(prediction: Prediction) -> str:
    """Lowered as much as the answer was, or one of them could seem to beat an abstention's guess."""
    others = dict(prediction.probabilities)
    chosen = others.pop(prediction.answer or "", 0)
    factor = prediction.confidence / chosen if chosen > prediction.confidence else 1
    return ", ".join(
        f"{answer} at {chance * factor:.3f}" for answer, chance in [*others.items()][:_RUNNERS_UP]
    )


def weakest_step(prediction: Prediction) -> int | None:
    """The one that failed, or else the one that keeps the least of the agreement that it was handed."""
    kept, before = [], 1.0
    for step in prediction.steps:
        before = 1.0 if step.operation.partition("[")[0] in _SOURCES else before
        kept.append(-1 if step.result == INVALID else step.agreement / before if before else 1)
        before = step.agreement
    return kept.index(min(kept)) if min(kept, default=1) < 1 else None


def step_result(prediction: Prediction, step: Step, placed: bool = True) -> str:
    names = {
        thing.slot: f"{' '.join(thing.attributes.values()) or 'the place'}"
        + _at(thing.centre if placed or not thing.attributes else None)
        for thing in prediction.objects
    }
    for thing, box in zip(prediction.objects, prediction.boxes or (), strict=False):
        # An attribute that the question does not ask about would show only one of many doubtful draws.
        (_, kind), *others = thing.attributes.items()
        asked = [value for name, value in others if f"query_{name}" in prediction.program]
        names[thing.slot] = " ".join([*asked, kind]) + (
            _at(thing.centre if placed else None) if box else ", undetected"
        )
    if isinstance(step.result, str):
        return step.result
    slots = (step.result,) if isinstance(step.result, int) else step.result
    if len(slots) > _MOST_NAMED:
        return f"{len(slots)} places" if any(slot not in names for slot in slots) else f"{len(slots)} objects"
    return "; ".join(names.get(slot, "an empty cell") for slot in slots) or "nothing"


def _at(centre: tuple[float, float] | None) -> str:
    return "" if centre is None else f" at ({centre[0]:.0f}, {centre[1]:.0f})"
