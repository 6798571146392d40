"""Chooses where the work runs."""

import os

import torch

from cbns.executors.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default the GPU, if there is one, and under torchrun the process's own."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    offered = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{number}" for number in range(gpus))]
    chosen = ("cuda" if gpus else "cpu") if name is None else str(name).strip().lower()
    if chosen == "cuda" and gpus > 1 and "LOCAL_RANK" in os.environ:
        chosen = f"cuda:{os.environ['LOCAL_RANK']}"
    if chosen not in offered:
        raise InputError(f"the device {chosen!r} is not available (available: {', '.join(offered)})")
    return torch.device(chosen)
