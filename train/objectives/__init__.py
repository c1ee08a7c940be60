"""Training objectives. The loop knows a kind of head only through the objective that it names."""

from specdec.heads.base import Head
from specdec.train.objectives.assistant import AssistantObjective
from specdec.train.objectives.base import Objective
from specdec.train.objectives.block import BlockObjective
from specdec.train.objectives.features import FeatureObjective
from specdec.train.objectives.selector import SelectorObjective
from specdec.train.objectives.unrolled import ParallelObjective, UnrolledObjective

OBJECTIVES: dict[str, type[Objective]] = {
    "unrolled": UnrolledObjective,
    "parallel": ParallelObjective,
    "block": BlockObjective,
    "selector": SelectorObjective,
    "features": FeatureObjective,
    "assistant": AssistantObjective,
}


def objective_class(head: Head | type[Head]) -> type[Objective]:
    """Return the `Objective` class that trains `head`, which gives a name or the class itself."""
    return OBJECTIVES.get(head.objective, head.objective)
