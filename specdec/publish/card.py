"""A head's model card, and its plot. Everything that it is given is already fit to publish."""

import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from specdec.heads.kinds import saved_kind
from specdec.publish.engines import ENGINES, NATIVE, exported_name, needs_target_gguf, route_name
from specdec.publish.launch import TARGET_GGUF
from specdec.publish.redact import HUB_PROMPTS, OWN_PROMPTS, OWN_TARGET
from specdec.publish.source import MERGED_TARGET, ExportSource
from specdec.support.terminal import counted, printable

PLOT = "acceptance.png"
METRICS = {"accept_length": "Accept length", "acceptance_rate": "Acceptance rate", "end_to_end_speedup": "Speedup"}
MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$!]|^[-+=]|(?<=^\d)[.)]")


class ServingInstructions(NamedTuple):
    title: str
    commands: list[str]
    refusal: str


@dataclass(frozen=True)
class Card:
    repo: str
    found: ExportSource
    draft_tokens: int | None
    recipe: Mapping[str, Any] | None
    report: Mapping[str, Any] | None
    license: Mapping[str, Any]
    data_credit: str | None

    def text(self) -> str:
        loader = PackageLoader("specdec.publish", "")
        environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        environment.filters |= {"text": _as_text, "source": _source_title, "setting": _setting}
        config = self.found.config
        recipe = {key: part for key, part in (self.recipe or {}).items() if key != "hub"}
        body = environment.get_template("card.md.jinja").render(
            card=self,
            config=config,
            origin=config.specdec,
            kind=saved_kind(config.specdec.kind).title,
            plugin=config.specdec.kind.rpartition(":")[0],
            training=(self.report or {}).get("training") or {},
            recipe_text=yaml.safe_dump(recipe, sort_keys=False),
            serving=[self._serving(name) for name in ENGINES],
            target_flag=self._target_flag(),
            plot=PLOT,
        )
        text = f"---\n{self._metadata().to_yaml()}\n---\n\n{body}\n\n"
        return text + _checksum_line(text.encode()).decode()

    def _metadata(self) -> ModelCardData:
        origin = self.found.config.specdec
        sources = (self.recipe or {}).get("data", {}).get("prompts", [])
        results = [
            EvalResult(
                task_type="text-generation",
                dataset_type=re.split("[:@]", result["prompts"])[0].lower(),
                dataset_name=_source_title(result["prompts"]),
                metric_type=metric,
                metric_name=f"{title} ({_setting(result)})",
                metric_value=round(result[metric], 3),
            )
            for result in (self.report or {}).get("results", [])
            for metric, title in METRICS.items()
        ]
        return ModelCardData(
            model_name=self.repo.partition("/")[2],
            base_model=origin.target,
            library_name="specdec",
            pipeline_tag="text-generation",
            tags=["speculative-decoding", "draft-head", origin.kind, "specdec"],
            datasets=[re.split("[:@]", name)[0] for name in sources if HUB_PROMPTS.fullmatch(name)] or None,
            eval_results=results or None,
            **self.license,
        )

    def _target_flag(self) -> list[str]:
        origin = self.found.config.specdec
        if origin.adapter_digest and not origin.adapter:
            return ["--target", MERGED_TARGET]
        return [] if origin.target else ["--target", OWN_TARGET]

    def _serving(self, name: str) -> ServingInstructions:
        engine, config = ENGINES[name], self.found.config
        engine = engine.able(config, self.found.info, self.draft_tokens)
        if faults := engine.faults(config, self.found.info, self.draft_tokens):
            return ServingInstructions(engine.title, [], " ".join(f"{fault.reason}." for fault in faults))
        origin, commands, head = config.specdec, [], self.repo
        route = engine.route(config, self.found.info)
        if not engine.reads_published_folder or route_name(config) == NATIVE or route.adapt:
            head = exported_name(name, "head")
            length = ["--draft-tokens", str(self.draft_tokens)] if self.draft_tokens else []
            length += ["--target-gguf", TARGET_GGUF] if needs_target_gguf(name, config) else []
            commands.append(["specdec", "export", self.repo, head, "--format", name, *self._target_flag(), *length])
        target = MERGED_TARGET if origin.adapter_digest else origin.target or OWN_TARGET
        plan = self.found.deployment(head, self.draft_tokens)._replace(
            target=TARGET_GGUF if engine.reads_gguf else target,
            revision=origin.revision if target == origin.target else None,
        )
        engine.require_servable_name(config, head)
        commands.append(route.command(plan))
        title = engine.needed(config, self.found.info, self.draft_tokens) or engine.title
        return ServingInstructions(title, [shlex.join(words) for words in commands], "")


def is_unedited(card: bytes) -> bool:
    """Whether a card is as specdec wrote it, so that replacing it loses nothing."""
    text = card[: -len(_checksum_line(b""))]
    return card == text + _checksum_line(text)


def _checksum_line(text: bytes) -> bytes:
    return f"<!-- specdec card {zlib.crc32(text):08x} -->\n".encode()


def draw_plot(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only a measured head needs it.

    figure = Figure(figsize=(6.4, 3.4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for result in results:
        shares = [100 * share for share in result["acceptance_by_position"]]
        label = f"{_source_title(result['prompts'])}: {_setting(result)}"
        axes.plot(range(1, len(shares) + 1), shares, marker="o", label=label, clip_on=False)
    axes.set(xlabel="Draft position", ylabel="Rounds accepted up to here (%)", ylim=(0, 100))
    axes.set_xticks(range(1, max(len(result["acceptance_by_position"]) for result in results) + 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, metadata={"Software": None})


def _source_title(name: str) -> str:
    titles = {OWN_PROMPTS: "unpublished prompts", "self": "prompts written by the target"}
    return titles.get(name, name)


def _setting(result: Mapping[str, Any]) -> str:
    sampling = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    sampling = "as served" if result.get("as_served") else ", ".join([sampling, *result.get("options", ())])
    return f"{counted(result['draft_tokens'], 'draft')}, {sampling}, batch {result['batch_size']}"


def _as_text(value: object) -> str:
    """One line, in which nothing is Markdown, HTML or a control character."""
    return MARKUP.sub(lambda match: f"\\{match[0]}", printable(" ".join(str(value).split())))
