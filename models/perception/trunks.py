"""Convolutional trunks: small ones to train from scratch, and the first half of a ResNet-18."""

from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from cbns.models.parameters import Network, sharing_copy

_IMAGENET_MEAN, _IMAGENET_SD = 0.449, 0.226


class Trunk(nn.Module):
    """Gives a fine feature map, and a coarse one of half its size."""

    def __init__(self, fine: nn.Module, coarse: nn.Module, inputs: int, channels: tuple[int, int]) -> None:
        super().__init__()
        self.fine, self.coarse, self.inputs, self.channels = fine, coarse, inputs, channels

    def forward(self, pixels: Float[Tensor, "images 4 height width"]) -> tuple[Tensor, Tensor]:
        """Takes red, green, blue and `outlines`, from 0 to 255. A ResNet reads only the first three."""
        standard = (pixels[:, : self.inputs] / 255).sub_(_IMAGENET_MEAN).div_(_IMAGENET_SD)
        with self._precision(pixels):
            fine = self.fine(standard.contiguous(memory_format=torch.channels_last))
            return fine.float(), self.coarse(fine).float()

    def _precision(self, pixels: Tensor) -> AbstractContextManager:
        """bfloat16 is safe for training convolutions, as it has float32's range. No probability meets it."""
        halved = self.training and pixels.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast("cuda", torch.bfloat16) if halved else nullcontext()


def small_trunk(first_stride: int, blocks: int, width: int = 16) -> Trunk:
    fine = nn.Sequential(convolution(4, width, first_stride), convolution(width, 2 * width, 2))
    coarse = nn.Sequential(
        convolution(2 * width, 4 * width, 2), *(_Residual(4 * width) for _ in range(blocks))
    )
    return Trunk(fine, coarse, 4, (2 * width, 4 * width))


def shape_trunk(width: int = 32) -> Trunk:
    """Many wide filters first, and most of the work on the fine map, where curves and corners differ."""
    stem = nn.Conv2d(4, width, 5, 2, 2, bias=False), nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()
    fine = nn.Sequential(*stem, _Residual(width), _Residual(width))
    coarse = nn.Sequential(convolution(width, 2 * width, 2), _Residual(2 * width))
    return Trunk(fine, coarse, 4, (width, 2 * width))


def resnet_trunk() -> Trunk:
    from torchvision.models import resnet18  # slow to import, and seldom needed

    net = resnet18()
    return Trunk(
        nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1), net.layer2, 3, (64, 128)
    )


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def folded(network: Network) -> Network:
    """A copy for evaluation, in which each convolution does the work of the batch norm that follows it."""
    twin = sharing_copy(network)
    layers = {name: None if layer is None else folded(layer) for name, layer in network._modules.items()}
    for (_, layer), (following, norm) in pairwise(
        [*layers.items()] if type(network) is nn.Sequential else ()
    ):
        if (
            type(layer) is nn.Conv2d
            and type(norm) is nn.BatchNorm2d
            and not (layer.training or norm.training)
        ):
            statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
            vars(layer)["_parameters"], layers[following] = {"weight": weight, "bias": bias}, nn.Identity()
    vars(twin)["_modules"] = layers
    return twin


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(convolution(channels, channels), *convolution(channels, channels)[:2])

    def forward(self, features: Tensor) -> Tensor:
        return self.branch(features).add_(features).relu_()
