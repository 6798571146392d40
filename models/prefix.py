"""Names the sites of one part of a model."""

from typing import Any

from pyro.poutine.messenger import Messenger


class Prefixed(Messenger):
    """Pyro's own `scope` gives a repeated name a number, and joins with a slash."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def _pyro_sample(self, msg: Any) -> None:
        msg["name"] = self.prefix + msg["name"]
