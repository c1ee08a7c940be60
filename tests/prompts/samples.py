"""Messages that the reader's tests share."""

TEXT = "Grüße\u2028from 007"
USER = {"role": "user", "content": TEXT}
SYSTEM, REPLY = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hello."}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": {"type": "object"}}}]
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}],
}
RESULT = {"role": "tool", "content": "high"}


def texts(found):
    return [prompt.messages[-1]["content"] for prompt in found.prompts]
