"""The parts of CBNS that can be switched on and off, which also make its symbolic baselines."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import asdict, replace

from cbns.executors.errors import InputError, unknown

AnswerLoss = Literal["off", "labelled", "all", "reinforce"]
WIDEST_BEAM = 100
IMAGINARY_DRAWS = 0.5
# The prior chance that a question does not fit its image. Below this `p_valid`, that is likelier than not.
LOW_P_VALID = 0.05
LEAST_RIVAL = 0.001  # when it is on; the only number that the paper preset leaves off
_WORDS = dict.fromkeys(("on", "yes", "true"), True) | dict.fromkeys(("off", "no", "false"), False)


class Parts(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which parts of the CBNS paper are on, and their weights, as `model.parts` shows them.

    Change them with the `parts` argument of `CBNS`. The defaults here are those of runs in formats 1 to 3,
    which record no parts. Each method and preset has its own.

    Attributes:
        published_size: Whether the parser has the published sizes and schedule, which take hours on a CPU.
        augmentation: Whether the labelled questions are also reworded.
        grammar: Whether the parser can give only well-typed programs.
        reconstructor: The weight of Eq. 4.
        agreement: The weight of Eq. 5.
        answer_loss: Whose answers teach the parser: `"off"`, the `"labelled"` questions, `"all"` the others,
            or those by `"reinforce"`.
        voting: Whether the answer is the commonest of all draws. Otherwise the best program runs on the
            likeliest scene.
        averaging: Whether Eq. 8 is used. Otherwise the beam is searched under the mean weights.
        beam: The width of the beam.
        calibrated_ranking: Whether Eq. 9 ranks the beam's programs.
        variance_floor: What is added to Eq. 9's variance.
        program_confidence: The exponent of Eq. 10.
        selection: The share of Algorithm 1's agreed programs that is kept. At 0, training takes every parse
            that is 90% sure instead.
        least_rival: A candidate with a lower probability is left out of Algorithm 1's rankings.
        curriculum: Whether perception first learns from the shorter programs and emptier scenes.
        concept_confidence: Whether Eq. 12 weighs the concepts.
        pasting: Whether located images also get objects of other images, half hidden behind their own.
        rough_images: Whether labelled images are also seen blurred, noisy and heavily compressed.
        familiarity: Whether an image gets an abstention if its background, detail, colour or border is unlike
            those of training. `unknown_objects` takes its place.
        unknown_objects: Whether perception learns to mark an object of no known kind. An answer that depends
            on one is never sure.
        framing: Whether cropped, padded and captioned images are learned, and each is seen at its own scale.
        checking: Whether a reconstructor checks that each drawn program explains the question's words.
        readings: Whether "the cube" may fit several, each of which is then a reading of the question.
        corpus: Whether the parser trains as suits many thousands of programs: with no dropout, at a
            higher rate, and on larger batches of like length.
        imaginary_draws: The weight of the draws that are spread over all answers, beside the real ones.
        least_p_valid: Below this `p_valid`, the model abstains.

    Example:
        ```python
        print(cbns.CBNS(data.domain, parts={"beam": 5}).parts.beam)
        ```
    """

    published_size: bool = False
    augmentation: bool = True  # of the labelled questions
    grammar: bool = True
    reconstructor: float = 0.0  # the weight of Eq. 4
    agreement: float = 0.0  # the weight of Eq. 5
    answer_loss: AnswerLoss = "off"
    voting: bool = True  # among all draws; otherwise the best program runs on the likeliest scene
    averaging: bool = True  # Eq. 8; otherwise the beam is searched under the mean weights
    beam: int = 3
    calibrated_ranking: bool = True  # Eq. 9
    variance_floor: float = 0.1  # added to Eq. 9's variance
    program_confidence: float = 2.0  # the exponent of Eq. 10
    selection: float = 0.0  # Algorithm 1's N_a, as a share of the programs on which its rankings agree
    least_rival: float = 0.0  # a candidate with a lower probability has no place in those rankings
    curriculum: bool = False
    concept_confidence: bool = True  # whether Eq. 12 weighs the concepts
    pasting: bool = True
    rough_images: bool = False  # whether labelled images are also seen blurred, noisy and heavily compressed
    familiarity: bool = False  # whether an image unlike those of training gets an abstention
    unknown_objects: bool = False
    framing: bool = False
    checking: bool = False
    readings: bool = False
    corpus: bool = False
    imaginary_draws: float = IMAGINARY_DRAWS  # spread over all answers, beside the real ones
    least_p_valid: float = LOW_P_VALID  # for an answer that is no abstention

    def changed(self, changes: "Mapping[str, Any] | Parts | None") -> "Parts":
        """False switches a part off. True keeps its value, or if it is off takes the paper preset's."""
        if isinstance(changes, Parts):
            return changes
        if not isinstance(changes, Mapping | None):
            raise InputError(f"parts is a dictionary such as {{'agreement': False}}, not {changes!r}")
        named = {part_named(name): value for name, value in (changes or {}).items()}
        return replace(self, **{name: _setting(name, value, self) for name, value in named.items()})


PAPER = Parts(
    published_size=True,
    augmentation=False,
    grammar=False,
    reconstructor=0.1,
    agreement=0.01,
    answer_loss="labelled",
    voting=False,
    selection=0.7,  # 45,000 of 64,000
    curriculum=True,
)


def part_named(given: object) -> str:
    name = "_".join(str(given).lower().replace("-", " ").split())
    if name not in Parts.__struct_fields__:
        raise unknown("part", given, Parts.__struct_fields__)
    return name


def _setting(name: str, given: Any, parts: Parts) -> Any:
    value = given.item() if hasattr(given, "item") else given
    if isinstance(value, str):
        value = _WORDS.get(text := value.strip().lower(), text)
    on = asdict(replace(PAPER, least_rival=LEAST_RIVAL))[name]
    if isinstance(on, bool):
        if value not in (True, False, "0", "1"):
            raise InputError(f"the part {name} is on or off, not {given!r}")
        return bool(int(value))
    if isinstance(value, bool):
        now = getattr(parts, name)
        off = {"answer_loss": "off", "beam": 1, "least_p_valid": 1e-9}.get(name, 0.0)
        return (on if now == off else now) if value else off
    if name == "answer_loss":
        if value not in get_args(AnswerLoss):
            raise unknown("answer loss", given, get_args(AnswerLoss))
        return value
    return _number(name, value)


def _number(name: str, given: Any) -> float:
    try:
        value = float(given) if isinstance(given, str | Real) else math.nan
    except ValueError:
        value = math.nan
    fits, wanted = {
        "beam": (value in range(1, WIDEST_BEAM + 1), f"a whole number from 1 to {WIDEST_BEAM}"),
        "least_p_valid": (0 < value < 1, "a share above 0 and below 1"),
        "selection": (0 <= value <= 1, "a share from 0 to 1"),
    }.get(name, (0 <= value < math.inf, "a number of 0 or more"))
    if not fits:
        raise InputError(f"the part {name} is on, off or {wanted}, not {given!r}")
    return int(value) if name == "beam" else value
