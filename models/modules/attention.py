"""Neural modules that are light enough for a CPU. As in TbD nets, a set is a one-channel attention map.

What a module makes of the image does not depend on its input, so it is computed once for each image, however
many programs ask. Anything that is not a set or an object is a distribution over the domain's answers.

`find`, `filter`, `query` and `same` all read one network for each value, and an attribute's values compete
for each cell. So an answer that names a value also teaches its filter, which gets learning started.
"""

from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cbns.executors.domain import Domain, Grid
from cbns.executors.operations import FIRST_COUNT, AnswerOperations, Call, Rule, Value
from cbns.executors.scenes import values_by_attribute
from cbns.models.modules.banks import BANKS, ModuleKind, under_every_argument

_HIDDEN = 16
_GAIN = 4.0  # lets a few parameters move as fast as a layer of many
_KERNEL_GAIN = 24.0  # a relation has a sharp border, which takes large logits
_TYPICAL_OBJECTS = 6.0


class AttentionModules(nn.Module):
    passes_answers = True
    offset_of: Int[Tensor, "cells cells"]
    offsets: Float[Tensor, "offsets features"]
    values_of: Bool[Tensor, "attributes values"]

    def __init__(self, domain: Domain, kind: ModuleKind, channels: int, size: tuple[int, int]) -> None:
        """`size` is the feature map's rows and columns."""
        super().__init__()
        self.domain, self.cells = domain, size[0] * size[1]
        self.width = max(self.cells, len(domain.answers))
        cell = torch.cartesian_prod(*map(torch.arange, size))
        steps, offset_of = (cell[None] - cell[:, None]).flatten(0, 1).unique(dim=0, return_inverse=True)
        on_grid = isinstance(domain.layout, Grid)
        offsets = one_hot(torch.arange(len(steps))) if on_grid else _described(steps)
        self.register_buffer("offsets", offsets.float(), persistent=False)
        self.register_buffer("offset_of", offset_of.view(self.cells, -1), persistent=False)
        self.register_buffer("values_of", torch.tensor(values_by_attribute(domain)), persistent=False)

        self.scene = nn.Linear(channels, 1)
        share = min(_TYPICAL_OBJECTS / self.cells, 0.5)
        nn.init.constant_(self.scene.bias, float(torch.tensor(share).logit()))
        self.filter = BANKS[kind](len(domain.values), (channels,), partial(_perceptron, channels))
        kernel = partial(_flat_kernel, offsets.shape[1])
        self.relate = BANKS[kind](len(domain.relations), (offsets.shape[1],), kernel)
        self.elsewhere = kernel()
        self.sharpness = nn.Parameter(torch.zeros(3))  # of `exist`, and of `count` at none and for each more

    def table(self, maps: Float[Tensor, "maps rows columns channels"], map_of: Tensor) -> dict[str, Rule]:
        return _Table(self, maps.flatten(1, 2), map_of).by_name()

    def answers(self, values: Float[Tensor, "... width"]) -> Float[Tensor, "... answers"]:
        return values[..., : len(self.domain.answers)]


def _described(steps: Int[Tensor, "offsets 2"]) -> Float[Tensor, "offsets features"]:
    """Each offset's length and side along both axes, and its nearness."""
    nearness = 2 * (-steps.square().sum(-1, keepdim=True) / 4).exp()
    return torch.cat([steps / 2, steps.abs() / 2, steps.sign(), nearness], -1)


def _perceptron(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.LeakyReLU(0.1), nn.Linear(_HIDDEN, 1))


def _flat_kernel(inputs: int) -> nn.Sequential:
    """Starts alike at every offset, since under its gain a random start would be sure and wrong."""
    network = _perceptron(inputs)
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    return network


