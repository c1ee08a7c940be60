"""LM Studio: its supported heads, import commands and request format. It is built on llama.cpp."""

import shlex
from collections.abc import Mapping
from typing import Any

from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.serving_engines.base import NATIVE, ServingEngine
from specdec.serving_engines.deployment import DRAFT_GGUF, Deployment
from specdec.serving_engines.llama_cpp import sidecar_route
from specdec.serving_engines.server_api import ServerApi
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo


def _import_file(path: str) -> list[str]:
    """Return the command that copies a GGUF file into LM Studio's models."""
    return ["lms", "import", "--copy", path]


def _import_head(deployment: Deployment) -> list[str]:
    """Return the command that copies the head's GGUF file into LM Studio's models."""
    return _import_file(deployment.head)


_ROUTES = {name: sidecar_route(name, _import_head) for name in ("dflash", "dspark", NATIVE)}


class LmStudioApi(ServerApi):
    """LM Studio's HTTP API, whose responses under `/api/v0` count draft tokens."""

    title = "LM Studio"
    owned_by = "organization_owner"
    takes_token_ids = False
    has_metrics = False
    dialect = "llama.cpp"
    openai_prefix = "api/v0"

    def require_supported(self, params: RequestParams) -> None:
        """Reject a request with `min_p` or stop token ids."""
        if params.sampling.min_p:
            raise SpecdecError("LM Studio takes no min_p in a request. Leave it out.")
        if params.stop_tokens is not None:
            raise SpecdecError(
                "LM Studio takes no token ids. Leave out stop_tokens and logit_bias."
            )

    def update_draft_counts(
        self, counts: tuple[int, int], event: Mapping[str, Any]
    ) -> tuple[int, int]:
        """Add the (drafted, accepted) token counts in an event's `stats` to `counts`."""
        drafted, accepted = counts
        stats = event.get("stats") or {}
        drafted += stats.get("total_draft_tokens_count") or 0
        accepted += stats.get("accepted_draft_tokens_count") or 0
        return drafted, accepted


class LmStudio(ServingEngine):
    """The LM Studio serving engine. The user pairs a head with its target in the application."""

    key = "lmstudio"
    title = LmStudioApi.title
    routes = _ROUTES
    api = LmStudioApi()
    reads_published_folder = False
    reads_gguf = True
    names_target = False
    takes_chat_options = False

    @property
    def export_hint(self) -> str:
        """What the command that an export prints is for, as the words before "with:"."""
        return "Add it to LM Studio, where it is chosen as the target's draft sidecar,"

    def builtin_mtp_command(
        self, config: HeadConfig, deployment: Deployment, flags: list[str]
    ) -> str:
        """Return the command that imports the target's GGUF file, which contains its MTP module."""
        return shlex.join(_import_file(deployment.target))

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return the command that imports a draft model, and raise for any other drafter."""
        if drafter.kind == "model" and not drafter.is_cross_vocab:
            return shlex.join(_import_file(DRAFT_GGUF))
        return super().training_free_command(drafter, deployment, info, flags)
