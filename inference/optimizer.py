"""Muon for convolution kernels and AdamW for the rest, with a state that safetensors can store."""

from collections.abc import Collection, Mapping, Sequence

import torch
from jaxtyping import Float
from pyro.optim import PyroOptim
from torch import Tensor, nn

from cbns.executors.errors import InputError
from cbns.inference.distributed import ALONE, ProcessGroup

_MAX_GRADIENT_NORM = 5.0  # of the loss for one example
_KERNEL_DECAY, _MOMENTUM = 0.2, 0.9
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 3


class Optimizer(PyroOptim):
    """Only point-estimated matrices and kernels decay. The random layer has its prior instead.

    `SVI` hands over its parameters as a set. They have an order here, so that a run resumes exactly.
    """

    def __init__(
        self,
        network: nn.Module,
        posterior: nn.Module,
        learning_rate: float,
        weight_decay: float,
        kernel_rate: float | None,
        examples: int = 1,
        processes: ProcessGroup = ALONE,
        as_kernels: Sequence[Tensor] = (),
    ) -> None:
        """With no `kernel_rate`, this is plain Adam for every parameter."""
        super().__init__(torch.optim.AdamW, {})
        plain_adam = kernel_rate is None
        self._names = {tensor: name for name, tensor in network.named_parameters() if tensor.requires_grad}
        self.parameters = [*self._names, *posterior.parameters()]
        self.pace, self.gradient_norm = 1.0, torch.zeros(())
        self._learning_rate, self._kernel_rate = learning_rate, kernel_rate or 0
        self._examples, self._processes = examples, processes
        self._kernels: list[Tensor] = [
            tensor for tensor in self._names if tensor.dim() == 4 and not plain_adam
        ]
        self._kernels += as_kernels
        self._velocities = [torch.zeros_like(kernel) for kernel in self._kernels]
        by_muon = set(self._kernels)
        matrices = [tensor for tensor in self._names if tensor.dim() > 1 and tensor not in by_muon]
        vectors = [tensor for tensor in self._names if tensor.dim() < 2]
        vectors += [tensor for tensor in posterior.parameters() if tensor not in by_muon]
        groups = [
            {"params": matrices, "weight_decay": weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.999 if plain_adam else 0.99), foreach=True)
        self._clear()

    @torch.no_grad()
    def __call__(self, params: Collection[Tensor]) -> None:
        """Takes the gradient for one example, clips it, and steps. It never waits for the device."""
        if hidden := [
            name for tensor, name in self._names.items() if tensor.grad is not None and tensor not in params
        ]:
            raise InputError(f"the parameter {hidden[0]} is no site; call its network through cbns.module")
        self._processes.average_gradients(self.parameters)
        gradients = [tensor.grad for tensor in self.parameters if tensor.grad is not None]
        if not gradients:
            raise InputError("the stage's loss depends on none of the parameters that it trains")
        norm = self.gradient_norm = torch.stack(torch._foreach_norm(gradients)).norm() / self._examples
        torch._foreach_mul_(gradients, (_MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1) / self._examples)
        if norm.device.type != "cpu" or not norm.isfinite():
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)  # so that the steps before the loss is read can run at all
        self.step(self.pace)
        for tensor in params:
            tensor.grad = None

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
        moments = {
            f"{number}.{name}": tensor for number, kept in adam.items() for name, tensor in kept.items()
        }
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
