"""The output network of both the parser and perception: one layer with random weights."""

import torch
from jaxtyping import Float
from torch import Tensor, nn


class RandomHead(nn.Module):
    """W_O ReLU(w x + b), as in the paper's decoder. The weight w is an argument, drawn by the model."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.weight_shape = (hidden, inputs)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.output = nn.Linear(hidden, outputs)

    def initial_weight(self) -> Float[Tensor, "hidden inputs"]:
        return nn.init.xavier_uniform_(self.bias.new_empty(self.weight_shape))

    def weight_template(self) -> Float[Tensor, "hidden inputs"]:
        """Has the weight's shape, type and device."""
        return self.bias.new_zeros(()).expand(self.weight_shape)

    def forward(
        self, features: Float[Tensor, "rows ... inputs"], weight: Float[Tensor, "*draws hidden inputs"]
    ) -> Float[Tensor, "... outputs"]:
        """Every draw on all features, with draws first. Under a plate, `draws` ends in a 1 for the rows."""
        hidden = torch.einsum("dhi,ni->dnh", weight.reshape(-1, *self.weight_shape), features.flatten(0, -2))
        return self._finish(hidden).view(*weight.shape[:-3], *features.shape[:-1], -1)

    def paired(
        self, features: Float[Tensor, "draws rows inputs"], weight: Float[Tensor, "draws hidden inputs"]
    ) -> Float[Tensor, "draws rows outputs"]:
        """Each draw on features of its own."""
        return self._finish(features @ weight.mT)

    def _finish(self, hidden: Tensor) -> Tensor:
        return self.output(hidden.add_(self.bias).relu_())
