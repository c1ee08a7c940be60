"""Ridge regression from sums that grow as rows stream by, so that no row has to be kept.

Shapes: N rows, I inputs, O outputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
"""The penalties to choose from, relative to each input's sum of squares."""
FIRST_PENALTY = 0.2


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
        """Return the weight with the least held-out `error`, and the penalty that gave it.

        The error has one minimum, so the search stops as soon as it rises.
        """
        first = best = PENALTIES.index(FIRST_PENALTY)
        best_weight = self.solve(FIRST_PENALTY)
        least_error = error(best_weight)
        for indices in (range(first + 1, len(PENALTIES)), range(first - 1, -1, -1)):
            for index in indices:
                weight = self.solve(PENALTIES[index])
                weight_error = error(weight)
                if weight_error >= least_error:
                    break
                best, best_weight, least_error = index, weight, weight_error
            if best != first:
                break
        return best_weight, PENALTIES[best]
