"""Runs in vLLM's environment: parse completions with vLLM's own parsers, whole, streamed and cut at every token."""

import json
import logging
import sys
from pathlib import Path

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager


def parse_family(job):
    tokenizer = AutoTokenizer.from_pretrained(job["folder"])
    parser_class = ParserManager.get_parser(job["tool_parser"], job["reasoning_parser"], enable_auto_tools=True)

    def start():
        request = ChatCompletionRequest(messages=[], tools=job["tools"], tool_choice="auto")
        return parser_class(tokenizer, request.tools, chat_template_kwargs={}), request

    def whole(tokens):
        parser, request = start()
        reasoning, content, calls = parser.parse(tokenizer.decode(tokens), request, True, tokens)
        return reasoning or "", content or "", [(call.name, call.arguments) for call in calls or []]

    def streamed(tokens):
        parser, request = start()
        reasoning, content, calls = "", "", {}
        for count, token in enumerate(tokens, 1):
            text = tokenizer.decode([token])
            delta = parser.parse_delta(text, [token], request, job["prompt"], finished=count == len(tokens))
            if delta:
                reasoning, content = reasoning + (delta.reasoning or ""), content + (delta.content or "")
                for call in delta.tool_calls:
                    name, arguments = calls.get(call.index, ("", ""))
                    calls[call.index] = name + (call.function.name or ""), arguments + (call.function.arguments or "")
        return reasoning, content, list(calls.values())

    return [
        {"streamed": streamed(tokens), "cut": [whole(tokens[:end]) for end in range(1, len(tokens) + 1)]}
        for tokens in job["completions"]
    ]


if __name__ == "__main__":
    logging.disable()  # Each cut call would print a traceback.
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: parse_family(job) for name, job in jobs.items()}))
