"""The end of a run: measure the head, write the report, and publish."""

import json
import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.drafters.load import DrafterSource
from specdec.engine.failures import FAILED
from specdec.engine.options import make_params
from specdec.engine.requests import require_known_tokens
from specdec.evaluation.api import DEFAULT_MAX_NEW_TOKENS
from specdec.evaluation.engines import EXPORTED
from specdec.evaluation.run import Evaluation, Plan
from specdec.evaluation.sweep import Sweep
from specdec.evaluation.workload import HELD_OUT, Workload, left_out_lines
from specdec.heads.config import HeadConfig
from specdec.heads.io import HeadSource, find_head
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.prompts.messages import Parts
from specdec.prompts.rows import Prompt
from specdec.prompts.served import OptionResolver
from specdec.publish.engines import named_engines
from specdec.publish.launch import vllm_plain
from specdec.publish.push import push_head, require_write_access
from specdec.publish.source import deployment_of
from specdec.report.model import Replay, Report, describe_machine
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.data.corpus import Corpus
from specdec.train.data.shards import Sample, Samples
from specdec.train.distributed import Distributed
from specdec.train.fit.checkpoint import Progress
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

HELD_OUT_PROMPTS = 64
"""The most that are timed, unless `eval.limit` says otherwise."""


class FinalEvaluation:
    """The constructor reads the evaluation's prompts, so that a mistake in them surfaces at the start of the run."""

    def __init__(self, recipe: Recipe, info: TargetInfo, chat: Chat) -> None:
        self.recipe, keys = recipe, recipe.eval
        settings = make_params(keys.max_new_tokens or DEFAULT_MAX_NEW_TOKENS, **keys.stated_options())
        require_known_tokens(settings, info.vocab_size)
        every = Sweep(keys.batch_size, keys.draft_tokens).settings(settings)
        self.plan = Plan(every, keys.repeats, recipe.head.engines, samples=keys.samples, newest_first=True)
        serving = OptionResolver(info, keys.stated_options(), recipe.evaluates_as_served, keys.max_new_tokens)
        self.workload = Workload(info, chat.with_tools(keys.tools), keys.prompts, keys.limit, recipe.reading, serving)
        self.workload.warn_if_fewer(every[-1].batch_size)
        self._left_out: list[str] = []

    def require_hub_access(self, config: HeadConfig) -> None:
        if self.recipe.hub.repo:
            vllm = named_engines(self.recipe.head.engines)["vllm"].able(config, self.workload.info)
            vllm.require_servable_name(config, self.recipe.hub.repo)
            require_write_access(self.recipe.hub.repo, self.recipe.hub.private)

    def add_held_out(self, corpora: Sequence[Corpus]) -> None:
        """Judge the head on the user's own prompts too: on some that it was not trained on, spread over all."""
        own = [corpus for corpus in corpora if corpus.begun and corpus.holds_own_prompts and not corpus.unanswered()]
        used = sum(shard.count for corpus in own for shard in corpus.shards)
        skipped = sum((Counter(corpus.fields["skipped"]) for corpus in own), Counter[str]())
        skipped[FAILED] = sum(shard.failures() for corpus in own for shard in corpus.shards)
        self._left_out = left_out_lines("Training and the held-out prompts leave out", used - skipped[FAILED], skipped)
        flags = np.concatenate([np.empty(0, bool), *(corpus.held_out(own=True) for corpus in own)])
        if len(numbers := np.flatnonzero(flags)):
            samples, count = Samples([s for corpus in own for s in corpus.wanted()]), self.recipe.eval.limit
            parts = np.array_split(numbers, min(len(numbers), count or HELD_OUT_PROMPTS))
            self.workload.add(HELD_OUT, [self._prompt_of(samples[int(part[0])]) for part in parts])

    def _prompt_of(self, sample: Sample) -> EncodedPrompt:
        ids, serving = sample.prompt(), self.workload.serving
        options = (
            {}
            if serving.as_served is False
            else serving.capped(serving.defaults() | json.loads(sample.options or "{}"))
        )
        parts = [{"type": "image", "image": each.image} for each in sample.images]
        content = Parts.of([*parts, {"type": "text", "text": self.workload.chat.tokenizer.decode(ids)}])
        prompt = Prompt([{"role": "user", "content": content}], raw=True)
        return EncodedPrompt(
            ids, None, 0, None, prompt, {k: v for k, v in options.items() if k not in serving.explicit}
        )

    def run(self, target: Target, start: HeadSource | None, progress: Progress, dist: Distributed) -> Report | None:
        """`start` is the head that the run continued."""
        output = self.recipe.output
        dist.barrier()
        # The head is read back from disk, so that the figures are those of the files.
        heads = [find_head(output / "head")]
        if start is not None and Path(start.name).expanduser().resolve() != (output / "head").resolve():
            heads.append(start)
        report = Evaluation(self.workload, self.plan, target, list(map(DrafterSource.of_head, heads)), dist).run()
        if not dist.is_main:
            return None
        report.training = _training(progress)
        for verdict in report.verdicts:
            verdict.details[:0] = self._left_out
        report.save(output / "report.json")
        report.save_page(output / "report.html", output / "metrics.jsonl")
        log.info("The head is in %s, with report.html and report.json beside it.", output / "head")
        return _published(report, self.recipe)


def replayed_report(
    recipe: Recipe, info: TargetInfo, dtype: torch.dtype, progress: Progress, dist: Distributed
) -> Report | None:
    """Without the target's layers nothing can be decoded or timed. The kept head's validation stands in for that."""
    dist.barrier()
    if not dist.is_main:
        return None
    folder, depth = recipe.output / "head", recipe.train.depth
    head, vllm = find_head(folder).config, named_engines(recipe.head.engines)["vllm"]
    plan = deployment_of(info, EXPORTED, depth, head.specdec.chat_options)._replace(taps=head.taps)
    servers = ["--server", "http://127.0.0.1:8000", "--baseline-server", "http://127.0.0.1:8001"]
    commands = [
        ["specdec", "export", str(folder), EXPORTED, "--format", "vllm"],
        [*vllm_plain(plan), "--port", "8001"],
        ["specdec", "eval", *servers, "--concurrency", "1", "8", "32"],
    ]
    if refusal := vllm.refusal(head, info):
        log.warning("%s will not run this head. %s", vllm.name, refusal)
    if not (vllm := vllm.able(head, info)).faults(head, info):
        commands.insert(1, vllm.route(head, info).command(plan))
    report = Report(info.name, describe_machine(dist.device, dtype, "no"), [], training=_training(progress))
    length = progress.best["accept_length"] if progress.best else None
    report.replay = Replay(length, depth, [shlex.join(words) for words in commands])
    report.save(recipe.output / "report.json")
    log.info("The head is in %s, with report.json beside it.", folder)
    return _published(report, recipe)


def _training(progress: Progress) -> dict[str, Any]:
    return {
        "steps": progress.step,
        "tokens": progress.tokens,
        "resumed_from_step": progress.resumed_from_step,
        "answers": progress.answers,
        "answer_tokens": progress.answer_tokens,
        "minutes": progress.seconds / 60,
        "validation": progress.best,
    }


def _published(report: Report, recipe: Recipe) -> Report:
    if recipe.hub.repo:
        log.info("Published as %s.", push_head(recipe.output / "head", **recipe.hub.model_dump()))
    return report
