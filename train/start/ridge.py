"""Ridge regression from sums that grow as rows stream by, so that no row has to be kept.

Shapes: N rows, I inputs, O outputs.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor

PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
"""The penalties to choose from, relative to each input's sum of squares."""
FIRST_PENALTY = 0.1
TOLERATED_ERROR = 1.05
"""How much held-out error, as a multiple of the least, a lower penalty may cost."""


class Ridge:
    """A linear regression without a bias, accumulated in float32 on `device`."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.gram = torch.zeros(inputs, inputs, device=device)
        self.cross = torch.zeros(inputs, outputs, device=device)
        self.rows = 0

    def add(self, x: Tensor, y: Tensor) -> None:
        """Add the rows `x` [N, I], which are to predict `y` [N, O]."""
        x = x.to(self.gram)
        self.gram.addmm_(x.T, x)
        self.cross.addmm_(x.T, y.to(self.cross))
        self.rows += len(x)

    def all_reduce(self, total: Callable[[Tensor], Tensor]) -> None:
        """Replace the sums by those of all processes, which the function `total` adds up."""
        self.gram = total(self.gram)
        self.cross = total(self.cross)
        self.rows = int(total(torch.tensor(self.rows)))

    def solve(self, penalty: float) -> Tensor:
        """Return the weight [O, I] that minimises the squared error plus the `penalty`.

        Each input is penalised by its own sum of squares, so its scale does not matter. That is
        needed since hidden states differ in size by orders of magnitude.
        """
        device = self.gram.device if self.gram.is_cuda else "cpu"  # MPS lacks the solver.
        system = self.gram.to(device, copy=True)
        squares = system.diagonal()
        squares.add_(penalty * squares.clamp(min=1e-6 * float(squares.median()) + 1e-12))
        factor = torch.linalg.cholesky(system)
        del system, squares
        return torch.cholesky_solve(self.cross.to(device), factor).T.to(self.gram.device)

    def solve_best(self, error: Callable[[Tensor], float]) -> tuple[Tensor, float]:
        """Return a weight, with the lowest penalty that keeps its held-out `error` near the least.

        A head drafts better with less shrinkage than the least squared error asks for. The error
        has one minimum, so only the penalties around it are tried.
        """
        solve = lru_cache(maxsize=2)(lambda index: self.solve(PENALTIES[index]))
        error_at = cache(lambda index: error(solve(index)))
        index = PENALTIES.index(FIRST_PENALTY)
        while index + 1 < len(PENALTIES) and error_at(index + 1) < error_at(index):
            index += 1
        least_error = error_at(index)
        while index > 0 and error_at(index - 1) <= TOLERATED_ERROR * least_error:
            index -= 1
            least_error = min(least_error, error_at(index))
        return solve(index), PENALTIES[index]
