"""The markers and the reader of each tool-call syntax, under the names of `OutputFormat`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from specdec.server.call_readers import (
    GEMMA_QUOTE,
    NamedJsonReader,
    TaggedReader,
    ToolCall,
    ToolSchemas,
    read_gemma,
    read_hermes,
    read_llama,
    read_mistral,
)

BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"
DEEPSEEK_CALLS_BEGIN = f"<{BAR}tool▁calls▁begin{BAR}>"
DEEPSEEK_CALLS_END = f"<{BAR}tool▁calls▁end{BAR}>"
DEEPSEEK_BEGIN = f"<{BAR}tool▁call▁begin{BAR}>"
DEEPSEEK_END = f"<{BAR}tool▁call▁end{BAR}>"
DEEPSEEK_SEPARATOR = f"<{BAR}tool▁sep{BAR}>"


@dataclass(frozen=True)
class CallSyntax:
    """How to find a family's tool calls in a completion, and how to read one."""

    opener: str
    closers: tuple[str, ...]
    """The markers at which a call may end. `read` tells whether it does."""
    read: Callable[[str, ToolSchemas], list[ToolCall]]
    wrappers: tuple[str, ...] = ()
    """Markup around calls. It is dropped beside a call, and is text anywhere else."""
    inner_markers: tuple[str, ...] = ()
    """Markup within a call, which may be special tokens."""
    first_character: str | None = None
    """What must follow the opener. Without it, a mere mention would hold back the stream."""
    only_at_start: bool = False
    """Whether calls must come before any content, because the opener is ordinary text."""
    drops_later_text: bool = False
    """Whether text after a call is left out, as vLLM's parser for this family does."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All its markup."""
        return (self.opener, *self.closers, *self.wrappers, *self.inner_markers)


def _tag_pair(name: str) -> tuple[str, str]:
    """Return the opening and the closing XML tag of this name."""
    return f"<{name}>", f"</{name}>"


HERMES = CallSyntax(
    "<tool_call>",
    ("}",),
    read_hermes,
    wrappers=("</tool_call>",),
    first_character="{",
    drops_later_text=True,
)
LLAMA = CallSyntax(
    "{",
    ("}",),
    read_llama,
    wrappers=("<|python_tag|>", ";"),
    only_at_start=True,
    drops_later_text=True,
)
MISTRAL = CallSyntax(
    "[TOOL_CALLS]", ("}", "]"), read_mistral, inner_markers=("[CALL_ID]", "[ARGS]")
)
QWEN_XML = CallSyntax(
    "<function=",
    ("</function>",),
    TaggedReader(
        r"<function=(?P<name>[^<>\n]+)>",
        r"<parameter\s*=([^<>\n]+)>",
        "</parameter>",
        "</function>",
        trims_line_breaks=True,
    ),
    wrappers=_tag_pair("tool_call"),
)
GLM = CallSyntax(
    "<tool_call>",
    ("</tool_call>",),
    TaggedReader(
        r"<tool_call>\s*(?P<name>[^\s<]+)",
        r"<arg_key>([^<]*)</arg_key>\s*<arg_value>",
        "</arg_value>",
        "</tool_call>",
        known_tools_only=True,
    ),
    inner_markers=(*_tag_pair("arg_key"), *_tag_pair("arg_value")),
)
MINIMAX = CallSyntax(
    "<invoke name=",
    ("</invoke>",),
    TaggedReader(
        r"""<invoke name=["']?(?P<name>[^"'<>\n]+)["']?>""",
        r"""<parameter name=["']?([^"'<>\n]+)["']?>""",
        "</parameter>",
        "</invoke>",
    ),
    wrappers=_tag_pair("minimax:tool_call"),
)
DEEPSEEK_V3 = CallSyntax(
    DEEPSEEK_BEGIN,
    (DEEPSEEK_END,),
    NamedJsonReader(
        rf"{DEEPSEEK_BEGIN}\w*{DEEPSEEK_SEPARATOR}(?P<name>\S+)\s*"
        rf"```json(?P<json>.*)```\s*{DEEPSEEK_END}"
    ),
    wrappers=(DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALLS_END),
    inner_markers=(DEEPSEEK_SEPARATOR,),
    drops_later_text=True,
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    read=NamedJsonReader(
        rf"{DEEPSEEK_BEGIN}(?P<name>[^\s<]+){DEEPSEEK_SEPARATOR}(?P<json>.*){DEEPSEEK_END}"
    ),
)
DEEPSEEK_V32 = CallSyntax(
    f"<{DSML}invoke name=",
    (f"</{DSML}invoke>",),
    TaggedReader(
        rf'<{DSML}invoke name="(?P<name>[^"]+)">',
        rf'<{DSML}parameter name="([^"]+)" string="(true|false)">',
        f"</{DSML}parameter>",
        f"</{DSML}invoke>",
    ),
    wrappers=_tag_pair(f"{DSML}function_calls"),
)
KIMI = CallSyntax(
    "<|tool_call_begin|>",
    ("<|tool_call_end|>",),
    NamedJsonReader(
        r"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?(?P<name>[^\s<]+):\d+)\s*"
        r"<\|tool_call_argument_begin\|>(?P<json>.*)<\|tool_call_end\|>"
    ),
    wrappers=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    inner_markers=("<|tool_call_argument_begin|>",),
)
GEMMA = CallSyntax("<|tool_call>", ("<tool_call|>",), read_gemma, inner_markers=(GEMMA_QUOTE,))

CALL_SYNTAXES = {
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "mistral": MISTRAL,
    "mistral_array": MISTRAL,
    "qwen3_coder": QWEN_XML,
    "seed_oss": replace(QWEN_XML, wrappers=_tag_pair("seed:tool_call")),
    "glm45": GLM,
    "glm47": GLM,
    "minimax_m2": MINIMAX,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": replace(DEEPSEEK_V32, wrappers=_tag_pair(f"{DSML}tool_calls")),
    "kimi_k2": KIMI,
    "gemma4": GEMMA,
}
"""gpt-oss's calls are messages of their own, which `HarmonyParser` reads."""
