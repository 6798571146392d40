"""The networks of one operation: one for each of its tokens, or one that is told its argument."""

from collections.abc import Callable
from typing import Literal

import torch
from jaxtyping import Int
from torch import Tensor, nn

ModuleKind = Literal["token", "operation"]


class PerToken(nn.Module):
    """Each argument has a network of its own (Johnson et al. 2017)."""

    def __init__(self, arguments: int, inputs: tuple[int, ...], make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.arguments = arguments
        self.networks = nn.ModuleList(make() for _ in range(arguments))

    def apply_one(self, inputs: Tensor, argument: int) -> Tensor:
        return self.networks[argument](inputs)


class PerOperation(nn.Module):
    """The argument's embedding multiplies the input of one shared network (Hu et al. 2017)."""

    def __init__(self, arguments: int, inputs: tuple[int, ...], make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.arguments, self.inputs = arguments, inputs
        self.network = make()
        self.embedding = nn.Parameter(torch.randn(arguments, inputs[0]))

    def apply_one(self, inputs: Tensor, argument: int) -> Tensor:
        return self.network(inputs * self.embedding[argument].view(self.inputs))


Bank = PerToken | PerOperation
BANKS: dict[ModuleKind, type[Bank]] = {"token": PerToken, "operation": PerOperation}


def under_every_argument(bank: Bank, inputs: Tensor, dim: int) -> Tensor:
    return torch.stack([bank.apply_one(inputs, argument) for argument in range(bank.arguments)], dim)


def under_own_argument(bank: Bank, inputs: Tensor, arguments: Int[Tensor, "calls"]) -> Tensor:
    """Each network runs once, on all the rows that name it."""
    order = arguments.argsort(stable=True)
    groups = inputs[order].split(torch.bincount(arguments).tolist())
    outputs = [bank.apply_one(group, argument) for argument, group in enumerate(groups) if len(group)]
    return torch.cat(outputs)[order.argsort()]