class _Table(AnswerOperations):
    def __init__(self, modules: AttentionModules, maps: Tensor, map_of: Int[Tensor, "rows"]) -> None:
        self.modules, self.maps, self.map_of = modules, maps, map_of
        self.cells, self.width = modules.cells, modules.width

    def by_name(self) -> dict[str, Rule]:
        return super().by_name() | {
            "scene": self.scene,
            "find": self.find,
            "filter": self.filter,
            "unique": lambda call, attention: attention,
            "relate": self.relate,
            "shift": self.shift,
            "same": self.same,
            "union": lambda call, first, second: torch.maximum(first, second),
            "intersect": lambda call, first, second: torch.minimum(first, second),
            "count": self.count,
            "exist": self.exist,
            "is": lambda call, first, second: self.exist(call, first * second),
            "query": self.query,
        }

    def scene(self, call: Call) -> Value:
        return self._padded(self._objects[self.map_of[call.rows]])

    def find(self, call: Call) -> Value:
        return self.filter(call, self.scene(call))

    def filter(self, call: Call, attention: Value) -> Value:
        return attention * self._padded(self._matches[self.map_of[call.rows], call.argument])

    def relate(self, call: Call, anchor: Value) -> Value:
        return self._moved(call, self._focus(anchor), self._regions) * self.scene(call)

    def shift(self, call: Call, attention: Value) -> Value:
        return self._moved(call, attention[:, : self.cells], self._steps)

    def same(self, call: Call, anchor: Value) -> Value:
        focus, looks = self._focus(anchor), self._values[self.map_of[call.rows], call.argument]
        alike = (looks * (looks @ focus[..., None])).sum(1)
        return self._padded(alike * (focus @ self._elsewhere)) * self.scene(call)

    def count(self, call: Call, attention: Value) -> Value:
        """An object may lie across several cells, so the count is read from the attention's total."""
        total = attention.sum(-1, keepdim=True)
        counts = torch.arange(self.modules.domain.layout.slots + 1, device=total.device)
        _, least, growth = (-_GAIN * self.modules.sharpness).exp()
        return self._padded((-(total - counts).abs() / (least + growth * total / 4)).softmax(-1), FIRST_COUNT)

    def exist(self, call: Call, attention: Value) -> Value:
        """A noisy-or, which gives every cell a gradient where a maximum gives only one."""
        log_none = (-attention.clamp(max=1 - 1e-6)).log1p().sum(-1)
        return self._boolean(-(log_none * (_GAIN * self.modules.sharpness[0]).exp()).expm1())

    def query(self, call: Call, anchor: Value) -> Value:
        looks = self._values[self.map_of[call.rows], call.argument]
        values = (looks @ self._focus(anchor)[..., None])[..., 0]
        return self._padded(values, len(self.modules.domain.answers) - values.shape[-1])

    def _focus(self, anchor: Value) -> Float[Tensor, "calls cells"]:
        weights = anchor[:, : self.cells] + 1e-8
        return weights / weights.sum(-1, keepdim=True)

    def _moved(self, call: Call, attention: Tensor, kernels: Float[Tensor, "cells relations cells"]) -> Value:
        each = (attention @ kernels.flatten(1)).unflatten(1, kernels.shape[1:])
        return self._padded(each.take_along_dim(call.argument[:, None, None], 1)[:, 0])

    def _by_cells(
        self, by_offset: Float[Tensor, "relations offsets"]
    ) -> Float[Tensor, "cells relations cells"]:
        offset_of = self.modules.offset_of[:, None].expand(-1, len(by_offset), -1)
        return by_offset.expand(self.cells, -1, -1).gather(2, offset_of)

    @cached_property
    def _objects(self) -> Float[Tensor, "maps cells"]:
        return self.modules.scene(self.maps)[..., 0].sigmoid()

    @cached_property
    def _values(self) -> Float[Tensor, "maps attributes values cells"]:
        logits = _GAIN * under_every_argument(self.modules.filter, self.maps, 1)[:, None, ..., 0]
        return logits.masked_fill(~self.modules.values_of[..., None], -torch.inf).softmax(2)

    @cached_property
    def _matches(self) -> Float[Tensor, "maps values cells"]:
        return self._values.sum(1)

    @cached_property
    def _kernels(self) -> Float[Tensor, "relations offsets"]:
        return _KERNEL_GAIN * under_every_argument(self.modules.relate, self.modules.offsets, 0)[..., 0]

    @cached_property
    def _regions(self) -> Float[Tensor, "cells relations cells"]:
        return self._by_cells(self._kernels.sigmoid())

    @cached_property
    def _steps(self) -> Float[Tensor, "cells relations cells"]:
        return self._by_cells(self._kernels.softmax(-1))

    @cached_property
    def _elsewhere(self) -> Float[Tensor, "cells cells"]:
        """`same` leaves out the anchor itself, whose extent is learned."""
        logits = _KERNEL_GAIN * self.modules.elsewhere(self.modules.offsets)[:, 0]
        return self._by_cells(logits.sigmoid()[None])[:, 0]
