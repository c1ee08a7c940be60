"""Render a head's model card and its plot, from inputs that are already free of private text."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from specdec.heads.kinds import saved_head_class
from specdec.publish.instructions import Instructions
from specdec.publish.redact import HUB_PROMPTS, YOUR_PROMPTS
from specdec.report.results import MIN_TIMINGS, is_enough_data
from specdec.serving_engines.registry import ENGINES
from specdec.support.hub import is_repo_id
from specdec.support.terminal import format_count, printable

PLOT = "acceptance.png"
METRIC_TITLES = {
    "accept_length": "Accept length",
    "acceptance_rate": "Acceptance rate",
    "end_to_end_speedup": "Speedup",
}
"""The metrics that go into the card's Hub metadata."""
MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$!]|^[-+=]|(?<=^\d)[.)]")
"""The characters that Markdown or HTML would interpret."""


@dataclass(frozen=True)
class Card:
    """The model card of a published head."""

    instructions: Instructions
    """The head, where it is published, and how to run it from there."""
    recipe: Mapping[str, Any] | None
    report: Mapping[str, Any] | None
    license: Mapping[str, Any]
    """The licence fields of the Hub metadata."""
    data_credit: str | None

    def render(self) -> str:
        """Return the README: the Hub metadata, the Markdown body, and a checksum of both."""
        environment = Environment(
            loader=PackageLoader("specdec.publish", ""),
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {
            "text": _escape_markup,
            "source": _prompts_title,
            "setting": _describe_setting,
        }
        environment.tests["repo_id"] = is_repo_id
        environment.tests["reliably_timed"] = _has_reliable_interval
        instructions = self.instructions
        config = instructions.source.config
        recipe = {key: section for key, section in (self.recipe or {}).items() if key != "hub"}
        engines = ENGINES.values()
        body = environment.get_template("card.md.jinja").render(
            card=self,
            config=config,
            origin=config.specdec,
            kind=saved_head_class(config.specdec.kind).title,
            plugin=config.specdec.kind.rpartition(":")[0],
            training=(self.report or {}).get("training") or {},
            recipe_text=yaml.safe_dump(recipe, sort_keys=False),
            location=instructions.location,
            blocks=[block for engine in engines for block in instructions.blocks(engine)],
            reasons={engine.title: instructions.unsupported_reason(engine) for engine in engines},
            chat_option_engines=[engine.title for engine in engines if engine.takes_chat_options],
            target_flag=instructions.target_flag,
            plot=PLOT,
        )
        text = f"---\n{self._metadata().to_yaml()}\n---\n\n{body}\n\n"
        return text + _checksum_line(text.encode()).decode()

    def _metadata(self) -> ModelCardData:
        """Build the card's Hub metadata: base model, tags, data sets, results and licence."""
        provenance = self.instructions.source.config.specdec
        prompt_sources = (self.recipe or {}).get("data", {}).get("prompts", [])
        datasets = [_dataset_id(name) for name in prompt_sources if HUB_PROMPTS.fullmatch(name)]
        eval_results = [
            EvalResult(
                task_type="text-generation",
                dataset_type=_dataset_id(result["prompts"]).lower(),
                dataset_name=_prompts_title(result["prompts"]),
                metric_type=metric,
                metric_name=f"{title} ({_describe_setting(result)})",
                metric_value=round(result[metric], 3),
            )
            for result in (self.report or {}).get("results", [])
            for metric, title in METRIC_TITLES.items()
        ]
        return ModelCardData(
            model_name=self.instructions.location.name.partition("/")[2],
            base_model=provenance.target,
            library_name="specdec",
            pipeline_tag="text-generation",
            tags=["speculative-decoding", "draft-head", provenance.kind, "specdec"],
            datasets=datasets or None,
            eval_results=eval_results or None,
            **self.license,
        )


def is_unedited(card: bytes) -> bool:
    """Return whether a README still matches its checksum, so that replacing it loses no edits."""
    text = card[: -len(_checksum_line(b""))]
    return card == text + _checksum_line(text)


def _checksum_line(text: bytes) -> bytes:
    """Return the HTML comment with the CRC-32 of `text`, with which a card ends."""
    return f"<!-- specdec card {zlib.crc32(text):08x} -->\n".encode()


def save_acceptance_plot(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Plot each result's acceptance rate by draft position, and save the image to `path`."""
    from matplotlib.figure import Figure  # Slow to import, and only a measured head needs it.

    figure = Figure(figsize=(6.4, 3.4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for result in results:
        percents = [100 * rate for rate in result["acceptance_by_position"]]
        label = f"{_prompts_title(result['prompts'])}: {_describe_setting(result)}"
        axes.plot(range(1, len(percents) + 1), percents, marker="o", label=label, clip_on=False)
    num_positions = max(len(result["acceptance_by_position"]) for result in results)
    axes.set(xlabel="Draft position", ylabel="Rounds accepted up to here (%)", ylim=(0, 100))
    axes.set_xticks(range(1, num_positions + 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, metadata={"Software": None})


def _has_reliable_interval(result: Mapping[str, Any]) -> bool:
    """Return whether a saved result's speedup has an interval from enough prompts and timings."""
    timings = result.get("timings", MIN_TIMINGS)  # Early reports lack the count.
    has_enough_data = is_enough_data(result.get("prompt_count", 0), timings)
    return has_enough_data and bool(result.get("end_to_end_interval"))


def _dataset_id(prompt_source: str) -> str:
    """Return the name of a prompt source without its `:config` and `@split`."""
    return re.split("[:@]", prompt_source)[0]


def _prompts_title(prompt_source: str) -> str:
    """Return a prompt source's name for readers, with `self` and the placeholder spelt out."""
    titles = {YOUR_PROMPTS: "unpublished prompts", "self": "prompts written by the target"}
    return titles.get(prompt_source, prompt_source)


def _describe_setting(result: Mapping[str, Any]) -> str:
    """Describe a result's draft length, sampling and batch size: `3 drafts, greedy, batch 1`."""
    temperature = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    if result.get("as_served"):
        sampling = "as served"
    else:
        sampling = ", ".join([temperature, *result.get("options", ())])
    return (
        f"{format_count(result['draft_tokens'], 'draft')}, {sampling}, batch {result['batch_size']}"
    )


def _escape_markup(value: object) -> str:
    """Return `value` as one line of text, with Markdown, HTML and control characters escaped."""
    line = printable(" ".join(str(value).split()))
    return MARKUP.sub(lambda match: f"\\{match[0]}", line)
