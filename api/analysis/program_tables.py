"""What a parser says of a split's questions: the programs that it vouches for, and those that it asks for."""

from collections.abc import Collection
from numbers import Integral

import pandas as pd

from cbns.domains.data.splits import Split
from cbns.domains.data.text import Words
from cbns.executors.errors import InputError
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.stages.active_learning import suggestions
from cbns.inference.stages.selection import SELECTED, select_programs


def selection_table(predictive: CBNSPredictive, split: Split, count: int | None) -> pd.DataFrame:
    asked, count = [question.words for question in split], None if count is None else _whole(count)
    choices = select_programs(predictive.model, asked, predictive.beams(asked), count)
    return pd.DataFrame(
        {
            "question_index": question.index,
            "question": question.text,
            "program": str(best.program),
            "probability": best.probability,
            "log_calibrated": best.log_calibrated,
            "program_confidence": best.confidence,
            "agreement_loss": best.agreement_loss,
            "selected": verdict == SELECTED,
            "reason": None if verdict == SELECTED else verdict,
        }
        for question, (best, verdict) in zip(split, choices, strict=True)
    )


def suggestion_table(
    predictive: CBNSPredictive, split: Split, count: int, taught: Collection[Words]
) -> pd.DataFrame:
    """Its index is the row in `split`. A question that is asked several times stands once."""
    first: dict[Words, int] = {}
    for row, question in enumerate(split):
        first.setdefault(question.words, row)
    chosen = suggestions(predictive, [words for words in first if words not in taught], _whole(count))
    rows = pd.Index([first[suggestion.words] for suggestion in chosen], dtype=int, name="row")
    columns = {
        "question_index": [split[row].index for row in rows],
        "question": [split[row].text for row in rows],
        "program": [str(suggestion.program) for suggestion in chosen],
        "doubt": [suggestion.doubt for suggestion in chosen],
        "unknown_words": [" ".join(suggestion.unknown_words) for suggestion in chosen],
    }
    return pd.DataFrame(columns, rows)


def _whole(count: object) -> int:
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"count must be a whole number above 0, not {count!r}")
    return int(count)
