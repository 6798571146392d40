"""Pretrained ResNets, from a model hub or a file."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from cbns.executors.domain import Free, Grid
from cbns.executors.errors import InputError
from cbns.models.perception.feature_maps import BackboneFeatures, CellFeatures, LearnedFeatures, half_size
from cbns.models.perception.trunks import Trunk

_STORED = "model.perception.features.resnet."
_PLACE_IN_TRUNK = {"conv1": "fine.0", "bn1": "fine.1", "layer1": "fine.4", "layer2": "coarse"}


def load_backbone(name: str, network: nn.Module) -> None:
    """Start each trunk of `network` from a hub model, such as `timm/resnet18.a1_in1k`, or a local file."""
    weights = {}
    for key, tensor in read_backbone(name).items():
        layer, _, rest = key.partition(".")
        if layer in _PLACE_IN_TRUNK:
            weights[f"{_PLACE_IN_TRUNK[layer]}.{rest}"] = tensor
    try:
        for trunk in network.modules():
            if isinstance(trunk, Trunk):
                trunk.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"{name}: the backbone is not a ResNet-18") from None


def image_features(
    layout: Grid | Free,
    backbone: str | None,
    stored: Mapping[str, Tensor] | None,
    channels: int,
    view: tuple[int, int] | None,
) -> CellFeatures | LearnedFeatures | BackboneFeatures:
    """For a method with no objects. A run's `stored` weights hold its backbone, which sees `view` pixels."""
    if isinstance(layout, Grid):
        return CellFeatures(layout)
    if not backbone:
        return LearnedFeatures(layout)
    weights = (
        read_backbone(backbone) if stored is None else {k.removeprefix(_STORED): v for k, v in stored.items()}
    )
    return BackboneFeatures(*third_stage(backbone, weights), channels, view or half_size(layout))


def third_stage(name: str, weights: Mapping[str, Tensor]) -> tuple[nn.Module, int]:
    """The ResNet of any depth that has these weights, up to its third stage, and that stage's channels."""
    from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet  # slow to import

    block = Bottleneck if "layer1.0.conv3.weight" in weights else BasicBlock
    depths = [len({key.split(".")[1] for key in weights if key.startswith(f"layer{n}.")}) for n in (1, 2, 3)]
    resnet = nn.Sequential(OrderedDict(list(ResNet(block, [*depths, 1]).named_children())[:7]))
    try:
        resnet.load_state_dict({key: weights[key] for key in resnet.state_dict() if key in weights})
    except RuntimeError:
        raise InputError(f"{name}: the backbone is not a ResNet in torchvision's layout") from None
    return resnet, 256 * block.expansion


def read_backbone(name: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    local = name.endswith(".safetensors") or Path(name).is_file()
    try:
        return load_file(Path(name).expanduser() if local else hf_hub_download(name, "model.safetensors"))
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: the backbone could not be loaded ({cause})") from None
