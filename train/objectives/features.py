"""EAGLE-1's objective, which mostly regresses the target's next final hidden state."""

import torch.nn.functional as F
from torch import Tensor

from specdec.support.hardware import copy_to_device
from specdec.train.data.packing import Pack
from specdec.train.objectives.rows import Rows
from specdec.train.objectives.unrolled import UnrolledObjective

DIVERGENCE_WEIGHT = 0.1


class FeatureObjective(UnrolledObjective):
    """Trains a head whose output state should equal the target's next final hidden state."""

    def losses(self, pack: Pack, states: Tensor, rows: Rows) -> dict[str, Tensor]:
        """Return the smooth L1 distance to the target's states, and a tenth of the divergence."""
        target_states = pack.final[copy_to_device(rows.label, states.device)]
        distances = F.smooth_l1_loss(states.float(), target_states.float(), reduction="none")
        weights = copy_to_device(self.depth_weights()[rows.depth], states.device)
        state_loss = (distances.mean(-1) * weights).sum()
        divergence = super().losses(pack, states, rows)["divergence"]
        return {"features": state_loss, "divergence": DIVERGENCE_WEIGHT * divergence}
