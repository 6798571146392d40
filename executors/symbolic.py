"""Runs programs on scenes with the table of symbolic operations."""

from dataclasses import replace

from jaxtyping import Int
from torch import Tensor

from cbns.executors.domain import Domain
from cbns.executors.everyday_operations import EverydayOperations
from cbns.executors.scenes import Scene
from cbns.executors.walk import Walk, walk


def execute(
    domain: Domain,
    programs: Int[Tensor, "... steps"],
    scene: Scene,
    scene_of: Int[Tensor, "questions"] | None = None,
) -> Walk:
    """Run programs on scenes, broadcasting their leading axes. `result` is over `domain.answers`.

    `scene_of` picks each question's scene along the scenes' last batch axis. A program that fails is
    reported in `p_valid` and `invalid_at`. After a failed `unique` its `result` is only a guess.
    """
    table = EverydayOperations(domain, scene, programs.shape[:-1], scene_of)
    outcome = walk(
        domain, programs.expand(*table.batch, -1), table.by_name(), scene.exists.new_zeros(table.width)
    )
    return replace(outcome, result=outcome.result[..., : len(domain.answers)])
