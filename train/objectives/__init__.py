"""What each kind of head is trained on. The training loop knows a kind only through its objective."""

from .base import Objective
from .unrolled import UnrolledObjective

OBJECTIVES: dict[str, type[Objective]] = {"eagle3": UnrolledObjective}
