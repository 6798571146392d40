"""Pretrained ResNets, from a model hub or a file."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from cbns.executors.errors import InputError
from cbns.models.perception.feature_maps import BackboneFeatures
from cbns.models.perception.trunks import Trunk

_PLACE_IN_TRUNK = {"conv1": "fine.0", "bn1": "fine.1", "layer1": "fine.4", "layer2": "coarse"}


def load_backbone(name: str, model: nn.Module) -> None:
    """Start each ResNet of `model` from a hub model, such as `timm/resnet18.a1_in1k`, or a local file."""
    wanting = [part for part in model.modules() if isinstance(part, Trunk | BackboneFeatures)]
    if not wanting:
        raise InputError(f"{name}: this method has no network that could start from a backbone")
    weights = read_backbone(name)
    for part in wanting:
        try:
            _fill_trunk(part, weights) if isinstance(part, Trunk) else _fill_features(part, weights)
        except RuntimeError:
            wanted = "a ResNet-18" if isinstance(part, Trunk) else "a ResNet in torchvision's layout"
            raise InputError(f"{name}: the backbone is not {wanted}") from None


def _fill_trunk(trunk: Trunk, weights: Mapping[str, Tensor]) -> None:
    named = ((*key.partition("."), tensor) for key, tensor in weights.items())
    trunk.load_state_dict(
        {
            f"{_PLACE_IN_TRUNK[layer]}.{rest}": tensor
            for layer, _, rest, tensor in named
            if layer in _PLACE_IN_TRUNK
        }
    )


def _fill_features(features: BackboneFeatures, weights: Mapping[str, Tensor]) -> None:
    features.shape_for(weights)
    features.resnet.load_state_dict(
        {key: weights[key] for key in features.resnet.state_dict() if key in weights}
    )


def read_backbone(name: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    local = name.endswith(".safetensors") or Path(name).is_file()
    try:
        return load_file(Path(name).expanduser() if local else hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # the hub's versions use three HTTP libraries, with errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: the backbone could not be loaded ({cause})") from None
