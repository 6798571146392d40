"""A plain Python interpreter: the oracle for the tensor executor. It shares no code with it.

A scene is a list with a dictionary of attributes, or None, in each slot. `related[name][i]` is the set of
slots that stand in that relation to slot i.
"""

import math
import re
from collections import Counter
from functools import cache

WIDE = """number plus minus difference at_least at_most not and or most only exclude except unlike
matching larger_than smaller_than looks_largest looks_smallest past_all past_any skip half shared rarest
missing""".split()  # noqa: SIM905
VALUES = {
    "size": "small large",
    "color": "gray red blue green brown purple cyan yellow",
    "material": "rubber metal",
    "shape": "cube sphere cylinder",
}


class Invalid(Exception):
    def __init__(self, step):
        self.step = step


@cache
def parts(token):
    name, argument = re.fullmatch(r"(\w+)(?:\[(\w+)\])?", token).groups()
    return name, argument, *name.partition("_")[::2]


def run(tokens, things, related, centres=None):
    """Each step's result. Raises `Invalid` with the first step that fails, counted from 1."""
    present = {slot for slot, thing in enumerate(things) if thing}
    stack, results = [], []

    def take(kind):
        if not stack or stack[-1][0] != kind:
            raise Invalid(len(results) + 1)
        return stack.pop()[1]

    for token in tokens:
        name, argument, verb, attribute = parts(token)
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
        elif name not in ("less_than", "greater_than"):
            table = wide if name in WIDE or verb in WIDE else everyday
            if (result := table(name, argument, take, things, related, centres)) is None:
                raise Invalid(len(results) + 1)
        else:
            second, first = take("integer"), take("integer")
            result = "boolean", {"less_than": first < second, "greater_than": first > second}[name]
        stack.append(result)
        results.append(result[1])
    if len(stack) != 1 or stack[0][0] in ("set", "object"):
        raise Invalid(max(len(results), 1))
    return results


def everyday(name, argument, take, things, related, centres):
    """The result of an operation that CLEVR lacks, or None if it fails."""
    present, (verb, _, attribute) = {slot for slot, thing in enumerate(things) if thing}, name.rpartition("_")

    def best(members, score):
        return "set", {slot for slot in members if score(slot) == max(map(score, members))}

    def middle(members):
        return [sum(centres[slot][axis] for slot in members) / max(len(members), 1) for axis in (0, 1)]

    if name in ("larger", "smaller"):
        second, first = (things[take("object")]["size"] for _ in "ab")
        return "boolean", (first, second) == (("large", "small") if name == "larger" else ("small", "large"))
    members = take("set")
    counts = Counter(things[slot].get(attribute) for slot in members)
    match verb or name:
        case "outermost":
            return "set", {slot for slot in members if not related[argument][slot] & members}
        case "largest" | "smallest":
            return best(members, lambda slot: things[slot]["size"] == name[:5])
        case "nearest" | "farthest":
            anchors, sign = take("set"), 1 if name == "farthest" else -1
            found = best(members - anchors, lambda slot: sign * math.dist(centres[slot], middle(anchors)))
            return found if anchors else None
        case "central":
            return best(members, lambda slot: -math.dist(centres[slot], middle(present)))
        case "between" if len(members) > 1:
            start = max(
                (centres[slot] for slot in members), key=lambda point: math.dist(point, middle(members))
            )
            end = [2 * mean - point for mean, point in zip(middle(members), start, strict=True)]
            ways = {slot: math.dist(start, centres[slot]) + math.dist(centres[slot], end) for slot in present}
            return "set", {slot for slot in present - members if ways[slot] <= 1.2 * math.dist(start, end)}
        case "others":
            return "set", present - members
        case "alike" | "odd":
            return "set", {
                slot for slot in members if (counts[things[slot][attribute]] > 1) == (verb == "alike")
            }
        case "all":
            return ("boolean", asked <= members) if (asked := take("set")) else None
        case "all_same" if members:
            return "boolean", len(counts) == 1
        case "commonest" if members and list(counts.values()).count(max(counts.values())) == 1:
            return attribute, counts.most_common(1)[0][0]
        case "kinds":
            return "integer", len(counts)
    return None


def wide(name, argument, take, things, related, centres):
    """As `everyday`, for 24 slots and a picture of 480 by 320."""
    present = {slot for slot, thing in enumerate(things) if thing}
    verb, attribute = (name, None) if name in WIDE else name.split("_")
    if verb == "number":
        return "integer", int(argument)
    if verb in ("plus", "minus", "difference", "at_least", "at_most"):
        b, a = take("integer"), take("integer")
        result = {
            "plus": a + b,
            "minus": a - b,
            "difference": abs(a - b),
            "at_least": a >= b,
            "at_most": a <= b,
        }[verb]
        return ("boolean" if verb.startswith("at") else "integer", result) if 0 <= result <= 24 else None
    if verb == "not":
        return "boolean", not take("boolean")
    if verb in ("and", "or"):
        return "boolean", {"and": all, "or": any}[verb]([take("boolean"), take("boolean")])
    if verb == "unlike":
        value = things[take("object")][attribute]
        return "set", {slot for slot in present if things[slot][attribute] != value}
    if verb.endswith("_than"):
        size, wanted = things[take("object")]["size"], verb[:5]
        return "set", {slot for slot in present if size != wanted == things[slot]["size"]}
    members = take("set")
    counts = Counter(things[slot].get(attribute) for slot in members)
    match verb:
        case "most":
            return ("boolean", 2 * len(asked & members) > len(asked)) if (asked := take("set")) else None
        case "only":
            return "boolean", take("set") >= members > set()
        case "except":
            return "set", take("set") - members
        case "exclude":
            return "set", {slot for slot in members if things[slot][attribute] != argument}
        case "matching":
            return "set", {
                slot
                for slot in present
                if any(things[slot][attribute] == things[m][attribute] for m in members - {slot})
            }
        case "looks_largest" | "looks_smallest":
            ordered = sorted(members, key=lambda slot: (things[slot]["size"] == "large", centres[slot][1]))
            return "set", set(ordered[-1:] if verb == "looks_largest" else ordered[:1])
        case "past_all" if members:
            return "set", present.intersection(*(related[argument][slot] for slot in members))
        case "past_any":
            return "set", present & set().union(*(related[argument][slot] for slot in members))
        case "skip":
            return "set", {slot for slot in members if related[argument][slot] & members}
        case "half":
            axis, middle = (0, 240) if argument in ("left", "right") else (1, 160)
            return "set", {
                s for s in members if (centres[s][axis] > middle) == (argument in ("right", "front"))
            }
        case "shared" if len(counts) == 1:
            return attribute, *counts
        case "rarest" if len(counts) > 1 and list(counts.values()).count(min(counts.values())) == 1:
            return attribute, counts.most_common()[-1][0]
        case "missing" if len(absent := set(VALUES[attribute].split()) - counts.keys()) == 1:
            return attribute, *absent
    return None


def label(result):
    return ("no", "yes")[result] if isinstance(result, bool) else str(result)
