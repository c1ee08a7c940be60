"""Choose the parser for each completion of a target, and say at the start what will be parsed."""

import logging

from transformers import PreTrainedConfig

from specdec.prompts.chat import Chat
from specdec.server.call_syntaxes import CALL_SYNTAXES
from specdec.server.forced_calls import forced_syntax
from specdec.server.harmony_parser import HarmonyParser
from specdec.server.marker_parser import MarkerParser, OutputParser
from specdec.server.response_template_parser import ResponseTemplateParser, response_template
from specdec.server.tool_choice import ToolChoice
from specdec.target.output_format import THINK_TAGS

log = logging.getLogger(__name__)

HARMONY = "openai"
PARSERS_THAT_AWAIT_THE_END = ("deepseek_r1", "deepseek_v3")
"""Under vLLM's other reasoning parsers, a tool call also ends a thought."""


class ParserChoice:
    """Makes the `OutputParser` for each chat completion of one target."""

    def __init__(self, chat: Chat, config: PreTrainedConfig) -> None:
        self._chat = chat
        self._format = chat.output_format
        self._thinking = self._format.thinking
        self._knows_calls = self._format.call_syntax in (HARMONY, *CALL_SYNTAXES)
        template = response_template(chat, config)
        # The template that transformers has for a model's type may not be this checkpoint's.
        is_own_template = getattr(chat.tokenizer, "response_template", None) is not None
        uses_template = not self._knows_calls and (is_own_template or not self._thinking)
        self._response_template = template if uses_template else None
        has_think_token = THINK_TAGS.start in chat.tokenizer.get_added_vocab()
        if self._thinking is None and (template or has_think_token):
            self._thinking = THINK_TAGS

    def log_formats(self) -> None:
        """Log what is parsed, and warn of what the template has that will stay in the content."""
        if self._response_template:
            log.info("Reasoning and tool calls are parsed by transformers' response template.")
            return
        thinking = self._format.thinking
        if thinking and thinking.is_certain:
            mode = "on" if thinking.is_on(self._chat.options) else "off"
            log.info("Thinking is %s by default, and is returned as `reasoning`.", mode)
        elif not thinking and self._format.has_unknown_thinking:
            log.warning(
                "The chat template has a thinking mode whose markers specdec does not know, so any "
                "thought stays in `content`. To have it parsed, serve with vLLM."
            )
        if self._knows_calls:
            log.info("Tool calls are parsed as `%s`.", self._format.tool_parser)
        elif self._format.takes_tools:
            log.warning(
                "specdec cannot parse this chat template's tool calls, so they stay in `content`. "
                "Force a call with tool_choice, or serve with vLLM."
            )

    def new_parser(self, prompt: str, choice: ToolChoice, has_schema: bool) -> OutputParser:
        """Return a parser for one completion of `prompt`, which is rendered with special tokens."""
        call_syntax = self._format.call_syntax
        is_free = not (has_schema or choice.is_forced)
        reads_calls = choice.is_forced or (is_free and bool(choice.tools))
        if call_syntax == HARMONY:
            return HarmonyParser(prompt, reads_calls)
        if self._response_template and is_free:
            tools = choice.tools or None
            return ResponseTemplateParser(self._chat, self._response_template, prompt, tools)
        if choice.is_forced:
            call_syntax = forced_syntax(call_syntax)
        syntax = CALL_SYNTAXES.get(call_syntax or "") if reads_calls else None
        state = self._thinking.state_after(prompt) if self._thinking else "closed"
        thinking = None if state == "closed" else self._thinking
        awaits_end = self._format.reasoning_parser in PARSERS_THAT_AWAIT_THE_END
        return MarkerParser(
            thinking, state == "open", syntax, choice.schemas, is_free and not awaits_end
        )
