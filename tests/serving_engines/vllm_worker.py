"""Runs in vLLM's own environment: one job for each line of input, in a fork, so that vLLM is imported only once.

A job has the `arguments` of `vllm serve`, `prompts` as token ids or as a `text` and an `image` file, `runs` of sampling
settings, and an `output` file.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

V2 = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"
if V2:
    # That runner is written in Triton, which a CPU can interpret. vLLM only lets it try if it finds a CPU backend.
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)

    # The interpreter widens a scalar comparison to integers, and then refuses it as a mask.
    from triton.runtime import interpreter

    native = interpreter._interpreter
    interpreter._interpreter = SimpleNamespace(**vars(native))
    interpreter._interpreter.load = lambda at, mask, *rest: native.load(at, mask.astype(bool), *rest)
    interpreter._interpreter.store = lambda at, value, mask: native.store(at, value, mask.astype(bool))

import PIL.Image  # noqa: E402
import torch  # noqa: E402
from cpu_sampler import expand_batch_to_tokens  # noqa: E402
from vllm import LLM, EngineArgs, SamplingParams  # noqa: E402
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402


def normalize_context_keys(model, keys):
    """Each layer's keys by its own weight. vLLM's CPU kernel applies the first layer's to all of them."""
    normed = torch.nn.functional.rms_norm(keys, keys.shape[-1:], eps=model._rms_norm_eps)
    return normed * model._k_norm_weights[:, None, None]


def counters(engine):
    names = {f"vllm:spec_decode_num_{name}": name for name in ("drafts", "accepted_tokens")}
    return {names[metric.name]: metric.value for metric in engine.get_metrics() if metric.name in names}


def record_drafts(engine):
    """vLLM has no public way to see its drafts."""
    core, drafts = engine.llm_engine.engine_core.engine_core, {}
    scheduler, schedule = core.scheduler, core.scheduler.schedule

    def recording(*arguments, **keywords):
        step = schedule(*arguments, **keywords)
        for request, tokens in step.scheduled_spec_decode_tokens.items():
            if V2:  # Its scheduler holds only placeholders.
                states = core.model_executor.driver_worker.model_runner.req_states
                tokens = states.draft_tokens[states.req_id_to_index[request], : len(tokens)].tolist()
            drafts.setdefault(int(request.partition("-")[0]), []).append(list(tokens))
        return step

    scheduler.schedule = recording
    return drafts


def as_prompt(given):
    if isinstance(given, list):
        return {"prompt_token_ids": given}
    return {"prompt": given["text"], "multi_modal_data": {"image": PIL.Image.open(given["image"])}}


def work(job):
    if not V2:
        from vllm.v1.sample import rejection_sampler

        rejection_sampler.expand_batch_to_tokens = expand_batch_to_tokens
    DFlashQwen3Model._normalize_context_k = normalize_context_keys
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    engine = LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(["--model", *job["arguments"]])))
    drafts, results = record_drafts(engine), []
    for run in job["runs"]:
        before, prompts = counters(engine), list(map(as_prompt, job["prompts"])) * run.pop("repeats")
        if "schema" in run:
            run["structured_outputs"] = StructuredOutputsParams(json=run.pop("schema"))
        answers = engine.generate(prompts, SamplingParams(**run), use_tqdm=False)
        counts = {name: value - before[name] for name, value in counters(engine).items()}
        results.append(
            {
                "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
                "drafts": [drafts.get(int(answer.request_id), []) for answer in answers],
                "accept_length": 1 + counts["accepted_tokens"] / counts["drafts"],
                "accepted": counts["accepted_tokens"],
            }
        )
    Path(job["output"]).write_text(json.dumps(results))


if __name__ == "__main__":
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                work(json.loads(line))
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
        Path(json.loads(line)["output"] + ".done").touch()
