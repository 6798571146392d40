"""A parser network of one's own. `cbns` adds the random layer, the grammar, sampling and beam search."""

import torch
from torch import nn

import cbns


class GRUParser(nn.Module):
    def __init__(self, domain, vocabulary, size=48):
        super().__init__()
        self.words = nn.Embedding(len(vocabulary), size)
        self.tokens = nn.Embedding(len(domain.tokens) + 1, size)
        self.encoder, self.decoder = (nn.GRU(size, size, batch_first=True) for _ in range(2))

    def encode(self, words):
        memory = self.encoder(self.words(words))[0]
        last = (words != 0).sum(-1) - 1
        return memory, memory[torch.arange(len(words), device=words.device), last]

    def decode(self, memory, padding, state, previous):
        query, state = self.decoder(self.tokens(previous), state[None].contiguous())
        attention = (query @ memory.mT).masked_fill(padding[:, None], -torch.inf).softmax(-1)
        return torch.cat([query, attention @ memory], -1), state[0]


if __name__ == "__main__":
    data = cbns.generate("shapes", images=2048)
    short = {"programs": 42, "parser_steps": 300, "perception_steps": 150}
    single = {"domain": data.domain, "guide": "variational-dropout"}
    cbns.CBNS(**single, parser=GRUParser).fit(data["train"], **short, out="runs/new-parser", force=True)
    models = {
        "GRU": cbns.CBNS.load("runs/new-parser", parser=GRUParser),
        "built in": cbns.CBNS(**single).fit(data["train"], **short),
    }
    print(cbns.compare({name: model.predict(data["val"]) for name, model in models.items()}))
