"""The figure that every plot is drawn on."""

import io
from typing import Any

import matplotlib.figure
from matplotlib.text import Text

_POWER_OF_TEN = r"$\mathdefault"  # how matplotlib's own tick labels begin


class Figure(matplotlib.figure.Figure):
    """Made without pyplot, so nothing keeps it open. It shows itself in a cell, and `$` is no mathematics."""

    def __init__(self, width: float = 6.4, height: float = 4.0, **options: Any) -> None:
        """In inches."""
        super().__init__((width, height), layout="constrained", **options)

    def draw(self, renderer: Any) -> None:
        for axes in self.axes:
            axes.get_xticklabels(), axes.get_yticklabels()  # they have no text until they are asked for
        for text in self.findobj(Text):
            if "$" in text.get_text() and not text.get_text().startswith(_POWER_OF_TEN):
                text.set_parse_math(False)
        super().draw(renderer)

    def as_bytes(self, form: str, dpi: int) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format=form, dpi=dpi)
        return file.getvalue()

    def png(self, dpi: int = 100) -> bytes:
        return self.as_bytes("png", dpi)

    def _repr_png_(self) -> bytes:
        return self.png()
