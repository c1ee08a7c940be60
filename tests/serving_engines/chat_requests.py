"""Chat requests that between them use every field that changes a prompt's tokens."""


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments, identifier="call00001", name="tide"):
    return {"type": "function", "id": identifier, "function": {"name": name, "arguments": arguments}}


def used(*calls, content=None, result="High at 9.", **more):
    results = [said("tool", result, tool_call_id=each["id"]) for each in calls]
    return {"messages": [SYSTEM, USER, said("assistant", content, tool_calls=list(calls), **more), *results]} | TOOLS


SYSTEM, DEVELOPER = said("system", "Be brief."), said("developer", "Answer in French.")
USER, REPLY, AGAIN = said("user", "When is high tide?"), said("assistant", "At nine."), said("user", "And tomorrow?")
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "Its name."}},
    "required": ["port"],
}
TIDE = {"parameters": SCHEMA, "strict": True, "name": "tide", "unknown": 1, "description": "Tides é."}
TOOLS = {"tools": [{"function": TIDE, "type": "function"}]}
BREST = '{"port": "Brest"}'

REQUESTS = {
    "user": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "turns": {"messages": [SYSTEM, USER, REPLY, AGAIN]},
    "names": {"messages": [SYSTEM, USER | {"name": "ana"}, REPLY | {"name": "bot"}, AGAIN]},
    "developer": {"messages": [DEVELOPER, USER]},
    "both instructions": {"messages": [SYSTEM, DEVELOPER, USER]},
    "late developer": {"messages": [USER, REPLY, DEVELOPER, AGAIN, SYSTEM]},
    "late system": {"messages": [USER, SYSTEM]},
    "billing header": {"messages": [said("system", "x-anthropic-billing-header: cch=1\nBe brief."), USER]},
    "parts": {"messages": [said("system", parts("A.", "B.")), said("user", parts("One", "", "two"))]},
    "marked parts": {"messages": [said("user", [{"type": "text", "text": "One", "cache_control": {"type": "x"}}])]},
    "empty turns": {"messages": [said("system", ""), USER, said("assistant", ""), AGAIN]},
    "refusal": {"messages": [USER, said("assistant", None, refusal="No."), AGAIN]},
    "reasoning": {"messages": [USER, REPLY | {"reasoning": "Hm."}, AGAIN]},
    "reasoning_content": {"messages": [USER, REPLY | {"reasoning_content": "Hm."}, AGAIN]},
    "inline reasoning": {"messages": [USER, said("assistant", "<think>\nHm.\n</think>\n\nAt nine."), AGAIN]},
    "tools": {"messages": [USER]} | TOOLS,
    "tools and developer": {"messages": [DEVELOPER, USER], "tool_choice": "none"} | TOOLS,
    "bare tool": {"messages": [USER], "tools": [{"type": "function", "function": {"name": "now"}}]},
    "deferred tool": {"messages": [USER], "tools": [TOOLS["tools"][0] | {"defer_loading": True}]},
    "call": used(call(BREST)),
    "call with text": used(call(BREST), content="Let me look.", reasoning_content="Hm.", result=parts("High", "at 9")),
    "two calls": used(call(BREST), call('{"port": "Cork"}', "call00002"), content=""),
    "broken arguments": used(call('{"port": ')),
    "list arguments": used(call("[1]")),
    "no arguments": used(call("")),
    "effort": {"messages": [USER], "reasoning_effort": "high"},
    "no effort": {"messages": [USER], "reasoning_effort": "none"},
    "effort and options": {
        "messages": [USER],
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "high"},
    },
    "thinking": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
    "no thinking": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    "unset options": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": None, "thinking": "auto"}},
    "documents": {"messages": [USER], "documents": [{"title": "Tides", "text": "High at nine."}]},
    "prefill": {"messages": [USER, REPLY], "continue_final_message": True, "add_generation_prompt": False},
    "no opening": {"messages": [USER], "add_generation_prompt": False},
    "special tokens": {"messages": [USER], "add_special_tokens": True},
    "truncated": {"messages": [USER], "truncate_prompt_tokens": 12},
    "truncated right": {"messages": [USER], "truncate_prompt_tokens": 12, "truncation_side": "right"},
    "truncated to fit": {"messages": [said("user", "Tide? " * 3000)], "truncate_prompt_tokens": -1},
}
