"""The Python API: load a target with a drafter, and generate text."""

import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from specdec.drafters.draft_device import DraftDevice
from specdec.drafters.load import DrafterSource
from specdec.drafters.names import drafter_kind, split_drafter_name
from specdec.drafters.parse import TRAINING_FREE, warn_of_small_budget
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.engine.requests import RequestOutput, RequestParams, Update, require_prompt_fits
from specdec.errors import SpecdecError
from specdec.heads.io import NATIVE, find_head, find_native_head, trained_target
from specdec.prompts.chat import Chat
from specdec.prompts.images import ImageAccess, load_prompt_images
from specdec.prompts.messages import Message, UnusableRow, is_message
from specdec.prompts.rows import read_row
from specdec.prompts.served import OptionResolver
from specdec.report.metrics import Acceptance
from specdec.support.detokenizer import Detokenizer
from specdec.support.random_state import preserve_random_state
from specdec.target.describe import describe_target
from specdec.target.info import TargetInfo
from specdec.target.load import load_target
from specdec.target.snapshot import named_target

log = logging.getLogger(__name__)

Name = str | Path
"""A Hub id, a local path, or a drafter's description such as `ngram`."""
TargetSource = Name | nn.Module
"""A target's Hub id or path, or a transformers or peft model."""
Conversation = str | list[Message]
"""A user's message as text, or a list of chat messages."""


class Piece(NamedTuple):
    """A fragment of streamed text, and whether the drafter proposed the token that completed it."""

    text: str
    from_draft: bool


@dataclass(frozen=True)
class Completion:
    """The generated output for one prompt."""

    text: str
    token_ids: list[int]
    finish: str
    """The finish reason: `stop` or `length`."""
    accept_length: float
    """The mean number of tokens emitted in a round, including the bonus token."""
    exact: bool = True
    """False under sparse verification or a synthetic drafter, whose text is not the target's."""


class Setup(NamedTuple):
    """A target and its drafters, located and checked against each other, with no weights loaded."""

    info: TargetInfo
    drafters: list[DrafterSource]
    sparse_verify: int = 0
    """How many context tokens verification attends to, or 0 for all of them."""

    @classmethod
    def of(
        cls,
        target: Name | None,
        drafters: Sequence[Name],
        adapter: Name | None = None,
        allow_pickle: bool = False,
        draft_device: str | None = None,
        sparse_verify: int | None = None,
    ) -> "Setup":
        """Locate a target and drafters by name, and check that they fit, without loading weights.

        With no `target`, it is the one that the first head that names one was trained for. Raises
        a `SpecdecError` if something is missing, unsupported or does not fit.
        """
        if sparse_verify is not None:
            if type(sparse_verify) is not int or sparse_verify < 1:
                raise SpecdecError(
                    f"sparse-verify is {sparse_verify!r}. "
                    "Give the number of context tokens that a query attends to."
                )
            warn_of_small_budget(sparse_verify)
        sparse_budget = sparse_verify or 0
        if draft_device and not drafters:
            raise SpecdecError("--draft-device is for a draft model. Give --drafter model:ID too.")
        placement = DraftDevice.of(draft_device) if draft_device else None

        proposer_names = [name for drafter in drafters for name in split_drafter_name(str(drafter))]
        head_names = [name for name in proposer_names if drafter_kind(name) not in TRAINING_FREE]
        heads = {name: find_head(name, allow_pickle) for name in head_names if name != NATIVE}
        provenances = [head.config.specdec for head in heads.values() if head.config.specdec.target]
        if target is not None:
            info = describe_target(target, adapter=adapter)
        elif provenances:
            info = trained_target(provenances[0], adapter)
        else:
            raise SpecdecError(
                "There is no target, and no head that names its own. Name one with --target."
            )
        info.require_supported()

        if NATIVE in head_names:
            native_head = find_native_head(info)
            if native_head is None:
                raise SpecdecError(
                    f"{info.name} ships no MTP weights. Train a head for it, with head.kind: mtp."
                )
            heads[NATIVE] = native_head
        heads = {name: head.fitted(info) for name, head in heads.items()}
        sources = [
            DrafterSource.of(str(name), heads, info, placement, sparse_budget) for name in drafters
        ]
        return cls(info, sources, sparse_budget)

    def chat(self, options: Mapping[str, Any] | None, tools: Any = None) -> Chat:
        """Load the target's tokenizer and chat template, with template `options` and `tools`.

        Nothing is taken from the drafters, since they must never change the text.
        """
        return Chat(self.info, options).with_tools(tools)

    @property
    def trained_chat_options(self) -> dict[str, Any]:
        """The chat template options that the first head was trained with; empty with no head.

        An evaluation uses these by default.
        """
        for drafter in self.drafters:
            if drafter.heads:
                return drafter.heads[0].config.specdec.chat_options
        return {}

    def model(
        self,
        chat: Chat,
        dtype: str,
        device: str,
        mode: str,
        cache_tokens: int | None = None,
        as_served: bool | None = None,
    ) -> "Model":
        """Load the weights of the target and of the first drafter, and return them as a `Model`.

        The arguments after `chat` are those of `load`.
        """
        resolver = OptionResolver(self.info, {}, as_served)
        resolver.warn_about_generation_config()
        missing_options = {
            key: value
            for key, value in self.trained_chat_options.items()
            if key not in chat.options
        }
        if missing_options:
            log.info(
                "The head was trained with the chat options %s, and drafts best if you give them "
                "too.",
                missing_options,
            )
        target = load_target(self.info, dtype, device, mode, tokenizer=chat.tokenizer)
        drafter = self.drafters[0].build(target) if self.drafters else None
        exact = not self.sparse_verify and all(source.exact for source in self.drafters)
        engine = Engine(
            target, drafter, cache_tokens=cache_tokens, sparse_verify=self.sparse_verify
        )
        return Model(engine, chat, exact, resolver.defaults())


