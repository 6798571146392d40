"""Questions as people write them, with programs. Any phrase may stand in any question."""

import re
from collections.abc import Callable

from cbns.domains.clevr.everyday_phrases import NOT_OBJECTS, filter_of
from cbns.domains.clevr.everyday_wordings import HERE, THERE, ClevrWordings
from cbns.domains.clevr.questions import Phrase
from cbns.domains.clevr.reader import CLEVR, CLEVR_PLUS

_ALL = "all the|all of the|the|the two|all|both|both of the|all three|the 2|these|all of these"
# How often each kind of question comes.
KINDS = {"query": 9, "count": 4, "exist": 2.5, "verify": 1.5, "equal": 3.5, "compare": 3, "either": 2}
KINDS |= {"all": 1.2, "all_same": 1.2, "commonest": 2, "kinds": 0.9, "alike": 0.8, "larger": 0.5}
KINDS |= {"unexpressed": 1.6}
_LONGEST = 30  # steps


class EverydayWriter(ClevrWordings):
    def families(self, count: int) -> list[int]:
        """Positions in `KINDS`."""
        return [list(KINDS).index(self.weighted(**KINDS)) for _ in range(count)]

    def question(self, family: int | None = None) -> Phrase:
        while True:
            kind = self.weighted(**KINDS) if family is None else list(KINDS)[family]
            write: Callable[[], Phrase] = getattr(self, f"_{kind}")
            tokens, text = write()
            if len(tokens) <= _LONGEST:
                return Phrase(tokens, self._tidied(text))

    def _all(self) -> Phrase:
        name = self.attribute()
        things, others = self.some({name}, depth=2), set(CLEVR.attributes) - {name}
        filters, said = self.predicate(others, True)
        text = f"are {self.pick(_ALL)} {things.text} {said}"
        if self.chance(0.25):
            text = f"are the {things.text} {self.pick('all|all|both')} {said}"
        elif self.chance(0.15):
            noun, (filters, said) = self.noun({name}, False), self.predicate(others, False)
            things = Phrase(["scene", *noun.tokens], "")
            text = f"is {self.pick('every|each')} {noun.text} {said}"
        elif self.chance(0.08):
            filters, said = self.predicate((), False)
            things, text = Phrase(["scene"], ""), f"is everything {said}"
        return Phrase([*things.tokens, "scene", *filters, "all"], text)

    def _all_same(self) -> Phrase:
        word = self.name_of(name := self.attribute())
        tokens, things = self.some({name}, depth=2)
        made = self.pick("made of|made out of|made from||") if name == "material" else ""
        frames = (
            f"are # {made} the same {word}|are # {made} the same {word}|are the @ all {made} the same {word}|"
        )
        frames += f"do # have the same {word}|are # of the same {word}|do # share the same {word}|"
        frames += f"are # the same in {word}|are the @ both {made} the same {word}|are # one {word}"
        text = self.pick(frames).replace("#", f"{self.pick(_ALL)} @").replace("@", things)
        return Phrase([*tokens, f"all_same_{name}"], text)

    def _commonest(self) -> Phrase:
        word, what = self.name_of(name := self.attribute()), self.pick("what|which")
        if self.chance(0.3):
            one, other = self._rivals(name)
            if name == "shape" or self.chance(0.5):
                first = Phrase([], "")
                if name == "shape" and self.chance(0.3):
                    first = Phrase(
                        [filter_of(value := self.choice(CLEVR.values[:-3]))], self.adjective(value)
                    )
                one, other = (self._named(first, value) for value in self._two_values(name))
            frames = "are there more {} or {}|are there more {} or more {}|which are there more of, {} or {}|"
            text = self.pick(frames + "are there more {} or are there more {}").format(one.text, other.text)
            return Phrase(
                [*one.tokens, *other.tokens, "union", f"commonest_{name}"], f"{text} {self.pick(HERE)}"
            )
        if self.chance(0.45):
            most = "is most common|occurs the most|is the most common|appears most often|is seen the most|"
            most += "is most represented|occurs most often|"
            most += "is shown the most|is there the most of|appears the most|"
            most += "is most frequent|has the most objects|is most frequently seen|is the most numerous|"
            most += "is represented the most|is used the most|is most prevalent|object is there the most of"
            text = f"{what} {word} {self.pick(most)}"
            if self.chance(0.3):
                text = f"what is the most {self.pick('common|frequent|prevalent|popular')} {word}"
            if self.chance(0.75):
                return Phrase(["scene", f"commonest_{name}"], f"{text} {self.pick(HERE)}")
            tokens, things = self.some({name}, depth=3, least=1)
            return Phrase([*tokens, f"commonest_{name}"], f"{text} {self.pick('among the|of the')} {things}")
        tokens, things = self.some({name}, depth=2)
        most = (
            "the|most of the|the|all the|the two|most|three of the|two of the|all of the|both|the majority of"
        )
        frames = f"what {word} are #|what {word} are #|what is the {word} of #|# are what {word}|"
        frames += f"# share what {word}|{what} {word} is shared by #|{what} {word} do # have"
        frames += "|what are # made of" * 2 * (name == "material")
        return Phrase(
            [*tokens, f"commonest_{name}"], self.pick(frames).replace("#", f"{self.pick(most)} {things}")
        )

    def _named(self, first: Phrase, value: str) -> Phrase:
        is_shape = CLEVR.attribute_of[value] == "shape"
        text = self.adjective(value) + " " + self.pick("objects|things|items|shapes")
        plural = {"cube": "cubes|blocks|squares", "sphere": "spheres|balls"}.get(value, f"{value}s")
        return Phrase(
            ["scene", *first.tokens, filter_of(value)],
            f"{first.text} {self.pick(plural) if is_shape else text}",
        )

    def _kinds(self) -> Phrase:
        word = self.name_of(name := self.attribute())
        words = f"{word}{'e' * word.endswith('sh')}s"
        different = self.pick(f"different {words}|different {words}|distinct {words}|kinds of {words}")
        different = self.pick(
            f"{different}|{different}|types of {words}|unique {words}|different kinds of {word}"
        )
        different = words if name != "shape" and self.chance(0.3) else different
        if self.chance(0.55):
            there = self.pick(THERE + "|are used|are represented")
            return Phrase(["scene", f"kinds_{name}"], f"how many {different} {there}")
        tokens, things = self.some({name}, depth=2, least=1)
        frames = f"# of @ {self.pick(THERE)}|# do the @ have|# are the @|# do the @ come in|# are among the @"
        text = self.pick(frames).replace("#", f"how many {different}").replace("@", things)
        return Phrase([*tokens, f"kinds_{name}"], text)

    def _alike(self) -> Phrase:
        word = self.name_of(name := self.attribute())
        tokens, things = self.some({name}, depth=3)
        ending = self.weighted(exist=4, count=1, shared=1, odd=2, anchored=1.5)
        if ending == "odd":
            least = "occurs the least|is least common|is different from the others|appears only once|"
            text = f"{self.pick('what|which')} {word} {self.pick(least + 'is different than all the rest')}"
            return Phrase(["scene", f"odd_{name}", "unique", f"query_{name}"], text)
        if ending == "anchored":
            anchor, other = self.the({name}, 2), self.pick("any other object|another object|anything else")
            text = self.pick(f"is @ the same {word} as {other}|does @ share its {word} with {other}")
            return Phrase([*anchor.tokens, f"same_{name}", "exist"], text.replace("@", anchor.text))
        frames = {
            "exist": f"are any two @ the same {word}|"
            f"are any of the @ the same {word}|do any @ share a {word}|"
            f"are there two @ of the same {word}|do any two @ have the same {word}|"
            f"are there two @ that are the same {word}",
            "count": f"how many @ are the same {word}|"
            f"how many @ share a {word}|how many @ have the same {word}",
            "shared": f"two @ are the same {word}, what {word} are they|"
            f"there are two @ that are the same {word}, what is that {word}",
        }[ending]
        last = f"commonest_{name}" if ending == "shared" else ending
        return Phrase([*tokens, f"alike_{name}", last], self.pick(frames).replace("@", things))

    def _larger(self) -> Phrase:
        one, other, larger = self.the({"size"}, 2), self.the({"size"}, 2), self.chance(0.55)
        word = self.pick("larger|bigger|taller" if larger else "smaller|smaller|shorter")
        tokens = [*one.tokens, *other.tokens, "larger" if larger else "smaller"]
        return Phrase(tokens, f"is {one.text} {word} than {other.text}")

    def _unexpressed(self) -> Phrase:
        """The rest of the program only gives a guess of the right type."""
        word, other = self.name_of(name := self.attribute()), self.choice(NOT_OBJECTS.split("|"))
        things, thing = self.noun((), True).text, self.noun((), False, 1).text
        some, number = self.noun((), True, 1).text, self.pick("two|three|2|3|four|4|five|5|6")
        rival, second = self.noun((), False, 1).text, self.name_of(self.attribute({name}))
        frames = {
            f"query_{name}": f"what {word} is the {other}|what is the {word} of the {other}|"
            f"what {word} is the {other} of the {thing}|what {word} is not shown|"
            f"what is the {other}|what {word} is not in the picture|what is this|"
            f"which is {self.pick('closer|bigger|larger|smaller')}, the {thing} or the {rival}|"
            f"is the {thing} or the {rival} {self.pick('bigger|larger|closer|smaller')}|"
            f"what {word} are the two objects with the same {second} and {word}|"
            f"which {other} is the {thing} on|"
            f"what is in the {other}",
            "count": f"how many {other}s {self.pick(THERE)}|how many more {things} are there than {some}|"
            f"how many {other}s does the {thing} have|how many {things} have {other}s|count the {other}s|"
            f"how many {word}s are on only one object|"
            f"how far is the {thing} from the {other}|"
            f"how many {self.adjective(self.choice(CLEVR.values))} {other}s",
            "exist": f"is there a {other}|is there more than one {thing}|are there {number} {things}|"
            f"are there any {other}s|are there more than {number} {things}|does the {thing} have a {other}|"
            f"is the {other} {self.predicate((), False).text}|are most of the {things} {some}|"
            f"are the {things} {self.unexpressed().text}|"
            f"is there only one {thing}|"
            f"are the {things} the same {word} and {second}|are most of the {things} the same {word}|"
            f"is the {thing} the only {rival}|are there more {some} than any other {word}|"
            f"are there at least {number} {things}|is this a {other}|is there just one {thing}",
        }
        if self.chance(0.2):
            how = self.pick("|||exactly|more than|at least|only|fewer than|less than")
            return Phrase(["scene", "unexpressed", "exist"], f"are there {how} {number} {things}")
        ending = self.choice(list(frames))
        text = self.choice(frames[ending].split("|"))
        return Phrase(["scene", "unexpressed", *(["unique"] if "_" in ending else []), ending], text)

    def garbled(self) -> Phrase:
        """Known words in an order that means nothing, so that a parser learns to distrust such."""
        (tokens, text), other = self.question(), self.question().text.split()
        words, ending = text.split(), CLEVR_PLUS.token(tokens[-1]).output
        words[2:] = self.rng.permutation([*words[2:], *other[: self.choice((1, 2, 4))]]).tolist()
        last = {"integer": ["count"], "boolean": ["exist"]}.get(ending, ["unique", f"query_{ending}"])
        return Phrase(["scene", "unexpressed", *last], " ".join(words[:16]))

    def _tidied(self, text: str) -> str:
        text = re.sub(r"\ba (?=[aeio])", "an ", " ".join(text.split()))
        if self.chance(0.3):
            text = re.sub(r"(that|which) (is|are) not", r"\1 \2n't", text)
        if self.chance(0.1):
            text = re.sub(r"that (has|is) the same", "that shares the same", text)
        if self.chance(0.02):
            text = f"{self.pick('in this image,|please tell me|in the picture,|can you tell me|so')} {text}"
        if self.chance(0.04):
            text = text.replace(" the ", " ", 1)
        if self.chance(0.02):
            text = text.replace(" than ", " then ")
        return f"{text[0].upper()}{text[1:]}?"
