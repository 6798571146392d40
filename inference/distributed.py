"""Where the work runs: on which device, and in how many processes under `torchrun`.

All draw the same batch and the same weights. Each takes its share of the images, and scales their likelihood
up to the whole data's. So each loss has the KL once, and so has the mean of their gradients.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, distributed, nn

from cbns.domains.data.batch import Batch, Objects
from cbns.executors.errors import InputError


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, device: torch.device) -> "ProcessGroup":
        if not distributed.is_initialized():
            if "WORLD_SIZE" not in os.environ:
                raise InputError("distributed training needs processes that torchrun has started")
            if device.type == "cuda":
                torch.cuda.set_device(device.index or 0)
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(
                lambda: distributed.destroy_process_group() if distributed.is_initialized() else None
            )
        return cls(distributed.get_rank(), distributed.get_world_size())

    @contextmanager
    def normalising(self, network: nn.Module) -> Iterator[None]:
        """Batch normalisation then has the statistics of the whole batch."""
        norms = [
            part
            for part in network.modules()
            if isinstance(part, nn.BatchNorm2d) and part.training and self.size > 1
        ]
        for norm in norms:
            vars(norm)["forward"] = partial(_normalised_together, norm)
        try:
            yield
        finally:
            for norm in norms:
                del vars(norm)["forward"]

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """A parameter that no process has used keeps no gradient."""
        if self.size == 1:
            return
        gradients = [
            torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in parameters
        ]
        used = gradients[0].new_tensor([tensor.grad is not None for tensor in parameters])
        together = self.mean(torch.cat([*(gradient.flatten() for gradient in gradients), used]))
        *means, used = together.split([*(tensor.numel() for tensor in parameters), len(parameters)])
        for tensor, gradient, mean, is_used in zip(parameters, gradients, means, used.tolist(), strict=True):
            tensor.grad = gradient.copy_(mean.view(tensor.shape)) if is_used else None

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor := tensor / self.size)
        return tensor

    def share(self, batch: Batch) -> Batch:
        """A batch with too few images, or none, is left whole: the parser's are too small to gain by it."""
        if self.size == 1 or batch.images is None or (batch.searched or batch.scenes) < self.size:
            return batch
        if batch.features is not None:  # which leaves little to compute
            return batch
        mine = slice(self.rank, None, self.size)
        images = {
            name: column[mine]
            for name in ("images", "sizes", "view", "asked_about")
            if (column := getattr(batch, name)) is not None
        }
        shared = replace(
            batch,
            **images,
            objects=batch.objects and Objects(*(field[mine] for field in batch.objects)),
            searched=batch.searched and len(range(batch.searched)[mine]),
            total_images=self._scaled(batch.total_images, len(images["images"]), batch.scenes),
            processes=self.size,
        )
        if batch.image_of is None:
            return shared
        rows = batch.image_of % self.size == self.rank
        asked = {
            name: column[rows]
            for name in ("words", "programs", "labelled", "answers")
            if (column := getattr(batch, name)) is not None
        }
        total = self._scaled(batch.total_questions, int(rows.sum()), batch.questions)
        return replace(shared, **asked, image_of=batch.image_of[rows] // self.size, total_questions=total)

    def _scaled(self, total: float | None, mine: int, rows: int) -> float:
        """So that every row weighs the same, however unevenly they are shared."""
        return (total or rows) * self.size * mine / rows


ALONE = ProcessGroup()


class _Sum(torch.autograd.Function):
    """Over the processes. Its gradient is the same sum."""

    @staticmethod
    def forward(context: object, part: Tensor) -> Tensor:
        distributed.all_reduce(total := part.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return _Sum.forward(context, gradients[0])


def _normalised_together(norm: nn.BatchNorm2d, maps: Float[Tensor, "rows channels height width"]) -> Tensor:
    """With the whole batch's statistics. torch's SyncBatchNorm does not run on a CPU."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    maps, axes = maps.float(), (0, 2, 3)
    sums = [maps.sum(axes), maps.square().sum(axes), maps.new_full(maps.shape[1:2], maps[:, 0].numel())]
    total, squares, count = _Sum.apply(torch.stack(sums))
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.get_buffer("num_batches_tracked").add_(1)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return maps * scale[:, None, None] + (norm.bias - mean * scale)[:, None, None]


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default the GPU, if there is one, and under torchrun the process's own."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    offered = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{number}" for number in range(gpus))]
    chosen = ("cuda" if gpus else "cpu") if name is None else str(name).strip().lower()
    if chosen.startswith("cuda") and (processes := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus > 0:
        raise InputError(
            f"{processes} processes cannot share {gpus} GPU{'s' * (gpus > 1)}; "
            "start one for each GPU, or use --device cpu"
        )
    if chosen == "cuda" and gpus > 1 and "LOCAL_RANK" in os.environ:
        chosen = f"cuda:{os.environ['LOCAL_RANK']}"
    if chosen not in offered:
        raise InputError(f"the device {chosen!r} is not available (available: {', '.join(offered)})")
    return torch.device(chosen)
