"""Muon for convolution kernels and AdamW for the rest, with a state that safetensors can store."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

_KERNEL_DECAY, _MOMENTUM = 0.2, 0.9
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 3


class Optimizer:
    """Only point-estimated matrices and kernels decay. The random layer has its prior instead."""

    def __init__(
        self,
        network: nn.Module,
        posterior: nn.Module,
        learning_rate: float,
        weight_decay: float,
        kernel_rate: float | None,
    ) -> None:
        """With no `kernel_rate`, this is plain Adam for every parameter."""
        plain_adam = kernel_rate is None
        own = [parameter for parameter in network.parameters() if parameter.requires_grad]
        matrices = (2, 4) if plain_adam else (2,)
        self.parameters = [*own, *posterior.parameters()]
        self._learning_rate, self._kernel_rate = learning_rate, kernel_rate or 0
        self._kernels = [parameter for parameter in own if parameter.dim() == 4 and not plain_adam]
        self._velocities = [torch.zeros_like(kernel) for kernel in self._kernels]
        groups = [
            {"params": [p for p in own if p.dim() in matrices], "weight_decay": weight_decay},
            {"params": [*(p for p in own if p.dim() < 2), *posterior.parameters()], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.999 if plain_adam else 0.99), foreach=True)
        self._clear()

    @torch.no_grad()
    def step(self, pace: float) -> None:
        """`pace` multiplies the learning rates."""
        for group in self._adam.param_groups:
            group["lr"] = pace * self._learning_rate
        self._adam.step()
        for kernel, velocity in zip(self._kernels, self._velocities, strict=True):
            if kernel.grad is not None:
                ahead = kernel.grad.lerp(velocity.lerp_(kernel.grad, 1 - _MOMENTUM), _MOMENTUM)
                kernel.mul_(1 - pace * self._kernel_rate * _KERNEL_DECAY)
                kernel.sub_(
                    orthogonalised(ahead.flatten(1)).view(kernel.shape), alpha=pace * self._kernel_rate
                )
        self._clear()

    def state(self) -> dict[str, Tensor]:
        adam = self._adam.state_dict()["state"]
        moments = {f"{number}.{name}": tensor for number, own in adam.items() for name, tensor in own.items()}
        return moments | {f"{number}.velocity": velocity for number, velocity in enumerate(self._velocities)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        adam: dict[int, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            number, name = key.split(".")
            if name == "velocity":
                self._velocities[int(number)].copy_(tensor)
            else:
                adam.setdefault(int(number), {})[name] = tensor
        self._adam.load_state_dict(self._adam.state_dict() | {"state": adam})

    def _clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def orthogonalised(update: Float[Tensor, "outputs inputs"]) -> Float[Tensor, "outputs inputs"]:
    """Brings the singular values near 1 (Muon, Jordan et al. 2024), so that faint directions such as shape
    are learned as soon as strong ones such as colour. `torch.optim.Muon` takes no kernels."""
    first, third, fifth = _NEWTON_SCHULZ
    update = update / update.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = update @ update.T
        update = first * update + (third * gram + fifth * gram @ gram) @ update
    return update
