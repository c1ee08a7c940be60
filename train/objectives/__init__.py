"""How heads are trained. The training loop knows a kind only through the objective that it names."""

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
    return OBJECTIVES.get(head.objective, head.objective)
