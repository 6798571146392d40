"""Convolutional trunks: small ones to train from scratch, and the first half of a ResNet-18."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

_IMAGENET_MEAN, _IMAGENET_SD = 0.449, 0.226


class Trunk(nn.Module):
    """Gives a fine feature map, and a coarse one of half its size."""

    def __init__(self, fine: nn.Module, coarse: nn.Module, channels: tuple[int, int]) -> None:
        super().__init__()
        self.fine, self.coarse, self.channels = fine, coarse, channels

    def forward(self, pixels: Float[Tensor, "images 3 height width"]) -> tuple[Tensor, Tensor]:
        """Pixels run from 0 to 255."""
        standard = (pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_SD
        fine = self.fine(standard.contiguous(memory_format=torch.channels_last))
        return fine, self.coarse(fine)


def small_trunk(width: int, first_stride: int, blocks: int) -> Trunk:
    fine = nn.Sequential(convolution(3, width, first_stride), convolution(width, 2 * width, 2))
    coarse = nn.Sequential(
        convolution(2 * width, 4 * width, 2), *(_Residual(4 * width) for _ in range(blocks))
    )
    return Trunk(fine, coarse, (2 * width, 4 * width))


def resnet_trunk() -> Trunk:
    from torchvision.models import resnet18  # slow to import, and seldom needed

    net = resnet18()
    return Trunk(nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1), net.layer2, (64, 128))


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def training_precision(module: nn.Module, device: torch.device) -> torch.autocast:
    """bfloat16 while training, on hardware that has it. Prediction is always in float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16 if native else None, enabled=module.training and native)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(convolution(channels, channels), *convolution(channels, channels)[:2])

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.branch(features)).relu_()
