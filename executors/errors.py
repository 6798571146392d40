"""The one exception that means a mistake in what the user gave."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """A file, question or option cannot be used. The message is one line that names the cause.

    Example:
        ```python
        try:
            cbns.load("no-such-folder")
        except cbns.InputError as error:
            print(error)
        ```
    """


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


@contextmanager
def first_call(kind: str, hint: str) -> Iterator[None]:
    """For trying out a user's code. The error that it raised stays attached as the cause."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}".removesuffix(": ")
        raise InputError(f"the {kind} failed when it was first called ({cause}). {hint}") from error


def require_shape(what: str, tensor: Any, shape: Sequence[int | str]) -> None:
    """An axis that is given by its name may have any size."""
    came = getattr(tensor, "shape", None) if hasattr(tensor, "requires_grad") else None
    if (
        came is None
        or len(came) != len(shape)
        or any(size != wanted for size, wanted in zip(came, shape, strict=True) if isinstance(wanted, int))
    ):
        found = type(tensor).__name__ if came is None else f"one of the shape {tuple(came)}"
        raise InputError(f"{what} must be a tensor of the shape ({', '.join(map(str, shape))}), not {found}")
