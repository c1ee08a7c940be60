"""The base class of serving engines: which heads an engine runs, and how it is launched."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.serving_engines.deployment import Deployment, TreeShape
from specdec.serving_engines.rules import USE_EAGLE3, Incompatibility, Rule, parse_release
from specdec.serving_engines.server_api import ServerApi
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo

NATIVE = "native"
"""The route of an MTP head whose weights belong in its target's checkpoint."""


@dataclass(frozen=True)
class Route:
    """How one engine serves one kind of head."""

    command: Callable[[Deployment], list[str]]
    """Builds the arguments of the launch command."""
    rules: tuple[Rule, ...] = ()
    """The checks that a head and its target must pass."""
    needs_full_block: bool = False
    """Whether the engine shrinks the head's block to the draft length, which specdec never does."""
    adapt: Callable[[Any], None] | None = None
    """Converts a head in place to this engine's layout, which the published folder then lacks."""
    cautions: tuple[Rule, ...] = ()
    """Checks that only some builds of the engine need, where the user's build is unknown."""


def route_name(config: HeadConfig) -> str:
    """Return a head's key in `ServingEngine.routes`: its kind, or `NATIVE` for native MTP."""
    return NATIVE if config.specdec.native else config.specdec.kind


@dataclass(frozen=True)
class ServingEngine:
    """A serving engine at one release. Each engine is a subclass that sets the class variables.

    The methods take a head's `config`, already fitted to the target that `info` describes. Their
    `draft_tokens` defaults to the head's trained depth. In error messages, "It" is the engine.
    """

    key: ClassVar[str]
    """Its name in `--format`, `--engine` and `head.engines`. The last two take the title too."""
    title: ClassVar[str]
    """Its name in messages and reports."""
    routes: ClassVar[Mapping[str, Route]]
    """How it serves each kind of head that it supports, by `route_name`."""
    releases: ClassVar[tuple[str, ...]] = ()
    """The releases whose source the rules were checked against, oldest first.

    It is empty if the rules were checked against a single commit.
    """
    api: ClassVar[ServerApi | None] = None
    """Its request format, if specdec can measure a running server."""
    cautioned_builds: ClassVar[str] = "older builds"
    """The builds that the routes' cautions apply to, for warnings."""
    reads_published_folder: ClassVar[bool] = True
    """Whether it loads the folder that `specdec push` publishes, without an export."""
    keeps_saved_dtype: ClassVar[bool] = False
    """Whether it runs a head in the dtype of its files, which must then be the target's."""
    reads_gguf: ClassVar[bool] = False
    """Whether it loads the target and the head from GGUF files."""
    runs_in_python: ClassVar[bool] = False
    """Whether it is a library that the user's own program calls, and not a server."""
    config_file: ClassVar[str | None] = None
    """The name of a settings file that an export writes beside the head, with `config_text`."""
    names_target: ClassVar[bool] = True
    """Whether its launch command or its settings file names the target."""
    takes_chat_options: ClassVar[bool] = True
    """Whether its launch command can set the chat template's keyword arguments."""
    drafts_trees: ClassVar[bool] = False
    """Whether it can draft trees with heads that support them."""
    mixes_drafters: ClassVar[bool] = False
    """Whether it can combine lookups with each other, and with one head or draft model."""
    cuts_drafts: ClassVar[bool] = False
    """Whether it implements `draft_p_min` and `draft_n_min`."""

    requested_release: str | None = None
    """The release that the user asked for, as in `vllm==0.33`."""

    # Releases

    @property
    def release(self) -> str:
        """The release whose rules apply: the requested one or the nearest known, or the newest."""
        known = self.releases or ("0.0",)
        if not self.requested_release:
            return known[-1]
        requested = parse_release(self.requested_release)
        not_newer = [release for release in known if parse_release(release) <= requested]
        return not_newer[-1] if not_newer else known[0]

    @property
    def name(self) -> str:
        """The title, followed by the release if the engine has any, as in `vLLM 0.36`."""
        if not self.releases:
            return self.title
        return f"{self.title} {self.requested_release or self.release}"

    def is_before(self, release: str) -> bool:
        """Return whether the release whose rules apply is older than `release`."""
        return parse_release(self.release) < parse_release(release)

    # Supported heads

    def incompatibilities(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> list[Incompatibility]:
        """List the ways in which this release would compute the head differently from specdec."""
        route = self.routes.get(route_name(config))
        if route is None:
            reason = f"specdec has no export of {config.specdec.kind} heads of this layout for it"
            if "eagle3" in self.routes:
                return [Incompatibility(reason, USE_EAGLE3)]
            return [Incompatibility(reason, "Train a new head with this engine in head.engines")]
        failures = _apply_rules(route.rules, config, info)
        failures = [failure for failure in failures if failure.affects(self.release)]
        depth = config.specdec.depth
        if route.needs_full_block and (draft_tokens or depth) < depth:
            reason = (
                f"It would cut the head's block to {draft_tokens} drafts, "
                "which changes each of them"
            )
            remedy = f"Draft {depth} tokens, or set train.depth to {draft_tokens}"
            failures.append(Incompatibility(reason, remedy))
        return failures

    def cautions(self, config: HeadConfig, info: TargetInfo) -> list[Incompatibility]:
        """List the head's incompatibilities that only some builds of the engine have."""
        route = self.routes.get(route_name(config))
        return _apply_rules(route.cautions, config, info) if route else []

    def supporting_releases(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> list[str]:
        """List the known releases that run the head, oldest first."""
        supporting = []
        for release in self.releases:
            engine = replace(self, requested_release=release)
            if not engine.incompatibilities(config, info, draft_tokens):
                supporting.append(release)
        return supporting

    def release_requirement(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> str | None:
        """Describe the releases that run the head, as in `vLLM up to 0.33`.

        Returns None if all of the known releases run it, or none does.
        """
        supporting = self.supporting_releases(config, info, draft_tokens)
        if len(supporting) in (0, len(self.releases)):
            return None
        requirement = self.title
        if supporting[0] != self.releases[0]:
            requirement += f" from {supporting[0]}"
        if supporting[-1] != self.releases[-1]:
            requirement += f" up to {supporting[-1]}"
        return requirement

    def converts(self, config: HeadConfig) -> bool:
        """Return whether the export must convert the head, which may shorten its accept length."""
        return False

    def qualified_title(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> str:
        """Return the title with any condition on running the head, as in `vLLM up to 0.33`."""
        title = self.release_requirement(config, info, draft_tokens) or self.title
        return f"{title} after conversion" if self.converts(config) else title

    def unsupported_reason(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> str | None:
        """Explain why this release cannot run the head and which can, or return None if it can."""
        sentences = list(map(str, self.incompatibilities(config, info, draft_tokens)))
        if not sentences:
            return None
        if requirement := self.release_requirement(config, info, draft_tokens):
            newest = self.supporting_releases(config, info, draft_tokens)[-1]
            sentences.append(
                f"As it is, the head needs {requirement}: name the engine as {self.key}=={newest}."
            )
        return " ".join(sentences)

    def at_supporting_release(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> Self:
        """Return the engine at the newest release that runs the head.

        It is returned unchanged if the user requested a release, or if no release runs the head.
        """
        if self.requested_release:
            return self
        supporting = self.supporting_releases(config, info, draft_tokens)
        return replace(self, requested_release=supporting[-1]) if supporting else self

    def route(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> Route:
        """Return the route that serves the head, or raise a `SpecdecError` if it is unsupported."""
        if reason := self.unsupported_reason(config, info, draft_tokens):
            raise SpecdecError(f"{self.name} cannot run this head as it was trained. {reason}")
        return self.routes[route_name(config)]

    def require_servable_name(self, config: HeadConfig, name: str) -> None:
        """Raise a `SpecdecError` if the engine would misread a head with this path or Hub id."""

    # Exports

    @property
    def exports_single_file(self) -> bool:
        """Whether an export for this engine is one GGUF file, and not a folder."""
        return self.reads_gguf and self.config_file is None

    @property
    def export_hint(self) -> str:
        """What the command that an export prints is for, as the words before "with:"."""
        return f"Serve it in {self.title}"

    def export_name(self, stem: str) -> str:
        """Return the path to export a head to: `stem`, with `.gguf` added for a single file."""
        return f"{stem}.gguf" if self.exports_single_file else stem

    def needs_export(self, config: HeadConfig) -> bool:
        """Return whether the engine cannot load a supported head from its published folder."""
        name = route_name(config)
        return not self.reads_published_folder or name == NATIVE or bool(self.routes[name].adapt)

    def needs_target_gguf(self, config: HeadConfig) -> bool:
        """Return whether exporting the head reads the target's GGUF file, or writes its name."""
        return self.reads_gguf and (self.config_file is not None or route_name(config) == NATIVE)

    def config_text(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return the contents of `config_file`. An engine that has one must override this."""
        raise NotImplementedError

    def command_after_export(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return the shell command that `specdec export` prints for a supported head."""
        return shlex.join(self.routes[route_name(config)].command(deployment))

    def python_example(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return a program that runs the head. An engine that `runs_in_python` overrides this."""
        raise NotImplementedError

    # Commands that reproduce an evaluated setting

    def require_params(self, requests: Sequence[RequestParams]) -> None:
        """Raise a `SpecdecError` if the engine cannot speculate with these requests' parameters.

        The requests must all have the same drafting parameters.
        """
        if requests[0].draft_tokens is None:
            raise SpecdecError("It does not choose each round's length as `auto` does.")
        if requests[0].cuts_drafts and not self.cuts_drafts:
            raise SpecdecError("It does not cut drafts by draft-p-min or draft-n-min.")

    def require_tree(self, tree: TreeShape, depth: int) -> None:
        """Raise a `SpecdecError` if an engine that drafts trees cannot draft one of this shape."""

    def drafting_flags(
        self, drafters: Sequence[TrainingFreeSpec], params: RequestParams, deployment: Deployment
    ) -> list[str]:
        """Return the launch flags that add `drafters`, and the draft thresholds in `params`.

        An engine that sets `mixes_drafters` or `cuts_drafts` must override this.
        """
        return []

    def head_command(self, config: HeadConfig, deployment: Deployment, flags: list[str]) -> str:
        """Return the shell command that serves an exported head, with these `drafting_flags`."""
        return shlex.join([*self.routes[route_name(config)].command(deployment), *flags])

    def builtin_mtp_command(
        self, config: HeadConfig, deployment: Deployment, flags: list[str]
    ) -> str:
        """Return the shell command that serves the target with the MTP module that it ships."""
        self.require_servable_name(config, deployment.target)
        return self.head_command(config, deployment._replace(head=deployment.target), flags)

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return the shell command that serves the target with a drafter that needs no head.

        `flags` are the `drafting_flags` of all the drafters, of which `drafter` is the first.
        Raises a `SpecdecError` that says why, if the engine has no such drafter.
        """
        raise SpecdecError(f"It has no {drafter.kind} drafter of this sort.")


def _apply_rules(
    rules: Sequence[Rule], config: HeadConfig, info: TargetInfo
) -> list[Incompatibility]:
    """Return the incompatibilities that `rules` find, whichever releases they affect."""
    results = (rule(config, info) for rule in rules)
    return [result for result in results if result is not None]
