"""Shows the reference builder the constructor that msgspec makes for a `Struct`."""

from typing import Any

import griffe


class StructSignatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        if "__init__" in cls.members or not cls.docstring or "Args:" not in cls.docstring.value:
            return
        if not any(str(base) == "msgspec.Struct" for kind in (cls, *cls.mro()) for base in kind.bases):
            return
        kind = griffe.ParameterKind.positional_or_keyword
        fields = [
            griffe.Parameter(field.name, annotation=field.annotation, kind=kind, default=field.value)
            for field in cls.members.values()
            if field.is_attribute and "instance-attribute" in field.labels
        ]
        parameters = griffe.Parameters(griffe.Parameter("self", kind=kind), *fields)
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
