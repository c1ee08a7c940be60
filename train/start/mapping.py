"""Map a head that was trained for one target, the old one, to another.

The head keeps its size and its layers. It gets a new `fc` for the new target's hidden states, and
token tables of its own for the new target's vocabulary, so it needs nothing of the old target.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.config import AUX_LAYERS_KEY, HeadConfig, choose_aux_layers, provenance_for
from specdec.heads.io import HeadSource, new_head, trained_target
from specdec.heads.kinds import saved_head_class
from specdec.heads.peagle import PEagleHead
from specdec.heads.tapped import TappedHead
from specdec.target.describe import describe_target
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.data.draft_vocab import unused_token
from specdec.train.data.packing import Packer
from specdec.train.distributed import Distributed
from specdec.train.recipe import HeadKeys
from specdec.train.start.fusion import FusionFit
from specdec.train.start.token_bridge import TokenBridge
from specdec.train.start.token_tables import copy_token_tables

FUSION_PREFIXES = ("fc.", "fc_norm.", "input_norm.", "mask_hidden")
"""The tensors whose shapes depend on the target's hidden states, which are not copied."""
MASK_FIT_ITERATIONS = 100


def can_be_mapped(head: HeadSource) -> bool:
    """Return whether the head is of a kind that reads auxiliary hidden states, as mapping needs."""
    return issubclass(saved_head_class(head.config.specdec.kind), TappedHead)


def find_old_target(head: HeadSource, keys: HeadKeys) -> TargetInfo:
    """Describe the target that a head was trained for: `head.init_target`, or the one it names."""
    provenance = head.config.specdec
    if not (keys.init_target or provenance.target):
        raise SpecdecError(
            f"The head {head.name} was made for another target, and does not say which. Mapping it "
            "runs that model once, so name it with --head.init_target."
        )
    try:
        info = describe_target(keys.init_target) if keys.init_target else trained_target(provenance)
        info.require_supported()
    except SpecdecError as error:
        raise SpecdecError(
            f"To map the head {head.name}, its own target must be run once. {error} "
            "If that model is elsewhere now, name it with --head.init_target."
        ) from error
    return info


@dataclass(frozen=True)
class HeadMapping:
    """A head with its old target, and the config that it will have for the new one."""

    source: HeadSource
    old_info: TargetInfo
    config: HeadConfig

    @classmethod
    def of(cls, head: HeadSource, info: TargetInfo, keys: HeadKeys) -> "HeadMapping":
        """Plan to map `head` to the target `info`. No weights are loaded.

        Raises `SpecdecError` if the head's own target cannot be found, or is not what it needs.
        """
        old_info = find_old_target(head, keys)
        source = head.fitted(old_info)
        old = source.config
        kind = saved_head_class(old.specdec.kind)
        if not old.mismatches(info):
            taps = old.taps  # A run has the states of these before it finds that it must map.
        elif keys.taps:
            taps = choose_aux_layers(info, keys.taps)
        else:
            taps = kind.shape(info)[AUX_LAYERS_KEY]
        has_whole_vocabulary = old.draft_vocab_size == old.vocab_size
        draft_vocab_size = info.vocab_size if has_whole_vocabulary else old.draft_vocab_size
        provenance = provenance_for(
            info, old.specdec.kind, old.specdec.depth, own_embedding=True, own_output=True
        )
        fields = {
            "specdec": provenance,
            AUX_LAYERS_KEY: tuple(taps),
            "target_hidden_size": info.hidden_size if info.hidden_size != old.hidden_size else None,
            "vocab_size": info.vocab_size,
            "draft_vocab_size": min(draft_vocab_size, info.vocab_size),
            # Serving engines stop drafting at this length.
            "max_position_embeddings": max(old.max_position_embeddings, info.max_model_len),
            # `apply` chooses a token that the samples lack.
            "mask_token_id": None if old.mask_token_id is None else 0,
        }
        return cls(source, old_info, old.model_copy(update=fields))

    @torch.no_grad()
    def apply(
        self, target: Target, old_target: Target, packer: Packer, counts: Tensor, dist: Distributed
    ) -> TappedHead:
        """Return the mapped head, fitted on the samples of `packer`. Every process must call this.

        `counts` [V] says how often each of the new target's tokens occurs in those samples.
        """
        old_head = self.source.load(old_target)
        assert isinstance(old_head, TappedHead)
        bridge = TokenBridge.between(target, old_target)
        config = self.config
        if config.mask_token_id is not None:
            config = config.model_copy(update={"mask_token_id": unused_token(counts)})
        with torch.random.fork_rng(devices=[]):
            head = new_head(config, target)
        assert isinstance(head, TappedHead)
        rewritten = (*FUSION_PREFIXES, *head.input_tables, *head.output_tables, "d2t", "t2d")
        state_dict = head.state_dict()
        for name, tensor in old_head.state_dict().items():
            if not name.startswith(rewritten):
                state_dict[name].copy_(tensor)
        copy_token_tables(head, target, old_head, old_target, bridge, counts)

        head.to(dist.device)
        old_head.to(dist.device)
        head.fc.weight.copy_(FusionFit(head, old_head, old_target, bridge, packer, dist).fit())
        if isinstance(head, PEagleHead) and isinstance(old_head, PEagleHead):
            _fit_placeholder_state(head, old_head.project(old_head.mask_hidden))
        return head


def _fit_placeholder_state(head: PEagleHead, wanted: Tensor) -> None:
    """Set P-EAGLE's `mask_hidden`, which is an input of `fc`, so that it is fused to `wanted`.

    The norms before `fc` leave this without a closed form.
    """
    state = head.mask_hidden
    generator = torch.Generator().manual_seed(0)
    state.copy_(torch.randn(state.shape, generator=generator))
    optimizer = torch.optim.LBFGS(
        [state], max_iter=MASK_FIT_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def relative_error() -> Tensor:
        error = (head.project(state) - wanted).square().sum() / wanted.square().sum()
        (state.grad,) = torch.autograd.grad(error, state)
        return error.detach()

    optimizer.step(relative_error)
    state.grad = None
