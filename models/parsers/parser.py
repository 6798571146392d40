"""The question parsers: networks from a vocabulary's words to a domain's programs."""

from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.grammar import AnyOrder, Automaton, Grammar
from cbns.models.parsers.paper_transducer import PaperTransducer
from cbns.models.parsers.transducer import Sizes, Transducer


class AttentionParser(Transducer):
    def __init__(
        self, domain: Domain, vocabulary: Vocabulary, sizes: Sizes | None = None, typed: bool = True
    ) -> None:
        super().__init__(len(vocabulary), program_grammar(domain, typed), sizes or Sizes())


class PaperParser(PaperTransducer):
    def __init__(self, domain: Domain, vocabulary: Vocabulary, sizes: Sizes, typed: bool) -> None:
        super().__init__(len(vocabulary), program_grammar(domain, typed), sizes)


def program_grammar(domain: Domain, typed: bool) -> Automaton:
    return Grammar(domain) if typed else AnyOrder(1 + len(domain.tokens), domain.max_steps)
