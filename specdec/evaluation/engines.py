"""Which serving engines can run a drafter at a setting, and with which command."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specdec.drafters.expansion import tree_width
from specdec.drafters.load import DrafterSource
from specdec.drafters.parse import Proposer, kind_of
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.io import HeadSource
from specdec.publish import launch_free
from specdec.publish.engines import ServingEngine, exported_name, needs_target_gguf
from specdec.publish.launch import TARGET_GGUF, TRTLLM_OPTIONS, Deployment, Tree, llama_command, writing_trtllm_options
from specdec.publish.rules import ordered
from specdec.publish.source import deployment_of
from specdec.target.info import TargetInfo

TREES = ("sglang", "trtllm")
EXPORTED = "served-head"
"""Where a command exports a head to."""


class Support(NamedTuple):
    engines: dict[str, str | None]
    """Each engine's title, with None if it can, and otherwise why not."""
    commands: dict[str, str]
    """For a shell, for each engine that can."""
    releases: dict[str, str]
    """For each engine that can only in some releases, which, as in `vLLM up to 0.33`."""


def support_for(
    drafter: DrafterSource,
    parts: Sequence[Proposer],
    each: Sequence[RequestParams],
    info: TargetInfo,
    engines: Mapping[str, ServingEngine],
    chat_options: Mapping[str, Any],
) -> Support:
    """`each` has every request's settings, which agree on how drafts are made."""
    support = Support({}, {}, {})
    for name, engine in engines.items():
        try:
            if drafter.ahead or drafter.sparse_verify:
                raise SpecdecError("It neither drafts while it verifies, nor verifies sparsely.")
            _require_settings(name, engine, each)
            plan = deployment_of(info, exported_name(name, EXPORTED), each[0].draft_tokens or 1, chat_options)
            support.commands[engine.title] = _command(name, engine, drafter, parts, each[0], info, plan)
            support.engines[engine.title] = None
            if drafter.heads and (needed := engine.needed(drafter.heads[0].config, info, each[0].draft_tokens)):
                support.releases[engine.title] = needed
        except SpecdecError as fault:
            support.engines[engine.title] = str(fault)
    return support


def _require_settings(name: str, engine: ServingEngine, each: Sequence[RequestParams]) -> None:
    if each[0].draft_tokens is None:
        raise SpecdecError("It does not choose each round's length as `auto` does.")
    if name != "gguf" and each[0].cuts_drafts:
        raise SpecdecError("It does not cut drafts by draft-p-min or draft-n-min.")
    older_vllm = name == "vllm" and ordered(engine.release) < ordered("0.36")
    if older_vllm and any(own.sampling.min_p or own.adjustments.logit_bias for own in each):
        raise SpecdecError("Before 0.36, it refuses requests with min_p or logit_bias while it speculates.")


def _command(
    name: str,
    engine: ServingEngine,
    drafter: DrafterSource,
    parts: Sequence[Proposer],
    settings: RequestParams,
    info: TargetInfo,
    plan: Deployment,
) -> str:
    heads = {head.name: head for head in drafter.heads}
    free = {label: part for label, part in zip(drafter.parts, parts, strict=True) if label not in heads}
    lookups = [label for label in free if kind_of(label) in ("ngram", "suffix")]
    if len(parts) > 1 and name != "gguf":
        raise SpecdecError("It does not mix drafters round by round.")
    if len(parts) - len(lookups) > 1:
        raise SpecdecError("It mixes lookups with one head or draft model, and no more.")
    head = next(iter(heads.values()), None)
    if nodes := settings.tree_nodes:
        if not (name in TREES and head and head.config.specdec.kind in ("eagle3", "eagle1")):
            raise SpecdecError("It does not draft trees with this drafter.")
        depth, most = plan.draft_tokens, plan.draft_tokens * tree_width(nodes)
        if name == "trtllm" and not depth <= nodes <= most:
            raise SpecdecError(f"At this depth and width, its trees have from {depth} to {most} nodes.")
        plan = plan._replace(tree=Tree(nodes, tree_width(nodes)))
    plan = plan._replace(target=TARGET_GGUF) if engine.reads_gguf and not info.is_gguf else plan
    if name != "gguf" and head is None:
        label, part = next(iter(free.items()))
        launch_free.require_release(name, engine.release, label, info)
        return launch_free.command(name, label, part, plan)
    flags = [word for label, part in free.items() for word in launch_free.llama_flags(label, part, plan)]
    flags += launch_free.llama_thresholds(settings)
    if head is None:
        return shlex.join(llama_command(plan, flags))
    return _with_head(name, engine, head, info, plan._replace(taps=head.config.taps), flags)


def _with_head(
    name: str, engine: ServingEngine, head: HeadSource, info: TargetInfo, plan: Deployment, flags: list[str]
) -> str:
    origin = head.config.specdec
    if refusal := engine.refusal(head.config, info, plan.draft_tokens):
        raise SpecdecError(refusal)
    route, steps = engine.route(head.config, info), list[str]()
    if head.is_in_target and engine.reads_gguf:
        return launch_free.own_mtp(name, plan, flags)
    if head.is_in_target:
        plan = plan._replace(head=plan.target)
        engine.require_servable_name(head.config, plan.head)
    else:
        target = [] if origin.target == info.name else ["--target", info.name]
        target += ["--target-gguf", plan.target] if needs_target_gguf(name, head.config) else []
        export = ["specdec", "export", head.name, plan.head, "--format", name, *target]
        steps.append(shlex.join([*export, "--draft-tokens", str(plan.draft_tokens)]))
    if route.options and (plan.tree or head.is_in_target):
        steps.append(writing_trtllm_options(route.options(plan)))
        return " && ".join([*steps, shlex.join(["trtllm-serve", route.command(plan)[1], "--config", TRTLLM_OPTIONS])])
    return " && ".join([*steps, shlex.join([*route.command(plan), *flags])])
