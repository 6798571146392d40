"""Numbers in a table, with a decimal point or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Iterable

from cbns.executors.errors import InputError

_EITHER = re.compile(r"[1-9]\d?([.,])\d{3}")  # thousands, or three decimals
_GROUPED = re.compile(r"\d{1,3}(?:([.,'\u2019\s])\d{3})(?!\1)(?:[.,]\d*)?")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Those that the table uses beyond doubt."""
    return {mark for text in texts if not _EITHER.fullmatch(text) for mark in re.findall("[.,]", text)[-1:]}


def read_number(text: str, marks: set[str]) -> float:
    """NaN for what is no number. The table's decimal `marks` decide what 1,234 is."""
    text = unicodedata.normalize("NFKC", text)
    if either := _EITHER.fullmatch(text):
        if either[1] == "," and len(marks) != 1:
            raise InputError(
                f"{text!r} is ambiguous; write {text.replace(',', '')} or {text.replace(',', '.')}"
            )
        if marks and either[1] not in marks:
            text = text.replace(either[1], "")
    elif (grouped := _GROUPED.fullmatch(text)) and not re.fullmatch(r"\d+[.,]\d+", text):
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
