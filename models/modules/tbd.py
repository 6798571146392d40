"""TbD modules at their published size (Mascharka et al. 2018), which Prob-NMN used on CLEVR.

A set or an object is a one-channel attention map, and anything else a feature map that a classifier reads.
All are flattened, and padded to the width of a feature map.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.executors.domain import Domain
from cbns.executors.operations import Call, Rule, Value
from cbns.executors.programs import OBJECT, SET, SIGNATURES
from cbns.models.modules.banks import BANKS, Bank, ModuleKind, under_own_argument

_DILATIONS = (1, 2, 4, 8, 1)  # together they see the whole map
_PROJECTED, _CLASSIFIER = 512, 1024


class TbdModules(nn.Module):
    passes_answers = False

    def __init__(self, domain: Domain, kind: ModuleKind, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.shape = (channels, *size)
        self.cells, self.width = math.prod(size), math.prod(self.shape)
        attend, look = partial(_attention, channels, (1, 1)), partial(_convolutions, channels, (1, 1))
        makers = dict.fromkeys(("find", "filter"), attend) | dict.fromkeys(
            ("count", "exist", "is", "query"), look
        )
        makers |= dict.fromkeys(("relate", "shift"), partial(_attention, channels, _DILATIONS))
        self.banks = nn.ModuleDict()
        for name in domain.operations:
            arguments, signature = sum(t.operation == name for t in domain.tokens), SIGNATURES[name]
            if name in makers:
                self.banks[name] = BANKS[kind](arguments, (channels, 1, 1), makers[name])
            elif name == "same":
                self.banks[name] = BANKS[kind](arguments, (channels + 1, 1, 1), partial(_match, channels))
            elif not {SET, OBJECT} & {*signature.inputs, signature.output}:
                self.banks[name] = BANKS[kind](arguments, (2 * channels, 1, 1), partial(_compare, channels))
        self.classifier = nn.Sequential(
            nn.Conv2d(channels, _PROJECTED, 1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(_PROJECTED * (size[0] // 2) * (size[1] // 2), _CLASSIFIER),
            nn.ReLU(),
            nn.Linear(_CLASSIFIER, len(domain.answers)),
        )

    def table(self, maps: Float[Tensor, "maps rows columns channels"], map_of: Tensor) -> dict[str, Rule]:
        return _Table(self, maps.permute(0, 3, 1, 2), map_of).by_name()

    def answers(self, values: Float[Tensor, "... width"]) -> Float[Tensor, "... answers"]:
        return self.classifier(values.reshape(-1, *self.shape)).softmax(-1).view(*values.shape[:-1], -1)


class _Table:
    def __init__(self, modules: TbdModules, maps: Tensor, map_of: Int[Tensor, "rows"]) -> None:
        self.modules, self.maps, self.map_of = modules, maps, map_of

    def by_name(self) -> dict[str, Rule]:
        attending = ("filter", "relate", "shift", "count", "exist", "query")
        comparing = ("equal", "equal_integer", "less_than", "greater_than")
        return {
            **{name: partial(self.attend, name) for name in attending},
            **{name: partial(self.compare, name) for name in comparing},
            "scene": self.scene,
            "find": lambda call: self.attend("find", call, self.scene(call)),
            "unique": lambda call, attention: attention,
            "same": self.same,
            "union": lambda call, first, second: torch.maximum(first, second),
            "intersect": lambda call, first, second: torch.minimum(first, second),
            "is": lambda call, first, second: self.attend("is", call, first * second),
        }

    def scene(self, call: Call) -> Value:
        return self._padded(self.maps.new_ones(len(call.rows), self.modules.cells))

    def attend(self, name: str, call: Call, attention: Value) -> Value:
        return self._run(name, call, self.maps[self.map_of[call.rows]] * self._as_map(attention))

    def same(self, call: Call, anchor: Value) -> Value:
        """Correlates the map with its own features at the most attended cell."""
        features = self.maps[self.map_of[call.rows]]
        peak = anchor[:, : self.modules.cells].argmax(-1)
        attended = features.flatten(2).take_along_dim(peak[:, None, None], 2)[..., None]
        return self._run("same", call, torch.cat([features * attended, self._as_map(anchor)], 1))

    def compare(self, name: str, call: Call, first: Value, second: Value) -> Value:
        return self._run(
            name, call, torch.cat([first, second], -1).view(len(first), -1, *self.maps.shape[2:])
        )

    def _run(self, name: str, call: Call, inputs: Tensor) -> Value:
        bank = cast(Bank, self.modules.banks[name])
        return self._padded(under_own_argument(bank, inputs, call.argument).flatten(1))

    def _as_map(self, attention: Value) -> Float[Tensor, "calls 1 rows columns"]:
        return attention[:, : self.modules.cells].reshape(-1, 1, *self.maps.shape[2:])

    def _padded(self, value: Float[Tensor, "calls used"]) -> Value:
        return pad(value, (0, self.modules.width - value.shape[-1]))


def _convolutions(channels: int, dilations: Sequence[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for dilation in dilations:
        convolution = nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)
        nn.init.kaiming_normal_(convolution.weight)
        layers.extend([convolution, nn.ReLU()])
    return layers


def _attention(channels: int, dilations: Sequence[int]) -> nn.Module:
    return nn.Sequential(*_convolutions(channels, dilations), nn.Conv2d(channels, 1, 1), nn.Sigmoid())


def _match(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels + 1, 1, 1), nn.Sigmoid())


def _compare(channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(2 * channels, channels, 1), nn.ReLU(), *_convolutions(channels, (1, 1)))
