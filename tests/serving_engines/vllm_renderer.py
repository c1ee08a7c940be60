"""Runs in vLLM's environment: render chat requests with vLLM's own code, under each of some templates."""

import asyncio
import copy
import json
import sys
from pathlib import Path

from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.platforms import current_platform
from vllm.renderers.registry import renderer_from_config

# No model runs here, so the platform is not asked whether it could run one. A CPU without Triton could not.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)


async def render(renderer, config, body):
    request = ChatCompletionRequest.model_validate(copy.deepcopy(body))
    tools = None if request.tools is None else [tool.model_dump() for tool in request.tools]
    params = renderer.resolve_chat_params(
        request.build_chat_params(), template_kwargs={"tools": tools, "tokenize": False}
    )
    _, (prompt,) = await renderer.render_chat_async([request.messages], params, request.build_tok_params(config))
    return list(prompt["prompt_token_ids"])


async def main(job_path, out_path):
    job, found = json.loads(Path(job_path).read_text()), {}
    for folder in job["folders"]:
        config = ModelConfig(model=job["model"], tokenizer=folder, dtype="float32")
        renderer = renderer_from_config(VllmConfig(model_config=config, device_config=DeviceConfig("cpu")))
        for name, body in job["requests"].items():
            try:
                ids = await render(renderer, config, body)
            except Exception as error:
                ids = f"{type(error).__name__}: {error}"
            found.setdefault(folder, {})[name] = ids
    Path(out_path).write_text(json.dumps(found))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
