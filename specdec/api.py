"""The Python interface: load a target with a drafter, generate text, and evaluate."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from specdec.drafters.ahead import Place
from specdec.drafters.load import DrafterSource, part_names
from specdec.drafters.parse import TRAINING_FREE, kind_of, warn_of_small_budget
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.engine.requests import RequestOutput, RequestParams, Update, require_room
from specdec.errors import SpecdecError
from specdec.heads.io import NATIVE, find_head, find_native_head, trained_target
from specdec.prompts.chat import Chat
from specdec.prompts.images import Access, with_images_read
from specdec.prompts.messages import Message, UnusableRow, is_message
from specdec.prompts.rows import read_row
from specdec.prompts.served import OptionResolver
from specdec.report.metrics import Acceptance
from specdec.support.detokenizer import Detokenizer
from specdec.target.info import TargetInfo, describe_target
from specdec.target.load import load_target

log = logging.getLogger(__name__)

Name = str | Path
Conversation = str | list[Message]


class Piece(NamedTuple):
    text: str
    from_draft: bool


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    finish: str
    """`stop` or `length`."""
    accept_length: float
    exact: bool = True
    """False if the text is not the target's."""


class Setup(NamedTuple):
    """A target and its drafters, found and checked against each other, with no weights loaded yet."""

    info: TargetInfo
    drafters: list[DrafterSource]
    sparse_verify: int = 0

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
        if sparse_verify is not None:
            if type(sparse_verify) is not int or sparse_verify < 1:
                raise SpecdecError(f"sparse-verify is {sparse_verify!r}. Give the context tokens that a query sees.")
            warn_of_small_budget(sparse_verify)
        if draft_device and not drafters:
            raise SpecdecError("--draft-device is for a draft model. Give --drafter model:ID too.")
        place, sparse = Place.of(draft_device) if draft_device else None, sparse_verify or 0
        parts = [part for name in drafters for part in part_names(str(name)) if kind_of(part) not in TRAINING_FREE]
        heads = {part: find_head(part, allow_pickle) for part in parts if part != NATIVE}
        origins = [head.config.specdec for head in heads.values() if head.config.specdec.target]
        if target is None and not origins:
            raise SpecdecError("There is no target, and no head that names its own. Name one with --target.")
        info = trained_target(origins[0], adapter) if target is None else describe_target(target, adapter=adapter)
        info.require_supported()
        if NATIVE in parts:
            if (native := find_native_head(info)) is None:
                raise SpecdecError(f"{info.name} ships no MTP weights. Train a head for it, with head.kind: mtp.")
            heads[NATIVE] = native
        heads = {part: head.fitted(info) for part, head in heads.items()}
        return cls(info, [DrafterSource.of(str(name), heads, info, place, sparse) for name in drafters], sparse)

    def chat(self, options: Mapping[str, Any] | None, tools: Any = None) -> Chat:
        """Build the chat template for answering. It takes nothing from the drafters, which never change the text."""
        return Chat(self.info, options).with_tools(tools)

    @property
    def trained_chat_options(self) -> dict[str, Any]:
        """The chat options of the first head's training. An evaluation measures that mode by default."""
        return next((head.config.specdec.chat_options for each in self.drafters for head in each.heads), {})

    def model(
        self,
        chat: Chat,
        dtype: str,
        device: str,
        mode: str,
        cache_tokens: int | None = None,
        as_served: bool | None = None,
    ) -> "Model":
        serving = OptionResolver(self.info, {}, as_served)
        serving.warn_of_config()
        if unset := {key: value for key, value in self.trained_chat_options.items() if key not in chat.options}:
            log.info("The head was trained with the chat options %s, and drafts best if you give them too.", unset)
        target = load_target(self.info, dtype, device, mode)
        drafter = self.drafters[0].build(target) if self.drafters else None
        exact = not self.sparse_verify and all(each.exact for each in self.drafters)
        engine = Engine(target, drafter, cache_tokens=cache_tokens, sparse_verify=self.sparse_verify)
        return Model(engine, chat, exact, serving.defaults())


