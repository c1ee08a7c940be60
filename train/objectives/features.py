"""EAGLE-1's loss: mostly the distance to the target's next final state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.support.hardware import send
from specdec.train.data.packing import Pack
from specdec.train.objectives.rows import Rows
from specdec.train.objectives.unrolled import UnrolledObjective

TOKEN_WEIGHT = 0.1


class FeatureObjective(UnrolledObjective):
    def losses(self, pack: Pack, states: Tensor, rows: Rows) -> dict[str, Tensor]:
        wanted = pack.final[send(rows.label, states.device)]
        distances = F.smooth_l1_loss(states.float(), wanted.float(), reduction="none").mean(-1)
        features = torch.mul(distances, send(self.depth_weights()[rows.depth], states.device)).sum()
        return {"features": features, "divergence": TOKEN_WEIGHT * super().losses(pack, states, rows)["divergence"]}
