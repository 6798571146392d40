"""The `parser=` and `perception=` that a user gives to a method with programs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from cbns.domains.data.vocabulary import FEW_WORDS
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.inference.config import by_name
from cbns.inference.randomness import seeded
from cbns.models.parsers.user_parser import ParserFactory, tried_parser
from cbns.models.perception.user_networks import PerceptionChoice


@dataclass(frozen=True)
class UserNetworks:
    parser: ParserFactory | None
    perception: PerceptionChoice | None

    @classmethod
    def tried(cls, domain: Domain, parser: Any, perception: Any, adapter: Callable, backbone: object) -> Self:
        """Each is refused here if it breaks its protocol, which for perception is the `adapter`'s."""
        with seeded(torch.device("cpu"), "trial"):
            if parser is not None:
                tried_parser(parser, domain, FEW_WORDS)
            if perception is not None:
                adapter(perception, domain)
        if backbone and perception is not None:
            raise InputError("backbone starts the built-in perception, so it cannot go with perception=")
        return cls(parser, copy.deepcopy(perception) if isinstance(perception, nn.Module) else perception)

    @property
    def names(self) -> dict[str, Any]:
        """As the fields of a config."""
        return {"parser": by_name(self.parser), "perception": by_name(self.perception)}