def encode_conversation(
    chat: Chat, conversation: Conversation, context: int, tools: Any = None
) -> list[int]:
    """Apply the chat template to a conversation, and return its token ids.

    Images may be data: URLs or any local files. Raises a `SpecdecError` if the conversation is
    malformed, or leaves no room for output within the max model length, `context`.
    """
    try:
        prompt = read_row({"prompt": conversation, "tools": tools})
        if prompt.images:
            prompt = load_prompt_images(prompt, [], ImageAccess(any_file=True))
        prompt_ids = chat.encode(prompt)
    except UnusableRow as error:
        raise SpecdecError(
            f"The prompt cannot be used ({error}). Give some text, or messages that end with the "
            "user's. An image is a data: URL or a local file, of up to 20 MiB."
        ) from error
    require_prompt_fits(len(prompt_ids), context)
    return prompt_ids


class Model:
    """A loaded target, with or without a drafter. Threads may share it.

    The `options` of its methods are the fields of `SamplingParams`, and `tools` for the chat
    template. `defaults` are the options from the target's generation config.
    """

    def __init__(
        self, engine: Engine, chat: Chat, exact: bool, defaults: Mapping[str, Any]
    ) -> None:
        self.engine = engine
        self.chat = chat
        self.exact = exact
        self._defaults = defaults

    def settings(self, **options: Any) -> RequestParams:
        """Validate a call's options, and fill in the generation config's and a random seed."""
        overrides = {
            name: value
            for name, value in options.items()
            if value is not None or name not in self._defaults
        }
        return make_params(**{"seed": None, **self._defaults, **overrides})

    def generate(self, prompt: Conversation, **options: Any) -> Completion:
        """Generate the completion of one prompt."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Sequence[Conversation], batch_size: int = 8, **options: Any
    ) -> list[Completion]:
        """Generate a completion for each prompt, in order, running `batch_size` at a time."""
        is_single_prompt = isinstance(prompts, str | Mapping)
        if not is_single_prompt:
            prompts = list(prompts)
            is_single_prompt = any(map(is_message, prompts))
        if is_single_prompt:
            raise SpecdecError(
                "generate_batch takes a list of prompts. Put this one in a list, or use generate."
            )
        tools = options.pop("tools", None)
        prompt_ids = [self._encode(prompt, tools) for prompt in prompts]
        outputs = self.engine.generate(prompt_ids, self.settings(batch_size=batch_size, **options))
        return [self.completion(output) for output in outputs]

    def stream(self, prompt: Conversation, **options: Any) -> Iterator[Piece]:
        """Return an iterator over the completion's text, which yields it as it is verified.

        The pieces add up to the text that `generate` returns.
        """
        prompt_ids = self._encode(prompt, options.pop("tools", None))
        updates = self.stream_ids(prompt_ids, self.settings(**options))
        return (piece for _, pieces in updates for piece in pieces)

    def stream_ids(
        self, ids: list[int], settings: RequestParams
    ) -> Iterator[tuple[Update, list[Piece]]]:
        """Stream the completion of a tokenised prompt, as engine updates with their new text."""
        updates = self.engine.stream([ids], settings)
        return _detokenize_updates(updates, Detokenizer(self.chat.tokenizer, ids, settings.stop))

    def completion(self, output: RequestOutput) -> Completion:
        """Decode the engine's output to a `Completion`, whose text ends before any stop string."""
        text = self.chat.decode(output.token_ids, after=output.prompt_ids[-1:])
        if output.stop_string:
            text = text.partition(output.stop_string)[0]
        accept_length = Acceptance.of(output.rounds, 0).length
        return Completion(text, output.token_ids, str(output.finish), accept_length, self.exact)

    def _encode(self, prompt: Conversation, tools: Any) -> list[int]:
        """Return a prompt's token ids under this model's chat template."""
        return encode_conversation(self.chat, prompt, self.engine.target.max_model_len, tools)


