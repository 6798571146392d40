"""Checks the package's shape annotations at each call. Other annotations are left to mypy."""

import functools
import importlib
import inspect
import pkgutil
import typing

from beartype.door import is_bearable
from jaxtyping import AbstractArray, jaxtyped


class ShapeError(BaseException):
    """No `Exception`, so that nothing in the package can take it for a user's mistake."""


def check_package(package):
    names = [found.name for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    classes = {one for module in modules for one in vars(module).values() if inspect.isclass(one)}
    for holder in [*modules, *(one for one in classes if one.__module__ in names)]:
        for name, member in list(vars(holder).items()):
            wraps = isinstance(member, classmethod | staticmethod)
            function = member.__func__ if wraps else member
            if inspect.isfunction(function) and function.__module__ in names and _shapes(function):
                setattr(holder, name, type(member)(checked(function)) if wraps else checked(function))


@functools.cache
def checked(function):
    signature, hints = inspect.signature(function), _shapes(function)

    def require(name, value):
        if name in hints and not is_bearable(value, hints[name]):
            found = f"{value.dtype} {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)[:80]
            raise ShapeError(
                f"{function.__module__}.{function.__qualname__}: {name} is {found}, not {hints[name]}"
            )

    @functools.wraps(function)
    def call(*arguments, **named):
        with jaxtyped("context"):  # in which one axis name is one size
            for name, value in signature.bind(*arguments, **named).arguments.items():
                require(name, value)
            require("return", result := function(*arguments, **named))
        return result

    return call


def _shapes(function):
    starred = inspect.getfullargspec(inspect.unwrap(function))[1:3]
    hints = getattr(function, "__annotations__", {})
    return {name: hint for name, hint in hints.items() if _has_shape(hint) and name not in starred}


def _has_shape(hint):
    return (inspect.isclass(hint) and issubclass(hint, AbstractArray)) or any(
        map(_has_shape, typing.get_args(hint))
    )
