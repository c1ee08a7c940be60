"""Every recipe key, with its default and its meaning."""

from collections.abc import Mapping
from dataclasses import fields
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
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from specdec import limits
from specdec.engine.options import SHAPING
from specdec.heads.kinds import chosen_kind
from specdec.prompts.reading import Reading
from specdec.publish.engines import known_engine
from specdec.support.urls import without_secrets

RANDOM, DEFAULT_KIND = "random", "eagle3"
SHORTEST_ANSWER = 2
"""The first token of an answer is never drafted, so an answer of one token teaches nothing."""
USUAL_LONGEST_PROMPT = 2048

Listed = BeforeValidator(lambda value: [value] if isinstance(value, str | Path | int) else value)
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Sources = Annotated[tuple[Name, ...], Listed, Field(min_length=1)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Folders = Annotated[tuple[Folder, ...], Listed, Field(min_length=1)]
Url = Annotated[str, PlainSerializer(without_secrets)]
Counts = Annotated[tuple[PositiveInt, ...], Listed, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class RequestKeys(Section):
    """The options of a request that writing answers and evaluating share."""

    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: TopP | None = None
    """Sample from the likeliest tokens that hold this share of the probability."""
    min_p: float | None = None
    """Leave out the tokens below this share of the likeliest one's probability."""
    repetition_penalty: float | None = None
    """As in vLLM; 1 is none."""
    presence_penalty: float | None = None
    """From -2 to 2; 0 is none."""
    frequency_penalty: float | None = None
    """From -2 to 2; 0 is none."""
    logit_bias: dict[str, float] | None = None
    """Token ids, each with what is added to its logit."""
    stop: Annotated[tuple[str, ...], Listed] | None = None
    """Strings that end an answer."""
    response_format: dict[str, JsonValue] | None = None
    """As in OpenAI's chat API: `json_object` or `json_schema`. Needs llguidance."""
    tools: tuple[dict[str, JsonValue], ...] | None = None
    """As in OpenAI's chat API. They take the place of each row's own."""

    def stated_options(self) -> dict[str, Any]:
        """Return the options that overrule every row's. `max_new_tokens` is not one: it only caps a row's own."""
        return self.model_dump(mode="json", include=set(SHAPING) - {"max_new_tokens"}, exclude_none=True)


class TargetKeys(Section):
    model: Name
    """A Hub id, a folder or a GGUF file."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    adapter: Name | None = None
    """A LoRA to apply, as a Hub id or a folder. Needs peft."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the fastest type that the hardware computes natively."""
    device: Literal["auto", "cpu"] = "auto"
    """`auto` is the device that accelerate gives each process."""
    gpus: PositiveInt = 1
    """How many GPUs each process spreads its copy of the target over."""


class DataKeys(RequestKeys):
    prompts: Sources = ("self",)
    """One prompt source or a list of them. Among others, `self` fills them out to `limit`."""
    limit: PositiveInt | None = None
    """How many prompts to take. Null takes them all, or 1,000 with `self`. Raising it continues a run."""
    conversations: Annotated[float, Field(ge=0, le=1)] = 0
    """This share of the `self` prompts become conversations of up to `max_length` tokens, or else 2,048."""
    samples: Folders | None = None
    """Another run's `output`, or a list of them: train on those answers and that split, and write none."""
    server: Url | Annotated[tuple[Url, ...], Field(min_length=1)] | None = None
    """The URL of a vLLM, SGLang or llama-server that writes the answers, or a list of them that share the work. Their
    key is read from `SPECDEC_SERVER_API_KEY`."""
    server_model: str | None = None
    """The target's name on that server, or in a log whose answers are kept, if it is not its own."""
    server_concurrency: Annotated[PositiveInt, Field(le=limits.MOST_CONCURRENT_REQUESTS)] = 128
    """Requests in flight, for each process."""
    weights: tuple[PositiveFloat, ...] = ()
    """One for each source. The mix keeps these proportions, so it ends with the first source to run out."""
    column: Annotated[tuple[str, ...], Listed] = ()
    """Where a row's prompt is, if that is not plain: a name, `a.b` for a nested one, or a list to try in order, in
    which `*` is any usual column."""
    format: Literal["json", "csv", "tsv", "parquet", "arrow", "xlsx", "text"] | None = None
    """Of the prompt files. Null goes by each one's extension."""
    encoding: str | None = None
    """Of the prompt files. Null is UTF-8, UTF-16 or UTF-32."""
    quoting: bool = True
    """Whether a table's quotation marks enclose cells. If not, they are text."""
    raw: bool | None = None
    """Whether prompts already hold the chat template's markers. Null refuses those that seem to."""
    every_turn: bool = False
    """A logged conversation gives a sample for each assistant turn, not only for the last."""
    image_folder: Name | None = None
    """Rows may name image files in this folder too, beside those in their own file's."""
    remote_images: bool = False
    """Fetch the images that rows name by a URL."""
    keep_answers: bool = False
    """Train on the answers that the rows hold, and write none. Rows without one are skipped."""
    max_length: PositiveInt | None = None
    """Prompts of more tokens are skipped, and the verdict says how many. Null takes all that fit the target."""
    max_new_tokens: PositiveInt = 512
    """The longest answer."""
    temperature: NonNegativeFloat | None = None
    """Of every answer, whatever its row says; 0 is greedy. Null is each prompt's own."""
    default_temperature: NonNegativeFloat = 1.0
    """For plain prompts, if neither `temperature` nor the target's generation config gives one."""
    as_served: bool | None = None
    """Null answers and labels each prompt under the settings of its row, or else of the generation config, unless you
    set those keys. True also takes plain prompts for API requests. False ignores the rows and the config."""
    chat_options: dict[str, JsonValue] = {}
    """Passed to the chat template, as in `{enable_thinking: false}`, or to the image processor, as in
    `{do_image_splitting: false}`. The head remembers them."""
    validation: Share = 0.02
    """The share of prompts held out. 0 trains on all of them and keeps the last head."""
    seed: Seed = 0
    """Of `self` prompts, the split and the answers."""
    batch_tokens: PositiveInt = 32768
    """Size of the KV cache for writing answers, in tokens. As many answers run at once as are expected to fit."""
    shard_size: PositiveInt = 1024
    """Prompts in a shard, which is the unit of resuming and of sharing work between processes."""
    max_minutes: PositiveFloat | None = None
    """Start no shard that would end after this much time writing answers, and leave its prompts out.
    `train.max_steps` switches this off."""
    features: Literal["auto", "online", "store", "server"] = "auto"
    """Where training gets the target's states: `online` recomputes them for each batch, and `store` keeps them in
    the run folder as the answers are written. `auto` holds up to 2 GB in memory, and is `online` above. `server` stores
    those of the vLLM at `data.server`, and loads none of the target's layers."""
    stream: bool = False
    """With `features: server`, store no states, and ask for each batch's again."""
    store_dtype: Literal["bfloat16", "fp8"] = "bfloat16"
    """Of the stored states. `fp8` takes half the disk."""

    @property
    def base_temperature(self) -> float:
        """The temperature of an answer whose prompt has none of its own."""
        return self.default_temperature if self.temperature is None else self.temperature

    def longest_prompt(self, context: int) -> int:
        return min(self.max_length or context, context - SHORTEST_ANSWER)

    def longest_conversation(self, context: int) -> int:
        """Return the most tokens of a conversation that the target writes for `self`."""
        return min(self.max_length or USUAL_LONGEST_PROMPT, context - SHORTEST_ANSWER)

    @property
    def servers(self) -> tuple[str, ...]:
        return (self.server,) if isinstance(self.server, str) and self.server else tuple(self.server or ())

    @property
    def stores(self) -> bool:
        return self.features == "store" or (self.features == "server" and not self.stream)


class HeadKeys(Section):
    kind: str = DEFAULT_KIND
    """`eagle3`, `peagle`, `mtp`, `dflash`, `dflash2`, `dspark` or `eagle1`, or your own class as `module:Name`. Left
    unset, it follows `init` and `engines`."""
    engines: Annotated[tuple[Annotated[str, AfterValidator(known_engine)], ...], Listed] = ()
    """The engines that the head is meant for: `vllm`, `sglang`, `trtllm`, `gguf`, `ollama` or `lmstudio`. Each is its
    newest release, unless you name one, as in `vllm==0.33`. A new run chooses the keys that you left unset to suit
    them, and warns at once if one still could not run the head."""
    init: Name | None = None
    """A head to continue from, ours or a published one, with its own shape and vocabulary; or `random`. Null is the
    target's own MTP weights for `mtp` where it has them, and otherwise `random`."""
    allow_pickle: bool = False
    """Let `init` be a head that has only a pytorch_model.bin."""
    layers: Annotated[PositiveInt, Field(le=limits.MOST_HEAD_LAYERS)] = 1
    """Decoder layers in the head."""
    draft_vocab: PositiveInt | None = 32000
    """The head drafts only this many of the most frequent tokens. Null keeps the whole vocabulary.
    MTP always drafts every token, so there it narrows only the loss."""
    taps: tuple[NonNegativeInt, ...] | None = None
    """The target layers whose inputs the head reads. For L layers, null is 2, L/2 and L-3; for block heads,
    five spread evenly from 2 to L-2."""
    intermediate_size: Annotated[PositiveInt, Field(le=limits.WIDEST_MLP)] | None = None
    """The width of the head's MLP. Null is the target's."""
    sliding_window: PositiveInt | None = None
    """EAGLE-3 and P-EAGLE attend to only this many of the latest positions. Null is all. Only vLLM serves a window."""
    fc_norm: bool = True
    """EAGLE 3.1: normalise each tap before fusing them."""
    norm_output: bool = True
    """EAGLE 3.1: pass the normalised state on to the next depth."""
    train_output: bool = False
    """Train the output layer too. It starts as the target's rows either way."""
    mask_token: NonNegativeInt | None = None
    """The placeholder of P-EAGLE and the block heads. Null is the highest token that the samples lack."""
    markov_rank: Annotated[PositiveInt, Field(le=limits.HIGHEST_MARKOV_RANK)] | None = None
    """The width of DSpark's table of previous tokens. Null is a sixteenth of the target's, from 64 to 256."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the saved weights; `auto` is the target's, or that of `init`. In half precision a head also drafts faster on
    a float32 CPU."""
    options: dict[str, JsonValue] = {}
    """Values for the config fields that DFlash 2, or a kind of your own, adds."""


class TrainKeys(Section):
    max_steps: PositiveInt | None = None
    """Stop after this many steps. Setting it switches both `max_minutes` off."""
    epochs: PositiveFloat | None = None
    """Stop after this many passes over the answers. With no budget set at all, 3."""
    max_minutes: PositiveFloat | None = None
    """Stop after this much training time. The learning rate follows the clock."""
    depth: Annotated[PositiveInt, Field(le=limits.DEEPEST_TRAINING)] = 3
    """How many draft tokens the head is trained for. It sets a block head's block. A continued head
    keeps its own, unless you set this."""
    depth_decay: TopP = 0.8
    """Each depth's loss weighs this much of the one before."""
    keep_ratio: TopP = 1.0
    """Conditional drop: each depth trains on this share of the rows of the depth before."""
    keep_floor: Annotated[float, Field(ge=0, le=1)] = 0.2
    """No depth trains on a smaller share of the anchors than this."""
    max_anchors: PositiveInt | None = None
    """A longer answer trains on only this many of its positions, drawn anew for each step. Null is all of them."""
    loss: str = "kl"
    """`kl` is the KL divergence from the target; `l1` is DSpark's 0.9 of the L1 distance plus 0.1 of that. Or your own
    function, as `module:Name`."""
    loss_vocab: Annotated[int, Field(ge=2)] | None = None
    """Each step's loss covers only this many tokens of the draft vocabulary: its batch's, and a random draw of the
    others. Null is all of them. Not for block heads."""
    long_context: PositiveInt | None = None
    """Train for contexts of up to this many tokens, by joining short samples in every third step. Not for block heads
    or a head with a window."""
    greedy_weight: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of each label that goes to the target's best token; the rest is its distribution. Null is 0.5 for
    greedy answers and 0 for sampled ones."""
    batch_tokens: PositiveInt = 8192
    """Tokens in an optimiser step, over all processes."""
    pack_rows: PositiveInt = 32768
    """The most rows, over all depths, and the most tokens in one forward pass. Larger batches accumulate, and longer
    samples are partitioned. Lower it to save memory."""
    checkpoint_activations: bool = False
    """Recompute the head's MLP and attention in the backward pass, which saves memory."""
    compile: bool | None = None
    """Compile the head's activation and the loss, and on a GPU use FlexAttention. Null is true on GPUs only."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon takes the layers' matrices and leaves the rest to AdamW."""
    muon_steps: Annotated[PositiveInt, Field(le=limits.MOST_MUON_STEPS)] = 5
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
    checkpoint_minutes: PositiveFloat = 10
    """The longest time between saves. SIGTERM and Ctrl-C save too."""
    validation_steps: PositiveInt = 500
    """Steps between validations. The head that validates best is kept."""
    wandb: str | None = None
    """A Weights & Biases project to log to."""

    def compiles_on(self, device_type: str) -> bool:
        return device_type == "cuda" if self.compile is None else self.compile


class EvalKeys(RequestKeys):
    prompts: Sources = ("builtin",)
    """One prompt source or a list of them; each gets its own result."""
    limit: PositiveInt | None = None
    """How many prompts of each source."""
    max_new_tokens: PositiveInt | None = None
    """The longest answer. Null is each row's own limit, or else 128."""
    draft_tokens: Counts = (4,)
    """The length of each draft, or a list of lengths to compare."""
    temperature: NonNegativeFloat | None = None
    """Of every answer; 0 is greedy. Null is each prompt's own, or else greedy."""
    as_served: bool | None = None
    """As `data.as_served`, for the evaluation. Null follows that key."""
    batch_size: Counts = (1,)
    """Prompts decoded together, or a list of such counts."""
    repeats: PositiveInt = 1
    """How often each prompt is timed."""
    samples: NonNegativeInt | None = None
    """How many prompts of each source report.html quotes, with their answers. Null is 3 of `builtin`, and none of
    any other source."""


class HubKeys(Section):
    repo: str | None = None
    """Push the finished head here, as OWNER/NAME."""
    private: bool = True
    """Whether a new repository is private."""
    base_model: str | None = None
    """The Hub id that the card names, if `target.model` is a folder."""
    license: str | None = None
    """The card's licence. Null is the target's."""
    data_credit: str | None = None
    """A line for the card that credits the prompts."""


class Recipe(Section):
    output: Folder
    """The run folder."""
    target: TargetKeys
    data: DataKeys = DataKeys()
    head: HeadKeys = HeadKeys()
    train: TrainKeys = TrainKeys()
    eval: EvalKeys = EvalKeys()
    hub: HubKeys = HubKeys()

    @model_validator(mode="before")
    @classmethod
    def _apply_kind_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        head, values = values.get("head"), dict(values)
        if isinstance(head, dict) and "kind" in head:
            for dotted, default in chosen_kind(str(head["kind"])).defaults.items():
                section, _, key = dotted.partition(".")
                if isinstance(given := values.get(section, {}), dict):
                    values[section] = {key: default} | given
        return values

    @property
    def greedy_weight(self) -> float:
        return self.greedy_weight_of(None)

    def greedy_weight_of(self, greedy: bool | None) -> float:
        """Greedy answers stand for greedy serving, where only the best token counts, however narrowly it wins.

        `greedy` is None for a sample that has no temperature of its own.
        """
        if self.train.greedy_weight is None:
            return 0.5 if (self.data.base_temperature == 0 if greedy is None else greedy) else 0.0
        return self.train.greedy_weight

    @property
    def evaluates_as_served(self) -> bool | None:
        return self.data.as_served if self.eval.as_served is None else self.eval.as_served

    @property
    def reading(self) -> Reading:
        return Reading(**{field.name: getattr(self.data, field.name) for field in fields(Reading)})

    def is_set(self, key: str) -> bool:
        """Whether the user has set this dotted key."""
        section, _, name = key.partition(".")
        return name in getattr(self, section).model_fields_set

    def choosing(self, keys: Mapping[str, Any]) -> "Recipe":
        """With these dotted keys, and the defaults of any kind among them, wherever the user has set none."""
        kind = chosen_kind(keys["head.kind"]).defaults if "head.kind" in keys else {}
        sections = {name: getattr(self, name).model_copy() for name in ("head", "train")}
        for key, value in {**kind, **keys}.items():
            section, _, name = key.partition(".")
            if not self.is_set(key):
                sections[section] = sections[section].model_copy(update={name: value})
                sections[section].model_fields_set.discard(name)
        return self.model_copy(update=sections)

    def settings(self, section: str, ignore: tuple[str, ...] = ()) -> dict[str, Any]:
        """A section's values under their dotted keys."""
        values = getattr(self, section).model_dump(mode="json")
        return {f"{section}.{key}": value for key, value in values.items() if key not in ignore}
