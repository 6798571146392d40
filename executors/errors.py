"""The one exception that means a mistake in what the user gave."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, question or option cannot be used. The message is one line that names the cause."""


class PastLimit(InputError):
    """Input that is larger than a stated limit. It is refused, even where other faults are skipped."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    return InputError(f"unknown {kind} {name!r} (known: {', '.join(known) or 'none'})")


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefix any `InputError` from the block with the file or row that it is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


@contextmanager
def naming_the_file(path: object) -> Iterator[None]:
    """A full disk raises an error that names none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