def _detokenize_updates(
    updates: Iterator[Update], detokenizer: Detokenizer
) -> Iterator[tuple[Update, list[Piece]]]:
    """Yield each update with a `Piece` for every one of its tokens that completes some text."""
    for update in updates:
        output = update.output
        pieces = []
        for index in range(update.start, update.end):
            is_last = update.finish is not None and index == update.end - 1
            text = detokenizer.add([output.token_ids[index]], is_last)
            if text:
                pieces.append(Piece(text, output.from_draft[index]))
        yield update, pieces


def load(
    target: TargetSource | None = None,
    drafter: Name | None = None,
    *,
    tokenizer: Any = None,
    dtype: str = "auto",
    device: str = "auto",
    mode: str = "tuned",
    adapter: Name | None = None,
    allow_pickle: bool = False,
    chat_options: Mapping[str, Any] | None = None,
    cache_tokens: int | None = None,
    draft_device: str | None = None,
    sparse_verify: int | None = None,
    as_served: bool | None = None,
) -> Model:
    """Load a target model, with a drafter if one is named.

    With a head as the drafter, `target` defaults to the model that the head was trained for. A
    transformers or peft model needs its `tokenizer`, and is copied as it is now.

    `cache_tokens` fixes the size of the KV cache, which otherwise grows as the running requests
    need. With `as_served=False`, calls take no options from the target's generation config.
    """
    if cache_tokens is not None and (not isinstance(cache_tokens, int) or cache_tokens < 1):
        raise SpecdecError(
            f"cache_tokens is {cache_tokens}. Use a whole number, 1 or more, or leave it out."
        )
    drafters = [] if drafter is None else [drafter]
    with preserve_random_state(), ExitStack() as files:
        name = files.enter_context(named_target(target, tokenizer))
        setup = Setup.of(name, drafters, adapter, allow_pickle, draft_device, sparse_verify)
        model = setup.model(setup.chat(chat_options), dtype, device, mode, cache_tokens, as_served)
        if setup.info.supports_images:
            # The vision tower and the processor load at the first image, so a snapshot must last.
            weakref.finalize(model.engine.target, files.pop_all().close)
    return model
