"""A user's own parser network: what it must do, and how it gets the grammar and the random layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from cbns.domains.data.vocabulary import PAD, Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, first_call, require_shape
from cbns.models.bayesian import RandomHead
from cbns.models.parsers.parser import program_grammar
from cbns.models.parsers.transducer import Memory, SequenceNetwork, Sizes, State

_HIDDEN = Sizes().head
_ROWS, _WORDS, _STEPS = 3, 5, 4  # of the trial


class Parser(Protocol):
    """What `parser=` makes: a torch module that reads a question and steps through a program.

    `parser=` takes its class, or any function of `(domain, vocabulary)` that returns one. There are
    `len(vocabulary)` word ids, of which 0 is padding, and `len(domain.tokens) + 1` token ids, of which 0 both
    starts and ends a program. `cbns` adds the random layer that scores the next token, the grammar, sampling
    and beam search. `examples/new_parser.py` is a whole one.

    Example:
        ```python
        model = cbns.CBNS(data.domain, parser=GRUParser)
        ```
    """

    def encode(
        self, words: Int[Tensor, "rows words"]
    ) -> tuple[Float[Tensor, "rows words memory"], Float[Tensor, "rows state"]]:
        """Read the questions.

        Args:
            words: Their word ids, `(rows, words)`, padded with 0.

        Returns:
            Something to attend to for each word, `(rows, words, memory)`, and the decoder's first state,
            `(rows, state)`.

        Example:
            ```python
            def encode(self, words):
                memory = self.encoder(self.words(words))[0]
                return memory, memory[:, 0]
            ```
        """

    def decode(
        self,
        memory: Float[Tensor, "rows words memory"],
        padding: Bool[Tensor, "rows words"],
        state: Float[Tensor, "rows state"],
        previous: Int[Tensor, "rows steps"],
    ) -> tuple[Float[Tensor, "rows steps features"], Float[Tensor, "rows state"]]:
        """Take some steps through the programs. One call for all steps must equal one call for each.

        Args:
            memory: What `encode` gave for each word.
            padding: `(rows, words)`, True where a question has no word.
            state: What `encode` gave, or the last call of `decode`.
            previous: `(rows, steps)`, the id of the token before each step.

        Returns:
            Each step's features, `(rows, steps, features)`, from the tokens up to `previous` at that step,
            and the state after the last step.

        Example:
            ```python
            def decode(self, memory, padding, state, previous):
                query, state = self.decoder(self.tokens(previous), state[None].contiguous())
                attention = (query @ memory.mT).masked_fill(padding[:, None], -torch.inf).softmax(-1)
                return torch.cat([query, attention @ memory], -1), state[0]
            ```
        """


ParserFactory = Callable[[Domain, Vocabulary], Parser]


class UserParser(SequenceNetwork):
    def __init__(self, make: ParserFactory, domain: Domain, vocabulary: Vocabulary, typed: bool) -> None:
        super().__init__()
        self.network, features = tried_parser(make, domain, vocabulary)
        self.grammar, self.dropout = program_grammar(domain, typed), nn.Dropout(0)
        self.head = RandomHead(features, _HIDDEN, 1 + len(domain.tokens))

    @property
    def noisy(self) -> bool:
        return self.training

    def encode(self, words: Int[Tensor, "rows words"]) -> tuple[Memory, State]:
        memory, state = self.network.encode(words)
        return Memory(memory, memory, words == PAD, memory[:, :1, :0], state[:, :0]), state

    def decode(
        self,
        memory: Memory,
        state: State,
        previous: Int[Tensor, "rows steps"],
        stack: Int[Tensor, "rows steps"],
    ) -> tuple[Float[Tensor, "rows steps features"], State]:
        return self.network.decode(memory.keys, memory.padding, state, previous)


def tried_parser(make: object, domain: Domain, vocabulary: Vocabulary) -> tuple[Any, int]:
    """The network, once it has kept to its protocol on a few rows, and the number of its features."""
    if isinstance(make, nn.Module) or not callable(make):
        raise InputError(
            "parser must be a class or a function that makes the network from (domain, vocabulary), as the "
            f"words are known only in fit; it got {'an instance of ' * callable(make)}{type(make).__name__}"
        )
    with first_call("parser", "It is made from (domain, vocabulary)"):
        network: Any = make(domain, vocabulary)
    if not isinstance(network, nn.Module) or not all(hasattr(network, verb) for verb in ("encode", "decode")):
        raise InputError(
            f"the parser must be a torch module with encode and decode, not {type(network).__name__}"
        )
    parser: Any = network.eval()
    words = 1 + torch.arange(_ROWS * _WORDS).view(_ROWS, -1) % (len(vocabulary) - 1)
    tokens = torch.arange(_ROWS * _STEPS).view(_ROWS, -1) % (1 + len(domain.tokens))
    hint = (
        "Expected encode(words) -> (memory, state) "
        "and decode(memory, padding, state, previous) -> (features, state)"
    )
    with torch.no_grad(), first_call("parser", hint):
        memory, state = parser.encode(words)
        require_shape("the parser's memory", memory, (_ROWS, _WORDS, "size"))
        require_shape("the parser's state", state, (_ROWS, "size"))
        decode = partial(parser.decode, memory, words == PAD)
        whole, last = decode(state, tokens)
        require_shape("the parser's features", whole, (_ROWS, _STEPS, "features"))
        require_shape("the parser's state after decode", last, state.shape)
        first, between = decode(state, tokens[:, :1])
        in_two = torch.cat([first, decode(between, tokens[:, 1:])[0]], 1)
    if not torch.allclose(whole, in_two, atol=1e-4):
        raise InputError(
            "the parser's decode must give the same features step by step as for all steps at once, but they "
            f"differ by {(whole - in_two).abs().max():.2g}; keep all that it remembers in the state"
        )
    return parser, whole.shape[-1]
