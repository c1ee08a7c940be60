"""Every recipe key, with its default and its meaning."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

RANDOM = "random"
DEEPEST_PARALLEL_DRAFT = 10
KIND_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "eagle3": {},
    "peagle": {"head": {"layers": 4}, "train": {"depth": 4, "depth_decay": 0.6, "keep_ratio": 0.5}},
    "mtp": {"head": {"draft_vocab": None}, "train": {"depth_decay": 0.6}},
}
"""Where a kind's defaults differ from those of the fields below."""

Sources = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(min_length=1)
]
Share = Annotated[float, Field(ge=0, lt=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class TargetKeys(Section):
    model: str
    """A Hub id or a folder."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    adapter: str | None = None
    """A LoRA to apply, as a Hub id or a folder. Needs peft."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the fastest type that the hardware computes natively."""
    device: Literal["auto", "cpu"] = "auto"
    """`auto` is the device that accelerate gives each process."""


class DataKeys(Section):
    prompts: Sources = ("self",)
    """One prompt source or a list of them."""
    limit: PositiveInt | None = None
    """How many prompts to take. Null takes them all, or 1,000 of `self`."""
    max_length: PositiveInt = 2048
    """Prompts of more tokens are skipped and counted."""
    max_new_tokens: PositiveInt = 512
    """The longest answer."""
    temperature: NonNegativeFloat = 1.0
    """Of the answers; 0 is greedy."""
    top_k: PositiveInt | None = None
    """Of the answers."""
    top_p: TopP | None = None
    """Of the answers."""
    chat_options: dict[str, JsonValue] = {}
    """Passed to the chat template, as in `{enable_thinking: false}`. The head remembers them."""
    validation: Share = 0.02
    """The share of prompts held out. 0 trains on all of them and keeps the last head."""
    seed: Seed = 0
    """Of `self` prompts, the split and the answers."""
    batch_tokens: PositiveInt = 32768
    """Cache size for writing answers: rows times their longest possible length."""
    shard_size: PositiveInt = 1024
    """Prompts in a shard, which is the unit of resuming and of sharing work between processes."""
    max_minutes: PositiveFloat | None = None
    """Start no shard that would end after this much time writing answers, and leave its prompts out.
    `train.max_steps` switches this off."""
    features: Literal["auto", "online", "memory", "store"] = "auto"
    """Where training gets the target's states: recomputed for each batch, held in memory, or stored in the run
    folder as the answers are written. `auto` is `memory` up to 4 GB and `online` above."""


class HeadKeys(Section):
    kind: Literal["eagle3", "peagle", "mtp"] = "eagle3"
    """`eagle3`, `peagle` or `mtp`."""
    init: str | None = None
    """A head to continue from, ours or a published one, with its own shape and vocabulary; or `random`. Null is the
    target's own MTP weights for `mtp` where it has them, and otherwise `random`."""
    allow_pickle: bool = False
    """Let `init` be a head that has only a pytorch_model.bin."""
    layers: PositiveInt = 1
    """Decoder layers in the head."""
    draft_vocab: PositiveInt | None = 32000
    """The head drafts only this many of the most frequent tokens. Null keeps the whole vocabulary.
    MTP always drafts every token, so there it narrows only the loss."""
    taps: tuple[NonNegativeInt, ...] | None = None
    """The target layers whose inputs the head reads. Null is 2, L/2 and L-3, for L layers."""
    intermediate_size: PositiveInt | None = None
    """The width of the head's MLP. Null is the target's."""
    fc_norm: bool = True
    """EAGLE 3.1: normalise each tap before fusing them."""
    norm_output: bool = True
    """EAGLE 3.1: pass the normalised state on to the next depth."""
    train_output: bool = False
    """Train the output layer too. It starts as the target's rows either way."""
    mask_token: NonNegativeInt | None = None
    """P-EAGLE's placeholder. Null is the highest token that the samples lack."""


class TrainKeys(Section):
    max_steps: PositiveInt | None = None
    """Stop after this many steps. Setting it switches both `max_minutes` off."""
    epochs: PositiveFloat | None = None
    """Stop after this many passes over the answers. With no budget set at all, 3."""
    max_minutes: PositiveFloat | None = None
    """Stop after this much training time. The learning rate follows the clock."""
    depth: PositiveInt = 3
    """How many draft steps are unrolled in training."""
    depth_decay: TopP = 0.8
    """Each depth's loss weighs this much of the one before."""
    keep_ratio: TopP = 1.0
    """Conditional drop: each depth trains on this share of the rows of the depth before."""
    keep_floor: Annotated[float, Field(ge=0, le=1)] = 0.2
    """No depth trains on a smaller share of the anchors than this."""
    greedy_weight: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of each label that goes to the target's best token; the rest is its distribution. Null is 0.5 for
    greedy answers and 0 for sampled ones."""
    batch_tokens: PositiveInt = 8192
    """Tokens in an optimiser step, over all processes."""
    pack_rows: PositiveInt = 32768
    """Rows, over all depths, in one forward pass. Larger batches accumulate, and longer samples are partitioned.
    Lower it to save memory."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon takes the layers' matrices and leaves the rest to AdamW."""
    muon_steps: PositiveInt = 5
    """Iterations of Muon's orthogonalisation. On a CPU with small batches, 5 take a quarter of a step."""
    lr: PositiveFloat | None = None
    """The peak learning rate. It rises over `warmup`, then falls linearly to zero. Null is 1e-3 for a new head and
    1e-4 for a continued one."""
    warmup: Share = 0.03
    """As a share of the budget."""
    weight_decay: NonNegativeFloat = 0.1
    """On matrices only."""
    clip: PositiveFloat = 1.0
    """The largest gradient norm."""
    seed: Seed = 0
    """Of the head's first weights and the order of the batches."""
    checkpoint_steps: PositiveInt = 500
    """Steps between saves of the training state."""
    validation_steps: PositiveInt = 500
    """Steps between validations. The head that validates best is kept."""
    wandb: str | None = None
    """A Weights & Biases project to log to."""


class EvalKeys(Section):
    prompts: Sources = ("builtin",)
    """One prompt source or a list of them; each gets its own result."""
    limit: PositiveInt | None = None
    """How many prompts of each source."""
    max_new_tokens: PositiveInt = 128
    """The longest answer."""
    draft_tokens: PositiveInt = 4
    """The length of each draft."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    batch_size: PositiveInt = 1
    """Prompts decoded together."""
    repeats: PositiveInt = 1
    """How often each prompt is timed."""


class Recipe(Section):
    output: Annotated[Path, AfterValidator(Path.expanduser)]
    """The run folder."""
    target: TargetKeys
    data: DataKeys = DataKeys()
    head: HeadKeys = HeadKeys()
    train: TrainKeys = TrainKeys()
    eval: EvalKeys = EvalKeys()

    @model_validator(mode="before")
    @classmethod
    def _apply_kind_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        head = values.get("head")
        defaults = KIND_DEFAULTS.get(str(head.get("kind")), {}) if isinstance(head, dict) else {}
        given = {section: values.get(section, {}) for section in defaults}
        return values | {name: defaults[name] | keys for name, keys in given.items() if isinstance(keys, dict)}

    @property
    def greedy_weight(self) -> float:
        """Greedy answers stand for greedy serving, where only the best token counts, however narrowly it wins."""
        if self.train.greedy_weight is None:
            return 0.5 if self.data.temperature == 0 else 0.0
        return self.train.greedy_weight

    def settings(self, section: str, ignore: tuple[str, ...] = ()) -> dict[str, Any]:
        """A section's values under their dotted keys."""
        values = getattr(self, section).model_dump(mode="json")
        return {f"{section}.{key}": value for key, value in values.items() if key not in ignore}