def encode_conversation(chat: Chat, conversation: Conversation, context: int, tools: Any = None) -> list[int]:
    try:
        prompt = read_row({"prompt": conversation, "tools": tools})
        ids = chat.encode(with_images_read(prompt, [], Access(any_file=True)) if prompt.images else prompt)
    except UnusableRow as reason:
        raise SpecdecError(
            f"The prompt cannot be used ({reason}). Give some text, or messages that end with the user's. An image "
            "is a data: URL or a local file, of up to 20 MiB."
        ) from reason
    require_room(len(ids), context)
    return ids


class Model:
    """A loaded target, with or without a drafter, that threads may share. `options` are those of a request."""

    def __init__(self, engine: Engine, chat: Chat, exact: bool, defaults: Mapping[str, Any]) -> None:
        self.engine, self.chat, self.exact, self._defaults = engine, chat, exact, defaults

    def settings(self, **options: Any) -> RequestParams:
        """Complete a call's options with those of the generation config, and with a fresh seed."""
        given = {name: value for name, value in options.items() if value is not None or name not in self._defaults}
        return make_params(**{"seed": None, **self._defaults, **given})

    def generate(self, prompt: Conversation, **options: Any) -> Completion:
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Sequence[Conversation], batch_size: int = 8, **options: Any) -> list[Completion]:
        if isinstance(prompts, str | Mapping) or any(map(is_message, prompts := list(prompts))):
            raise SpecdecError("generate_batch takes a list of prompts. Put this one in a list, or use generate.")
        tools = options.pop("tools", None)
        ids = [encode_conversation(self.chat, prompt, self.engine.target.context, tools) for prompt in prompts]
        answers = self.engine.generate(ids, self.settings(batch_size=batch_size, **options))
        return [self.completion(answer) for answer in answers]

    def stream(self, prompt: Conversation, **options: Any) -> Iterator[Piece]:
        """The answer's text as it is verified. The pieces add up to the text that `generate` returns."""
        ids = encode_conversation(self.chat, prompt, self.engine.target.context, options.pop("tools", None))
        return (piece for _, pieces in self.stream_ids(ids, self.settings(**options)) for piece in pieces)

    def stream_ids(self, ids: list[int], settings: RequestParams) -> Iterator[tuple[Update, list[Piece]]]:
        """Yield each of the engine's updates with its text."""
        return self._with_text(
            self.engine.stream([ids], settings), Detokenizer(self.chat.tokenizer, ids, settings.stop)
        )

    def _with_text(self, updates: Iterator[Update], detokenizer: Detokenizer) -> Iterator[tuple[Update, list[Piece]]]:
        for update in updates:
            answer, pieces = update.answer, []
            for index in range(update.start, update.end):
                last = update.finish is not None and index == update.end - 1
                if text := detokenizer.add([answer.token_ids[index]], last):
                    pieces.append(Piece(text, answer.from_draft[index]))
            yield update, pieces

    def completion(self, answer: RequestOutput) -> Completion:
        text = self.chat.decode(answer.token_ids, after=answer.prompt_ids[-1:])
        text = text.partition(answer.stop_string)[0] if answer.stop_string else text
        return Completion(
            text, answer.token_ids, str(answer.finish), Acceptance.of(answer.rounds, 0).length, self.exact
        )


def load(
    target: Name | None = None,
    drafter: Name | None = None,
    *,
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
    """Load a target, with a drafter if one is named. With a head, `target` defaults to its own.

    `cache_tokens` fixes the size of the KV cache, which otherwise grows as the running requests need. With
    `as_served=False`, calls take no settings from the target's generation config.
    """
    if cache_tokens is not None and (not isinstance(cache_tokens, int) or cache_tokens < 1):
        raise SpecdecError(f"cache_tokens is {cache_tokens}. Use a whole number, 1 or more, or leave it out.")
    setup = Setup.of(target, [] if drafter is None else [drafter], adapter, allow_pickle, draft_device, sparse_verify)
    return setup.model(setup.chat(chat_options), dtype, device, mode, cache_tokens, as_served)
