"""Check that the processes of one run, which may be on several nodes, were started alike."""

from typing import Any

import torch

from specdec.support.hardware import dtype_name
from specdec.target.info import TargetInfo
from specdec.train.distributed import Distributed
from specdec.train.recipe import Recipe

PER_NODE_KEYS = ("server", "prompts", "image_folder", "init", "init_target")
"""The recipe keys that name a server or a path, which each node may reach in its own way."""


def require_alike_processes(
    recipe: Recipe, info: TargetInfo, dtype: torch.dtype, dist: Distributed
) -> None:
    """Raise unless every process has the main one's settings, dtype and target weights.

    Each node may have its own copy of the recipe and of the target.
    """
    if dist.world_size == 1:
        return
    values: dict[str, Any] = {}
    for section in ("data", "head", "train", "eval"):
        values |= recipe.settings(section, ignore=PER_NODE_KEYS)
    main_identity = dist.broadcast(info.identity)
    is_same_target = info.has_identity(main_identity)
    values["the target's revision"] = main_identity if is_same_target else info.identity
    values["the target's dtype"] = dtype_name(dtype)
    dist.require_same(values)
