"""Concept embeddings (Mao et al. 2019): a value is as likely as its vector is near to the object's."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import normalize

EMBEDDING = 32
_MARGIN, _TEMPERATURE = 0.5, 0.25  # the paper's gamma and tau


class CosineConcepts(nn.Module):
    """The values of one attribute."""

    def __init__(self, values: int) -> None:
        super().__init__()
        # Vectors that start close together make every value about as likely as any other.
        self.vectors = nn.Parameter(
            (torch.randn(EMBEDDING) + 0.3 * torch.randn(values, EMBEDDING)) / EMBEDDING**0.5
        )
        self.belonging = nn.Parameter(torch.zeros(values))

    def forward(self, embedding: Float[Tensor, "... embedding"]) -> Float[Tensor, "... values"]:
        """Logits."""
        cosine = normalize(embedding, dim=-1) @ normalize(self.vectors, dim=-1).T
        return self.belonging.log_softmax(-1) + (cosine - 1 + _MARGIN) / (_MARGIN * _TEMPERATURE)
