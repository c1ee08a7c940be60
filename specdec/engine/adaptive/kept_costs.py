"""Costs that earlier runs timed on the same hardware and models, so that a later start need not time them again."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from filelock import FileLock
from pydantic import TypeAdapter

from specdec.engine.adaptive.costs import Costs
from specdec.engine.runner import ModelRunner
from specdec.errors import first_line
from specdec.ops.native.build import VARIABLE as KERNELS_VARIABLE
from specdec.support.formats import write_text
from specdec.support.hardware import hardware_name
from specdec.support.user_cache import VARIABLE as CACHE_VARIABLE
from specdec.support.user_cache import cache_path, source_digest

log = logging.getLogger(__name__)

FRESH_SECONDS = 7 * 24 * 3600
"""After this long costs are timed again, so that those of a busy moment do not stay for ever."""
AS_JSON = TypeAdapter(Costs)


def kept_costs(runner: ModelRunner, batch: object, measure: Callable[[], Costs]) -> Costs:
    """The kept costs of the runner's rounds, or else those from `measure`. The `repr` of `batch` describes its rows."""
    path = cache_path("costs", (_machine(runner), _models(runner), batch), ".json")
    with suppress(OSError, ValueError):
        if abs(time.time() - path.stat().st_mtime) < FRESH_SECONDS:
            return AS_JSON.validate_json(path.read_bytes())
    costs = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / "writing.lock"):
            write_text(path, AS_JSON.dump_json(costs).decode())
    except OSError as error:
        log.info("The draft costs were not kept (%s). Set %s to another folder.", first_line(error), CACHE_VARIABLE)
    return costs


def _machine(runner: ModelRunner) -> object:
    software = source_digest(), torch.__version__, type(runner), os.environ.get(KERNELS_VARIABLE)
    return hardware_name(runner.target.device), torch.get_num_threads(), software


def _models(runner: ModelRunner) -> object:
    """Costs depend on the layers' shapes and types, which a module's `repr` lists, and not on their weights."""
    target, shape = runner.target, runner.shape
    drafters = [(part, type(each), each.network, shape.params[part].size) for part, each in runner.drafters.items()]
    budgets = [getattr(each, "budget", 0) for each in runner.drafters.values()]
    return target.info.config, target, target.dtype, target.backend, drafters, shape.widest, runner.sparse, budgets
