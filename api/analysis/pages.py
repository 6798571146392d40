"""HTML from the macros of `pages.jinja`, which escape whatever a user wrote."""

import base64
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from cbns.results import Result

_ROWS_SHOWN = 8


def render(macro: str, **arguments: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(
        files("cbns.analysis").joinpath("pages.jinja").read_text(encoding="utf-8")
    )
    return str(getattr(template.module, macro)(**arguments))


def result_cell(result: "Result") -> str:
    pairs = list(zip(result, result._observed, strict=True))
    right = [prediction.answer == truth for prediction, truth in pairs if prediction.answer and truth]
    share = f" {sum(right) / len(right):.1%} of {len(right):,} are right." if right else ""
    return render(
        "result_cell",
        headline=f"{repr(result).strip('<>')}.{share}",
        rows=pairs[:_ROWS_SHOWN],
        labelled=any(result._observed),
        more=len(pairs[_ROWS_SHOWN:]),
    )


def embedded(content: bytes, form: str) -> str:
    return f"data:image/{form};base64,{base64.b64encode(content).decode()}"
