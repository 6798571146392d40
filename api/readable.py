"""A prediction as text for a person."""

from cbns.inference.prediction import Prediction, Step

_MOST_NAMED = 3


def readable(prediction: Prediction) -> str:
    names = {
        thing.slot: f"{' '.join(thing.attributes.values()) or 'the place'}{_at(thing.centre)}"
        for thing in prediction.objects
    }
    width = max((len(step.operation) for step in prediction.steps), default=0)
    lines = [
        f"answer      {prediction.answer}{' (a guess)' if prediction.abstain else ''}",
        f"confidence  {prediction.confidence:.3f}",
        f"p_valid     {prediction.p_valid:.3f}",
        *([] if prediction.paper_score is None else [f"paper_score {prediction.paper_score:.3f}"]),
        *([f"abstains    {prediction.reason}"] if prediction.abstain else []),
        *([f"program     {prediction.program}"] if prediction.program else []),
        *(
            f"{number:4}  {step.operation:{width}}  {step.agreement:4.0%}  {_result(step, names)}"
            for number, step in enumerate(prediction.steps, 1)
        ),
    ]
    return "\n".join(lines)


def _result(step: Step, names: dict[int, str]) -> str:
    if isinstance(step.result, str):
        return step.result
    slots = (step.result,) if isinstance(step.result, int) else step.result
    if len(slots) > _MOST_NAMED:
        return f"{len(slots)} places" if any(slot not in names for slot in slots) else f"{len(slots)} objects"
    return "; ".join(names.get(slot, "an empty cell") for slot in slots) or "nothing"


def _at(centre: tuple[float, float] | None) -> str:
    return "" if centre is None else f" at ({centre[0]:.0f}, {centre[1]:.0f})"
