"""A round's work depends on the text so far, and not on the room that was reserved for more."""

import pytest
from torch.profiler import profile

from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from tests.tiny import open_target, random_head, random_prompts


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_round_allocates_no_more_when_more_positions_are_reserved(target_folder, dtype):
    target = open_target(target_folder(), dtype=dtype)
    prompts, settings = random_prompts([5]), RequestParams(6, draft_tokens=2, stop_tokens=())

    def allocated(reserved):
        engine = Engine(target, drafter_for(random_head(target), target))
        engine.reserve([5], RequestParams(reserved, draft_tokens=2))
        updates = engine.stream(prompts, settings)
        next(updates)
        with profile(profile_memory=True) as round_:
            next(updates)
        return sum(max(event.self_cpu_memory_usage, 0) for event in round_.events())

    assert 0 < allocated(6) == allocated(target.max_model_len)
