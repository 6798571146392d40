"""A plain Python interpreter: the oracle for the tensor executor. It shares no code with it.

A scene is a list with a dictionary of attributes, or None, in each slot. `related[name][i]` is the set of
slots that stand in that relation to slot i.
"""

import re


class Invalid(Exception):
    def __init__(self, step):
        self.step = step


def run(tokens, things, related):
    """Each step's result. Raises `Invalid` with the first step that fails, counted from 1."""
    present = {slot for slot, thing in enumerate(things) if thing}
    stack, results = [], []

    def take(kind):
        if not stack or stack[-1][0] != kind:
            raise Invalid(len(results) + 1)
        return stack.pop()[1]

    for token in tokens:
        name, argument = re.fullmatch(r"(\w+)(?:\[(\w+)\])?", token).groups()
        verb, _, attribute = name.partition("_")
        if name == "scene":
            result = "set", present
        elif verb in ("find", "filter"):
            among = present if verb == "find" else take("set")
            result = "set", {slot for slot in among & present if argument in things[slot].values()}
        elif name == "unique":
            members = take("set")
            if len(members) != 1:
                raise Invalid(len(results) + 1)
            result = "object", min(members)
        elif name == "relate":
            result = "set", related[argument][take("object")] & present
        elif name == "shift":
            result = "set", {target for slot in take("set") for target in related[argument][slot]}
        elif verb == "same":
            anchor = take("object")
            value = things[anchor][attribute]
            result = "set", {slot for slot in present - {anchor} if things[slot][attribute] == value}
        elif name == "union":
            result = "set", take("set") | take("set")
        elif name == "intersect":
            result = "set", take("set") & take("set")
        elif name == "count":
            result = "integer", len(take("set"))
        elif name == "exist":
            result = "boolean", bool(take("set"))
        elif name == "is":
            result = "boolean", bool(take("set") & take("set"))
        elif verb == "query":
            result = attribute, things[take("object")][attribute]
        elif verb == "equal":
            result = "boolean", take(attribute) == take(attribute)
        else:
            second, first = take("integer"), take("integer")
            result = "boolean", {"less_than": first < second, "greater_than": first > second}[name]
        stack.append(result)
        results.append(result[1])
    if len(stack) != 1 or stack[0][0] in ("set", "object"):
        raise Invalid(max(len(results), 1))
    return results


def label(result):
    return ("no", "yes")[result] if isinstance(result, bool) else str(result)
