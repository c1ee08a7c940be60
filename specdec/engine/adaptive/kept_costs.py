"""A disk cache of measured costs, so that a later start need not time the same setup again."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from filelock import FileLock
from pydantic import TypeAdapter

from specdec.drafters.hooks import hooks_of
from specdec.engine.adaptive.costs import Costs
from specdec.engine.runner import ModelRunner
from specdec.errors import first_line
from specdec.ops.native.build import VARIABLE as KERNELS_VARIABLE
from specdec.support.formats import write_text
from specdec.support.hardware import hardware_name
from specdec.support.user_cache import VARIABLE as CACHE_VARIABLE
from specdec.support.user_cache import cache_path, source_digest

log = logging.getLogger(__name__)

MAX_AGE_SECONDS = 7 * 24 * 3600
"""Older costs are timed again, so that those measured on a busy machine do not stay for ever."""
COSTS_ADAPTER = TypeAdapter(Costs)


def kept_costs(runner: ModelRunner, batch_key: object, measure: Callable[[], Costs]) -> Costs:
    """Load the runner's costs from the disk cache, or else call `measure` and cache its result.

    The cache key covers the machine, the models and the `repr` of `batch_key`.
    """
    path = cache_path("costs", (_machine_key(runner), _model_key(runner), batch_key), ".json")
    with suppress(OSError, ValueError):
        if abs(time.time() - path.stat().st_mtime) < MAX_AGE_SECONDS:
            return COSTS_ADAPTER.validate_json(path.read_bytes())
    costs = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / "writing.lock"):
            write_text(path, COSTS_ADAPTER.dump_json(costs).decode())
    except OSError as error:
        log.info(
            "The draft costs could not be cached (%s). Set %s to another folder.",
            first_line(error),
            CACHE_VARIABLE,
        )
    return costs


def _machine_key(runner: ModelRunner) -> object:
    """Return the part of the cache key that identifies the hardware, threads and software."""
    software = (source_digest(), torch.__version__, type(runner), os.environ.get(KERNELS_VARIABLE))
    return hardware_name(runner.target.device), torch.get_num_threads(), software


def _model_key(runner: ModelRunner) -> object:
    """Return the part of the cache key that identifies the target, the drafters and their sizes.

    Costs depend on the layers' shapes and types, which a module's `repr` lists, not on the weights.
    """
    target = runner.target
    drafters = [
        (index, type(drafter), drafter.network, runner.shape.params[index].size)
        for index, drafter in runner.drafters.items()
    ]
    verify_budget = runner.block_selector.budget if runner.block_selector else 0
    draft_budgets = [hooks_of(drafter).sparse_budget for drafter in runner.drafters.values()]
    target_key = (target.info.config, target, target.dtype, target.backend)
    return *target_key, drafters, runner.shape.max_draft_tokens, verify_budget, draft_budgets
