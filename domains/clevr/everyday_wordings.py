"""CLEVR's own kinds of question, as people word them."""

from cbns.domains.clevr.everyday_phrases import PhraseWriter, filter_of, finished
from cbns.domains.clevr.questions import Phrase
from cbns.domains.clevr.reader import CLEVR

THERE = "are there|are there|are there in the picture|are in the picture|are pictured|are present|"
THERE += "are in this photo|are in the image|do you see|are shown|are visible|can you see||are in the scene|"
THERE += "appear in this image|can be seen|are there in total|are in this group|exist|are there altogether"
HERE = "||||||||in the picture|in this image|in the photo|here|in this scene|shown|pictured"
_HOW_MANY = (
    "how many|how many|how many|how many|what number of|how many of the|how many of these|how many total"
)


class ClevrWordings(PhraseWriter):
    def _query(self) -> Phrase:
        word = self.name_of(name := self.attribute())
        if self.chance(0.3):
            clause = self.singling_out(0) if self.chance(0.6) else self.qualifier({name}, False, 0)
            noun, what = self.noun({name}, False), self.pick("what|which")
            said = "colored" if name == "color" and self.chance(0.15) else word
            frames = [f"{what} {said} {noun.text} is {clause.text}"] * 2
            if name == "shape" or not noun.tokens:
                frames.append(f"{what} {noun.text if name == 'shape' else word} is {clause.text}")
            if name == "shape" and not noun.tokens:
                frames += [f"what is {clause.text}", f"what's {clause.text}"]
            return Phrase([*finished(clause, noun.tokens), "unique", f"query_{name}"], self.choice(frames))
        tokens, thing = self.one({name})
        frames = [
            f"what {word} is the @|what is the {word} of the @|"
            f"what {word} is the @|what's the {word} of the @|"
            f"there is a @; what {word} is it|there is a @; what is its {word}|the @ is what {word}|"
            f"which {word} is the @|the @ has what {word}|"
            f"what {word} does the @ have|name the {word} of the @|"
            f"tell me the {word} of the @|what is the @'s {word}|"
            f"{word} of the @|there is one @, what {word} is it|"
            f"what {word} is the only @|what type of {word} is the @|which is the {word} of the @"
        ] * 4 + [
            {
                "material": "what is the @ made of|the @ is made of what|what material is the @ made of|"
                "what is the @ made out of|what is the @ made from|there is a @; what is it made of",
                "size": "how big is the @|how large is the @|there is a @; how big is it|how small is the @",
                "shape": "what is the @|what kind of object is the @|what form does the @ have",
                "color": "what color is the @|what color is on the @",
            }[name]
        ]
        text = self.pick(self.choice(frames))
        if self.chance(0.07):
            first, second = self.rng.permutation(CLEVR.attributes[name])[:2]
            options = f"{self.adjective(first)} or {self.adjective(second)}"
            text = f"is the @ {f'a {first} or a {second}' if name == 'shape' else options}"
        return Phrase([*tokens, "unique", f"query_{name}"], text.replace("@", thing))

    def _count(self) -> Phrase:
        if self.chance(0.45):
            tokens, noun, clause = self._subject_and_clause(True)
            be = self.pick("are|are|are there|are there that are|are also")
            be = self.pick("are|have|share|are there of") if clause.startswith("the same") else be
            return Phrase([*tokens, "count"], f"{self.pick(_HOW_MANY)} {noun} {be} {clause}")
        tokens, things = self.some()
        other = (
            "count the @|what is the number of @|number of @|what is the total number of @|count all the @|"
        )
        text = self.pick(other + "there are how many @|tell me how many @ there are")
        text = text if self.chance(0.15) else f"{self.pick(_HOW_MANY)} @ {self.pick(THERE)}"
        return Phrase([*tokens, "count"], text.replace("@", things))

    def _exist(self) -> Phrase:
        if self.chance(0.12):
            clause = self.qualifier((), False, 0)
            if self.chance(0.4):
                filters, said = self.predicate((), False)
                clause = Phrase(["scene", *filters], said)
            start = self.pick(
                "is there anything|is anything|is there something|do you see anything|is something"
            )
            return Phrase([*clause.tokens, "exist"], f"{start} {clause.text}")
        plural = self.chance(0.55)
        if self.chance(0.3):
            tokens, noun, claim = self._subject_and_clause(plural)
            start = (
                "are any|are any of the|are some of the" if plural else "is any|is one|is at least one|is a"
            )
            return Phrase([*tokens, "exist"], f"{self.pick(start)} {noun} {claim}")
        tokens, things = self.some(plural=plural)
        frames = "is there a @|is there a @|is there any @|do you see a @|is a @ present|can you find a @|"
        frames += "is there at least one @|does the image contain a @|is there another @|does a @ exist"
        if plural:
            frames = "are there any @|are there any @|are there @|are any @ present|are any @ visible|"
            frames += "do you see any @|does the picture have any @|any @|is there any @|are there some @"
        return Phrase([*tokens, "exist"], f"{self.pick(frames).replace('@', things)} {self.pick(HERE)}")

    def _subject_and_clause(self, plural: bool) -> tuple[list[str], str, str]:
        noun = self.noun((), plural)
        said = {token.partition("_")[2].partition("[")[0] for token in noun.tokens}
        if self.chance(0.5):
            tokens, text = self.predicate(said, plural)
            return ["scene", *noun.tokens, *tokens], *(noun.text, text)
        clause = self.unexpressed() if self.chance(0.06) else self.qualifier(said, plural, 0)
        return finished(clause, noun.tokens), noun.text, clause.text

    def _verify(self) -> Phrase:
        name = self.attribute()
        thing, others = self.one({name}, 1), set(CLEVR.attributes) - {name}
        if self.chance(0.6):
            filters, said = self.predicate(others, False)
            among = ["scene", *filters]
        else:
            clause = self._anchored("relate", (), 2) if self.chance(0.7) else self.singling_out(2)
            among, said = finished(clause, []), clause.text
        return Phrase(
            [*thing.tokens, *among, "all"], f"is the {thing.text} {said}{' or not' * self.chance(0.04)}"
        )

    def _equal(self) -> Phrase:
        word = self.name_of(name := self.attribute())
        one, other = self.the({name}), self.the({name})
        made = self.pick("made of|made of|made out of|made from|") if name == "material" else ""
        frames = "is {0} {made} the same {word} as {1}|does {0} have the same {word} as {1}|"
        frames += "do {0} and {1} have the same {word}|are {0} and {1} {made} the same {word}|"
        frames += "is the {word} of {0} the same as {1}|there is a {2}; is it {made} the same {word} as {1}|"
        frames += "there is a {2}; does it have the same {word} as {1}|do {0} and {1} share the same {word}|"
        frames += (
            "there is a {2}; is its {word} the same as {1}|is the {word} of {0} the same as that of {1}|"
        )
        frames += "are {0} and {3} {made} the same {word}|does {0} match {1} in {word}"
        text = self.pick(frames).format(
            one.text, other.text, one.text[4:], other.text[4:], word=word, made=made
        )
        return Phrase([*one.tokens, f"query_{name}", *other.tokens, f"query_{name}", f"equal_{name}"], text)

    def _compare(self) -> Phrase:
        one, other = self.some(least=1), self.some(least=1)
        ending, frames = self.choice(
            [
                (
                    "greater_than",
                    "are there more {} than {}|is the number of {} greater than the number of {}|"
                    "are there more {} than there are {}|do the {} outnumber the {}|"
                    "is the number of {} more than the number of {}",
                ),
                (
                    "less_than",
                    "are there fewer {} than {}|is the number of {} less than the number of {}|"
                    "are there less {} than {}|is the number of {} fewer than the number of {}",
                ),
                (
                    "equal_integer",
                    "are there the same number of {} and {}|is the number of {} the same as the number of {}|"
                    "are there an equal number of {} and {}|are there as many {} as {}|"
                    "is there an equal amount of {} and {}|is the number of {} equal to the number of {}",
                ),
            ]
        )
        if self.chance(0.08):
            one, other = self._rivals(self.attribute({"shape"}))
        tokens = [*one.tokens, "count", *other.tokens, "count", ending]
        return Phrase(tokens, self.pick(frames).format(one.text, other.text))

    def _rivals(self, name: str) -> tuple[Phrase, Phrase]:
        """As in "red or blue cubes"."""
        noun, (first, second) = self.noun({"size", "color", "material"}, True), self._two_values(name)
        return (
            Phrase(["scene", filter_of(first), *noun.tokens], self.adjective(first)),
            Phrase(["scene", filter_of(second), *noun.tokens], f"{self.adjective(second)} {noun.text}"),
        )

    def _two_values(self, name: str) -> list[str]:
        return self.rng.permutation(CLEVR.attributes[name])[:2].tolist()

    def _either(self) -> Phrase:
        if self.chance(0.3):
            one, other = self._rivals(self.attribute({"shape"}))
            if self.chance(0.5):
                one, other = self.some(depth=3, least=1), self.some(depth=3, least=1)
            text = f"{self.pick(_HOW_MANY)} {one.text} {self.pick('or|and')} {other.text} {self.pick(THERE)}"
            return Phrase([*one.tokens, *other.tokens, "union", "count"], text)
        noun = self.noun((), True) if self.chance(0.25) else Phrase([], self.pick("objects|things|items"))
        one, other = self.some(least=1), self.some(least=1)
        if self.chance(0.2):
            one, other = (
                Phrase(["scene", *steps], text) for steps, text in (self.predicate((), True) for _ in "ab")
            )
        start = self.pick("how many @ are|what number of @ are|how many @ are there that are|are any @")
        text = f"{start.replace('@', noun.text)} {self.pick('|either')} {one.text} or {other.text}"
        ending = "exist" if start.startswith("are") else "count"
        return Phrase([*one.tokens, *other.tokens, "union", *noun.tokens, ending], text)
