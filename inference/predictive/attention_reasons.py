"""The reasons for a module network's answers: where each step attends, and what each answer step says."""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from cbns.executors.domain import END, Grid
from cbns.executors.programs import OBJECT, SET
from cbns.inference.predictive.prediction import INVALID, SeenObject, Step
from cbns.inference.predictive.reasons import Reasons
from cbns.models.modules.network import ModuleNetwork

Sites = Mapping[str, Tensor]  # values by site name


def attention_reasons(
    network: ModuleNetwork,
    programs: Int[Tensor, "questions steps"],
    sites: Sites,
    centres: Float[Tensor, "questions cells 2"],
) -> list[Reasons]:
    """`sites` are of these programs under draws of the weights. A slot is a cell of the feature map."""
    domain, library = network.domain, network.library
    longest = max(int((programs != END).sum(-1).max()), 1)
    # Feature maps are too large to copy, and only their attention channel is read.
    width = max(library.cells, len(domain.answers))
    values = torch.stack([sites[f"step.{step + 1}"][..., :width] for step in range(longest)], 2).cpu()
    attention, mean = values[..., : library.cells], values.mean(0)
    cells, peak = _attended(network, mean[..., : library.cells]), mean[..., : library.cells].argmax(-1)
    same_cells = (_attended(network, attention) == cells).all(-1).float().mean(0)
    same_peak = (attention.argmax(-1) == peak).float().mean(0)
    final = sites["result"].mean(0).cpu()

    reasons = []
    for row, (ids, invalid_at) in enumerate(
        zip(programs.cpu(), sites["invalid_at"][0].tolist(), strict=True)
    ):
        program, steps, slots = domain.decode(ids), [], set[int]()
        for at, token in enumerate(program[: invalid_at or None]):
            result: tuple[int, ...] | int | str
            if at + 1 == invalid_at:
                result, share = INVALID, 1.0
            elif token.output == SET:
                result, share = tuple(cells[row, at].nonzero()[:, 0].tolist()), float(same_cells[row, at])
                slots.update(result)
            elif token.output == OBJECT:
                result, share = int(peak[row, at]), float(same_peak[row, at])
                slots.add(result)
            elif library.passes_answers or at + 1 == len(program):
                probabilities = final[row] if at + 1 == len(program) else library.answers(mean[row, at])
                result, share = domain.answers[probabilities.argmax()], float(probabilities.max())
            else:
                result, share = "features", 1.0
            steps.append(Step(token.text, result, round(share, 3)))
        places = {slot: centres[row, slot].tolist() for slot in sorted(slots)}
        objects = tuple(SeenObject(slot, {}, (round(x, 1), round(y, 1))) for slot, (x, y) in places.items())
        reasons.append(Reasons(program, tuple(steps), objects))
    return reasons


def _attended(network: ModuleNetwork, attention: Float[Tensor, "... cells"]) -> Bool[Tensor, "... cells"]:
    """Off a grid, one object's attention spreads over its neighbours, and only the peak is named."""
    if isinstance(network.domain.layout, Grid):
        return attention > 0.5
    maps = attention.reshape(-1, *network.features.size)
    around = avg_pool2d(maps, 3, 1, 1, divisor_override=1)
    return ((maps == max_pool2d(maps, 3, 1, 1)) & (around > 0.5)).view(attention.shape)
