"""What each kind of head is trained on. The training loop knows a kind only through its objective."""

from .base import Objective
from .unrolled import ParallelObjective, UnrolledObjective

OBJECTIVES: dict[str, type[Objective]] = {
    "eagle3": UnrolledObjective,
    "peagle": ParallelObjective,
    "mtp": UnrolledObjective,
}
