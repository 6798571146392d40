"""Tables that follow from a domain, which is frozen, and so need be worked out only once."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from cbns.executors.domain import Domain

Table = TypeVar("Table")


def once_for_a_domain(make: Callable[[Domain], Table]) -> Callable[[Domain], Table]:
    """The table is kept on the domain, as a cached property is. No caller may change it."""
    name = f"{make.__module__}.{make.__name__}"

    @wraps(make)
    def kept(domain: Domain) -> Table:
        if name not in vars(domain):
            vars(domain)[name] = make(domain)
        return vars(domain)[name]

    return kept
