"""A parser for many classes. It knows none by name, and points at the question's first, second or third."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.domains.data.naming import NamingVocabulary, Sort
from cbns.domains.data.vocabulary import UNKNOWN
from cbns.executors.domain import END, Domain
from cbns.executors.grammar import Grammar
from cbns.models.bayesian import RandomHead
from cbns.models.parsers.transducer import Memory, Sizes, State, Transducer

POINTERS = 4  # the mentions of one question that a program can use
_UNMENTIONED = -50.0  # the logit of a token that the question does not name


class PointingHead(RandomHead):
    """Its features end with the mentions' tokens, and it scores the `plain` tokens and each mention."""

    plain: Int[Tensor, "plain"]
    start: Tensor | None = None

    def __init__(self, inputs: int, hidden: int, plain: list[int], tokens: int) -> None:
        super().__init__(inputs, hidden, len(plain) + POINTERS)
        self.tokens = tokens
        self.register_buffer("plain", torch.tensor(plain), persistent=False)

    def initial_weight(self) -> Float[Tensor, "hidden inputs"]:
        return super().initial_weight() if self.start is None else self.start.clone()

    def forward(self, features: Tensor, weight: Tensor) -> Float[Tensor, "... tokens"]:
        return self._by_token(super().forward(features[..., :-POINTERS], weight), features)

    def paired(self, features: Tensor, weight: Tensor) -> Float[Tensor, "... tokens"]:
        return self._by_token(super().paired(features[..., :-POINTERS], weight), features)

    def _by_token(
        self, logits: Float[Tensor, "... choices"], features: Tensor
    ) -> Float[Tensor, "... tokens"]:
        rows, mentioned = logits.shape[:-1], features[..., -POINTERS:].long()
        places = torch.cat([self.plain.expand(*rows, -1), mentioned.expand(*rows, -1)], -1)
        # The spare last place takes the pointers that have nothing to point at.
        every = logits.new_full((*rows, self.tokens + 1), _UNMENTIONED)
        return every.scatter_reduce(-1, places, logits, "amax")[..., :-1]


class PointingParser(Transducer):
    """A mention is embedded by its sort and its turn, so the weights do not grow with the classes."""

    token_of: Int[Tensor, "words"]
    sort_of: Int[Tensor, "words"]
    choice_of: Int[Tensor, "tokens"]

    def __init__(self, domain: Domain, vocabulary: NamingVocabulary, sizes: Sizes) -> None:
        ids = {token.text: number for number, token in enumerate(domain.tokens, END + 1)}
        pointed, tokens = [ids[one.token] for one in vocabulary.mentions], len(ids) + 1
        plain, words = sorted(set(range(tokens)) - set(pointed)), vocabulary.first_mention
        # Dropout would garble the mentions, which travel to the head among the features.
        sizes = sizes._replace(dropout=0)
        super().__init__(words + len(Sort) * POINTERS, Grammar(domain), sizes, len(plain) + POINTERS)
        self.first_mention, self.head = words, PointingHead(*self.head.weight_shape[::-1], plain, tokens)
        self.embed_stack = nn.Embedding(1, sizes.embedding)  # as a grammar's states differ by domain
        self.words, self.choices = (
            vocabulary.words,
            [domain.tokens[one - 1].text if one else "" for one in plain],
        )
        tables = {
            "token_of": [tokens] * words + pointed,
            "sort_of": [0] * words + [one.sort for one in vocabulary.mentions],
            "choice_of": [plain.index(token) if token in plain else -1 for token in range(tokens)],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)

    @torch.no_grad()
    def start_from(self, other: "PointingParser", weight: Float[Tensor, "hidden inputs"]) -> None:
        """Takes what a parser of another domain has learned, for each word and token that both have."""
        ours, theirs = (
            {"embed_word": [*range(UNKNOWN + 1), *one.words, *range(-len(Sort) * POINTERS, 0)]}
            | dict.fromkeys(("embed_token", "head.output"), (*one.choices, *range(POINTERS)))
            for one in (self, other)
        )
        for name, tensor in self.named_parameters():
            source, layer = other.get_parameter(name), name.rpartition(".")[0]
            if layer not in ours:
                tensor.copy_(source)
                continue
            row_of = {key: row for row, key in enumerate(theirs[layer])}
            shared = [(row, row_of[key]) for row, key in enumerate(ours[layer]) if key in row_of]
            tensor[[row for row, _ in shared]] = source[[row for _, row in shared]]
        self.head.start = weight

    def encode(self, words: Int[Tensor, "rows words"]) -> tuple[Memory, State]:
        is_mention = words >= self.first_mention
        turn = (is_mention.cumsum(-1) - 1).clamp(max=POINTERS - 1)
        in_general = self.first_mention + POINTERS * self.sort_of[words] + turn
        memory, state = super().encode(torch.where(is_mention, in_general, words))
        first = pad(~is_mention, (0, POINTERS), value=True).byte().argsort(stable=True)[:, :POINTERS]
        mentioned = self.token_of[pad(words, (0, POINTERS)).gather(1, first)]
        return memory._replace(gist=torch.cat([memory.gist, mentioned[:, None].to(state.dtype)], -1)), state

    def decode(
        self,
        memory: Memory,
        state: State,
        previous: Int[Tensor, "rows steps"],
        stack: Int[Tensor, "rows steps"],
    ) -> tuple[Float[Tensor, "rows steps features"], State]:
        turn = (memory.gist[..., -POINTERS:] == previous[..., None]).byte().argmax(-1)
        choice = self.choice_of[previous]
        choice = torch.where(choice < 0, self.embed_token.num_embeddings - POINTERS + turn, choice)
        return super().decode(memory, state, choice, torch.zeros_like(stack))
