"""Write the blocks of a model card that run the published head in each engine."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple

from specdec.publish.location import DOWNLOAD_FOLDER, Location
from specdec.publish.redact import YOUR_TARGET
from specdec.publish.source import ExportSource
from specdec.publish.speculators import serves_alone
from specdec.serving_engines.base import Route, ServingEngine
from specdec.serving_engines.deployment import MERGED_TARGET, TARGET_GGUF, Deployment
from specdec.serving_engines.llama_cpp import LlamaCpp
from specdec.serving_engines.vllm import SUBFOLDER_SINCE, Vllm

TARGET_GGUF_REPO = "TARGET_GGUF_REPO"
"""The placeholder for a Hub repository that has the target's GGUF files."""


class Block(NamedTuple):
    """A block of code to copy, with the words that introduce it."""

    caption: str
    code: str
    language: str = "sh"


@dataclass(frozen=True)
class Instructions:
    """How to run the head `source`, whose config is free of private text, from `location`."""

    source: ExportSource
    location: Location
    draft_tokens: int | None
    """The draft length in the commands. None is the trained depth."""
    gguf_file: str | None
    """The name of the published file for llama.cpp, if there is one."""

    @property
    def target_flag(self) -> list[str]:
        """`--target` with a placeholder if the target or its adapter is unpublished."""
        provenance = self.source.config.specdec
        if provenance.adapter_digest and not provenance.adapter:
            return ["--target", MERGED_TARGET]
        return [] if provenance.target else ["--target", YOUR_TARGET]

    @property
    def download_command(self) -> str | None:
        """The command that downloads a head in its target's repository. None for any other."""
        if not self.location.subfolder:
            return None
        options = ["--include", f"{self.location.prefix}*", "--local-dir", DOWNLOAD_FOLDER]
        return shlex.join(["hf", "download", self.location.repo, *options])

    def unsupported_reason(self, engine: ServingEngine) -> str:
        """Return why no release of `engine` runs the head, or "" if one does."""
        config = self.source.config
        engine = engine.at_supporting_release(config, self.source.info, self.draft_tokens)
        problems = engine.incompatibilities(config, self.source.info, self.draft_tokens)
        return " ".join(f"{problem.reason}." for problem in problems)

    def blocks(self, engine: ServingEngine) -> list[Block]:
        """Return the ways to run the head in `engine`, the shortest first, or none if it cannot."""
        if self.unsupported_reason(engine):
            return []
        config = self.source.config
        info = self.source.info
        engine = engine.at_supporting_release(config, info, self.draft_tokens)
        title = engine.qualified_title(config, info, self.draft_tokens)
        route = engine.route(config, info, self.draft_tokens)
        if isinstance(engine, LlamaCpp) and self.gguf_file:
            return self._gguf_blocks(engine, route, self.gguf_file)

        head = self.location.head
        export = []
        if engine.needs_export(config):
            head = engine.export_name("head")
            export = [self._export_command(engine, head)]
        engine.require_servable_name(config, head)
        deployment = self._deployment(engine, head)
        if engine.runs_in_python:
            program = engine.python_example(config, deployment)
            if not export:
                return [Block(title, program, "python")]
            return [Block(title, export[0]), Block("and then", program, "python")]
        block = Block(title, "\n".join([*export, shlex.join(route.command(deployment))]))
        if isinstance(engine, Vllm) and not export:
            return self._with_vllm_shortcut(engine, deployment, block)
        return [block]

    def _with_vllm_shortcut(self, engine: Vllm, deployment: Deployment, full: Block) -> list[Block]:
        """Return vLLM's `full` block, after one in which vLLM finds the head or target itself."""
        config = self.source.config
        info = self.source.info
        # vLLM would look for the head at the target's revision too, where it is not.
        unpinned = deployment._replace(revision=None)
        if self.location.subfolder:
            if engine.is_before(SUBFOLDER_SINCE):
                return [full]
            route = engine.route(config, info, self.draft_tokens)
            command = route.command(unpinned._replace(head_subfolder=self.location.subfolder))
            caption = f"{engine.title} from {SUBFOLDER_SINCE}, which needs no download"
            return [Block(caption, shlex.join(command)), full]
        if not serves_alone(config, info, self.draft_tokens):
            return [full]
        command = engine.baseline_command(unpinned._replace(target=self.location.repo))
        caption = "or with the target named"
        if deployment.revision:
            caption += ", and pinned to the revision that the head was trained for"
        return [Block(full.caption, shlex.join(command)), full._replace(caption=caption)]

    def _gguf_blocks(self, engine: LlamaCpp, route: Route, filename: str) -> list[Block]:
        """Return the blocks that run the published GGUF file, with a Hub target or a local one."""
        deployment = self._deployment(engine, filename)
        # llama-server fetches a draft with -hfd only if it also fetches the target, with -hf.
        hub_flags = {"-m": "-hf", "-md": "-hfd"}
        on_hub = route.command(
            deployment._replace(target=TARGET_GGUF_REPO, head=self.location.repo)
        )
        on_hub = [hub_flags.get(word, word) for word in on_hub]
        download = ["hf", "download", self.location.repo, filename, "--local-dir", "."]
        with_files = "\n".join(map(shlex.join, [download, route.command(deployment)]))
        caption = engine.title
        if engine.converts(self.source.config):
            caption += ", with a conversion of the head that may accept a little less"
        return [
            Block(caption, shlex.join(on_hub)),
            Block("or with your own GGUF file of the target", with_files),
        ]

    def _deployment(self, engine: ServingEngine, head: str) -> Deployment:
        """Describe how `engine` serves `head`, with a placeholder for an unpublished target."""
        provenance = self.source.config.specdec
        target = provenance.target or YOUR_TARGET
        if provenance.adapter_digest:
            target = MERGED_TARGET
        return self.source.deployment(head, self.draft_tokens)._replace(
            target=TARGET_GGUF if engine.reads_gguf else target,
            revision=provenance.revision if target == provenance.target else None,
        )

    def _export_command(self, engine: ServingEngine, out: str) -> str:
        """Return the `specdec export` command that converts the published head for `engine`."""
        command = ["specdec", "export", self.location.name, out, "--format", engine.key]
        command += self.target_flag
        if self.draft_tokens:
            command += ["--draft-tokens", str(self.draft_tokens)]
        if engine.needs_target_gguf(self.source.config):
            command += ["--target-gguf", TARGET_GGUF]
        return shlex.join(command)
