"""Two misreadings that are doubted in a domain with the everyday operations, but without the wide ones."""

import re

from jaxtyping import Bool, Int
from torch import Tensor

from cbns.domains.data.text import Words
from cbns.executors.domain import Domain
from cbns.inference.predictive.drawn import steps_of

_PICK_ONE = ("outermost", "nearest", "farthest", "central")
_DIFFERENCE = re.compile(r"\bhow (many|much) (more|fewer|less)\b.* than\b")


def asks_for_difference(domain: Domain, question: Words) -> bool:
    """Where nothing subtracts, a parser is apt to read "how many more A than B" as the sum."""
    admits_gaps = "unexpressed" in domain.operations and "minus" not in domain.operations
    return admits_gaps and bool(_DIFFERENCE.search(" ".join(question)))


def counts_one(domain: Domain, programs: Int[Tensor, "... steps"]) -> Bool[Tensor, "..."]:
    """Without `half`, "How many are on the left?" is read as the count of the leftmost, which is always 1."""
    picks = steps_of(domain, programs, () if "half" in domain.operations else _PICK_ONE)
    return (picks & steps_of(domain, programs, ("count", "exist")).roll(-1, -1)).any(-1)
